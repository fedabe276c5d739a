from darkpy.backends.base import Backend
from darkpy.formats.cfg import Section
from darkpy.layers.base import Buffers, Layer, Shape


class AvgPool(Layer):
    """[avgpool]: each channel's mean over the whole image."""

    def __init__(self, section: Section, index: int, input_shape: Shape) -> None:
        super().__init__(section, index, input_shape)
        self.output_shape = Shape(1, 1, input_shape.channels)

    def forward(self, ops: Backend, b: Buffers) -> None:
        ops.avgpool(b.x, b.y)

    def backward(self, ops: Backend, b: Buffers) -> None:
        assert b.dy is not None and b.dx is not None
        ops.avgpool_backward(b.dy, b.dx)
