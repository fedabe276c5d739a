"""`darkpy.Trainer`: the step of `darkpy.train`, for a loop of the user's own."""

import copy
import math
from dataclasses import replace
from numbers import Real

import numpy as np

from darkpy.debug.inputs import Inputs, TraceInput
from darkpy.debug.truth import Truth
from darkpy.errors import DarkpyError
from darkpy.formats.weights import Header
from darkpy.graph import footprint
from darkpy.graph.plan import TrainingPlan
from darkpy.runtime.finite import is_finite
from darkpy.runtime.network import Network
from darkpy.training import checks, trainer
from darkpy.training.own_loss import LossFunction, OwnLoss
from darkpy.training.trainer import StepResult


class Trainer:
    """Trains a loaded network in place, with the optimiser and the schedule of its cfg.

    >>> trainer = darkpy.Trainer(net, learning_rate=0.001)
    >>> for x, truth in batches:
    ...     print(trainer.step(x, truth).loss)
    """

    def __init__(self, net: Network, *, learning_rate: float | None = None, seed: int = 0, clip: bool = True) -> None:
        """`learning_rate` replaces the cfg's schedule, and may be set again between steps."""
        if not isinstance(net, Network):
            raise DarkpyError(f"Trainer takes a network from darkpy.load, not {type(net).__name__}")
        if not (isinstance(seed, int | np.integer) and 0 <= seed < 2**63):
            raise DarkpyError(f"seed must be a whole number from 0 to 2^63 - 1, not {seed!r}")
        self.net = net
        self.learning_rate = learning_rate
        self._seed = seed
        self._clip = clip
        # A copy, since its batch becomes that of each step. An own loss needs a head to enter by.
        self._architecture = copy.copy(net.architecture) if net.architecture.heads else net.architecture.with_cost()
        checks.require_trainable(self._architecture)
        self._steps: trainer.Trainer | None = None  # the first step gives its batch size
        self._images_seen = 0

    def step(self, x: TraceInput, truth: Truth | None = None, *, loss: LossFunction | None = None) -> StepResult:
        """One pass over all of `x`, and one update. `x` and `truth` are as `trace` takes them.

        In place of a truth, `loss(outputs)` returns the mean loss per image, and its gradient by each output.
        """
        net = self.net
        if (truth is None) == (loss is None):
            raise DarkpyError("step takes either a truth or loss=, a function of the outputs")
        if loss is not None and not callable(loss):
            raise DarkpyError(f"loss must be a function of the outputs, not {type(loss).__name__}")
        self._check_rate()
        inputs = Inputs(net, x)
        encoded = np.zeros((inputs.count, self._architecture.heads[-1].truth_size), np.float32)
        if truth is not None:
            encoded = inputs.encode(truth)
        if not is_finite(encoded) or (isinstance(x, np.ndarray) and x.dtype.kind == "f" and not np.isfinite(x).all()):
            raise DarkpyError("x or truth has NaN or infinity, so the step was not taken")

        def fill(plan: TrainingPlan) -> None:
            inputs.write_to(plan)
            net.backend.write(encoded, plan.training.truth)

        own_loss = None if loss is None else OwnLoss(loss, self._output_shapes(inputs.count))
        with net.lock:
            result = self._for_batch(inputs.count).step(fill, rate=self.learning_rate, own_loss=own_loss)
            self._images_seen += inputs.count
            net.header = Header(seen=self._images_seen)
        return result

    def _check_rate(self) -> None:
        rate = self.learning_rate
        if rate is not None:
            if not (isinstance(rate, Real) and 0 <= rate < math.inf):
                raise DarkpyError(f"learning_rate must be a number from 0 up, not {rate!r}")
            return
        schedule = self._architecture.config.schedule
        steps_done = self._steps.steps_done if self._steps else 0
        ends = schedule.policy == "poly" or (schedule.policy == "sgdr" and not schedule.sgdr_cycle)
        if ends and steps_done >= schedule.max_batches:
            raise DarkpyError(
                f"{self._architecture.path}: policy={schedule.policy} ends at max_batches={schedule.max_batches}. "
                "To go on, set the trainer's learning_rate."
            )

    def _output_shapes(self, batch: int) -> list[tuple[int, ...]]:
        """As in `forward`."""
        architecture = self.net.architecture
        shapes = [layer.output_shape for layer in architecture.outputs]
        return [(batch, shape.size) if architecture.heads else (batch, *shape.darknet) for shape in shapes]

    def _for_batch(self, batch: int) -> trainer.Trainer:
        architecture = self._architecture
        if self._steps and batch == architecture.config.batch:
            return self._steps
        if batch == 1 and checks.normalizes_single_values(architecture):
            raise DarkpyError("batch norm cannot take the variance of one value. Give two images or more.")
        if self._steps:
            self._steps.set_batch(batch)
            return self._steps
        device = self.net.backend
        needed = footprint.training_footprint(architecture, device, batch).total_bytes
        if needed > footprint.usable_bytes(device):
            raise DarkpyError(f"{batch} images need about {needed / 1e9:.1f} GB, more than {self.net.device} has free")
        architecture.config = replace(architecture.config, batch=batch, subdivisions=1)
        self._steps = trainer.Trainer(self.net, self._seed, self._clip, architecture=architecture)
        return self._steps
