"""The names that people give to splits, and the role of each."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

ALL = "all"
TRAIN = "train"
VALID = "valid"
TEST = "test"
TRAINVAL = "trainval"  # trained on where there is no TRAIN

SPELLINGS = {
    TRAIN: ("train", "training"),
    TRAINVAL: ("trainval",),
    VALID: ("valid", "val", "validation", "validate", "eval"),
    TEST: ("test", "testing"),
}
ROLES = {word: role for role, words in SPELLINGS.items() for word in words}
# Words that say nothing more, as in obj_train_data and instances_val2017.
FILLER = re.compile(r"(19|20)\d\d|obj|data|dataset|set|split|list|images?|imgs?|instances|annotations?|labels|coco")

Item = TypeVar("Item")


def _words(name: str) -> list[str]:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]
    return [re.sub(r"(?<=\w{3})(set|data|images)$", "", word) for word in words]


def role_in(name: str) -> str | None:
    """The role that any word of the name tells, as in pets_train."""
    roles = {ROLES[word] for word in _words(name) if word in ROLES}
    if roles == {TRAIN, VALID}:
        return TRAINVAL
    return roles.pop() if len(roles) == 1 else None


def role_of(name: str) -> str | None:
    """The role of a name that says nothing else, as Train and val2017 do, but not test_tubes."""
    return role_in(name) if all(word in ROLES or FILLER.fullmatch(word) for word in _words(name)) else None


def by_role(names: Mapping[Item, Sequence[str]]) -> dict[str, list[Item]]:
    """Groups folders or files by the role that the names on their paths tell, the innermost first.

    Names that say more than a role count only where there are such names for two roles.
    """
    plain: dict[str, list[Item]] = {}
    wordy: dict[str, list[Item]] = {}
    for item, parts in names.items():
        if role := next(filter(None, map(role_of, reversed(parts))), None):
            plain.setdefault(role, []).append(item)
        elif role := next(filter(None, map(role_in, reversed(parts))), None):
            wordy.setdefault(role, []).append(item)
    return wordy | plain if len(wordy) > 1 else plain


def with_training(splits: Mapping[str, Item]) -> dict[str, Item]:
    """Where there is no train, trainval takes its place."""
    return {TRAIN: splits[TRAINVAL], **splits} if TRAINVAL in splits else dict(splits)


def held_out(images: Sequence[str], share: float) -> set[str]:
    """That share of the images, chosen by a hash of their paths within the dataset.

    So the choice is the same wherever the dataset lies and however it is listed, and new images change little of it.
    """
    paths = {image: os.path.abspath(image) for image in images}
    if not paths:
        return set()
    root = os.path.commonpath(list(paths.values()))
    ranked = sorted(paths, key=lambda image: hashlib.sha256(os.fsencode(os.path.relpath(paths[image], root))).digest())
    return set(ranked[: round(share * len(ranked))])
