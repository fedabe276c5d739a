"""Convolution and matmul with 16-bit integer products, for inference on the CPU: --precision int16.

Only the GEMM's operands are integers, scaled by the values at hand (kernels/cpu/int16.h). Tensors stay float32.
"""

from darkpy.backends.cpu import CpuDevice
from darkpy.backends.device import Device, Tensor, divide_up
from darkpy.ops.activation import Epilogue
from darkpy.ops.conv_problem import Convolution, ConvProblem

# With fewer channels or filters, scaling the input costs more than the faster products save.
MIN_CHANNELS = 32
MIN_WEIGHTS_PER_TAP = 2048
MIN_POINTWISE_WIDTH = 64
# Winograd's filters are four times the size. With fewer output pixels, reading them takes longer than it saves.
MIN_WINOGRAD_PIXELS = 100


def pays(conv: Convolution) -> bool:
    channels = conv.window.channels // conv.groups
    if conv.linear:  # it is bound by reading its weights, which are half the size
        return channels >= MIN_CHANNELS
    if conv.pointwise and min(channels, conv.filters) < MIN_POINTWISE_WIDTH:
        return False
    return conv.groups == 1 and channels >= MIN_CHANNELS and channels * conv.filters >= MIN_WEIGHTS_PER_TAP


def winograd_pays(problem: ConvProblem) -> bool:
    return problem.pixels >= MIN_WINOGRAD_PIXELS


def pack_direct(device: Device, weights: Tensor, conv: Convolution, reuse: Tensor | None) -> Tensor:
    groups, filters, k = weights.shape
    taps = conv.window.size**2
    packed = _empty_panels(device, groups * taps, filters, channels=k // taps) if reuse is None else reuse
    device.launch(
        "pack_filters_int16",
        None,
        weights=weights,
        groups=groups,
        filters=filters,
        taps=taps,
        channels=k // taps,
        packed=packed,
    )
    return packed


def pack_winograd(device: Device, weights: Tensor, conv: Convolution, reuse: Tensor | None) -> Tensor:
    channels = conv.window.channels
    packed = _empty_panels(device, 36, conv.filters, channels) if reuse is None else reuse
    device.launch(
        "pack_winograd_filters_int16", None, weights=weights, filters=conv.filters, channels=channels, packed=packed
    )
    return packed


def _empty_panels(device: Device, matrices: int, filters: int, channels: int) -> Tensor:
    """Each filter has, in 4 bytes each, a step for every slab and a pair of integers for every two channels."""
    assert isinstance(device, CpuDevice)
    padded_filters = divide_up(filters, device.panel_width) * device.panel_width
    slabs = divide_up(channels, device.int16_slab)
    return device.empty((matrices * padded_filters * (slabs + divide_up(channels, 2)),))


def forward_direct(
    device: Device, x: Tensor, packed: Tensor, conv: Convolution, out: Tensor, epilogue: Epilogue, pool: bool
) -> None:
    assert isinstance(device, CpuDevice)
    device.launch(
        "conv_direct_int16",
        None,
        x=x,
        batch=x.shape[0],
        window=conv.window,
        packed=packed,
        filters=conv.filters,
        groups=conv.groups,
        gain=epilogue.gain,
        shift=epilogue.shift,
        activation=epilogue.activation,
        pool=pool,
        other=epilogue.other,
        other_activation=epilogue.other_activation,
        vnni=device.vnni,
        y=out,
    )


def forward_winograd(
    device: Device, x: Tensor, packed: Tensor, conv: Convolution, out: Tensor, epilogue: Epilogue, pool: bool
) -> None:
    assert isinstance(device, CpuDevice)
    device.launch(
        "conv_winograd_int16",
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
        vnni=device.vnni,
        y=out,
    )
