"""What all layers have in common."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from darkpy.backends.base import Backend, Tensor
from darkpy.backends.structs import Window
from darkpy.formats.cfg import Section
from darkpy.layers.params import Params


class Shape(NamedTuple):
    """One image's values. A plain vector is 1 x 1 x size."""

    height: int
    width: int
    channels: int

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def order_matters(self) -> bool:
        """Whether channels last differs from Darknet's order."""
        return self.pixels > 1 and self.channels > 1

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.channels}" if self.pixels > 1 else str(self.channels)


@dataclass
class Training:
    """What the layers of a training pass share."""

    clock: Tensor  # int64 {seed, images seen before this pass}, the key to all random numbers
    truth: Tensor
    loss: Tensor  # [N * rows, terms], added to
    clip: bool = False  # limit the gradient that enters each [connected] to +-1, as Darknet's GPU does
    rolling_weight: float = 0.1  # of a batch in the rolling statistics of batch norm


@dataclass
class Buffers:
    """One layer's memory in one plan. Images are [N, H, W, C]."""

    x: Tensor
    y: Tensor
    training: Training | None = None
    pool: bool = False  # y is to be max-pooled 2x2 on the way
    dy: Tensor | None = None  # None for the head, which starts from the truth; a layer may overwrite it
    dx: Tensor | None = None  # written, unless no earlier layer learns
    grads: dict[str, Tensor] = field(default_factory=dict)  # of the layer's arrays, added to
    kept: dict[str, Tensor] = field(default_factory=dict)

    def keep(self, ops: Backend, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Tensor:
        """Memory that lasts from the forward pass to the backward pass. The first pass allocates it."""
        if name not in self.kept:
            self.kept[name] = ops.empty(shape, dtype)
        return self.kept[name]


class Layer:
    """One section of a cfg: its options, shapes, arrays and two passes."""

    output_shape: Shape
    flops = 0  # of one image's forward pass
    details = ""  # for the summary
    flat_input = False  # takes its input as a vector in Darknet's order
    idle_in_inference = False  # its output is then its input
    kept_floats = 0  # per image, from the forward pass for the backward pass

    def __init__(self, section: Section, index: int, input_shape: Shape) -> None:
        self.section, self.index, self.input_shape = section, index, input_shape
        self.params = Params()
        self.rate_scale = section.float("learning_rate", 1)
        self.stops_backward = section.flag("stopbackward")
        section.refuse(dontload=0, dontsave=0, dontloadscales=0, onlyforward=0, numload=0, truth=0, smooth=0)

    def __repr__(self) -> str:
        return f"<layer {self.index} [{self.section.kind}] {self.input_shape} -> {self.output_shape}>"

    def forward(self, ops: Backend, b: Buffers) -> None:
        raise NotImplementedError

    def backward(self, ops: Backend, b: Buffers) -> None:
        raise NotImplementedError

    def slide(self, size: int, stride: int, padding: int) -> Window:
        """A window over this layer's input. `padding` is the total of both sides."""
        height, width, channels = self.input_shape
        if size > min(height, width) + padding:
            raise self.section.error(f"has size={size}, which does not fit its input of {self.input_shape}", "size")
        if max(size, stride, padding) > 1 << 12:
            raise self.section.error("has a size, stride or padding over the limit of 4096")
        down, across = ((side + padding - size) // stride + 1 for side in (height, width))
        return Window(height, width, channels, down, across, size, stride, padding // 2)


class Head(Layer):
    """A layer that can end a network in training. It then compares with the truth instead of reading dy."""

    flat_input = True
    classes: int
    truth_size: int  # per image
    loss_terms: tuple[str, ...]
    loss_rows = 1  # per image
