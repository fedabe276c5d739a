"""Reading text, writing safely, and finding the files that darkpy ships."""

import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from darkpy.errors import DarkpyError

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 1 << 28
ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb18030"]


@contextmanager
def explained(path: PathLike, action: str) -> Iterator[None]:
    """Turns the system's complaints about a file into a DarkpyError that names it."""
    try:
        yield
    except OSError as error:
        raise DarkpyError(f"{path}: cannot {action}: {error.strerror or error}") from error


def read_text(path: PathLike, limit: int = MAX_TEXT_BYTES) -> str:
    with explained(path, "read"):
        if os.path.getsize(path) > limit:
            raise DarkpyError(f"{path}: larger than the {limit:,} bytes allowed for this kind of text file")
        match = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=1.0).best()
    if match is None or "\0" in str(match):
        raise DarkpyError(f"{path}: not a text file. Save it as UTF-8.")
    return str(match)


def read_lines(path: PathLike, limit: int = MAX_TEXT_BYTES) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    lines = enumerate(map(str.strip, read_text(path, limit).splitlines()), start=1)
    return [(number, line) for number, line in lines if line]


def _draft_prefix(target: Path) -> str:
    return f".{zlib.crc32(os.fsencode(target.name)):08x}-"


def remove_drafts(path: Path) -> None:
    """What `replacing` left of this file when its process was killed. No other process may be writing it."""
    for draft in path.resolve().parent.glob(f"{_draft_prefix(path.resolve())}*.part"):
        draft.unlink()


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Writes a file under another name and renames it when whole, so that a failure leaves the old one."""
    target = Path(path).resolve()
    draft = target.with_name(f"{_draft_prefix(target)}{uuid.uuid4().hex}.part")
    with explained(path, "write"):
        if target.exists() and not target.is_file():
            raise DarkpyError(f"{path}: cannot write: not an ordinary file")
        try:
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def make_folder(path: PathLike) -> Path:
    """Creates a folder if need be, and makes sure now that it takes files."""
    folder = Path(path)
    with explained(path, "write to this folder"):
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".{uuid.uuid4().hex}.part"
        probe.touch()
        probe.unlink()
    return folder


def packaged(folder: str) -> Path:
    """Where the repository's cfg/ or kernels/ is installed."""
    return Path(str(resources.files(f"darkpy.{folder}")))
