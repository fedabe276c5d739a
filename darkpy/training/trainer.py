"""One update of Darknet's SGD or Adam: `subdivisions` passes whose gradients add up, then a change of weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from darkpy.architecture import Architecture
from darkpy.backends.base import Replay
from darkpy.data.loader import Example
from darkpy.data.scales import size_at
from darkpy.errors import DarkpyError
from darkpy.formats.weights import Header
from darkpy.layers.base import Shape
from darkpy.layers.params import Params
from darkpy.network import Network
from darkpy.plan import Gradients, TrainingPlan, Watcher
from darkpy.training.schedule import learning_rate
from darkpy.training.update import Update


class Diverged(DarkpyError):
    """A value became NaN or infinite."""


class StepResult(NamedTuple):
    step: int
    rate: float
    terms: dict[str, float]  # of the loss, per image

    @property
    def loss(self) -> float:
        return sum(self.terms.values())


def _both_ways(plan: TrainingPlan, watchers: Sequence[Watcher]) -> None:
    plan.forward(watchers)
    plan.backward(watchers)


class Trainer:
    """From its third step on, a step on a GPU is one graph for each pass and one for the update."""

    def __init__(self, network: Network, seed: int = 0, clip: bool = True) -> None:
        self.network, self.ops, self.seed, self.clip = network, network.ops, seed, clip
        self.recipe = network.architecture.recipe
        self.steps_done = 0
        self._grads: Gradients = {}
        self._make_plan(network.architecture)
        self.update = Update(self.ops, network.layers, self.recipe, self._grads)
        self._update, self._edits = Replay(self.ops, self.update), Params.edits

    def _make_plan(self, architecture: Architecture) -> None:
        plan = self.plan = TrainingPlan(architecture, self.ops, self.recipe.mini_batch, not self.network.watchers)
        plan.plan_backward(self._grads)
        self._pass = Replay(self.ops, partial(_both_ways, plan, ()))

    def _require_plan(self, size: Shape) -> None:
        """random= changes the size, and a hook needs every layer's output."""
        if (size, not self.network.watchers) != (self.plan.architecture.input_shape, self.plan.fused):
            del self.plan, self._pass  # before their successors take as much memory
            whole = self.network.architecture
            self._make_plan(whole if size == whole.input_shape else whole.resized(size.width, size.height))

    def step_on(self, examples: Iterator[Example]) -> StepResult:
        def fill(plan: TrainingPlan) -> None:
            taken = [next(examples) for _ in range(plan.batch)]
            self.ops.compose([example.pieces for example in taken], plan.input)
            self.ops.write(np.stack([example.truth for example in taken]), plan.training.truth)

        return self.step(fill, size_at(self.network.architecture, self.seed, self.steps_done))

    def step(self, fill: Callable[[TrainingPlan], None], size: Shape | None = None) -> StepResult:
        """`fill` gives the plan its input and truth before each pass. Only the loss comes back from the device."""
        ops, recipe, network = self.ops, self.recipe, self.network
        step, seen = self.steps_done + 1, self.steps_done * recipe.batch
        rate = learning_rate(recipe.schedule, step, self.seed)
        with network.lock:
            self._require_plan(size or self.plan.architecture.input_shape)
            plan = self.plan
            plan.training.clip, plan.training.scaling = self.clip, self.update.scaling
            if self._edits != Params.edits:  # by someone else, so the next pass has weights to pack
                self._pass.forget()
            self.update.set_rate(rate, step)
            for loss in plan.losses:
                ops.fill(0, loss)
            for first in range(seen, seen + recipe.batch, plan.batch):
                ops.write(np.array([self.seed, first], np.int64), plan.training.clock)
                fill(plan)
                if network.watchers or not plan.recordable:
                    _both_ways(plan, network.watchers)
                else:
                    self._pass()
            self._update()
            self.update.mark_changed()
            # Training divides by sqrt(v + 1e-5), so from here on the weights are of the modern era.
            network.use_divisor(old=False)
            network.header, network.loaded_layers = Header(seen=seen + recipe.batch), len(network.layers)
            self.steps_done, self._edits, terms = step, Params.edits, plan.loss_terms() / recipe.batch
        if not np.isfinite(terms).all():
            raise Diverged(f"the loss became {terms.sum()} in step {step}, at a rate of {rate:g}. {self._first_bad()}")
        return StepResult(step, rate, dict(zip(network.architecture.heads[-1].loss_terms, terms.tolist(), strict=True)))

    def _first_bad(self) -> str:
        """The last pass's outputs are still there to look at. Past 1e18, a square is infinite."""
        bad = (step.layer for step in self.plan.steps if not (abs(self.ops.download(step.buffers.y)) < 1e18).all())
        layer = next(bad, self.network.layers[-1])
        return f"The first layer to go bad is {layer.title.removeprefix('layer ')}."
