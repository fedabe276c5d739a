"""One update of Darknet's SGD: `subdivisions` passes whose gradients add up, then a change of weights."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from darkpy.backends.base import Tensor
from darkpy.data.loader import Example
from darkpy.errors import DarkpyError
from darkpy.formats.weights import Header
from darkpy.layers.base import Layer
from darkpy.network import Network
from darkpy.plan import TrainingPlan
from darkpy.training.schedule import learning_rate


class Diverged(DarkpyError):
    """A value became NaN or infinite."""


class StepResult(NamedTuple):
    step: int
    rate: float
    terms: dict[str, float]  # of the loss, per image

    @property
    def loss(self) -> float:
        return sum(self.terms.values())


class Trainer:
    def __init__(self, network: Network, seed: int = 0, clip: bool = True) -> None:
        self.network, self.ops, self.seed = network, network.ops, seed
        self.recipe = network.architecture.recipe
        self.plan = TrainingPlan(network.architecture, self.ops, self.recipe.mini_batch)
        self.plan.training.clip = clip
        self.steps_done = 0
        self._rate = self.ops.empty((1,))

    def velocities(self) -> Iterator[tuple[Layer, str, Tensor]]:
        """Between updates each holds an array's momentum. A backward pass adds the gradient to it."""
        for layer, buffers in self.plan.backward_steps:
            for name, velocity in buffers.grads.items():
                yield layer, name, velocity

    def step_on(self, examples: Iterator[Example]) -> StepResult:
        def fill(plan: TrainingPlan) -> None:
            taken = [next(examples) for _ in range(plan.batch)]
            for i, example in enumerate(taken):
                self.ops.sample_image(example.pixels, example.view, plan.input[i])
            self.ops.write(np.stack([example.truth for example in taken]), plan.training.truth)

        return self.step(fill)

    def step(self, fill: Callable[[TrainingPlan], None]) -> StepResult:
        """`fill` gives the plan its input and truth before each pass. Only the loss comes back from the device."""
        ops, plan, recipe, head = self.ops, self.plan, self.recipe, self.network.architecture.head
        assert head is not None
        step, seen = self.steps_done + 1, self.steps_done * recipe.batch
        rate = learning_rate(recipe.schedule, step, self.seed)
        with self.network.lock:
            ops.write(np.array([rate], np.float32), self._rate)
            ops.fill(0, plan.training.loss)
            for first in range(seen, seen + recipe.batch, plan.batch):
                ops.write(np.array([self.seed, first], np.int64), plan.training.clock)
                fill(plan)
                plan.forward()
                plan.backward()
            self.update()
            # Training divides by sqrt(v + 1e-5), so from here on the weights are of the modern era.
            self.network.use_divisor(old=False)
            self.network.header, self.steps_done = Header(seen=seen + recipe.batch), step
            terms = ops.download(plan.training.loss).sum(axis=0, dtype=np.float64) / recipe.batch
        if not np.isfinite(terms).all():
            raise Diverged(f"the loss became {terms.sum()} in step {step}, at a rate of {rate:g}. {self._first_bad()}")
        return StepResult(step, rate, dict(zip(head.loss_terms, terms.tolist(), strict=True)))

    def update(self) -> None:
        recipe = self.recipe
        for layer, name, velocity in self.velocities():
            decay = recipe.decay if layer.params.specs[name].decays else 0
            weights = layer.params.tensors[name]
            self.ops.sgd_update(weights, velocity, self._rate, layer.rate_scale, recipe.momentum, decay, recipe.batch)
        for layer in self.network.layers:
            layer.params.changed()

    def _first_bad(self) -> str:
        """The last pass's outputs are still there to look at. Past 1e18, a square is infinite."""
        bad = (layer for layer, buffers in self.plan.steps if not (abs(self.ops.download(buffers.y)) < 1e18).all())
        layer = next(bad, self.network.layers[-1])
        return f"The first layer to go bad is {layer.index}, [{layer.section.kind}] at {layer.section.where()}."
