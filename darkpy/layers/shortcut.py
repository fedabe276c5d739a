"""The residual connection."""

from collections.abc import Sequence

from darkpy.backends.device import Device, Tensor
from darkpy.layers.base import Buffers, Layer, Shape, SizeMismatch
from darkpy.layers.combining import Combining
from darkpy.ops.activation import Activation
from darkpy.ops.shortcut import Side, shortcut


class Shortcut(Combining):
    """[shortcut]: adds an earlier layer to the one before.

    The shapes may differ. Only the channels that both have are added, and the larger image is subsampled.
    """

    def connect(self, earlier: Sequence[Layer], network_input: Shape) -> None:
        super().connect(earlier, network_input)
        self.alpha, self.beta = (self.section.float(key, 1, low=-1e6) for key in ("alpha", "beta"))
        self.section.choice("weights_type", "none", ["none"])
        own = self.input_shape
        other = self.other_shape
        self.output_shape = own
        own_step = own.width // other.width
        other_step = other.width // own.width
        if own_step != own.height // other.height or other_step != other.height // own.height:
            raise SizeMismatch(self.section.error(f"cannot add {other} to {own}.", "from"))
        self.own = Side(own.height, own.width, own.channels, step=max(1, own_step))
        self.theirs = Side(other.height, other.width, other.channels, step=max(1, other_step))

    @property
    def is_plain_sum(self) -> bool:
        """Whether a convolution's kernel could do it."""
        return self.own == self.theirs and self.alpha == self.beta == 1 and self.activation.is_leaky_relu

    def combine(self, device: Device, x: Tensor, other: Tensor, activation: Activation, out: Tensor) -> None:
        shortcut(
            device,
            x=x,
            own=self.own,
            alpha=self.alpha,
            other=other,
            theirs=self.theirs,
            beta=self.beta,
            out=out,
            activation=activation,
        )

    def combine_backward(self, device: Device, b: Buffers, dz: Tensor) -> None:
        dx, dother = b.dxs
        if dx is not None:
            shortcut(device, x=dz, own=self.own, alpha=self.alpha, other=None, theirs=self.theirs, beta=0, out=dx)
        if dother is not None:
            shortcut(device, x=None, own=self.theirs, alpha=0, other=dz, theirs=self.own, beta=self.beta, out=dother)
