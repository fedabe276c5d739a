"""Getting a published file into the cache, whole or not at all. Both libraries show their progress with tqdm."""

import os
from pathlib import Path

from darkpy.errors import DarkpyError, log
from darkpy.formats.files import explained, replacing
from darkpy.formats.weights import file_digest, is_web_page
from darkpy.pretrained.registry import Download, HubFile

CHUNK_BYTES = 1 << 16


def _fault(path: Path, file: Download) -> str | None:
    with explained(path, "read"), open(path, "rb") as opened:
        size = os.fstat(opened.fileno()).st_size
        start = opened.read(64)
    if is_web_page(start):
        return "is a web page"
    if size != file.size:
        return f"has {size:,} bytes, not {file.size:,}"
    if file.sha256 and file_digest(path) != file.sha256:
        return "has the wrong SHA-256"
    return None


def _checked(path: Path, file: Download) -> Path:
    if fault := _fault(path, file):
        raise DarkpyError(f"{path}: {fault}. Delete it, and fetch it again.")
    return path


def _failure(file: Download, by_hand: Path, reason: str) -> DarkpyError:
    return DarkpyError(f"cannot download {file.url}: {reason}. Get it some other way, and save it as {by_hand}")


def _first_cause(error: BaseException) -> str:
    """HTTP libraries wrap "Connection refused" in a paragraph."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def from_web(file: Download, path: Path) -> Path:
    if os.path.exists(path):
        return _checked(path, file)
    from pooch import HTTPDownloader
    from tqdm import tqdm

    log.info(f"Downloading {file.url}")
    with replacing(path) as draft, tqdm(desc=path.name, total=file.size, unit="B", unit_scale=True) as bar:
        try:
            HTTPDownloader(progressbar=bar, chunk_size=CHUNK_BYTES)(file.url, draft, pooch=None)
        except OSError as error:
            raise _failure(file, path, _first_cause(error)) from error
        draft.flush()
        if fault := _fault(Path(draft.name), file):
            raise _failure(file, path, f"the reply {fault}")
    return path


def from_hub(file: HubFile, by_hand: Path) -> Path:
    """The file stays in the Hub's own cache, which other programs share."""
    if os.path.exists(by_hand):
        return _checked(by_hand, file.download)
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm  # the Hub's own bar hides in a notebook

    try:
        path = hf_hub_download(file.repository, file.name, revision=file.commit, tqdm_class=tqdm)
    except Exception as error:  # those of its HTTP and Xet clients have no closer base
        raise _failure(file.download, by_hand, _first_cause(error)) from error
    return _checked(Path(path).resolve(), file.download)
