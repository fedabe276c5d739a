"""Darknet's .cfg syntax: sections of key=value lines. What the keys mean is the layers' business."""

import builtins
import difflib
import os
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TypeVar

from darkpy.errors import DarkpyError, log, suggestion
from darkpy.formats.files import PathLike, packaged, read_lines

MAX_CFG_BYTES = 1 << 20
MAX_SECTIONS = 2000
MAX_INT = 2**31 - 1
MAX_FLOAT = 3e38

ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "soft": "softmax",
}
# Darknet reads numbers with atoi and atof, which take the longest valid prefix.
INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
REAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")

# Of layers, the keys that only training reads. In [net] that is all but those of the input.
TRAINING_KEYS = {
    "learning_rate", "stopbackward", "probability", "dropblock", "jitter", "random", "resize", "max", "rescore",
    "forced", "coord_scale", "object_scale", "noobject_scale", "class_scale", "bias_match", "thresh", "ignore_thresh",
    "truth_thresh", "iou_thresh", "iou_thresh_kind", "iou_loss", "iou_normalizer", "obj_normalizer", "cls_normalizer",
    "max_delta", "focal_loss", "flip", "angle", "saturation", "exposure", "shift", "onlyforward", "smooth",
    "objectness_smooth", "label_smooth_eps", "counters_per_class",
}  # fmt: skip
COST_KEYS = {"type", "scale", "ratio", "noobj"}
INPUT_KEYS = {"width", "height", "channels", "inputs", "letter_box"}

Value = TypeVar("Value")
Number = TypeVar("Number", int, float)


class Section:
    """One [section]. It remembers which keys were asked for, so that it can report the others.

    A bad value that only training reads gives its default, and its error waits in `training_errors`.
    """

    def __init__(self, kind: str, path: PathLike, line: builtins.int) -> None:
        self.kind = kind
        self.path = path
        self.line = line
        self._entries: dict[str, tuple[str, builtins.int]] = {}
        self._known: set[str] = set()
        self.harmless_in_training: dict[str, builtins.float] = {}
        self.training_errors: dict[str, DarkpyError] = {}  # by key

    def add(self, key: str, value: str, line: builtins.int) -> None:
        if key in self._entries:
            first = self._entries[key][1]
            log.warning(f"{self.path}:{line}: {key} is already set on line {first}, and the first one counts")
        elif value:
            self._entries[key] = value, line

    def where(self, key: str | None = None) -> str:
        return f"{self.path}:{self._entries[key][1] if key in self._entries else self.line}"

    def error(self, message: str, key: str | None = None) -> DarkpyError:
        return DarkpyError(f"{self.where(key)}: [{self.kind}] {message}")

    def is_for_training(self, key: str) -> bool:
        if self.kind == "net":
            return key not in INPUT_KEYS
        return key in TRAINING_KEYS or key in self.harmless_in_training or (self.kind == "cost" and key in COST_KEYS)

    def values(self) -> dict[str, str]:
        """Those of the keys that are read, spelt alike: with no comment, and with .5 as 0.5."""

        def plain(text: str) -> str:
            items = re.split("[#;]", text)[0].rstrip(",").split(",")
            return ",".join(f"{float(item):.12g}" if REAL.fullmatch(item) else item for item in items)

        return {key: plain(text) for key, (text, _) in self._entries.items() if key in self._known}

    def _read(self, key: str, default: Value, parse: Callable[[str], Value]) -> Value:
        text = self.text(key)
        try:
            return default if text is None else parse(text)
        except DarkpyError as error:
            if not self.is_for_training(key):
                raise
            self.training_errors.setdefault(key, error)
            return default

    def text(self, key: str) -> str | None:
        self._known.add(key)
        return self._entries[key][0] if key in self._entries else None

    def int(self, key: str, default: builtins.int, low: builtins.int = 1) -> builtins.int:
        return self._read(key, default, lambda text: self._number(key, text, INTEGER, int, low=low, high=MAX_INT))

    def float(
        self, key: str, default: builtins.float, low: builtins.float = 0, high: builtins.float = MAX_FLOAT
    ) -> builtins.float:
        return self._read(key, default, lambda text: self._number(key, text, REAL, float, low=low, high=high))

    def flag(self, key: str, default: bool = False) -> bool:
        return self.int(key, default, low=-MAX_INT) != 0

    def ints(self, key: str) -> list[builtins.int]:
        return self._numbers(key, INTEGER, int, limit=MAX_INT)

    def floats(self, key: str) -> list[builtins.float]:
        return self._numbers(key, REAL, float, limit=MAX_FLOAT)

    def choice(self, key: str, default: str, valid: Collection[str]) -> str:
        return self._read(key, default, lambda text: self._choice(key, text, valid))

    def _choice(self, key: str, text: str, valid: Collection[str]) -> str:
        word = re.split("[#;]", text)[0]
        if word != text and word in valid:
            raise self.error(
                f"has a comment after {key}={word}. Darknet takes it for part of the name and falls back to "
                f"{'relu' if key == 'activation' else 'its default'}, so weights trained with this file may "
                "need that.\nWrite the one you mean, and put the comment on a line of its own.",
                key,
            )
        if text not in valid:
            raise self.error(f"has an unknown {key}, {text}. {suggestion(text, valid)}", key)
        return text

    def refuse(self, **harmless: builtins.float) -> None:
        """Stops at keys that Darknet acts on and darkpy does not, unless they have the given value."""
        for key, value in harmless.items():
            self._read(key, None, partial(self._require_value, key, value))

    def _require_value(self, key: str, value: builtins.float, text: str) -> None:
        match = REAL.match(text)
        if not match or float(match[0]) != value:
            raise self.error(f"has {key}={text}, which darkpy does not implement.", key)

    def refuse_in_training(self, **harmless: builtins.float) -> None:
        """The same for keys that change training only, so that the cfg still serves for inference."""
        self.ignore(*harmless)
        self.harmless_in_training |= harmless

    def training_problems(self, **harmless: builtins.float) -> dict[str, DarkpyError]:
        """By key, all that was put off until training. These keys are refused too, unless they have the given value."""
        problems = dict(self.training_errors)
        for key, value in (self.harmless_in_training | harmless).items():
            text = self.text(key)
            try:
                if text is not None:
                    self._require_value(key, value, text)
            except DarkpyError as error:
                problems[key] = error
        return problems

    def ignore(self, *keys: str) -> None:
        """Passes over keys that Darknet's own cfgs carry to no effect."""
        self._known.update(keys)

    def report_unread(self) -> None:
        for key in self._entries:
            if key not in self._known:
                nearest = difflib.get_close_matches(key.lower(), sorted(self._known), n=1)
                hint = f". Did you mean {nearest[0]}?" if nearest else ""
                log.warning(f"{self.where(key)}: [{self.kind}] ignores the unknown key {key}{hint}")

    def _numbers(
        self, key: str, pattern: re.Pattern[str], convert: Callable[[str], Number], limit: Number
    ) -> list[Number]:
        def parse(text: str) -> list[Number]:
            items = filter(None, re.split("[#;]", text)[0].split(","))
            return [self._number(key, item, pattern, convert, low=-limit, high=limit) for item in items]

        return self._read(key, [], parse)

    def _number(
        self,
        key: str,
        text: str,
        pattern: re.Pattern[str],
        convert: Callable[[str], Number],
        low: Number,
        high: Number,
    ) -> Number:
        match = pattern.match(text)
        if not match:
            raise self.error(f"needs a number for {key}, not {text}", key)
        value = convert(match[0])
        rest = text[match.end() :]
        if rest and rest[0] not in "#;":
            log.warning(f"{self.where(key)}: {key}={text} reads as {value}, as it does in Darknet")
        if not low <= value <= high:
            bound = f"at least {low}" if value < low else f"at most {high}"
            raise self.error(f"has {key}={match[0]}, but it must be {bound}", key)
        return value


def find_cfg(path: PathLike) -> Path:
    """The file itself or, where cfg/NAME does not exist, the packaged one of that name."""
    if not isinstance(path, str | os.PathLike):
        hint = ". Unpack the pair of paths with *" if isinstance(path, tuple) else ""
        raise DarkpyError(f"a cfg is given by its path, not as a {type(path).__name__}{hint}")
    path = Path(path)
    if path.suffix == ".weights":
        raise DarkpyError(f"{path}: is weights, not a cfg. Give the cfg first, and then its weights.")
    ours = packaged("cfg") / path.name
    if path.parent == Path("cfg") and not path.exists() and ours.is_file():
        log.info(f"There is no {path} here: using the one that comes with darkpy.")
        return ours
    return path


def read_cfg(path: PathLike) -> list[Section]:
    """The sections in order. The first is [net]."""
    sections: list[Section] = []
    for number, line in read_lines(path, MAX_CFG_BYTES):
        line = "".join(line.split())
        if line[0] in "#;":
            continue
        if header := re.fullmatch(r"\[([^]]*)\]([#;].*)?", line):
            sections.append(Section(ALIASES.get(header[1], header[1]), path, number))
        elif line[0] == "[":
            raise DarkpyError(f"{path}:{number}: {line[:40]} is no section name. Write [name] on its own line.")
        elif sections:
            key, _, value = line.partition("=")
            sections[-1].add(key, value, number)
        else:
            raise DarkpyError(f"{path}:{number}: a cfg starts with [net], not with {line[:40]}")
    if len(sections) < 2 or sections[0].kind != "net":
        raise DarkpyError(f"{path}: a cfg starts with [net] and then has at least one layer")
    if len(sections) > MAX_SECTIONS:
        raise DarkpyError(f"{path}: has {len(sections)} sections; the limit is {MAX_SECTIONS}")
    return sections
