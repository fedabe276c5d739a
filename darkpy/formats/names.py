"""Class names: one per line."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from darkpy.errors import DarkpyError, log
from darkpy.formats.files import PathLike, packaged, read_lines

PACKAGED = {20: "voc", 80: "coco"}
UNDECODED = re.compile("[\\ud800-\\udfff\\ufffd]")  # what decoding leaves of bytes in another encoding


def class_name(text: str, where: PathLike) -> str:
    """Names that look the same are the same, whatever kind of space or accent an editor saved."""
    if not text.isascii() and UNDECODED.search(text):
        raise DarkpyError(f"{where}: has a class name that is not UTF-8. Save it as UTF-8.")
    return unicodedata.normalize("NFC", " ".join(text.split()))


def given_name(value: object, where: PathLike) -> str:
    """For a JSON value, which may be a number, or null."""
    name = class_name("" if value is None else str(value), where)
    if not name:
        raise DarkpyError(f"{where}: has a class without a name")
    return name


def read_names(path: PathLike) -> list[str]:
    return [class_name(line, f"{path}:{number}") for number, line in read_lines(path)]


def names_beside(weights: PathLike) -> Path:
    return Path(weights).with_suffix(".names")


def order_differs(names: Sequence[str], others: Sequence[str]) -> bool:
    """Whether a class that both lists have would get another number."""
    shared = set(names) & set(others)
    numbered = set(enumerate(names)) & set(enumerate(others))
    return shared != {name for _, name in numbered}


def numbers_as_names(classes: int) -> list[str]:
    return [str(number) for number in range(classes)]


def fit_names(names: PathLike | Sequence[str], classes: int) -> list[str]:
    """The first `classes` names of a file or list. Darknet's ImageNet list has more than its networks use."""
    if isinstance(names, Sequence) and not isinstance(names, str):
        source = "the list of names"
        found = list(names)
    else:
        source = str(names)
        found = read_names(names)
    if len(found) < classes:
        raise DarkpyError(f"{source}: has {len(found)} names, but the network has {classes} classes")
    return found[:classes]


def default_names(classes: int) -> list[str]:
    if classes in PACKAGED:
        log.info(f"No class names were given: assuming the {classes} classes of {PACKAGED[classes].upper()}.")
    return assumed_names(classes)


def assumed_names(classes: int) -> list[str]:
    """The same without a notice."""
    return _packaged_names(classes) if classes in PACKAGED else numbers_as_names(classes)


def are_default(names: list[str]) -> bool:
    """Whether they are what a network gets that was given no names."""
    classes = len(names)
    return names in (numbers_as_names(classes), assumed_names(classes))


def _packaged_names(classes: int) -> list[str]:
    return read_names(packaged("cfg") / f"{PACKAGED[classes]}.names")
