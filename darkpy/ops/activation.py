"""Activation functions, and the epilogue that applies one after a GEMM.

Leaky ReLU and the others are in kernels/common/activation.h.
"""

from enum import IntEnum
from typing import NamedTuple

from darkpy.backends.device import Device, Rows, Tensor


class Activation(IntEnum):
    """By Darknet's names. The numbers are those of the C++ enum."""

    linear = 0
    relu = 1
    leaky = 2
    relie = 3
    ramp = 4
    logistic = 5
    loggy = 6
    tanh = 7
    elu = 8
    selu = 9
    hardtan = 10
    swish = 11
    mish = 12
    relu6 = 13
    hard_mish = 14

    @property
    def is_leaky_relu(self) -> bool:
        """Whether it is a leaky ReLU with some slope: 1, 0, 0.1 or 0.01. Kernels have a fast path for those."""
        return self in (Activation.linear, Activation.relu, Activation.leaky, Activation.relie)

    @property
    def is_monotonic(self) -> bool:
        """Whether it never falls as its input rises, so that max-pooling may come first."""
        return self not in (Activation.swish, Activation.mish, Activation.hard_mish)


class Epilogue(NamedTuple):
    """What follows a GEMM's result z: activation(z * gain + shift), per channel.

    A bias is a shift with no gain. Batch norm is folded into both (batchnorm.py). In training they are
    [mini_batches, channels], as each mini-batch of a pass has statistics of its own.
    """

    gain: Tensor | None = None
    shift: Tensor | None = None
    activation: Activation = Activation.linear
    # Then a [shortcut] may follow, other_activation(y + other). Only the algorithms in conv.ADD_RESIDUALS take one.
    other: Tensor | None = None
    other_activation: Activation = Activation.linear

    def channels(self, z: Tensor) -> int:
        """For [local], each position's channels count apart."""
        return z.shape[-1] if self.shift is None else self.shift.shape[-1]

    @property
    def mini_batches(self) -> int:
        return 1 if self.shift is None else self.shift.size // self.shift.shape[-1]

    def mini_batch_rows(self, y: Tensor) -> int:
        """How many rows of y share a gain and a shift, or 0 if all do."""
        return 0 if self.mini_batches == 1 else y.size // self.channels(y) // self.mini_batches


NO_EPILOGUE = Epilogue()


class BatchNormTerms(NamedTuple):
    """Per channel, how z acts on the loss through the batch's statistics (kernels/common/batchnorm.h)."""

    mean: Tensor
    variance_term: Tensor
    mean_term: Tensor


def pooled_width(z: Tensor, y: Tensor) -> int:
    """The width of y if that is z max-pooled 2 x 2, and otherwise 0."""
    return y.shape[2] if y.size < z.size else 0


def activate(device: Device, z: Tensor, epilogue: Epilogue, out: Tensor) -> None:
    """The epilogue as a pass of its own. An `out` of half z's height and width gets the result max-pooled."""
    channels = epilogue.channels(z)
    device.launch(
        "activate",
        Rows.of(out, channels),
        z=z,
        width=channels,
        gain=epilogue.gain,
        shift=epilogue.shift,
        activation=epilogue.activation,
        pooled_width=pooled_width(z, out),
        mini_batch_rows=epilogue.mini_batch_rows(out),
        y=out,
    )


def activate_backward(
    device: Device, z: Tensor, dy: Tensor, epilogue: Epilogue, batchnorm: BatchNormTerms | None = None
) -> Tensor:
    """The gradient of z. It overwrites dy or, if dy is pooled and so too small, z itself."""
    channels = epilogue.channels(z)
    dz = z if pooled_width(z, dy) else dy
    device.launch(
        "activate_backward",
        Rows.of(dy, channels),
        z=z,
        dy=dy,
        width=channels,
        gain=epilogue.gain,
        shift=epilogue.shift,
        activation=epilogue.activation,
        pooled_width=pooled_width(z, dy),
        mini_batch_rows=epilogue.mini_batch_rows(dy),
        mean=batchnorm and batchnorm.mean,
        variance_term=batchnorm and batchnorm.variance_term,
        mean_term=batchnorm and batchnorm.mean_term,
        dz=dz,
    )
    return dz
