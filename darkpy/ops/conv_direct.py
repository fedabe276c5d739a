"""Direct convolution on the CPU: the GEMM of im2col, with its microkernel reading each window where it lies.

The weights are packed once into panels of `panel_width` filters, as a GEMM packs its B.
"""

from darkpy.backends.cpu import CpuDevice
from darkpy.backends.device import Device, Tensor, divide_up
from darkpy.ops.activation import NO_EPILOGUE, Epilogue
from darkpy.ops.conv_problem import Convolution


def _panels(device: Device, filters: int, k: int) -> tuple[int, int, int]:
    assert isinstance(device, CpuDevice)
    return divide_up(filters, device.panel_width), k, device.panel_width


def pack_weights(device: Device, weights: Tensor, reuse: Tensor | None) -> Tensor:
    groups, filters, k = weights.shape
    packed = device.empty((groups, *_panels(device, filters, k))) if reuse is None else reuse
    device.launch("pack_filters", None, weights=weights, groups=groups, filters=filters, k=k, packed=packed)
    return packed


def forward(
    device: Device, x: Tensor, packed: Tensor, conv: Convolution, out: Tensor, epilogue: Epilogue, pool: bool
) -> None:
    device.launch(
        "conv_direct",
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
        y=out,
    )


def pack_flipped_weights(device: Device, weights: Tensor, conv: Convolution) -> Tensor:
    """Those of `conv.transposed`, which gives the input's gradient at stride 1."""
    taps = conv.window.size**2
    channels = conv.window.channels
    flipped = device.workspace("flipped filters", _panels(device, filters=channels, k=taps * conv.filters))
    device.launch(
        "pack_flipped_filters",
        None,
        weights=weights,
        filters=conv.filters,
        taps=taps,
        channels=channels,
        packed=flipped,
    )
    return flipped


def has_input_gradient(conv: Convolution) -> bool:
    return conv.window.stride == 1 and conv.window.padding < conv.window.size and conv.groups == 1


def input_gradient(device: Device, dy: Tensor, weights: Tensor, conv: Convolution, out: Tensor) -> None:
    forward(device, dy, pack_flipped_weights(device, weights, conv), conv.transposed, out, NO_EPILOGUE, pool=False)


def weight_gradient(device: Device, x: Tensor, dy: Tensor, conv: Convolution, add_to: Tensor) -> None:
    """For a first layer, whose few channels would make im2col cost more than the GEMM."""
    device.launch(
        "conv_direct_weight_gradient",
        None,
        x=x,
        dy=dy,
        batch=x.shape[0],
        window=conv.window,
        filters=conv.filters,
        dw=add_to,
    )


# Groups of 4 or 8 channels, as in ResNeXt, would leave most of a panel empty. Their kernel is the depthwise one, in
# kernels/cpu/conv_depthwise.h, with several groups side by side in a vector.


def has_narrow_groups(conv: Convolution, panel_width: int) -> bool:
    group_width = conv.filters // conv.groups
    square = conv.groups > 1 and conv.window.channels == conv.filters
    return square and group_width in (4, 8) and 2 * group_width <= panel_width


def pack_narrow_groups(device: Device, weights: Tensor, conv: Convolution, reuse: Tensor | None) -> Tensor:
    _, group_width, k = weights.shape
    packed = device.empty(_panels(device, conv.filters, k)) if reuse is None else reuse
    device.launch(
        "pack_narrow_groups",
        packed.size,
        weights=weights,
        taps=conv.window.size**2,
        group_width=group_width,
        channels=conv.filters,
        packed=packed,
    )
    return packed


def forward_narrow_groups(
    device: Device, x: Tensor, packed: Tensor, conv: Convolution, out: Tensor, epilogue: Epilogue
) -> None:
    device.launch(
        "conv_narrow_groups",
        x.shape[0] * conv.window.out_height,
        x=x,
        packed=packed,
        window=conv.window,
        group_width=conv.filters // conv.groups,
        gain=epilogue.gain,
        shift=epilogue.shift,
        activation=epilogue.activation,
        y=out,
    )
