"""Expand (1 x 1), depthwise (3 x 3) and project (1 x 1) as one CPU kernel, whose wide tensors stay in cache."""

from typing import NamedTuple

from darkpy.backends.device import Device, Tensor
from darkpy.ops.activation import Epilogue
from darkpy.ops.conv_problem import Algorithm, Convolution

ALGORITHMS = [Algorithm("direct"), Algorithm("depthwise"), Algorithm("direct")]  # whose packed weights it reads
MAX_CHANNELS = 256  # each line of the image reads all the weights again


class Stage(NamedTuple):
    conv: Convolution
    packed: Tensor
    epilogue: Epilogue  # with a leaky ReLU


def applies(expand: Convolution, depthwise: Convolution, project: Convolution) -> bool:
    window = depthwise.window
    usual = depthwise.depthwise and window.size == 3 and window.padding == 1 and window.stride <= 2
    return usual and all(
        conv.pointwise and conv.groups == 1 and conv.window.channels <= MAX_CHANNELS for conv in (expand, project)
    )


def forward(device: Device, x: Tensor, expand: Stage, depthwise: Stage, project: Stage, out: Tensor) -> None:
    """The last epilogue may hold a residual."""
    device.launch(
        "conv_bottleneck",
        None,
        x=x,
        batch=x.shape[0],
        channels=expand.conv.window.channels,
        window=depthwise.conv.window,
        filters=project.conv.filters,
        expand=expand.packed,
        expand_gain=expand.epilogue.gain,
        expand_shift=expand.epilogue.shift,
        expand_activation=expand.epilogue.activation,
        depthwise=depthwise.packed,
        depthwise_gain=depthwise.epilogue.gain,
        depthwise_shift=depthwise.epilogue.shift,
        depthwise_activation=depthwise.epilogue.activation,
        project=project.packed,
        project_gain=project.epilogue.gain,
        project_shift=project.epilogue.shift,
        project_activation=project.epilogue.activation,
        other=project.epilogue.other,
        other_activation=project.epilogue.other_activation,
        y=out,
    )
