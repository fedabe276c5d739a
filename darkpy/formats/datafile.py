"""Darknet's .data files, and the paths in them and in lists."""

import os
import re
from pathlib import Path

from darkpy.errors import DarkpyError
from darkpy.formats.cfg import MAX_CFG_BYTES, Section
from darkpy.formats.files import read_lines


def read_data_file(path: Path) -> Section:
    """Like one section of a cfg, except that spaces inside a path are kept."""
    section = Section("data", path, 1)
    for number, line in read_lines(path, MAX_CFG_BYTES):
        if line[0] not in "#;":
            key, equals, value = line.partition("=")
            if not equals:
                raise DarkpyError(f"{path}:{number}: a .data file has lines like train=train.txt, not {line[:40]}")
            section.add(key.strip(), re.sub(r"\s+#.*", "", value).strip(), number)
    return section


def written_path(text: str) -> Path:
    """A path as Windows or a shell user writes it."""
    text = text.strip('"').replace("\\", "/")
    return Path.home() / text[2:] if text.startswith("~/") else Path(text)


def locate(text: str, bases: list[Path], where: str) -> Path:
    """The file that `text` names, relative to the first of `bases` that has it."""
    tried = list(dict.fromkeys(base / written_path(text) for base in bases))
    for path in tried:
        if os.path.isfile(path):
            return path
    raise DarkpyError(f"{where}: there is no {' and no '.join(map(str, tried))}")
