from darkpy.backends.base import Backend
from darkpy.backends.records import Convolution, Finish, Tensor
from darkpy.formats.cfg import Section
from darkpy.layers.base import Buffers, Shape
from darkpy.layers.params import Param, Params
from darkpy.layers.weighted import Weighted


class Connected(Weighted):
    """[connected]: every output sees every input.

    Darknet flattens the input channel by channel. Here the matrix's columns are reordered instead, on loading.
    """

    def __init__(self, section: Section, index: int, input_shape: Shape) -> None:
        super().__init__(section, index, input_shape)
        outputs = section.int("output", 1)
        self.output_shape = Shape(1, 1, outputs)
        self.params = Params(
            biases=Param((outputs,), (outputs,)),
            weights=self.matrix((outputs, input_shape.size), 1, input_shape.channels, input_shape.pixels),
            **self.normalization(outputs),
        )
        self.conv = Convolution.dense(1, outputs, input_shape.size)
        self.flops = 2 * outputs * input_shape.size

    def multiply(self, ops: Backend, b: Buffers, out: Tensor, finish: Finish | None) -> None:
        ops.apply_matrix(b.x, self.weights, out, finish)

    def backward(self, ops: Backend, b: Buffers) -> None:
        assert b.training and b.dy is not None
        if b.training.clip:  # backward_connected_layer_gpu does this, and the cfgs' learning rates rely on it
            ops.clip(b.dy, 1, b.training.scaling)
        super().backward(ops, b)

    def multiply_backward(self, ops: Backend, b: Buffers, dz: Tensor) -> None:
        ops.multiply_weight_gradient(b.x, dz, add_to=b.grads["weights"])
        if b.dx is not None:
            ops.multiply_input_gradient(dz, self.weights, out=b.dx)
