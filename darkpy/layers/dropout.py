from darkpy.backends.base import Backend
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

    def forward(self, ops: Backend, b: Buffers) -> None:
        if b.training:
            ops.dropout(b.x, self.probability, b.training.clock, self.index, b.y)
        else:
            ops.copy(b.x, b.y)

    def backward(self, ops: Backend, b: Buffers) -> None:
        assert b.training and b.dy is not None and b.dx is not None
        ops.dropout(b.dy, self.probability, b.training.clock, self.index, b.dx)
