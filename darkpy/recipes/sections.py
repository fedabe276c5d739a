"""Writing a cfg's sections as text."""

import textwrap
from collections.abc import Mapping

from darkpy.layers.base import Layer

COMMENT_WIDTH = 110
Options = Mapping[str, object]


def comment(text: str) -> str:
    """On lines of its own, since Darknet takes whatever follows a value for part of it."""
    return "".join(f"# {line}\n" for line in textwrap.wrap(text, COMMENT_WIDTH))


def section(kind: str, options: Options, notes: Mapping[str, str] | None = None) -> str:
    """Each note goes above the key that it is for."""
    notes = notes or {}
    lines = [f"{comment(notes.get(key, ''))}{key}={value}\n" for key, value in options.items()]
    return f"[{kind}]\n{''.join(lines)}"


def inherited(layer: Layer) -> dict[str, object]:
    """A pre-trained layer's options, without those that set its old run's rate."""
    return {key: value for key, value in layer.section.values().items() if key not in ("learning_rate", "stopbackward")}


def convolution(filters: int, size: int) -> str:
    options = {"batch_normalize": 1, "filters": filters, "size": size, "stride": 1, "pad": 1, "activation": "leaky"}
    return section("convolutional", options)
