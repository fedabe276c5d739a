"""How a network runs at one batch size: which layers are fused or skipped, and where their values live.

After its first pass a plan allocates nothing, and it never waits for the device.
"""

from typing import NamedTuple

import numpy as np

from darkpy.architecture import Architecture
from darkpy.backends.base import Backend, Tensor
from darkpy.layers import Convolutional, MaxPool
from darkpy.layers.base import Buffers, Layer, Shape, Training


class Flatten(Layer):
    """Puts a head's input in Darknet's order. It is a step of the plan only, and no section of the cfg."""

    def __init__(self, head: Layer) -> None:
        super().__init__(head.section, head.index, head.input_shape)
        self.output_shape = Shape(1, 1, head.input_shape.size)

    def forward(self, ops: Backend, b: Buffers) -> None:
        ops.transpose(b.x, self.input_shape.pixels, self.input_shape.channels, b.y)

    def backward(self, ops: Backend, b: Buffers) -> None:
        assert b.dy is not None and b.dx is not None
        ops.transpose(b.dy, self.input_shape.channels, self.input_shape.pixels, b.dx)


class Step(NamedTuple):
    layer: Layer
    buffers: Buffers


class Plan:
    """Inference. With `keep`, every layer runs on its own and its output stays to be looked at."""

    training: Training | None = None

    def __init__(self, architecture: Architecture, ops: Backend, batch: int, keep: bool = False) -> None:
        self.ops, self.batch, self.input_shape = ops, batch, architecture.input_shape
        self.input = x = ops.empty((batch, *self.input_shape))
        order = _running_order(architecture.layers, skip_idle=not keep, fuse_pools=ops.fuses_pooling and not keep)
        self.steps: list[Step] = []
        for (layer, shape), y in zip(order, self._allocate([shape for _, shape in order], keep), strict=True):
            self.steps.append(Step(layer, Buffers(x, y, self.training, pool=shape != layer.output_shape)))
            x = y
        self.output = x

    def _allocate(self, shapes: list[Shape], apart: bool) -> list[Tensor]:
        """Tensors for a chain. Unless they are wanted apart, two buffers take turns."""
        if apart:
            return [self.ops.empty((self.batch, *shape)) for shape in shapes]
        pair = [self.ops.empty((self.batch * max((s.size for s in shapes[i::2]), default=0),)) for i in range(2)]
        return [pair[i % 2][: self.batch * s.size].reshape((self.batch, *s)) for i, s in enumerate(shapes)]

    def set_input(self, x: Tensor) -> None:
        """From [N, C, H, W]."""
        self.ops.transpose(x, self.input_shape.channels, self.input_shape.pixels, self.input)

    def forward(self) -> None:
        for layer, buffers in self.steps:
            layer.forward(self.ops, buffers)


class TrainingPlan(Plan):
    """Both passes. Gradients add up in `grads` until someone uses them."""

    training: Training

    def __init__(self, architecture: Architecture, ops: Backend, batch: int, keep: bool = False) -> None:
        head = architecture.head
        if head is None:
            raise architecture.layers[-1].section.error("has no loss. End the cfg in [detection], [softmax] or [cost].")
        self.training = Training(
            clock=ops.upload(np.zeros(2, np.int64)),
            truth=ops.empty((batch, head.truth_size)),
            loss=ops.zeros((batch * head.loss_rows, len(head.loss_terms))),
        )
        super().__init__(architecture, ops, batch, keep=True)

        first = 0 if keep else architecture.first_learner
        self.backward_steps = [step for step in reversed(self.steps) if step.layer.index >= first]
        passing = self.backward_steps if keep else self.backward_steps[:-1]  # nobody needs the last one's dx
        gradients = self._allocate([layer.input_shape for layer, _ in passing], keep)
        for (layer, buffers), dy, dx in zip(self.backward_steps, [None, *gradients], [*gradients, None], strict=False):
            buffers.dy, buffers.dx = dy, dx
            specs = layer.params.specs
            buffers.grads = {name: ops.zeros(specs[name].device_shape) for name in specs if specs[name].trained}

    def backward(self) -> None:
        for layer, buffers in self.backward_steps:
            layer.backward(self.ops, buffers)

    @staticmethod
    def bytes_needed(architecture: Architecture, batch: int) -> int:
        """Roughly, beyond the weights themselves."""
        layers = architecture.layers
        largest = max(layer.output_shape.size for layer in layers)
        per_image = architecture.input_shape.size + 2 * largest
        per_image += sum(layer.output_shape.size + layer.kept_floats for layer in layers)
        return 4 * (batch * per_image + 2 * sum(layer.params.size for layer in layers))


def _running_order(layers: list[Layer], skip_idle: bool, fuse_pools: bool) -> list[tuple[Layer, Shape]]:
    """The layers that run, each with the shape that it stores."""
    order: list[tuple[Layer, Shape]] = []
    for layer in layers:
        if layer.flat_input and layer.input_shape.order_matters:
            order.append((Flatten(layer), Shape(1, 1, layer.input_shape.size)))
        last, stored = order[-1] if order else (None, None)
        unpooled_convolution = isinstance(last, Convolutional) and stored == last.output_shape
        if fuse_pools and last and unpooled_convolution and isinstance(layer, MaxPool) and layer.halves:
            order[-1] = last, layer.output_shape
        elif not (skip_idle and layer.idle_in_inference):
            order.append((layer, layer.output_shape))
    return order
