"""Convolution, and its two gradients, by whichever algorithm was selected (conv_selector.py).

Read conv_im2col.py first: it is the plain version, im2col + GEMM. The others are faster for some shapes.

    conv_im2col.py         every shape, on both devices
    conv_depthwise.py      one filter for each channel, on both devices
    conv_direct.py         the CPU's usual one: the same GEMM, without the column buffer
    conv_winograd.py       3 x 3 at stride 1, on the CPU
    conv_int16.py          those two with integer products, for --precision int16
    conv_bottleneck.py     1 x 1, depthwise and 1 x 1 as one kernel, on the CPU
    conv_winograd_gemm.py  Winograd on a GPU, with cuBLAS for its GEMMs
    conv_implicit_gemm.py  a GPU's usual one, on tensor cores or in strict fp32
    gemv.py                one pixel of a few images, on a GPU
"""

from darkpy.backends.device import Device, Tensor
from darkpy.ops import (
    conv_depthwise,
    conv_direct,
    conv_im2col,
    conv_implicit_gemm,
    conv_int16,
    conv_winograd,
    conv_winograd_gemm,
)
from darkpy.ops.activation import NO_EPILOGUE, Epilogue
from darkpy.ops.batchnorm import BatchStatistics, batch_statistics
from darkpy.ops.conv_problem import Algorithm, Convolution
from darkpy.ops.gemv import gemv

ADD_RESIDUALS = ("direct", "winograd", "int16 direct", "int16 winograd")  # to an ungrouped convolution's result


def conv_forward(
    device: Device,
    algorithm: Algorithm,
    x: Tensor,
    weights: Tensor,
    conv: Convolution,
    out: Tensor,
    epilogue: Epilogue | None = None,
    pool: bool = False,
) -> None:
    """`weights` come from `pack_weights`. `pool` adds 2 x 2 max-pooling to the epilogue of an ungrouped convolution."""
    fused = epilogue or NO_EPILOGUE
    assert fused.other is None or algorithm.name in ADD_RESIDUALS
    match algorithm.name:
        case "im2col":
            conv_im2col.forward(device, x, weights, conv, out, epilogue, pool)
        case "depthwise":
            conv_depthwise.forward(device, x, weights, conv, out, fused)
        case "direct":
            conv_direct.forward(device, x, weights, conv, out, fused, pool)
        case "narrow groups":
            conv_direct.forward_narrow_groups(device, x, weights, conv, out, fused)
        case "winograd":
            conv_winograd.forward(device, x, weights, conv, out, fused, pool)
        case "winograd GEMM":
            conv_winograd_gemm.forward(device, x, weights, conv, out, fused, pool)
        case "implicit GEMM":
            conv_implicit_gemm.forward(device, algorithm, x, weights, conv, out, fused, pool)
        case "int16 direct":
            conv_int16.forward_direct(device, x, weights, conv, out, fused, pool)
        case "int16 winograd":
            conv_int16.forward_winograd(device, x, weights, conv, out, fused, pool)
        case "GEMV":
            gemv(device, x, weights, fused, out)


def conv_forward_with_statistics(
    device: Device,
    algorithm: Algorithm,
    x: Tensor,
    weights: Tensor,
    conv: Convolution,
    out: Tensor,
    statistics: BatchStatistics,
) -> None:
    """The bare result, and batch norm's statistics of it. The implicit GEMM takes them without reading it again."""
    if algorithm.name == "implicit GEMM" and algorithm.split_k == 1:
        conv_implicit_gemm.forward(device, algorithm, x, weights, conv, out, statistics=statistics)
    else:
        conv_forward(device, algorithm, x, weights, conv, out)
        batch_statistics(device, out, statistics)


def conv_input_gradient(
    device: Device, algorithm: Algorithm, dy: Tensor, weights: Tensor, conv: Convolution, out: Tensor
) -> None:
    """`weights` are not packed."""
    match algorithm.name:
        case "im2col":
            conv_im2col.input_gradient(device, dy, weights, conv, out)
        case "depthwise":
            conv_depthwise.input_gradient(device, dy, weights, conv, out)
        case "direct":
            conv_direct.input_gradient(device, dy, weights, conv, out)
        case "winograd":
            conv_winograd.input_gradient(device, dy, weights, conv, out)
        case "winograd GEMM":
            conv_winograd_gemm.input_gradient(device, dy, weights, conv, out)
        case "implicit GEMM":
            conv_implicit_gemm.input_gradient(device, algorithm, dy, weights, conv, out)
        case _:
            raise ValueError(f"{algorithm} has no input gradient")


def conv_weight_gradient(
    device: Device, algorithm: Algorithm, x: Tensor, dy: Tensor, conv: Convolution, add_to: Tensor
) -> None:
    match algorithm.name:
        case "im2col":
            conv_im2col.weight_gradient(device, x, dy, conv, add_to)
        case "depthwise":
            conv_depthwise.weight_gradient(device, x, dy, conv, add_to)
        case "direct":
            conv_direct.weight_gradient(device, x, dy, conv, add_to)
        case "winograd":
            conv_winograd.weight_gradient(device, x, dy, conv, add_to)
        case "winograd GEMM":
            conv_winograd_gemm.weight_gradient(device, x, dy, conv, add_to)
        case "implicit GEMM":
            conv_implicit_gemm.weight_gradient(device, algorithm, x, dy, conv, add_to)
        case _:
            raise ValueError(f"{algorithm} has no weight gradient")


def pack_weights(
    device: Device, algorithm: Algorithm, weights: Tensor, conv: Convolution, reuse: Tensor | None = None
) -> Tensor:
    """The weights in the order that an algorithm's forward pass reads. `reuse` is an earlier result, to overwrite."""
    match algorithm.name:
        case "depthwise":
            return conv_depthwise.pack_weights(device, weights, conv, reuse)
        case "direct" | "winograd":
            return conv_direct.pack_weights(device, weights, reuse)
        case "narrow groups":
            return conv_direct.pack_narrow_groups(device, weights, conv, reuse)
        case "int16 direct":
            return conv_int16.pack_direct(device, weights, conv, reuse)
        case "int16 winograd":
            return conv_int16.pack_winograd(device, weights, conv, reuse)
        case _:
            return weights
