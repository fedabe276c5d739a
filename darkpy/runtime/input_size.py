"""A network at another input size than its cfg's."""

import re

from darkpy.errors import DarkpyError
from darkpy.graph.architecture import MAX_VALUES, Architecture
from darkpy.layers import Connected, Crop, Local
from darkpy.layers.base import SizeMismatch

Size = int | tuple[int, int] | str  # a side, (width, height), or either as text: "416", "640x384"


def parse_size(size: Size) -> tuple[int, int]:
    """Width and height."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    sides = re.fullmatch(r"([1-9][0-9]{0,5})(?:[xX]([1-9][0-9]{0,5}))?", text)
    if not sides:
        raise DarkpyError(f"a size is a side or a width and height, such as 416 or 640x384, not {size}")
    return int(sides[1]), int(sides[2] or sides[1])


def at_size(architecture: Architecture, size: Size) -> Architecture:
    width, height = parse_size(size)
    own = architecture.input_shape
    if width * height * own.channels > MAX_VALUES:
        raise DarkpyError(f"an input of {width}x{height} has more than {MAX_VALUES:,} values, which is the limit")
    if (width, height) == (own.width, own.height):
        return architecture
    for layer in architecture.layers:
        if isinstance(layer, Crop) or (isinstance(layer, Connected | Local) and layer.input_shape.pixels > 1):
            raise layer.section.error(f"ties the network to its input size of {own.width}x{own.height}")
    try:
        return architecture.resized(width, height)
    except SizeMismatch as error:
        reason = str(error).splitlines()[0]
        raise DarkpyError(f"{width}x{height} does not suit this network. Try multiples of 32 or 64. {reason}") from None
