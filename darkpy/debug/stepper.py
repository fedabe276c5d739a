"""Runs a network a layer at a time, and gathers a trace."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from darkpy.backends.device import Tensor
from darkpy.debug.explain import Candidates, HeadGrid
from darkpy.debug.inputs import Inputs, TraceInput
from darkpy.debug.trace import LayerTrace, Trace
from darkpy.debug.truth import Truth
from darkpy.debug.values import Values, chosen, fetch, put
from darkpy.errors import DarkpyError
from darkpy.graph.plan import Plan, TrainingPlan
from darkpy.graph.steps import INPUT, Event, Step
from darkpy.layers.detector import candidates
from darkpy.runtime.network import Network


class Stepper:
    """
    >>> steps = net.stepper("dog.jpg")
    >>> steps.replace(3, steps.run_to(3).output * 0)
    >>> trace = steps.finish()
    """

    def __init__(self, network: Network, x: TraceInput, truth: Truth | None, training: bool, fused: bool) -> None:
        if fused and (training or truth is not None):
            raise DarkpyError("only inference is fused, so a fused trace takes no truth")
        self.network = network
        self.device = network.backend
        self._has_truth = truth is not None
        self._done = 0

        inputs = Inputs(network, x)
        with network.lock:
            self.plan = self._make_plan(inputs.count, fused)
            inputs.write_to(self.plan)
            self.device.wait()  # after which the caller may change x

        context = self.plan.training
        if context:
            context.learning = training
            context.rolling_weight = 0
            self.device.write(np.array([0, min(network.header.seen, 2**62)], np.int64), context.clock)
            if truth is not None:
                self.device.write(inputs.encode(truth), context.truth)

    def _make_plan(self, batch: int, fused: bool) -> Plan:
        network = self.network
        if fused:
            return Plan(network.architecture, self.device, network.selector, batch, keep=True)
        return TrainingPlan(network.architecture, self.device, network.selector, batch)

    def _place(self, index: int) -> int:
        [index] = chosen([index], len(self.network.layers))
        return self.plan.places[index]

    def _advance(self, end: int) -> None:
        with self.network.lock:
            while self._done < end:
                self.plan.steps[self._done].forward(self.device, self.network.watchers)
                self._done += 1

    def run_to(self, index: int) -> LayerTrace:
        """Runs up to and including a layer, unless it has run, and shows that layer."""
        place = self._place(index)
        self._advance(place + 1)
        return self._record(self.plan.steps[place], lambda place: fetch(self.device, self.plan.values[place]))

    def replace(self, index: int, values: ArrayLike) -> None:
        """Sets a layer's output. Later layers that have already run will run again."""
        place = self._place(index)
        self._advance(place + 1)
        put(self.device, values, self.plan.values[place])
        self._done = place + 1

    def rewind(self, index: int) -> None:
        """Makes a layer and all later ones run again, as after a change to its weights."""
        self._done = min(self._done, self._place(index))

    def finish(self, keep: Collection[int] | None = None) -> Trace:
        """Runs the rest, and the backward pass if there is a truth."""
        plan = self.plan
        network = self.network
        kept = chosen(keep, len(network.layers))
        value = cache(lambda place: fetch(self.device, plan.values[place]))  # an input is the output before it
        with network.lock:
            self._advance(len(plan.steps))
            layers = {s.stores: self._record(s, value) for s in plan.steps if s.stores is not None and s.stores in kept}
            outputs = [value(plan.places[layer.index]) for layer in network.architecture.outputs]
            last = network.layers[-1]
            if last.index in kept and last.index not in layers:  # it is idle in inference, so fusion gave it no step
                y = value(plan.places[last.index])
                layers[last.index] = LayerTrace(last.index, last.section.kind, last.section.where(), input=y, output=y)
            flat = [y.reshape(plan.batch, -1).view(Values) for y in outputs] if network.architecture.heads else outputs
            trace = Trace(len(network.layers), layers, value(INPUT), tuple(flat))
            if isinstance(plan, TrainingPlan) and self._has_truth:
                self._backward(plan, trace)
            trace.candidates = self._candidates() if network.is_detector else None
        return trace

    def _record(self, step: Step, value: Callable[[int], Values]) -> LayerTrace:
        assert step.stores is not None
        layer = self.network.layers[step.stores]
        steps = self.plan.steps
        source = step.reads[0]
        if source != INPUT and steps[source].stores is None:
            source = steps[source].reads[0]
        before = step.layer.before_activation(self.device, step.buffers) if step.buffers.training else None
        return LayerTrace(
            index=layer.index,
            kind=layer.section.kind,
            where=layer.section.where(),
            input=value(source),
            output=value(steps.index(step)),
            before_activation=None if before is None else fetch(self.device, before),
        )

    def _backward(self, plan: TrainingPlan, trace: Trace) -> None:
        def record(event: Event, step: Step) -> None:
            b = step.buffers
            layer = None if step.stores is None else trace.layers.get(step.stores)
            if layer and event == "before backward" and b.dy is not None:  # which the layer may then overwrite
                layer.grad = fetch(self.device, b.dy)
            elif layer and event == "backward":
                if b.dy is None and b.dx is not None:
                    layer.grad = fetch(self.device, b.dx)
                specs = step.layer.params.specs
                layer.param_grads = {
                    name: specs[name].from_device(self.device, g).view(Values) for name, g in b.grads.items()
                }

        plan.plan_backward({}, everything=True)
        plan.backward([*self.network.watchers, record])
        trace.input_grad = fetch(self.device, plan.gradients[INPUT])
        terms = self.network.architecture.heads[-1].loss_terms
        trace.loss_terms = dict(zip(terms, plan.loss_terms().tolist(), strict=True))

    def _candidates(self) -> Candidates:
        device = self.device
        plan = self.plan
        heads = self.network.architecture.detectors
        buffers = [plan.steps[plan.places[head.index]].buffers for head in heads]

        def joined(tensors: list[Tensor | None], *tail: int) -> Any:
            parts = [device.download(t).reshape(plan.batch, -1, *tail) for t in tensors if t is not None]
            return np.concatenate(parts, axis=1) if parts else None

        boxes, scores = candidates(device, heads, plan.outputs)
        return Candidates(
            grids=[HeadGrid(head.index, head.rows, head.columns, head.num) for head in heads],
            names=self.network.names,
            limits=self.network.limits(thresh=None, nms=None),
            boxes=device.download(boxes),
            scores=device.download(scores),
            match=joined([b.kept.get("match") for b in buffers]),
            terms=joined([b.loss for b in buffers], 5),
        )
