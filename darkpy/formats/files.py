"""Reading text, writing safely, and finding the files that darkpy ships."""

import codecs
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import BinaryIO

from darkpy.errors import DarkpyError

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 1 << 28
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@contextmanager
def explained(path: PathLike, action: str) -> Iterator[None]:
    """Turns the system's complaints about a file into a DarkpyError that names it."""
    try:
        yield
    except OSError as error:
        raise DarkpyError(f"{path}: cannot {action}: {error.strerror or error}") from error


def read_bytes(path: PathLike, limit: int) -> bytes:
    with explained(path, "read"), open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise DarkpyError(f"{path}: larger than the {limit:,} bytes allowed for this kind of text file")
        return file.read()


def read_text(path: PathLike, limit: int = MAX_TEXT_BYTES) -> str:
    """UTF-8, or UTF-16 with its byte-order mark.

    Other bytes are kept as Python keeps them in file names. A comment may have them, and `class_name` refuses them.
    """
    content = read_bytes(path, limit)
    if content.startswith(UTF16_MARKS):
        text = content.decode("utf-16", errors="replace")
    else:
        text = content.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape")
    if "\0" in text:
        raise DarkpyError(f"{path}: not a text file. Save it as UTF-8.")
    return text


def read_lines(path: PathLike, limit: int = MAX_TEXT_BYTES) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    # Not splitlines, which also ends a line at characters that the bytes of a legacy comment can spell.
    lines = read_text(path, limit).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [(number, line) for number, line in enumerate(map(str.strip, lines), start=1) if line]


def is_hidden(name: str) -> bool:
    """The caches and resource forks of file managers, notebooks and archivers."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def files_in(folder: PathLike, above: frozenset[str] = frozenset()) -> list[str]:
    """All files under a folder, in order, but for hidden ones. Links are followed, unless they lead back up."""
    real = os.path.realpath(folder)
    if any(os.path.commonpath([real, visited]) == real for visited in above):
        return []
    with explained(folder, "read"), os.scandir(folder) as entries:
        visible = sorted((entry for entry in entries if not is_hidden(entry.name)), key=lambda entry: entry.name)
    found = []
    for entry in visible:
        if entry.is_dir():
            found += files_in(entry.path, above | {real})
        else:
            found.append(entry.path)
    return found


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


def cache_folder() -> Path:
    if folder := os.environ.get("XDG_CACHE_HOME"):
        return Path(folder) / "darkpy"
    try:
        return Path.home() / ".cache" / "darkpy"
    except RuntimeError as error:  # a container's user may have no home
        raise DarkpyError("There is no home folder for darkpy's cache. Set XDG_CACHE_HOME to a folder.") from error
