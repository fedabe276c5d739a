"""Winograd's F(4 x 4, 3 x 3) on the CPU: a quarter of the direct sum's multiplications.

It reads the weights as conv_direct.py packs them, and transforms them in cache.
"""

from darkpy.backends.device import Device, Tensor
from darkpy.ops.activation import NO_EPILOGUE, Epilogue
from darkpy.ops.conv_direct import pack_flipped_weights
from darkpy.ops.conv_problem import Convolution, ConvProblem

WIDEST_VECTOR = 16  # floats, in AVX-512


def applies(problem: ConvProblem, panel_width: int) -> bool:
    """The forward kernel takes channels by the vector. The gradients need whole panels."""
    conv = problem.conv
    window = conv.window
    channel_step = panel_width if problem.is_gradient else WIDEST_VECTOR
    fits = window.channels % channel_step == 0 and conv.filters % panel_width == 0
    return window.size == 3 and window.stride == 1 and window.padding <= 2 and conv.groups == 1 and fits


def forward(
    device: Device, x: Tensor, packed: Tensor, conv: Convolution, out: Tensor, epilogue: Epilogue, pool: bool
) -> None:
    device.launch(
        "conv_winograd",
        None,
        x=x,
        batch=x.shape[0],
        window=conv.window,
        packed=packed,
        filters=conv.filters,
        gain=epilogue.gain,
        shift=epilogue.shift,
        activation=epilogue.activation,
        pool=pool,
        other=epilogue.other,
        other_activation=epilogue.other_activation,
        y=out,
    )


def input_gradient(device: Device, dy: Tensor, weights: Tensor, conv: Convolution, out: Tensor) -> None:
    flipped = pack_flipped_weights(device, weights, conv)
    forward(device, dy, flipped, conv.transposed, out, NO_EPILOGUE, pool=False)


def weight_gradient(device: Device, x: Tensor, dy: Tensor, conv: Convolution, add_to: Tensor) -> None:
    device.launch(
        "conv_winograd_weight_gradient",
        None,
        x=x,
        dy=dy,
        batch=x.shape[0],
        window=conv.window,
        filters=conv.filters,
        dw=add_to,
    )
