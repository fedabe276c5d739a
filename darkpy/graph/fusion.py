"""From layers to steps: what is fused, skipped or converted, and how long each tensor lives. Nothing is allocated."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from darkpy.graph.architecture import Architecture
from darkpy.graph.memory_planner import Lifetime
from darkpy.graph.steps import INPUT, Adapter, Step
from darkpy.layers import Convolutional, MaxPool
from darkpy.layers.base import Layer, Shape
from darkpy.ops.conv_problem import ConvProblem


class BackwardWiring(NamedTuple):
    """The gradients of a backward pass. The numbers are indices into `needs`."""

    needs: list[Lifetime]
    totals: dict[int, int]  # for the place of a step: the gradient of its output
    parts: dict[int, list[int | None]]  # for the place of each step that runs, in order: what it gives each source


class FusedGraph:
    """A network's steps in the order that they run. A step's index in that list is its place."""

    def __init__(self, architecture: Architecture, real: np.dtype[Any], fuse: bool, training: bool) -> None:
        self.architecture = architecture
        self.real = real
        self.training = training
        self.steps: list[Step] = []
        self.places = {INPUT: INPUT}  # for each layer, the place of the step that holds its output
        self._readers = Counter(source for layer in architecture.layers for source in layer.sources)

        for layer in architecture.layers:
            reads = [self._adapted(self.places[source], reader=layer) for source in layer.sources]
            if fuse and self._joins_epilogue(layer):
                self.steps[-1].shape = layer.output_shape
                self.steps[-1].stores = layer.index
                self.places[layer.index] = self.places.pop(layer.index - 1)
            elif fuse and not training and layer.idle_in_inference:
                self.places[layer.index] = reads[0]
            else:
                self.places[layer.index] = len(self.steps)
                self.steps.append(Step(layer, reads, layer.output_shape, stores=layer.index))
        self.output_places = [self.places[layer.index] for layer in architecture.outputs]

    def shape_at(self, place: int) -> Shape:
        return self.architecture.input_shape if place == INPUT else self.steps[place].shape

    def dtype_at(self, place: int) -> np.dtype[Any]:
        return self.real if place == INPUT else self._dtype_of(self.steps[place].layer)

    def _dtype_of(self, layer: Layer) -> np.dtype[Any]:
        return np.dtype(np.float32) if layer.wide else self.real

    def _adapted(self, place: int, reader: Layer) -> int:
        """The place of a value in the order and type that its reader wants, which may take a step."""
        shape = self.shape_at(place)
        reorders = reader.flat_input and shape.order_matters
        if not reorders and self.dtype_at(place) == self._dtype_of(reader):
            return place
        adapter = Adapter(reader, shape)
        self.steps.append(Step(adapter, [place], adapter.output_shape, stores=None))
        return len(self.steps) - 1

    def _joins_epilogue(self, layer: Layer) -> bool:
        """Whether it is a 2 x 2 max-pool that the convolution before it can do as it stores its result."""
        if not (isinstance(layer, MaxPool) and layer.halves and self.steps):
            return False
        before = self.steps[-1].layer
        return (
            isinstance(before, Convolutional)
            and before.index == layer.index - 1
            and before.can_pool
            and self._readers[before.index] == 1
        )

    def problems(self, batch: int) -> list[ConvProblem]:
        """The convolutions and matmuls that the passes compute, for the autotuner."""
        first_learner = self.architecture.first_learner
        found = []
        for step in self.steps:
            for problem in step.layer.problems(batch, step.pools, self.training):
                skips_weights = problem.role == "weight gradient" and step.layer.index < first_learner
                skips_input = problem.role == "input gradient" and step.layer.index <= first_learner
                if not (skips_weights or skips_input):
                    found.append(problem)
        return found

    def _lifetime(self, place: int, batch: int, born: int) -> Lifetime:
        return Lifetime((batch, *self.shape_at(place)), self.dtype_at(place), first=born, last=born)

    def value_lifetimes(self, batch: int, chains: Sequence[range] = ()) -> list[Lifetime]:
        """Each step's output lives until its last reader has run. The steps of a chain run at once, as its last."""
        ends = {place: chain[-1] for chain in chains for place in chain}
        needs = [self._lifetime(place, batch, born=place) for place in range(len(self.steps))]
        for time, reads in enumerate([*(step.reads for step in self.steps), self.output_places]):
            for source in reads:
                if source != INPUT:
                    needs[source].last = ends.get(time, time)
        return needs

    def backward_wiring(self, batch: int, everything: bool) -> BackwardWiring:
        """The first gradient that a value gets becomes its total, and those from its other readers are added to it.

        With `everything`, frozen layers and the input get gradients too.
        """
        first = 0 if everything else self.architecture.first_learner
        learns = {INPUT: everything}  # whether anything at or before a step wants its output's gradient
        for place, step in enumerate(self.steps):
            learns[place] = step.layer.index >= first and (bool(step.layer.params) or any(map(learns.get, step.reads)))

        needs: list[Lifetime] = []
        totals: dict[int, int] = {}
        parts: dict[int, list[int | None]] = {}
        for time, place in enumerate(reversed(range(len(self.steps)))):
            step = self.steps[place]
            is_head = step.layer in self.architecture.heads
            if place in totals:
                needs[totals[place]].last = time
            elif not is_head:
                continue
            parts[place] = []
            for source in step.reads:
                if not (learns[source] or is_head):
                    parts[place].append(None)
                    continue
                parts[place].append(len(needs))
                needs.append(self._lifetime(source, batch, born=time))
                if learns[source]:
                    total = totals.setdefault(source, len(needs) - 1)
                    needs[total].last = time
        return BackwardWiring(needs, totals, parts)
