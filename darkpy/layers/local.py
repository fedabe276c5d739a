from darkpy.backends.base import Backend
from darkpy.backends.records import Convolution, Finish, Tensor
from darkpy.formats.cfg import Section
from darkpy.layers.base import Buffers, Shape
from darkpy.layers.params import Param, Params
from darkpy.layers.weighted import Weighted


class Local(Weighted):
    """[local]: a convolution with its own filters and biases at every position."""

    can_normalize = False

    def __init__(self, section: Section, index: int, input_shape: Shape) -> None:
        super().__init__(section, index, input_shape)
        filters, size, stride = (section.int(key, 1) for key in ("filters", "size", "stride"))
        pad = section.int("pad", 0, low=0)
        if pad and (size, pad) != (3, 1):
            # Darknet pads by `pad` pixels, but computes the output's size as if by size // 2.
            raise section.error("takes pad=0, or pad=1 with size=3. Darknet misreads its memory otherwise.", "pad")
        window = self.window = self.slide(size, stride, 2 * pad)
        down, across, channels = window.out_height, window.out_width, input_shape.channels
        self.output_shape = Shape(down, across, filters)
        self.params = Params(
            biases=Param((filters, down, across), (self.output_shape.size,), filters, window.positions),
            weights=self.matrix((down, across, filters, channels, size, size), window.positions, channels, size * size),
        )
        self.conv = Convolution.dense(window.positions, filters, window.cells)
        self.flops = 2 * self.output_shape.size * window.cells
        self.details = f"{size}x{size}/{stride}"

    def _columns(self, ops: Backend, b: Buffers) -> Tensor:
        columns = ops.workspace("columns", b.x.shape[0], self.window.positions, self.window.cells, dtype=b.x.dtype)
        ops.im2col(b.x, self.window, 1, columns)
        return columns

    def multiply(self, ops: Backend, b: Buffers, out: Tensor, finish: Finish | None) -> None:
        ops.apply_matrix(self._columns(ops, b), self.weights, out, finish)

    def multiply_backward(self, ops: Backend, b: Buffers, dz: Tensor) -> None:
        columns = self._columns(ops, b)
        ops.multiply_weight_gradient(columns, dz, add_to=b.grads["weights"])
        if b.dx is not None:
            ops.multiply_input_gradient(dz, self.weights, out=columns)
            ops.col2im(columns, self.window, 1, out=b.dx)
