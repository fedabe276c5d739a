"""Getting a published file into the cache, whole or not at all."""

import os
from pathlib import Path

from darkpy.errors import DarkpyError, log
from darkpy.formats.files import make_folder
from darkpy.formats.weights import file_digest
from darkpy.pretrained.registry import Download, TimmResNet


def _fault(path: Path, file: Download) -> str | None:
    size = path.stat().st_size
    if size != file.size:
        return f"has {size:,} bytes, not {file.size:,}"
    if file.sha256 and file_digest(path) != file.sha256:
        return "has the wrong SHA-256"
    return None


def _checked(path: Path, file: Download) -> Path:
    if fault := _fault(path, file):
        raise DarkpyError(f"{path}: {fault}. Delete it, and fetch it again.")
    return path


def _failure(file: Download, path: Path, reason: object) -> DarkpyError:
    return DarkpyError(f"cannot download {file.url}: {reason}. Get it some other way, and save it as {path}")


def from_web(file: Download, path: Path) -> Path:
    if not os.path.exists(path):
        import pooch

        make_folder(path.parent)
        log.info(f"Downloading {file.url}")
        try:
            pooch.retrieve(file.url, known_hash=file.sha256, fname=path.name, path=path.parent)
        except (OSError, ValueError) as error:
            raise _failure(file, path, error) from error
    return _checked(path, file)


def from_hub(model: TimmResNet, by_hand: Path) -> Path:
    """The file stays in the Hub's own cache, which other programs share."""
    if os.path.exists(by_hand):
        return _checked(by_hand, model.tensors)
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(model.repository, "model.safetensors", revision=model.commit)
    except OSError as error:
        raise _failure(model.tensors, by_hand, error) from error
    return _checked(Path(path), model.tensors)
