"""One update of Darknet's SGD or Adam: `subdivisions` passes whose gradients add up, then a change of weights."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from darkpy.architecture import Architecture
from darkpy.data.loader import Example
from darkpy.data.scales import size_at
from darkpy.errors import DarkpyError
from darkpy.formats.weights import Header
from darkpy.network import Network
from darkpy.plan import Gradients, TrainingPlan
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
        self.network, self.ops, self.seed, self.clip = network, network.ops, seed, clip
        self.recipe = network.architecture.recipe
        self.steps_done = 0
        self._grads: Gradients = {}
        self.plan = self._plan(network.architecture)
        self._scalars = self.ops.empty((3,))  # what changes from step to step: the rate, and Adam's two corrections
        # For each array that learns, where gradients add up and then, for Adam, its two running means.
        # SGD leaves its momentum in the first.
        self.state = [
            (
                network.layers[index],
                name,
                [total, *(self.ops.zeros(total.shape) for _ in range(2 * bool(self.recipe.adam)))],
            )
            for index, arrays in self._grads.items()
            for name, total in arrays.items()
        ]

    def _plan(self, architecture: Architecture) -> TrainingPlan:
        plan = TrainingPlan(architecture, self.ops, self.recipe.mini_batch)
        plan.plan_backward(self._grads)
        plan.training.clip = self.clip
        return plan

    def step_on(self, examples: Iterator[Example]) -> StepResult:
        architecture = self.network.architecture
        size = size_at(architecture, self.seed, self.steps_done)
        if size != self.plan.architecture.input_shape:
            del self.plan  # before its successor takes as much memory
            self.plan = self._plan(architecture.resized(size.width, size.height))

        def fill(plan: TrainingPlan) -> None:
            taken = [next(examples) for _ in range(plan.batch)]
            for i, example in enumerate(taken):
                self.ops.compose(example.pieces, plan.input[i])
            self.ops.write(np.stack([example.truth for example in taken]), plan.training.truth)

        return self.step(fill)

    def step(self, fill: Callable[[TrainingPlan], None]) -> StepResult:
        """`fill` gives the plan its input and truth before each pass. Only the loss comes back from the device."""
        ops, plan, recipe, network = self.ops, self.plan, self.recipe, self.network
        step, seen = self.steps_done + 1, self.steps_done * recipe.batch
        rate, (beta1, beta2, _) = learning_rate(recipe.schedule, step, self.seed), recipe.adam or (0, 0, 0)
        with network.lock:
            ops.write(np.array([rate, 1 - beta1**step, 1 - beta2**step], np.float32), self._scalars)
            for loss in plan.losses:
                ops.fill(0, loss)
            for first in range(seen, seen + recipe.batch, plan.batch):
                ops.write(np.array([self.seed, first], np.int64), plan.training.clock)
                fill(plan)
                plan.forward(network.watchers)
                plan.backward(network.watchers)
            self.update()
            # Training divides by sqrt(v + 1e-5), so from here on the weights are of the modern era.
            network.use_divisor(old=False)
            network.header, network.loaded_layers = Header(seen=seen + recipe.batch), len(network.layers)
            self.steps_done, terms = step, plan.loss_terms() / recipe.batch
        if not np.isfinite(terms).all():
            raise Diverged(f"the loss became {terms.sum()} in step {step}, at a rate of {rate:g}. {self._first_bad()}")
        return StepResult(step, rate, dict(zip(network.architecture.heads[-1].loss_terms, terms.tolist(), strict=True)))

    def update(self) -> None:
        ops, recipe = self.ops, self.recipe
        for layer, name, state in self.state:
            weights, decay = layer.params.tensors[name], recipe.decay * layer.params.specs[name].decays
            if recipe.adam:  # Darknet's Adam decays biases and scales too
                ops.adam_update(
                    weights, state, self._scalars, layer.rate_scale, recipe.adam, recipe.decay, recipe.batch
                )
            else:
                ops.sgd_update(weights, state[0], self._scalars, layer.rate_scale, recipe.momentum, decay, recipe.batch)
        for layer in self.network.layers:
            layer.params.changed()

    def _first_bad(self) -> str:
        """The last pass's outputs are still there to look at. Past 1e18, a square is infinite."""
        bad = (step.layer for step in self.plan.steps if not (abs(self.ops.download(step.buffers.y)) < 1e18).all())
        layer = next(bad, self.network.layers[-1])
        return f"The first layer to go bad is {layer.title.removeprefix('layer ')}."
