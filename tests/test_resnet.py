"""The converted ResNets against PyTorch and Debian's Darknet."""

import numpy as np
import pytest
from conftest import missing
from helpers import assert_close, with_batch
from safetensors.numpy import load_file

import darkpy
from darkpy.pretrained.download import from_hub
from darkpy.pretrained.registry import IMAGENET_LABELS, MODELS

BLOCKS = {"resnet18": [2, 2, 2, 2], "resnet50": [3, 4, 6, 3]}


@pytest.fixture(scope="module", params=BLOCKS)
def resnet(request, tmp_path_factory):
    """Its name, the Hub's file, the cfg and the weights."""
    name = request.param
    cache = tmp_path_factory.mktemp("cache")
    try:
        source = from_hub(MODELS[name].tensors, by_hand=cache / "absent")
    except darkpy.DarkpyError as error:
        missing(f"the Hugging Face Hub: {error}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache))
        return name, source, *darkpy.fetch(name)


def pytorch(name, source, x, training):
    """The outputs of the blocks, and the logits. The image is padded with black before it is normalised."""
    try:
        import torch
        from torch.nn import functional
    except ImportError:
        missing("PyTorch")
    state = {key: torch.from_numpy(value).double() for key, value in load_file(source).items()}

    def conv_bn(x, conv, bn, stride=1, padding=0):
        z = functional.conv2d(x, state[f"{conv}.weight"], stride=stride, padding=padding)
        mean, variance = state[f"{bn}.running_mean"], state[f"{bn}.running_var"]
        if training:  # Darknet's variance is the unbiased one
            variance, mean = torch.var_mean(z, dim=(0, 2, 3))
        return functional.batch_norm(z, mean, variance, state[f"{bn}.weight"], state[f"{bn}.bias"], eps=1e-5)

    def block(x, at, stride):
        if name == "resnet18":
            y = conv_bn(x, f"{at}.conv1", f"{at}.bn1", stride, padding=1).relu()
            y = conv_bn(y, f"{at}.conv2", f"{at}.bn2", padding=1)
        else:
            y = conv_bn(x, f"{at}.conv1", f"{at}.bn1").relu()
            y = conv_bn(y, f"{at}.conv2", f"{at}.bn2", stride, padding=1).relu()
            y = conv_bn(y, f"{at}.conv3", f"{at}.bn3")
        if y.shape != x.shape:
            x = conv_bn(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        return (x + y).relu()

    mean = torch.tensor([0.485, 0.456, 0.406]).reshape(3, 1, 1)
    deviation = torch.tensor([0.229, 0.224, 0.225]).reshape(3, 1, 1)
    x = (functional.pad(torch.from_numpy(x).double(), [3] * 4) - mean) / deviation
    x = functional.max_pool2d(conv_bn(x, "conv1", "bn1", stride=2).relu(), 3, stride=2, padding=1)
    outputs = []
    for stage, blocks in enumerate(BLOCKS[name], start=1):
        for number in range(blocks):
            x = block(x, f"layer{stage}.{number}", stride=2 if stage > 1 and number == 0 else 1)
            outputs.append(x)
    return [*outputs, functional.linear(x.mean(dim=(2, 3)), state["fc.weight"], state["fc.bias"])]


def small(cfg, batch):
    """Sides that become odd on the way down."""
    path = with_batch(cfg, batch)
    path.write_text(path.read_text().replace("width=224", "width=106").replace("height=224", "height=96"))
    return path


@pytest.fixture
def x(rng):
    """Patches of colour, which are more like photos than noise is."""
    return rng.random((2, 3, 12, 14), np.float32).repeat(8, axis=2).repeat(8, axis=3)[..., :106].copy()


@pytest.mark.parametrize("training", [False, True])
def test_the_blocks_and_the_logits_are_pytorchs(resnet, x, training):
    name, source, cfg, weights = resnet
    net = darkpy.load(small(cfg, len(x)), weights, device="cpu")
    trace = net.trace(x, training=training)
    indices = [layer.index for layer in net.layers if layer.section.kind == "shortcut"]
    pairs = list(zip([*indices, -2], pytorch(name, source, x, training), strict=True))
    # The statistics of so small a batch amplify float32's rounding block by block, in PyTorch too.
    for index, want in pairs[:9] if training else pairs:
        assert_close(trace[index].output, want, 1e-4, f"layer {index}")


def test_darknet_gives_the_same_answers(resnet, x, darknet):
    _, _, cfg, weights = resnet
    cfg = small(cfg, len(x))
    net = darkpy.load(cfg, weights, device="cpu")
    got = np.concatenate([layer.output.ravel() for layer in net.trace(x)])
    ends = np.cumsum([len(x) * layer.output_shape.size for layer in net.layers])[:-1]
    want = darknet("layers", cfg, weights, give=[x])
    for layer, ours, theirs in zip(net.layers, np.split(got, ends), np.split(want, ends), strict=True):
        assert_close(ours, theirs, 1e-4, repr(layer))


def test_the_classes_have_their_names(resnet, data):
    _, _, cfg, weights = resnet
    [best] = darkpy.load(cfg, weights, device="cpu").classify(data / "tiny-darknet/eagle.jpg", top=1)
    assert best.name in ("bald eagle", "kite")  # ResNet-18 says the second


def test_a_model_without_its_names_is_fetched_and_then_needs_no_network(tmp_path, monkeypatch, caplog):
    asked = []

    def without_labels(file, by_hand):
        asked.append(file)
        if file == IMAGENET_LABELS:
            raise darkpy.DarkpyError("cannot download")
        try:
            return from_hub(file, by_hand)
        except darkpy.DarkpyError as error:
            missing(f"the Hugging Face Hub: {error}")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("darkpy.api.fetch.from_hub", without_labels)
    darkpy.fetch("resnet18")
    assert "The classes will have numbers" in caplog.text
    asked.clear()
    assert darkpy.load(*darkpy.fetch("resnet18"), device="cpu").names[249] == "249"
    assert not asked
