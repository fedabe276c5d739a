"""Chains: neighbouring steps that the CPU runs as one kernel in inference, so that what they hand on stays in cache.

A chain is a convolution with the [shortcut] after it, or a bottleneck (ops/conv_bottleneck.py) with or without one.
Its result is that of its steps one by one, which is how they run for hooks, traces and profiles.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from darkpy.backends.device import Device
from darkpy.graph.fusion import FusedGraph
from darkpy.graph.steps import Step
from darkpy.layers import Convolutional, Shortcut
from darkpy.ops import conv_bottleneck
from darkpy.ops.conv import ADD_RESIDUALS
from darkpy.ops.conv_problem import Algorithm, ConvProblem
from darkpy.ops.conv_selector import ConvSelector


class Chain(NamedTuple):
    places: range
    convolutions: list[Convolutional]  # one, or a bottleneck's three
    shortcut: Shortcut | None

    def forward(self, device: Device, steps: Sequence[Step]) -> None:
        buffers = [steps[place].buffers for place in self.places]
        epilogues = [layer.inference_epilogue(device) for layer in self.convolutions]
        if self.shortcut:
            epilogues[-1] = epilogues[-1]._replace(other=buffers[-1].xs[1], other_activation=self.shortcut.activation)
        if len(self.convolutions) == 1:
            self.convolutions[0].linear_forward(device, buffers[0], buffers[-1].y, epilogues[0])
            return
        expand, depthwise, project = (
            conv_bottleneck.Stage(layer.conv, layer.packed_weights(device, algorithm), epilogue)
            for layer, algorithm, epilogue in zip(self.convolutions, conv_bottleneck.ALGORITHMS, epilogues, strict=True)
        )
        conv_bottleneck.forward(device, buffers[0].x, expand, depthwise, project, out=buffers[-1].y)


def find_chains(graph: FusedGraph, selector: ConvSelector, batch: int) -> list[Chain]:
    steps = graph.steps
    readers = Counter([*(source for step in steps for source in step.reads), *graph.output_places])

    def hands_on(place: int) -> bool:
        """Whether the next step, and nothing else, reads this one's output."""
        return place + 1 < len(steps) and steps[place + 1].reads[0] == place and readers[place] == 1

    def convolutions_at(places: range) -> list[Convolutional]:
        """Empty, unless they are all convolutions that hand on to each other and do not pool."""
        if not all(map(hands_on, places[:-1])):
            return []
        found = [step.layer for step in steps[places.start : places.stop] if not step.pools]
        layers = [layer for layer in found if isinstance(layer, Convolutional)]
        return layers if len(layers) == len(places) else []

    def algorithm(layer: Convolutional) -> Algorithm:
        return selector.select(ConvProblem("epilogue", layer.conv, batch))

    def is_bottleneck(layers: list[Convolutional]) -> bool:
        return (
            list(map(algorithm, layers)) == conv_bottleneck.ALGORITHMS
            and all(layer.activation.is_leaky_relu for layer in layers)
            and conv_bottleneck.applies(*(layer.conv for layer in layers))
        )

    def shortcut_after(place: int) -> Shortcut | None:
        layer = steps[place + 1].layer if hands_on(place) else None
        return layer if isinstance(layer, Shortcut) and layer.is_plain_sum else None

    def chain_from(first: int) -> Chain | None:
        layers = convolutions_at(range(first, first + 3))
        if is_bottleneck(layers):
            shortcut = shortcut_after(first + 2)
            return Chain(range(first, first + (4 if shortcut else 3)), layers, shortcut)
        layers = convolutions_at(range(first, first + 1))
        shortcut = shortcut_after(first)
        if layers and shortcut and layers[0].conv.groups == 1 and algorithm(layers[0]).name in ADD_RESIDUALS:
            return Chain(range(first, first + 2), layers, shortcut)
        return None

    chains = []
    place = 0
    while selector.chains_layers and place < len(steps):
        chain = chain_from(place)
        if chain:
            chains.append(chain)
        place = chain.places.stop if chain else place + 1
    return chains


def run_chained(steps: Sequence[Step], chains: Sequence[Chain], device: Device) -> None:
    """The forward pass."""
    chain_at = {place: chain for chain in chains for place in chain.places}
    for place, step in enumerate(steps):
        if place not in chain_at:
            step.forward(device)
        elif place == chain_at[place].places[-1]:
            chain_at[place].forward(device, steps)
