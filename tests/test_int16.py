"""--precision int16, held to im2col + GEMM in float32."""

import copy
import json

import numpy as np
import pytest
from helpers import CFG, SMALL_YOLO, assert_close, network_on, seeded_weights, write_cfg

import darkpy
from darkpy.backends.cpu import CpuDevice, native
from darkpy.errors import DarkpyError, NotFinite
from darkpy.ops.conv_selector import ConvSelector

# Rounding is off by 1 / sqrt(12) on average, and a full slab has integers of 32,000 / 16 and 65,000 / 16.
# That makes 1.6e-4 for a product. Winograd's output transform cancels terms four times the size of its result.
DIRECT_ERROR = 1.5 * 1.6e-4
WINOGRAD_ERROR = 4 * DIRECT_ERROR


def bound(layer):
    return (
        WINOGRAD_ERROR
        if layer.startswith("[conv]") and "size=3" in layer and "stride=2 pad" not in layer
        else DIRECT_ERROR
    )


# The input's height, width and channels, and the layers. Slabs hold 256 channels, and panels up to 32 filters.
LAYERS = {
    "winograd": (9, 14, 64, "[conv] filters=32 size=3 pad=1 batch_normalize=1 activation=leaky"),
    "winograd, unpadded": (9, 10, 80, "[conv] filters=64 size=3 activation=mish"),
    "winograd, three slabs": (5, 7, 528, "[conv] filters=32 size=3 pad=1 activation=linear"),
    "winograd, pooled": (38, 34, 64, "[conv] filters=32 size=3 pad=1 activation=leaky [maxpool] size=2 stride=2"),
    "1 x 1, odd sizes": (11, 13, 301, "[conv] filters=69 activation=logistic"),
    "1 x 1, finished in registers": (15, 14, 300, "[conv] filters=70 batch_normalize=1 activation=leaky"),
    "1 x 1, pooled": (6, 10, 65, "[conv] filters=65 activation=leaky [maxpool] size=2 stride=2"),
    "strided": (13, 9, 70, "[conv] filters=40 size=3 stride=2 pad=1 activation=leaky"),
    "strided, in bands": (21, 60, 40, "[conv] filters=64 size=3 stride=2 pad=1 activation=leaky"),
    "1 x 1, strided into padding": (5, 6, 64, "[conv] filters=64 stride=2 padding=3 activation=linear"),
    "5 x 5": (6, 7, 64, "[conv] filters=39 size=5 pad=1 activation=linear"),
    "connected": (3, 3, 67, "[connected] output=45 activation=leaky"),
    "local": (4, 5, 16, "[local] filters=7 size=3 pad=1 activation=leaky"),
}
LINEAR = ["[conv] filters=32 size=3 pad=1 activation=linear", "[conv] filters=64 activation=linear"]


@pytest.fixture(params=native.instruction_sets())
def int16(request):
    return CpuDevice(threads=3, instruction_set=request.param, precision="int16")


def pair(device, height, width, channels, layers):
    """The network on the device, and its reference."""
    cfg = write_cfg(f"[net] height={height} width={width} channels={channels} {layers}")
    weights = seeded_weights(cfg)
    return network_on(device, cfg, weights), network_on(CpuDevice(), cfg, weights, ConvSelector())


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_near_float32(int16, rng, name):
    height, width, channels, layer = LAYERS[name]
    network, reference = pair(int16, *LAYERS[name])
    for batch in (1, 3):
        x = rng.standard_normal((batch, channels, height, width), np.float32)
        [got], [want] = network.forward(x), reference.forward(x)
        assert_close(got, want, bound(layer))
        assert abs(got - want).max() > 5e-6, "it ran in float32"


@pytest.mark.parametrize("name", LAYERS)
def test_vnni_and_threads_change_no_bit(int16, rng, name):
    """Without VNNI, vpmaddwd and an addition stand in for vpdpwssd."""
    height, width, channels, _ = LAYERS[name]
    x = rng.standard_normal((3, channels, height, width), np.float32)
    want = pair(int16, *LAYERS[name])[0].forward(x)
    int16.vnni = False
    int16.threads = 1
    assert np.array_equal(pair(int16, *LAYERS[name])[0].forward(x), want)


@pytest.mark.parametrize("layer", LINEAR)
@pytest.mark.parametrize("kind", ["zeros", "one huge value", "dead channels", "vast", "minute"])
def test_extreme_inputs(int16, rng, layer, kind):
    network, reference = pair(int16, 12, 12, 272, layer)
    x = rng.standard_normal((1, 272, 12, 12), np.float32)
    x *= {"zeros": 0, "vast": 1e30, "minute": 1e-25}.get(kind, 1)
    if kind == "one huge value":
        x[0, 3, 1, 1] = 1e12
    if kind == "dead channels":
        x[0, :260] = 0
    if kind == "minute":
        for each in (network, reference):
            each.layers[0].params["biases"] = 0 * each.layers[0].params["biases"]
    [got], [want] = network.forward(x), reference.forward(x)
    assert_close(got, want, bound(layer))
    assert_close(got[..., 4:, 4:], want[..., 4:, 4:], bound(layer), "the tiles away from the first")


@pytest.mark.parametrize("layer", LINEAR)
@pytest.mark.parametrize("active", [1, 4, 256])
def test_parallel_vectors_do_not_overflow(int16, layer, active):
    """Cauchy-Schwarz is tight when the input is a multiple of the filter. The other filters are dead."""
    networks = pair(int16, 12, 12, 256, layer)
    for network in networks:
        weights = np.zeros_like(network.layers[0].params["weights"])
        weights[0, :active] = 1
        weights[1, :active] = -1
        network.layers[0].params["weights"] = weights
    x = np.zeros((1, 256, 12, 12), np.float32)
    x[0, :active] = 1
    assert_close(*(network.forward(x) for network in networks), bound(layer))


@pytest.mark.parametrize("layer", LINEAR)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_does_not_become_a_number(int16, layer, bad):
    network, _ = pair(int16, 12, 12, 64, layer)
    x = np.ones((1, 64, 12, 12), np.float32)
    x[0, 9, 2, 2] = bad
    with pytest.raises(NotFinite, match="layer 0"):
        network.forward(x)


def test_changed_weights_are_packed_again(int16, rng):
    network, reference = pair(int16, *LAYERS["winograd"])
    x = rng.standard_normal((1, 64, 9, 14), np.float32)
    for _ in range(4):  # until it replays
        network.forward(x)
    for each in (network, reference):
        each.layers[0].params["weights"] = -each.layers[0].params["weights"]
    assert_close(network.forward(x), reference.forward(x), WINOGRAD_ERROR)


def test_a_whole_network_and_its_trace(rng):
    cfg = CFG / "yolov1-tiny.cfg"
    image = rng.integers(256, size=(448, 448, 3), dtype=np.uint8)
    x = image.transpose(2, 0, 1)[None] / np.float32(255)
    network, reference = (darkpy.load(cfg, device="cpu", precision=precision) for precision in ("int16", "fp32"))
    assert network.device.endswith("int16") and copy.copy(network.backend).description == network.device
    assert_close(network.forward(x), reference.forward(x), 2e-3)
    assert_close(network.trace(image)[-2].output, reference.trace(image)[-2].output, 2e-3)


def test_yolo_fastest_scores_as_in_float32(cli, data):
    model = [data / f"yolo-fastest-1.1/yolo-fastest-1.1.{suffix}" for suffix in ("cfg", "weights")]
    command = ["valid", *model, "--data", data / "coco-val2017-50/instances_val2017.json", "--device", "cpu", "--json"]
    got, want = (json.loads(cli(*command, "--precision", precision).out) for precision in ("int16", "fp32"))
    assert want["ap50"] > 0.2 and abs(got["ap50"] - want["ap50"]) <= 0.002


def test_what_int16_cannot_do_is_refused_in_one_line(cli):
    cfg = write_cfg(SMALL_YOLO)
    for command in (["train", cfg], ["train", cfg, "--max-batches", 1], ["bench", cfg, "--train"]):
        [line] = cli(*command, "--precision", "int16", status=2).err.splitlines()
        assert "inference only" in line
    with pytest.raises(DarkpyError, match="for the CPU"):
        darkpy.load(cfg, device="cuda", precision="int16")
    with pytest.raises(DarkpyError, match="no int16 version"):
        darkpy.load(cfg, conv="im2col", precision="int16")
    with pytest.raises(DarkpyError, match="inference only"):
        darkpy.load(cfg, precision="int16").trace(np.zeros((18, 20, 3), np.uint8), truth=[(0, 0.5, 0.5, 0.2, 0.2)])
    with pytest.raises(DarkpyError, match="inference only"):
        darkpy.train(darkpy.load(cfg, precision="int16"))
