"""The small records that kernels take by value. Each has a C++ twin of the same name in kernels/."""

import struct
from enum import IntEnum
from functools import cache
from typing import NamedTuple

Activation = IntEnum(
    "Activation",
    "linear relu leaky relie ramp logistic loggy tanh elu selu hardtan swish mish",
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


class Anchored(NamedTuple):
    """The options of [region] and [yolo]."""

    height: int
    width: int
    num: int
    total: int
    classes: int
    most_truths: int
    region: int
    softmax: int
    new_coords: int
    match_anchors: int
    rescore: int
    box_loss: int
    scale_xy: float
    ignore_iou: float
    also_iou: float
    truth_iou: float
    coord_scale: float
    object_scale: float
    noobject_scale: float
    class_scale: float
    max_delta: float


class Side(NamedTuple):
    """One of the two tensors that a [shortcut] pairs up. It takes part with every step-th pixel."""

    height: int
    width: int
    channels: int
    step: int


class Patch(NamedTuple):
    """A rectangle of the network's input. It reaches the kernel as a part of Source in images.h."""

    left: int
    top: int
    width: int
    height: int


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


class Filters(NamedTuple):
    """A weight is at start + filter * filter_stride + tap * tap_stride + channel."""

    filters: int
    start: int
    filter_stride: int
    tap_stride: int


@cache
def _layout(kind: type) -> struct.Struct:
    return struct.Struct("".join("f" if field is float else "i" for field in kind.__annotations__.values()))


def pack(record: tuple[float, ...]) -> bytes:
    return _layout(type(record)).pack(*record)
