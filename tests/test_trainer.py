"""`darkpy.Trainer`: single steps on arrays in memory."""

import re
from pathlib import Path

import numpy as np
import pytest
from conftest import GPU, device_named
from helpers import SMALL_V4, SMALL_YOLO, assert_close, network_on, seeded_weights, write_cfg

import darkpy
from darkpy.data.loader import Loader
from darkpy.data.scenes import scenes
from darkpy.ops.resize import sample_images

NET = "[net] batch=64 subdivisions=8 width=6 height=4 channels=3 learning_rate=.01 momentum=.9 decay=0"
BODY = f"{NET} [conv] batch_normalize=1 filters=8 size=3 pad=1 activation=tanh"
GRID = "[conv] filters=14 activation=linear"
ANCHORS = "classes=2 num=2 anchors=1,2,3,2"
ENDINGS = {
    "no head": "[conv] filters=5 activation=tanh",
    "softmax": "[connected] output=6 activation=linear [softmax] groups=2 temperature=2",
    "softmax and cost": "[connected] output=6 activation=linear [softmax] [cost]",
    "cost": "[conv] filters=2 activation=linear [cost]",
    "detection": "[connected] output=32 activation=linear [detection] classes=3 coords=4 side=2 num=1 softmax=1",
    "region": f"{GRID} [region] {ANCHORS} softmax=1",
    "two yolos": f"{GRID} [yolo] {ANCHORS} scale_x_y=1.2 [route] layers=0 {GRID} [yolo] {ANCHORS}",
    "new_coords": f"[conv] filters=14 activation=logistic [yolo] {ANCHORS} scale_x_y=2 new_coords=1",
}
CLASSIFIER = f"{BODY} [connected] output=3 activation=linear [softmax]"
OBJECT = [(1, 0.5, 0.4, 0.3, 0.4)]


def seeded(text, device="cpu", precision="fp32"):
    cfg = write_cfg(text)
    return network_on(device_named(device, precision), cfg, seeded_weights(cfg, faint=False))


def images(rng, net, count):
    return rng.random((count, *net.architecture.input_shape.darknet), np.float32)


def all_weights(net):
    return np.concatenate([array.ravel() for layer in net.layers for array in layer.params.values()])


def cross_entropy(classes):
    def loss(outputs):
        [p] = outputs
        truth = np.eye(p.shape[1])[classes]
        return -(truth * np.log(p)).sum() / len(p), [-truth / p / len(p)]

    return loss


@pytest.mark.parametrize("text", [SMALL_YOLO, SMALL_V4], ids=["v1", "v4"])
def test_its_steps_are_those_of_train_bit_for_bit(text):
    text = text.replace("subdivisions=2", "subdivisions=1")
    data = scenes(8, 2, 40, seed=0)
    statuses = []
    trained = darkpy.train(seeded(text), data=data, seed=5, on_step=statuses.append)

    net = seeded(text)
    batch = net.architecture.config.batch
    loader = Loader(data, net.architecture, 5)
    trainer = darkpy.Trainer(net, seed=5)
    for step, status in enumerate(statuses):
        examples = [loader.example(step * batch + number) for number in range(batch)]
        x = net.backend.empty((batch, *net.architecture.input_shape))
        sample_images(net.backend, [example.pieces for example in examples], x)
        truth = np.stack([example.truth.ravel() for example in examples])
        result = trainer.step(x.transpose(0, 3, 1, 2), truth)
        assert (result.loss, result.loss_terms) == (status.result.loss, status.result.terms)
    net.save("own.weights")
    assert len(statuses) == 3 and Path("own.weights").read_bytes() == trained.read_bytes()


@pytest.mark.parametrize("device", ["cpu", "emulator-up", GPU])
def test_between_steps_the_network_detects_with_the_new_weights(device):
    text = f"{BODY} {GRID} [yolo] {ANCHORS}"
    net = seeded(text, device)
    trainer = darkpy.Trainer(net, learning_rate=0.002)
    photo = scenes(1, 2, 40, seed=1).samples[0].pixels()
    losses = []
    for _ in range(5):  # the third is recorded, and the later ones are replays
        losses.append(trainer.step([photo, photo], [OBJECT, OBJECT]).loss)
        net.save("now.weights")
        saved = network_on(device_named("cpu"), "net.cfg", "now.weights")
        got, want = ([(*d.box, d.score) for d in model.detect(photo, thresh=0, nms=1)] for model in (net, saved))
        assert_close(got, want, 1e-4)
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.9 * losses[0]
    assert saved.header.seen == 10


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_own_loss_steps_along_its_true_gradient(rng, ending):
    net = seeded(f"{BODY} {ENDINGS[ending]}")
    x = images(rng, net, 3)
    pulls = [rng.standard_normal(y.shape) for y in net.forward(x)]

    def loss(outputs):
        return sum((y * pull).sum() for y, pull in zip(outputs, pulls, strict=True)), pulls

    def loss_at(weights):
        net.layers[0].params["weights"] = weights
        return loss(net.trace(x, training=True).outputs)[0]

    start = np.array(net.layers[0].params["weights"])
    direction = rng.standard_normal(start.shape)
    slope = (loss_at(start + 1e-3 * direction) - loss_at(start - 1e-3 * direction)) / 2e-3
    before = loss_at(start)
    result = darkpy.Trainer(net, clip=False).step(x, loss=loss)
    gradient = (start - net.layers[0].params["weights"]) / result.rate
    assert result.loss == pytest.approx(before, rel=1e-5)
    assert (gradient * direction).sum() == pytest.approx(slope, rel=5e-3)


@pytest.mark.parametrize(
    "device, precision, tolerance",
    [("cpu", "fp32", 1e-5), ("emulator-up", "fp32", 1e-5), ("emulator-up", "fp16", 5e-3)],
)
def test_the_heads_loss_written_by_hand_trains_alike(rng, device, precision, tolerance):
    nets = [seeded(CLASSIFIER, device, precision) for _ in range(2)]
    start = all_weights(nets[0])
    plain, mixed = map(darkpy.Trainer, nets)
    for count, is_own in [(3, True), (3, False), (3, False), (3, True), (3, False), (2, True)]:
        x = images(rng, nets[0], count)
        classes = list(rng.integers(3, size=count))
        got = mixed.step(x, loss=cross_entropy(classes)) if is_own else mixed.step(x, classes)
        assert got.loss == pytest.approx(plain.step(x, classes).loss, rel=tolerance)
    assert_close(all_weights(nets[1]) - start, all_weights(nets[0]) - start, tolerance)


@pytest.mark.parametrize("optimiser", ["", "adam=1"])
def test_momentum_carries_over_to_a_batch_of_another_size(rng, optimiser):
    """Without batch norm, repeating the images changes no mean gradient."""
    text = f"{NET} {optimiser} [connected] output=3 activation=linear [softmax]"
    steady, varied = seeded(text), seeded(text)
    start = all_weights(steady)
    x = images(rng, steady, 2)
    for net, repeats in ((steady, [1] * 6), (varied, [4, 4, 4, 1, 3, 1])):
        trainer = darkpy.Trainer(net, learning_rate=0.001)
        for count in repeats:
            trainer.step(np.tile(x, (count, 1, 1, 1)), [0, 2] * count)
    assert_close(all_weights(varied) - start, all_weights(steady) - start, 1e-4)
    assert varied.architecture.config.batch == 64


def test_the_rate_is_the_cfgs_until_one_is_set(rng):
    net = seeded(CLASSIFIER.replace("decay=0", "policy=poly power=1 max_batches=2"))
    trainer = darkpy.Trainer(net)
    x = images(rng, net, 2)
    assert [trainer.step(x, [0, 1]).rate for _ in range(2)] == pytest.approx([0.005, 0])
    with pytest.raises(darkpy.DarkpyError, match="ends at max_batches=2"):
        trainer.step(x, [0, 1])
    trainer.learning_rate = 0.25
    assert trainer.step(x, [0, 1])[:2] == (3, 0.25)


def test_bad_input_gets_one_line_and_takes_no_step(rng):
    net = seeded(CLASSIFIER)
    start = np.array(net.layers[0].params["weights"])
    trainer = darkpy.Trainer(net)
    x = images(rng, net, 2)
    normalized = seeded(f"{NET} [connected] batch_normalize=1 output=3 [softmax]")
    calls = {
        "either a truth or loss": lambda: trainer.step(x),
        "must be a function": lambda: trainer.step(x, loss=3),
        "at least one image": lambda: trainer.step([], []),
        r"takes float32 \[N, 3, 4, 6\]": lambda: trainer.step(x[:, :2], [0, 1]),
        "one entry for each of the 2": lambda: trainer.step(x, [0]),
        "x or truth has NaN": lambda: trainer.step(x * np.nan, [0, 1]),
        "a number and a gradient": lambda: trainer.step(x, loss=lambda outputs: 1.0),
        r"\[\(2, 3\)\], not \[\(3, 2\)\]": lambda: trainer.step(x, loss=lambda outputs: (1, outputs[0].T)),
        "loss returned NaN": lambda: trainer.step(x, loss=lambda outputs: (1, outputs[0] * np.nan)),
        "a network from darkpy.load": lambda: darkpy.Trainer("net.cfg"),
        "seed must be": lambda: darkpy.Trainer(net, seed=-1),
        "learning_rate must be": lambda: darkpy.Trainer(net, learning_rate=-1).step(x, [0, 1]),
        "variance of one value": lambda: darkpy.Trainer(normalized).step(x[:1], [0]),
        "has no loss": lambda: darkpy.Trainer(seeded(BODY)).step(x, [0, 1]),
        "inference only": lambda: darkpy.Trainer(darkpy.load(write_cfg(CLASSIFIER), precision="int16")).step(x, [0, 1]),
    }
    for words, call in calls.items():
        with pytest.raises(darkpy.DarkpyError, match=words) as error:
            call()
        assert "\n" not in str(error.value)
    np.testing.assert_array_equal(net.layers[0].params["weights"], start)
    assert trainer.step(x, [0, 1]).step == 1


def test_the_manuals_examples_run(rng, capsys):
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    section = page.split("### Your own loop")[1].split("\n## ")[0]
    net = seeded(CLASSIFIER)
    names = {"darkpy": darkpy, "net": net, "batches": [(images(rng, net, 2), [0, 1])] * 3, "target": np.eye(3)[:2]}
    for code in re.findall(r"```python(.*?)```", section, re.DOTALL):
        exec(code, names)
    losses = list(map(float, capsys.readouterr().out.split()))
    assert len(losses) == 4 and losses[2] < losses[0]
