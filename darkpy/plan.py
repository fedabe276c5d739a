"""How a network runs at one batch size: which layers are fused or skipped, and where their values live.

After its first pass a plan allocates nothing, and it never waits for the device.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from darkpy.architecture import Architecture
from darkpy.backends.base import Backend
from darkpy.backends.records import Tensor
from darkpy.backends.replay import Replay
from darkpy.layers import Convolutional, MaxPool
from darkpy.layers.base import Buffers, Head, Layer, Shape, Training
from darkpy.layers.params import Params
from darkpy.lifetimes import Lifetime, allocate

INPUT = -1
Gradients = dict[int, dict[str, Tensor]]  # by layer and array


class Adapter(Layer):
    """Gives a layer an input in the type that it computes in and, for a head that wants it, in Darknet's order.

    It is a step of the plan only, and no section of the cfg.
    """

    def __init__(self, reader: Layer, shape: Shape) -> None:
        super().__init__(reader.section, reader.index, shape)
        self.wide, self.flattens = reader.wide, reader.flat_input and shape.order_matters
        self.output_shape = Shape(1, 1, shape.size) if self.flattens else shape

    def forward(self, ops: Backend, b: Buffers) -> None:
        if self.flattens:
            return ops.transpose(b.x, self.input_shape.pixels, self.input_shape.channels, b.y)
        ops.copy(b.x, b.y)

    def backward(self, ops: Backend, b: Buffers) -> None:
        assert b.dy is not None and b.dx is not None
        if self.flattens:
            return ops.transpose(b.dy, self.input_shape.channels, self.input_shape.pixels, b.dx)
        ops.copy(b.dy, b.dx)


@dataclass(eq=False)
class Step:
    layer: Layer
    reads: list[int]  # places of earlier steps, or INPUT
    shape: Shape  # of what it stores
    stores: int | None  # the layer whose output that is: its own, or the pool that it fuses
    buffers: Buffers = field(init=False)
    merges: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # gradients to add to those of other readers

    @property
    def pools(self) -> bool:
        return self.shape != self.layer.output_shape

    def forward(self, ops: Backend, watchers: Sequence["Watcher"] = ()) -> None:
        self.layer.forward(ops, self.buffers)
        for watch in watchers:
            watch("forward", self)

    def backward(self, ops: Backend, watchers: Sequence["Watcher"] = ()) -> None:
        for watch in watchers:
            watch("before backward", self)
        b = self.buffers
        self.layer.backward(ops, b)
        if b.loss is not None and b.dx is not None and b.training and b.training.scaling is not None:
            ops.scale(b.dx, b.training.scaling)
        for watch in watchers:
            watch("backward", self)
        for part, total in self.merges:
            ops.add(part, add_to=total)


Event = Literal["forward", "before backward", "backward"]
Watcher = Callable[[Event, Step], None]


class Plan:
    """The forward pass. Unless `fuse` is off, layers are fused and skipped. With `keep`, no output is overwritten."""

    training: Training | None = None

    def __init__(self, architecture: Architecture, ops: Backend, batch: int, fuse: bool = True, keep: bool = False):
        self.architecture, self.ops, self.batch = architecture, ops, batch
        self.fused, training = fuse, self.training is not None
        self.steps, self.places = _running_order(architecture, fuse and not training, fuse, ops.real != np.float32)
        if fuse:  # before our buffers take the memory that the trials need
            ops.tune([product for step in self.steps for product in step.layer.products(batch, step.pools, training)])
        self.input = ops.empty((batch, *architecture.input_shape), ops.real)
        ends = [self.places[layer.index] for layer in architecture.outputs]
        needs = [
            Lifetime((batch, *step.shape), np.dtype(np.float32) if step.layer.wide else ops.real, place, place)
            for place, step in enumerate(self.steps)
        ]
        for place, reads in enumerate([*(step.reads for step in self.steps), ends]):
            for source in reads:
                if source != INPUT:
                    needs[source].last = place
        self.values = [*allocate(ops, needs, keep), self.input]  # by place, so that INPUT finds the input
        for step, y in zip(self.steps, self.values, strict=False):
            step.buffers = Buffers([self.values[source] for source in step.reads], y, self.training, step.pools)
        self.outputs = [self.values[place] for place in ends]
        self.recordable = not any(layer.runs_on_host for layer in architecture.layers)
        self._replay, self._edits = Replay(ops, partial(run_forward, self.steps, ops)), Params.edits

    def set_input(self, x: Tensor) -> None:
        """From [N, C, H, W]."""
        shape = self.architecture.input_shape
        self.ops.transpose(x, shape.channels, shape.pixels, self.input)

    def forward(self, watchers: Sequence[Watcher] = ()) -> None:
        if self._edits != Params.edits:  # then the next pass packs the weights, which must not be recorded
            self._edits = Params.edits
            self._replay.forget()
        if watchers or self.training or not self.recordable:
            run_forward(self.steps, self.ops, watchers)
        else:
            self._replay()


def run_forward(steps: Sequence[Step], ops: Backend, watchers: Sequence[Watcher] = ()) -> None:
    for step in steps:
        step.forward(ops, watchers)


def run_backward(steps: Sequence[Step], ops: Backend, watchers: Sequence[Watcher] = ()) -> None:
    for step in steps:
        step.backward(ops, watchers)


class TrainingPlan(Plan):
    """A forward pass that keeps what a backward pass needs. `plan_backward` adds that pass."""

    training: Training

    def __init__(self, architecture: Architecture, ops: Backend, batch: int, fuse: bool = False) -> None:
        head = architecture.head
        self.training = Training(ops.upload(np.zeros(2, np.int64)), ops.empty((batch, head.truth_size if head else 0)))
        super().__init__(architecture, ops, batch, fuse, keep=True)
        self.backward_steps: list[Step] = []
        self.losses: list[Tensor] = []

    def plan_backward(self, grads: Gradients, everything: bool = False) -> None:
        """Gradients add up in `grads`, which gets the arrays that it lacks.

        With `everything`, frozen layers and the input get gradients too, and none is overwritten.
        """
        ops, heads = self.ops, self.architecture.heads
        self.backward_steps, self.losses = [], []
        self.architecture.require_loss()
        first = 0 if everything else self.architecture.first_learner
        learns = {INPUT: everything}  # whether anything at or before a step wants its output's gradient
        for place, step in enumerate(self.steps):
            learns[place] = step.layer.index >= first and (bool(step.layer.params) or any(map(learns.get, step.reads)))

        needs: list[Lifetime] = []
        totals: dict[int, int] = {}  # for a place, the need that holds its output's gradient
        wiring = []
        for time, (place, step) in enumerate(reversed(list(enumerate(self.steps)))):
            is_head = step.layer in heads
            if not (is_head or place in totals):
                continue
            if place in totals:
                needs[totals[place]].last = time
            parts: list[int | None] = []
            for source in step.reads:
                parts.append(len(needs) if learns[source] or is_head else None)
                if parts[-1] is not None:
                    needs.append(Lifetime(self.values[source].shape, self.values[source].dtype, time, time))
                if learns[source]:
                    needs[totals.setdefault(source, len(needs) - 1)].last = time
            wiring.append((place, step, parts))

        tensors = allocate(ops, needs, everything)
        self.gradients = {place: tensors[need] for place, need in totals.items()}
        for place, step, parts in wiring:
            layer, b = step.layer, step.buffers
            b.dy, b.dxs = self.gradients.get(place), [None if part is None else tensors[part] for part in parts]
            pairs = zip(b.dxs, map(self.gradients.get, step.reads), strict=True)
            step.merges = [
                (dx, total) for dx, total in pairs if dx is not None and total is not None and dx is not total
            ]
            if layer.params and layer.index not in grads:
                specs = layer.params.specs
                grads[layer.index] = {
                    name: ops.zeros(specs[name].device_shape) for name in specs if specs[name].trained
                }
            b.grads = grads[layer.index] if layer.params else {}
            if isinstance(layer, Head) and layer in heads:
                b.loss = ops.zeros((self.batch * layer.loss_rows, len(layer.loss_terms)))
                self.losses.append(b.loss)
            self.backward_steps.append(step)

    def backward(self, watchers: Sequence[Watcher] = ()) -> None:
        run_backward(self.backward_steps, self.ops, watchers)

    def loss_terms(self) -> NDArray[np.float64]:
        """Summed over all images and heads since the losses were last cleared. Waits for the device."""
        return np.asarray(np.concatenate([self.ops.download(loss) for loss in self.losses]).sum(axis=0, dtype=float))

    @staticmethod
    def bytes_needed(architecture: Architecture, batch: int, value_bytes: int) -> int:
        """Roughly: the passes' values, and the weights with their packed copy and the update's state."""
        layers = architecture.layers
        largest = max(layer.output_shape.size for layer in layers)
        per_image = architecture.input_shape.size + 3 * largest
        per_image += sum(layer.output_shape.size + layer.kept_floats for layer in layers)
        copies = 5 if architecture.recipe.adam else 3
        return value_bytes * batch * per_image + 4 * copies * sum(layer.params.size for layer in layers)


def _running_order(
    architecture: Architecture, skip_idle: bool, fuse_pools: bool, two_types: bool
) -> tuple[list[Step], dict[int, int]]:
    """The steps, and for each layer the place of the step that holds its output."""
    readers = Counter(source for layer in architecture.layers for source in layer.sources)
    steps: list[Step] = []
    places = {INPUT: INPUT}
    for layer in architecture.layers:
        reads = [places[source] for source in layer.sources]
        for i, place in enumerate(reads):
            shape, wide = (
                (architecture.input_shape, False) if place == INPUT else (steps[place].shape, steps[place].layer.wide)
            )
            if (layer.flat_input and shape.order_matters) or (two_types and wide != layer.wide):
                steps.append(Step(adapter := Adapter(layer, shape), [place], adapter.output_shape, None))
                reads[i] = len(steps) - 1
        before = steps[-1].layer if steps and steps[-1].layer.index == layer.index - 1 else None
        poolable = isinstance(before, Convolutional) and before.can_pool and readers[before.index] == 1
        if fuse_pools and poolable and isinstance(layer, MaxPool) and layer.halves:
            steps[-1].shape, steps[-1].stores = layer.output_shape, layer.index
            del places[layer.index - 1]
        elif not (skip_idle and layer.idle_in_inference):
            steps.append(Step(layer, reads, layer.output_shape, layer.index))
            reads = [len(steps) - 1]
        places[layer.index] = reads[0]
    return steps, places
