from darkpy.backends.base import Backend
from darkpy.backends.records import Tensor
from darkpy.formats.cfg import Section
from darkpy.layers.base import Buffers, Layer, Shape


class Dropout(Layer):
    """[dropout]: in training, zeroes values at random and scales the others to keep the mean."""

    idle_in_inference = True

    def __init__(self, section: Section, index: int, input_shape: Shape) -> None:
        super().__init__(section, index, input_shape)
        self.probability = section.float("probability", 0.5, high=0.999)
        section.refuse(dropblock=0)
        self.output_shape = input_shape
        self.details = f"p={self.probability:g}"

    def _drop(self, ops: Backend, b: Buffers, x: Tensor, out: Tensor) -> None:
        if b.clock is None:
            ops.copy(x, out)
        else:
            ops.dropout(x, self.probability, b.clock, self.index, out)

    def forward(self, ops: Backend, b: Buffers) -> None:
        self._drop(ops, b, b.x, b.y)

    def backward(self, ops: Backend, b: Buffers) -> None:
        assert b.dy is not None and b.dx is not None
        self._drop(ops, b, b.dy, b.dx)
