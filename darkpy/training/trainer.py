"""One training step: `subdivisions` passes whose gradients accumulate, then the optimiser's update."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.backends.device import Device, Tensor
from darkpy.backends.replay import Replay
from darkpy.data.loader import Example
from darkpy.data.scales import size_at
from darkpy.distributed.gradient_sync import GradientSync, buckets
from darkpy.distributed.ranks import ALONE, Ranks
from darkpy.errors import DarkpyError
from darkpy.formats.weights import Header
from darkpy.graph.architecture import Architecture
from darkpy.graph.plan import Gradients, TrainingPlan
from darkpy.graph.steps import Step, Watcher, run_backward, run_forward
from darkpy.layers.base import Shape
from darkpy.ops.resize import sample_images
from darkpy.runtime.network import Network
from darkpy.training.ema import WeightAverage
from darkpy.training.optimizer import Optimizer
from darkpy.training.own_loss import OwnLoss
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

    @property
    def loss_terms(self) -> dict[str, float]:
        """By the name that a trace has for them."""
        return self.terms


class Stage(NamedTuple):
    """A part of a pass, and the gradients that are complete after it."""

    run: Callable[[Sequence[Watcher]], None]
    replay: Replay
    gradients: list[Tensor]
    completes_loss: bool


def _run_stage(device: Device, forward: list[Step], backward: list[Step], watchers: Sequence[Watcher]) -> None:
    run_forward(forward, device, watchers)
    run_backward(backward, device, watchers)


class Trainer:
    """From its third step on, a step on one GPU is CUDA graphs: two for each pass and one for the update.

    The host never waits for the end of a step. The loss is ready once the heads' backward passes have run, and the
    rest of the backward pass hides the host's work for the next step.
    """

    def __init__(
        self,
        network: Network,
        seed: int = 0,
        clip: bool = True,
        ranks: Ranks = ALONE,
        architecture: Architecture | None = None,
        mini_batches: int = 1,
    ) -> None:
        """`architecture` is the network's own, or a copy of it with another training configuration.

        `mini_batches` of the subdivisions run as one pass, with the results of separate passes.
        """
        self.network = network
        self.device = network.backend
        self.architecture = architecture or network.architecture
        self.config = self.architecture.config
        self.seed = seed
        self.clip = clip
        self.ranks = ranks
        self.mini_batches = mini_batches
        self.steps_done = 0
        self._grads: Gradients = {}
        self._make_plan(self.architecture)
        optimizer = Optimizer(network, self.config, self._grads, ranks.leads)
        self.optimizer = optimizer
        self._update = Replay(self.device, self.optimizer.update, version=lambda: optimizer.last_frozen)
        self.average = WeightAverage(self.device, self.config, [(layer, name) for layer, name, _ in optimizer.state])
        self._weights_version = self.architecture.weights_version
        self._sync = None
        if ranks.size > 1:
            rolling_weight = self.plan.training.rolling_weight
            self._sync = GradientSync(self.device, ranks, network.layers, self.config.subdivisions, rolling_weight)

    def _make_plan(self, architecture: Architecture) -> None:
        fuse = not self.network.watchers
        mini_batches = self.mini_batches if fuse else 1  # hooks see the cfg's passes
        batch = mini_batches * self.config.mini_batch
        plan = TrainingPlan(architecture, self.device, self.network.selector, batch, fuse)
        plan.training.mini_batches = mini_batches
        plan.plan_backward(self._grads)
        self.plan = plan

        # The first stage ends with the last head, and on several ranks the others with a bucket of gradients.
        steps = plan.backward_steps
        end = 1 + max(index for index, step in enumerate(steps) if step.buffers.loss is not None)
        groups = [(steps[:end], [gradient for step in steps[:end] for gradient in step.buffers.grads.values()])]
        groups += buckets(steps[end:]) if self.ranks.size > 1 else [(steps[end:], [])]
        self._stages: list[Stage] = []
        for index, (backward_steps, gradients) in enumerate(groups):
            forward_steps = plan.steps if index == 0 else []
            run = partial(_run_stage, self.device, forward_steps, backward_steps)
            self._stages.append(Stage(run, Replay(self.device, partial(run, ())), gradients, completes_loss=index == 0))

    def share(self, steps_done: int) -> range:
        """The numbers of this rank's examples in the next step."""
        count = self.config.batch // self.ranks.size
        first = steps_done * self.config.batch + self.ranks.rank * count
        return range(first, first + count)

    def _require_plan(self, size: Shape) -> None:
        """random= changes the size, and a hook needs every layer's output."""
        wants_fusion = not self.network.watchers
        batch_changed = self.plan.batch != self.plan.training.mini_batches * self.config.mini_batch
        if size != self.plan.architecture.input_shape or wants_fusion != self.plan.fused or batch_changed:
            del self.plan, self._stages  # before their successors take as much memory
            self.device.release_cached_memory()
            whole = self.architecture
            with self.network.selector.paused():
                self._make_plan(whole if size == whole.input_shape else whole.resized(size.width, size.height))

    def set_batch(self, batch: int) -> None:
        """For the steps to come, each of one pass."""
        self.config = replace(self.config, batch=batch, subdivisions=1)
        self.architecture.config = self.config
        self.optimizer.set_config(self.config)
        self._update.forget()

    def step_on(self, examples: Iterator[Example]) -> StepResult:
        def fill(plan: TrainingPlan) -> None:
            taken = [next(examples) for _ in range(plan.batch)]
            sample_images(self.device, [example.pieces for example in taken], plan.input)
            self.device.write(np.stack([example.truth for example in taken]), plan.training.truth)

        return self.step(fill, size_at(self.architecture, self.seed, self.steps_done))

    def step(
        self,
        fill: Callable[[TrainingPlan], None],
        size: Shape | None = None,
        *,
        rate: float | None = None,
        own_loss: OwnLoss | None = None,
    ) -> StepResult:
        """`fill` gives the plan its input and truth before each pass. Only the loss comes back from the device.

        `rate` replaces the schedule's, and `own_loss` the heads' loss in a step of one pass.
        """
        config = self.config
        network = self.network
        step = self.steps_done + 1
        if rate is None:
            rate = learning_rate(config.schedule, step, self.seed)
        with network.lock:
            self._require_plan(size or self.plan.architecture.input_shape)
            plan = self.plan
            plan.training.clip = self.clip
            plan.training.scaling = self.optimizer.scaling
            # If someone else changed the weights, the next pass packs them, which a replay would skip.
            if self._weights_version != self.architecture.weights_version:
                for stage in self._stages:
                    stage.replay.forget()
            self.optimizer.set_rate(rate, step)
            self.optimizer.last_frozen = self.architecture.last_frozen(step)
            watchers = list(network.watchers)
            if own_loss:
                watchers.insert(0, partial(own_loss.watch, plan))
            try:
                loss_terms = self._passes(fill, watchers)
                self._update()
            finally:  # a pass that the user's code ends has still moved the rolling statistics
                self.optimizer.mark_changed()
            # Training divides by sqrt(v + 1e-5), so from here on the weights are of the modern era.
            network.use_divisor(old=False)
            network.header = Header(seen=step * config.batch)
            network.loaded_layers = len(network.layers)
            self.steps_done = step
            self._weights_version = self.architecture.weights_version
            self.average.after_step(step)
            terms = loss_terms()
        if own_loss:
            return StepResult(step, rate, {"own": own_loss.value})
        terms = np.sum(self.ranks.gather(terms), axis=0) / config.batch
        if not np.isfinite(terms).all():
            raise Diverged(f"the loss became {terms.sum()} in step {step}, at a rate of {rate:g}. {self._first_bad()}")
        return StepResult(step, rate, dict(zip(self.architecture.heads[-1].loss_terms, terms.tolist(), strict=True)))

    def _passes(
        self, fill: Callable[[TrainingPlan], None], watchers: Sequence[Watcher]
    ) -> Callable[[], NDArray[np.float64]]:
        """Launches them all, and gives the function that waits for the loss."""
        device = self.device
        plan = self.plan
        sync = self._sync
        for loss in plan.losses:
            device.fill(0, loss)
        if sync:
            sync.before_passes()
        starts = self.share(self.steps_done)[:: plan.batch]
        for first in starts:
            device.write(np.array([self.seed, first], np.int64), plan.training.clock)
            fill(plan)
            for stage in self._stages:
                if watchers or not plan.recordable:
                    stage.run(watchers)
                else:
                    stage.replay()
                if stage.completes_loss and first == starts[-1]:
                    loss_terms = plan.loss_terms_later()
                if sync and first == starts[-1]:
                    sync.all_reduce.start(stage.gradients)
        if sync:
            sync.after_passes()
        return loss_terms

    def _first_bad(self) -> str:
        """The last pass's outputs are still there to look at. Past 1e18, a square is infinite."""
        bad = (step.layer for step in self.plan.steps if not (abs(self.device.download(step.buffers.y)) < 1e18).all())
        layer = next(bad, self.network.layers[-1])
        return f"The first layer to go bad is {layer.title.removeprefix('layer ')}."
