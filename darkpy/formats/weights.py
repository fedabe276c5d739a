"""Darknet's .weights container: a header, then float32 arrays with no names or shapes."""

import hashlib
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from darkpy.errors import DarkpyError
from darkpy.formats.files import PathLike, explained, replacing


@dataclass(frozen=True)
class Header:
    """Three version numbers and the count of images seen in training.

    There are three eras. Until December 2015 the first 12 bytes held the learning rate, momentum and decay
    as floats, which read here as huge versions. Version 0.1 followed, and from June 2017 version 0.2.
    """

    major: int = 0
    minor: int = 2
    revision: int = 0
    seen: int = 0

    @property
    def from_2015(self) -> bool:
        """These files store each connected matrix as [inputs, outputs]."""
        return self.major > 1000 or self.minor > 1000

    @property
    def modern(self) -> bool:
        """These files have a 64-bit `seen`, and their batch norm divided by sqrt(v + 1e-5)."""
        return self.major * 10 + self.minor >= 2 and self.major < 1000 and self.minor < 1000

    @property
    def layout(self) -> struct.Struct:
        return struct.Struct("<iiiQ" if self.modern else "<iiiI")

    def __bytes__(self) -> bytes:
        return self.layout.pack(self.major, self.minor, self.revision, self.seen)

    def __str__(self) -> str:
        return "2015 format" if self.from_2015 else f"version {self.major}.{self.minor}.{self.revision}"


def is_web_page(start: bytes) -> bool:
    """Whether a file's first bytes are those of a failed download: HTML, XML or a Git LFS pointer."""
    return start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml", b"version https://git-lfs"))


def read_header(file: BinaryIO) -> tuple[Header, int]:
    """The header and the number of bytes after it. Leaves the file at the first array."""
    size = os.fstat(file.fileno()).st_size
    start = file.read(64)
    if is_web_page(start):
        raise DarkpyError(
            f"{file.name}: these {size:,} bytes are a web page or a Git LFS pointer, not weights. "
            "Download the file again."
        )
    major, minor, revision = struct.unpack_from("<iii", start.ljust(12, b"\0"))
    header = Header(major, minor, revision)
    if size < header.layout.size:
        raise DarkpyError(f"{file.name}: has only {size} bytes, too few even for the header of a weights file")
    file.seek(header.layout.size)
    return replace(header, seen=header.layout.unpack_from(start)[3]), size - header.layout.size


def is_weights(path: PathLike) -> bool:
    """Whether a file is weights or a run's state. Darknet also names them darknet53.conv.74 or yolo.backup."""
    if os.path.realpath(path).endswith((".weights", ".state", ".backup")):
        return True
    with explained(path, "read"), open(path, "rb") as file:
        return file.read(8) in (struct.pack("<ii", 0, 1), struct.pack("<ii", 0, 2))


def file_digest(path: PathLike) -> str:
    with explained(path, "read"), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_weights(path: PathLike, header: Header, arrays: Iterable[NDArray[np.float32]]) -> None:
    with replacing(path) as file:
        file.write(bytes(header))
        for array in arrays:
            file.write(np.ascontiguousarray(array, "<f4").data)
