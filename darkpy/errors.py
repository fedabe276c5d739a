"""How darkpy tells users about their input: errors are raised, notices are logged."""

import difflib
import logging
from collections.abc import Iterable
from importlib.util import find_spec

log = logging.getLogger("darkpy")


class DarkpyError(Exception):
    """Something is wrong with the user's input. The message says where, what, and what to do."""


def suggestion(word: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest valid one, or else all of them."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(choices)}."


def require(package: str, purpose: str) -> None:
    """For the packages that are extras."""
    if find_spec(package) is None:
        raise DarkpyError(f"{purpose} needs the {package} package:\n  pip install {package}")
