"""What layers hand to a back end: tensors, and descriptions of the work."""

from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from darkpy.backends.structs import Activation, Anchored, Patch, View, Window

Floats = NDArray[np.float32]


class Tensor(Protocol):
    """A contiguous array on the device: NumPy's or CuPy's. It is sliced and reshaped, never computed with."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def size(self) -> int: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def reshape(self, shape: Any, /) -> "Tensor": ...
    def __getitem__(self, index: Any, /) -> "Tensor": ...


class Finish(NamedTuple):
    """What follows a matrix product z: activation(z * gain + shift), per channel. A plain bias has no gain."""

    gain: Tensor | None
    shift: Tensor | None
    activation: Activation

    def width(self, z: Tensor) -> int:
        """z's channels. For [local], each position's count apart."""
        return z.shape[-1] if self.shift is None else self.shift.size


UNFINISHED = Finish(None, None, Activation.linear)


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor
    fixed: bool = False  # the rolling ones, as opposed to this batch's
    old_divisor: bool = False  # sqrt(v) + 1e-6 instead of sqrt(v + 1e-5)


class Anchors(NamedTuple):
    """The arguments that the kernels of [region] and [yolo] share."""

    head: Anchored
    sizes: Tensor
    mask: Tensor


class Piece(NamedTuple):
    """Bytes [height, width, C], on the host or staged, and how they show in a patch of the network's input."""

    pixels: Any
    view: View
    patch: Patch


class Convolution(NamedTuple):
    """Its weights are [groups, filters / groups, size * size * channels / groups]."""

    window: Window
    filters: int
    groups: int

    @property
    def pointwise(self) -> bool:
        """Whether each window is one pixel, so that the input is already the matrix that im2col would make."""
        return (self.window.size, self.window.stride, self.window.margin) == (1, 1, 0)

    @property
    def backward(self) -> "Convolution":
        """At stride 1 the input's gradient is itself this convolution, of dy with the filters turned round."""
        height, width, channels, out_height, out_width, size, _, margin = self.window
        window = Window(out_height, out_width, self.filters, height, width, size, 1, size - 1 - margin)
        return Convolution(window, channels, self.groups)

    @property
    def depthwise(self) -> bool:
        return self.groups == self.filters == self.window.channels > 1

    @classmethod
    def dense(cls, groups: int, filters: int, depth: int) -> "Convolution":
        """The product of [connected] or [local], x [N, groups, depth] by w [groups, filters, depth]."""
        return cls(Window(1, 1, groups * depth, 1, 1, 1, 1, 0), groups * filters, groups)


Role = Literal["raw", "finished", "pooled", "input gradient", "weight gradient"]


class Product(NamedTuple):
    """One of a layer's matrix products, for a device that chooses how to compute it."""

    role: Role
    conv: Convolution
    batch: int


def forward_role(finished: bool, pooled: bool) -> Role:
    return "pooled" if pooled else "finished" if finished else "raw"


class Survivors(NamedTuple):
    """One image's boxes after suppression, on the host, class by class."""

    classes: NDArray[np.int64]
    boxes: Floats  # centre and size
    scores: Floats
    best_score: float  # even if it is under the threshold
