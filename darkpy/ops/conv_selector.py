"""Which algorithm computes a convolution. A GPU's selector is the autotuner (autotuner.py)."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from darkpy.backends.cpu import CpuDevice
from darkpy.backends.precision import Precision
from darkpy.ops import conv_direct, conv_int16, conv_winograd
from darkpy.ops.conv_problem import IM2COL, Algorithm, ConvProblem


class ConvSelector:
    """Always the plain algorithm, im2col + GEMM. This is --conv im2col."""

    chains_layers = False  # whether neighbouring layers may run as one kernel (graph/chains.py)

    def select(self, problem: ConvProblem) -> Algorithm:
        return IM2COL

    def tune(self, problems: Sequence[ConvProblem]) -> None:
        """Is told of problems before they are first computed."""

    def paused(self) -> AbstractContextManager[None]:
        """Within the `with`, `tune` runs no trials."""
        return nullcontext()


class CpuSelector(ConvSelector):
    """Chooses by shape alone, never by timing, so that runs repeat bit for bit."""

    chains_layers = True

    def __init__(self, device: CpuDevice) -> None:
        self._panel_width = device.panel_width
        self._int16 = device.precision == Precision.INT16

    def select(self, problem: ConvProblem) -> Algorithm:
        conv = problem.conv
        if not conv.window.regular:
            return IM2COL
        suits_winograd = conv_winograd.applies(problem, self._panel_width)
        if self._int16 and conv_int16.pays(conv) and not problem.is_gradient:
            by_winograd = suits_winograd and conv_int16.winograd_pays(problem)
            return Algorithm("int16 winograd" if by_winograd else "int16 direct")
        if conv.linear:
            return IM2COL
        if conv.depthwise:
            return Algorithm("depthwise")
        if suits_winograd:
            return Algorithm("winograd")
        if problem.role == "input gradient":
            return Algorithm("direct") if conv_direct.has_input_gradient(conv) else IM2COL
        if problem.role == "weight gradient":
            first_layer = conv.window.channels <= 4 and conv.groups == 1 and not conv.pointwise
            return Algorithm("direct") if first_layer else IM2COL
        if conv_direct.has_narrow_groups(conv, self._panel_width):
            return Algorithm("narrow groups")
        return Algorithm("direct")
