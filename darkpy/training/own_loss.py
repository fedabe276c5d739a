"""A loss that the user computes on the host, in place of the heads' own."""

from collections.abc import Callable, Sequence
from typing import SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from darkpy.backends.device import Floats
from darkpy.errors import DarkpyError
from darkpy.graph.plan import TrainingPlan
from darkpy.graph.steps import Event, Step
from darkpy.layers import Cost, Detection
from darkpy.layers.anchored import AnchoredHead
from darkpy.layers.base import Layer
from darkpy.layers.softmax import Softmax
from darkpy.ops.elementwise import scale
from darkpy.runtime.finite import is_finite

# From the outputs, as `forward` gives them, to the loss per image and its gradient by each output.
LossFunction = Callable[[tuple[Floats, ...]], tuple[SupportsFloat, Sequence[ArrayLike] | ArrayLike]]


class OwnLoss:
    """Watches one pass. It calls the function after the forward pass, and replaces each head's gradient."""

    def __init__(self, function: LossFunction, shapes: list[tuple[int, ...]]) -> None:
        """`shapes` are those of the outputs as the function sees them."""
        self._function = function
        self._shapes = shapes
        self._head_gradients: dict[Step, Floats] = {}
        self.value = 0.0

    def watch(self, plan: TrainingPlan, event: Event, step: Step) -> None:
        if event == "before backward" and step is plan.backward_steps[0]:
            self._evaluate(plan)
        if event == "backward" and step in self._head_gradients:
            dx = step.buffers.dx
            assert dx is not None
            plan.device.write(self._head_gradients[step], dx)
            if plan.training.scaling is not None:
                scale(plan.device, dx, plan.training.scaling)

    def _evaluate(self, plan: TrainingPlan) -> None:
        ys = [plan.device.download(y) for y in plan.outputs]  # NHWC
        outputs = [y.transpose(0, 3, 1, 2).copy().reshape(shape) for y, shape in zip(ys, self._shapes, strict=True)]
        self.value, gradients = self._checked(self._function(tuple(outputs)))
        for place, y, gradient in zip(plan.graph.output_places, ys, gradients, strict=True):
            step = plan.steps[place]
            batch, height, width, channels = y.shape
            # The optimiser takes sums over the batch.
            dy = np.ascontiguousarray(batch * gradient.reshape(batch, channels, height, width).transpose(0, 2, 3, 1))
            # A [cost] passes on its input. If that is a softmax, whose backward pass has no Jacobian, it is due here.
            is_cost = isinstance(step.layer, Cost)
            _through_head(plan.architecture.layers[step.layer.index - 1] if is_cost else step.layer, y, dy)
            self._head_gradients[step] = dy

    def _checked(self, answer: tuple[SupportsFloat, Sequence[ArrayLike] | ArrayLike]) -> tuple[float, list[Floats]]:
        try:
            value, given = answer
            number = float(value)
            gradients = [np.asarray(one, np.float32) for one in (given if isinstance(given, list | tuple) else [given])]
        except (TypeError, ValueError):
            raise DarkpyError("loss must return a number and a gradient for each output") from None
        shapes = [gradient.shape for gradient in gradients]
        if shapes != self._shapes:
            raise DarkpyError(f"loss must return gradients of the outputs' shapes, {self._shapes}, not {shapes}")
        if not (np.isfinite(number) and all(map(is_finite, gradients))):
            raise DarkpyError("loss returned NaN or infinity, so the step was not taken")
        return number, gradients


def _through_softmax(p: Floats, dy: Floats) -> None:
    dy -= (p * dy).sum(axis=-1, keepdims=True)
    dy *= p


def _through_head(head: Layer, y: Floats, dy: Floats) -> None:
    """Turns the gradient of a head's output into that of its input, in place. Its own backward pass needs a truth."""
    batch = len(y)
    if isinstance(head, Softmax):
        _through_softmax(y.reshape(batch, head.groups, -1), dy.reshape(batch, head.groups, -1))
        dy /= head.temperature
    elif isinstance(head, Detection) and head.softmax:
        cells = head.grid.side**2
        y, dy = (array[..., : cells * head.classes].reshape(batch, cells, -1) for array in (y, dy))
        _through_softmax(y, dy)
    elif isinstance(head, AnchoredHead):
        _through_anchored(head, y.reshape(-1, 5 + head.classes), dy.reshape(-1, 5 + head.classes))


def _through_anchored(head: AnchoredHead, y: Floats, dy: Floats) -> None:
    """A row is x, y, width, height, objectness and the classes. See anchored_forward."""
    options = head.options
    dy[:, :2] *= options.scale_xy
    if options.new_coords:
        return
    centres = (y[:, :2] + (options.scale_xy - 1) / 2) / options.scale_xy
    dy[:, :2] *= centres * (1 - centres)
    logistic = slice(4, 5 if options.softmax else None)
    dy[:, logistic] *= y[:, logistic] * (1 - y[:, logistic])
    if options.softmax:
        _through_softmax(y[:, 5:], dy[:, 5:])
