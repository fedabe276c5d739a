"""The small records that kernels take by value. Each has a C++ twin of the same name in kernels/."""

import struct
from enum import IntEnum
from functools import cache
from typing import NamedTuple

Activation = IntEnum(
    "Activation",
    "linear relu leaky relie ramp logistic loggy tanh elu selu hardtan",
    start=0,
)


class Window(NamedTuple):
    """A square window sliding over [N, H, W, C] images. `margin` is the padding above and to the left."""

    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    size: int
    stride: int
    margin: int

    @property
    def positions(self) -> int:
        return self.out_height * self.out_width

    @property
    def cells(self) -> int:
        """How many values one window holds."""
        return self.size * self.size * self.channels


class Gemm(NamedTuple):
    """Row-major C[m, n] (+)= A[m, k] B[k, n]. A stride leads to the next row, `next` to the next product."""

    m: int
    n: int
    k: int
    products: int
    a_transposed: int
    b_transposed: int
    a_stride: int
    b_stride: int
    c_stride: int
    a_next: int
    b_next: int
    c_next: int
    accumulate: int


class Grid(NamedTuple):
    """The options of [detection]."""

    side: int
    num: int
    classes: int
    sqrt: int
    rescore: int
    forced: int
    random: int
    coord_scale: float
    object_scale: float
    noobject_scale: float
    class_scale: float


class View(NamedTuple):
    """Output pixel (x, y) shows the source at (left + x*xx + y*xy, top + x*yx + y*yy), its colours shifted."""

    left: float
    xx: float
    xy: float
    top: float
    yx: float
    yy: float
    hue: float = 0
    saturation: float = 1
    exposure: float = 1


class Cropping(NamedTuple):
    """The options of [crop]."""

    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    flip: int
    noadjust: int
    angle: float
    saturation: float
    exposure: float
    shift: float


@cache
def _layout(kind: type) -> struct.Struct:
    return struct.Struct("".join("f" if field is float else "i" for field in kind.__annotations__.values()))


def pack(record: tuple[float, ...]) -> bytes:
    return _layout(type(record)).pack(*record)
