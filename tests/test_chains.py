"""Layers that the CPU runs as one kernel give what they give one by one, bit for bit."""

import numpy as np
import pytest
from helpers import assert_close, network_on, seeded_weights, write_cfg

from darkpy.backends.cpu import CpuDevice, native
from darkpy.errors import NotFinite
from darkpy.graph.plan import Plan


def conv(filters, size=1, activation="leaky", more=""):
    return f"[convolutional] batch_normalize=1 filters={filters} size={size} pad=1 activation={activation} {more} "


def bottleneck(wide, filters, stride=1, activation="leaky"):
    depthwise = conv(wide, size=3, activation=activation, more=f"groups={wide} stride={stride}")
    return conv(wide) + depthwise + conv(filters, activation="linear")


def shortcut(source, activation="linear", more=""):
    return f"[shortcut] from={source} activation={activation} {more} "


CASES = {  # channels, the layers after a first that keeps them, and the lengths of the chains
    "bottleneck": (5, bottleneck(37, 9), [3]),
    "bottleneck with a stride": (4, bottleneck(24, 8, stride=2), [3]),
    "bottlenecks with residuals": (8, (bottleneck(48, 8) + "[dropout] " + shortcut(-5)) * 2, [4, 4]),
    "a wide tensor that is read again": (8, bottleneck(16, 16) + "[route] layers=-1,-3", []),
    "a bottleneck with mish": (8, bottleneck(16, 8, activation="mish") + shortcut(-4), [2]),
    "pointwise": (96, conv(64) + conv(96, activation="linear") + shortcut(-3, "leaky"), [2]),
    "pointwise, deep and ragged": (77, conv(300) + conv(77) + shortcut(-3, "relu"), [2]),
    "pointwise with mish": (64, conv(64, activation="mish") + shortcut(-2), [2]),
    "winograd": (96, conv(32) + conv(96, size=3) + shortcut(-3), [2]),
    "direct": (70, conv(70, size=5) + shortcut(-2, "leaky"), [2]),
    "three channels": (3, conv(3, size=3) + shortcut(-2), [2]),
    "a weighted shortcut": (8, conv(8) + shortcut(-2, more="alpha=0.5"), []),
    "a shortcut between other shapes": (8, conv(12) + shortcut(-2), []),
    "a shortcut of a layer with itself": (8, conv(8) + shortcut(-1), []),
    "groups": (12, conv(12, more="groups=2") + shortcut(-2), []),
}


def network_for(case, device, height, width):
    channels, layers, _ = CASES[case]
    cfg = write_cfg(f"[net] height={height} width={width} channels={channels} [maxpool] size=1 stride=1 {layers}")
    return network_on(device, cfg, seeded_weights(cfg, faint=False))


@pytest.mark.parametrize("instruction_set", native.instruction_sets())
@pytest.mark.parametrize("precision", ["fp32", "int16"])
@pytest.mark.parametrize("case", CASES)
def test_a_chain_is_its_layers(rng, case, precision, instruction_set):
    for threads, batch, height, width in (3, 2, 13, 10), (2, 1, 1, 1), (1, 3, 30, 7):
        device = CpuDevice(threads, instruction_set, precision)
        network = network_for(case, device, height, width)
        chained = Plan(network.architecture, device, network.selector, batch)
        apart = Plan(network.architecture, device, network.selector, batch, fuse=False)
        assert [len(chain.places) for chain in chained.chains] == CASES[case][2]

        x = rng.standard_normal((batch, CASES[case][0], height, width), np.float32)
        for plan in chained, apart:
            plan.outputs[0].fill(np.nan)
            plan.set_input(x)
            plan.forward()
        assert np.isfinite(apart.outputs[0]).all()
        np.testing.assert_array_equal(chained.outputs[0], apart.outputs[0])


def test_the_layers_within_a_chain_can_still_be_traced_and_blamed(rng):
    network = network_for("bottleneck", CpuDevice(2), height=6, width=6)
    x = rng.random((1, 5, 6, 6), np.float32)
    assert_close(network.trace(x, fused=True)[2].output, network.trace(x)[2].output)

    network.layers[2].params["biases"] = np.full(37, np.nan)
    with pytest.raises(NotFinite, match="layer 2,"):
        network.forward(x)


def test_a_plan_that_keeps_its_outputs_has_no_chains():
    network = network_for("bottleneck", CpuDevice(2), height=6, width=6)
    assert Plan(network.architecture, network.backend, network.selector, batch=1, keep=True).chains == []
