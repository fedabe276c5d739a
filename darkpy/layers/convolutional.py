from darkpy.backends.base import Backend
from darkpy.backends.records import Convolution, Finish, Product, Tensor
from darkpy.backends.structs import Activation
from darkpy.formats.cfg import Section
from darkpy.layers.base import Buffers, Shape
from darkpy.layers.params import PACKED, Param, Params
from darkpy.layers.weighted import Weighted


class Convolutional(Weighted):
    """[convolutional]: the same filters at every position. Each of `groups` sees its own block of channels."""

    def __init__(self, section: Section, index: int, input_shape: Shape) -> None:
        super().__init__(section, index, input_shape)
        filters, size, stride, groups = (section.int(key, 1) for key in ("filters", "size", "stride", "groups"))
        padding = section.int("padding", 0, low=0)
        if section.flag("pad"):
            padding = size // 2
        section.refuse(binary=0, xnor=0, flipped=0, dilation=1, antialiasing=0, stride_x=stride, stride_y=stride)
        section.refuse(share_index=-1_000_000_000, coordconv=0, sway=0, rotate=0, stretch=0, stretch_sway=0)
        section.refuse_in_training(assisted_excitation=0, cbn=0, grad_centr=0)
        if input_shape.channels % groups or filters % groups:
            raise section.error(
                f"has groups={groups}, which must divide both its {input_shape.channels} input channels "
                f"and its {filters} filters",
                "groups",
            )
        window, depth = self.slide(size, stride, 2 * padding), input_shape.channels // groups
        self.conv = Convolution(window, filters, groups)
        self.output_shape = Shape(window.out_height, window.out_width, filters)
        self.params = Params(
            biases=Param((filters,), (filters,)),
            **self.normalization(filters),
            weights=self.matrix((filters, depth, size, size), groups, depth, size * size),
        )
        self.flops = 2 * self.output_shape.size * depth * size * size
        self.details = f"{size}x{size}/{stride}" + f", {groups} groups" * (groups > 1)

    @property
    def can_pool(self) -> bool:
        """Whether pooling may come before the activation, which must then never fall."""
        return self.activation < Activation.swish and self.conv.groups == 1

    @property
    def weights(self) -> Tensor:
        return self.params.tensors["weights"] if self.conv.depthwise else super().weights

    def products(self, batch: int, pool: bool, training: bool) -> list[Product]:
        gradients = [Product("weight gradient", self.conv, batch), Product("input gradient", self.conv, batch)]
        return super().products(batch, pool, training) + gradients * training

    def _packed(self, ops: Backend) -> Tensor:
        return self.params.derived(PACKED, lambda last: ops.pack_filters(self.weights, self.conv, last))

    def prepare(self, ops: Backend) -> None:
        self._packed(ops)

    def multiply(self, ops: Backend, b: Buffers, out: Tensor, finish: Finish | None) -> None:
        ops.convolve(b.x, self._packed(ops), self.conv, out, finish, b.pool and finish is not None)

    def multiply_backward(self, ops: Backend, b: Buffers, dz: Tensor) -> None:
        ops.convolve_weight_gradient(b.x, dz, self.conv, add_to=b.grads["weights"])
        if b.dx is not None:
            ops.convolve_input_gradient(dz, self.weights, self.conv, out=b.dx)
