from collections.abc import Sequence

from darkpy.backends.base import Backend
from darkpy.backends.records import Tensor
from darkpy.backends.structs import Activation, Side
from darkpy.layers.base import Buffers, Layer, Shape, SizeMismatch
from darkpy.layers.combining import Combining


class Shortcut(Combining):
    """[shortcut]: adds an earlier layer to the one before.

    The shapes may differ. Only the channels that both have are added, and the larger image is subsampled.
    """

    def connect(self, earlier: Sequence[Layer], network_input: Shape) -> None:
        super().connect(earlier, network_input)
        self.alpha, self.beta = (self.section.float(key, 1, low=-1e6) for key in ("alpha", "beta"))
        self.section.choice("weights_type", "none", ["none"])
        own, other, self.output_shape = self.input_shape, self.other_shape, self.input_shape
        steps = own.width // other.width, other.width // own.width
        if steps != (own.height // other.height, other.height // own.height):
            raise SizeMismatch(self.section.error(f"cannot add {other} to {own}.", "from"))
        self.own, self.theirs = Side(*own, max(1, steps[0])), Side(*other, max(1, steps[1]))

    def combine(self, ops: Backend, x: Tensor, other: Tensor, activation: Activation, out: Tensor) -> None:
        ops.shortcut(x, self.own, self.alpha, other, self.theirs, self.beta, out, activation)

    def combine_backward(self, ops: Backend, b: Buffers, dz: Tensor) -> None:
        dx, dother = b.dxs
        if dx is not None:
            ops.shortcut(dz, self.own, self.alpha, None, self.theirs, 0, dx)
        if dother is not None:
            ops.shortcut(None, self.theirs, 0, dz, self.own, self.beta, dother)
