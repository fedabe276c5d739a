"""Each layer's two passes against a float64 reference and its numerical gradient, on every back end."""

import numpy as np
import pytest
import reference
from helpers import assert_close, darknet_order, network_on, random_truth, seeded_weights, write_cfg

from darkpy.plan import TrainingPlan


def train_pass(net, x, truth, clip=False):
    plan = TrainingPlan(net.architecture, net.ops, len(x), keep=True)
    plan.training.clip = clip
    plan.set_input(net.ops.upload(np.float32(x)))
    net.ops.write(np.float32(truth), plan.training.truth)
    plan.forward()
    plan.backward()
    return plan


def check_layer(ops, rng, section, forward):
    """Puts [cost] after the section. forward(x, params) is the reference."""
    cfg = write_cfg(f"[net] width=5 height=7 channels=4 {section} [cost]")
    net = network_on(ops, cfg, seeded_weights(cfg, faint=False))
    layer = net.layers[0]
    x = np.float64(rng.standard_normal((3, 4, 7, 5), np.float32))
    params = {name: np.float64(values) for name, values in layer.params.items()}
    want = forward(x, params)
    truth = rng.standard_normal(want.shape, np.float32)

    plan = train_pass(net, x, truth)

    def loss():
        return np.sum((forward(x, params) - truth) ** 2) / 2

    buffers = plan.steps[0].buffers
    assert_close(darknet_order(ops, buffers.y), want, what="output")
    assert_close(ops.download(plan.training.loss).sum(), loss(), what="loss")
    assert_close(darknet_order(ops, buffers.dx), reference.numerical_gradient(loss, x), what="dx")
    for name, gradient in buffers.grads.items():
        got = layer.params.specs[name].from_device(ops, gradient)
        assert_close(got, reference.numerical_gradient(loss, params[name]), what=name)


def finish(z, params, activation):
    z = reference.batchnorm(z, params["scales"]) if "scales" in params else z
    biases = params["biases"]
    return reference.ACTIVATIONS[activation](z + (biases if biases.ndim > 1 else biases[:, None, None]))


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations(ops, rng, activation):
    section = f"[convolutional] filters=3 activation={activation}"
    check_layer(ops, rng, section, lambda x, p: finish(reference.convolve(x, p["weights"], 1, 0), p, activation))


@pytest.mark.parametrize("normalize, stride, groups", [(0, 2, 1), (1, 1, 2), (1, 3, 1)])
def test_convolutional(ops, rng, normalize, stride, groups):
    section = (
        f"[conv] batch_normalize={normalize} filters=6 size=3 stride={stride} pad=1 groups={groups} activation=leaky"
    )
    check_layer(
        ops,
        rng,
        section,
        lambda x, p: finish(reference.convolve(x, p["weights"], stride, 1, groups), p, "leaky"),
    )


@pytest.mark.parametrize("normalize", [0, 1])
def test_connected(ops, rng, normalize):
    def forward(x, p):
        return finish((x.reshape(3, -1) @ p["weights"].T)[:, :, None, None], p, "logistic")

    check_layer(ops, rng, f"[connected] output=5 batch_normalize={normalize}", forward)


@pytest.mark.parametrize("size, stride, pad", [(3, 2, 1), (2, 2, 0)])
def test_local(ops, rng, size, stride, pad):
    section = f"[local] filters=2 size={size} stride={stride} pad={pad} activation=leaky"
    check_layer(ops, rng, section, lambda x, p: finish(reference.local(x, p["weights"], stride, pad), p, "leaky"))


@pytest.mark.parametrize("size, stride", [(2, 2), (2, 1), (3, 2), (2, 3)])
def test_maxpool(ops, rng, size, stride):
    check_layer(
        ops,
        rng,
        f"[maxpool] size={size} stride={stride}",
        lambda x, _: reference.maxpool(x, size, stride, size - 1),
    )


def test_avgpool(ops, rng):
    check_layer(ops, rng, "[avgpool]", lambda x, _: x.mean(axis=(2, 3)))


def test_dropout_uses_one_mask_both_ways(ops, rng):
    net = network_on(ops, write_cfg("[net] width=5 height=7 channels=4 [dropout] probability=.4 [cost]"))
    scaled_mask = darknet_order(ops, train_pass(net, np.ones((3, 4, 7, 5)), np.zeros((3, 140))).steps[0].buffers.y)
    assert 0.3 < (scaled_mask == 0).mean() < 0.5
    check_layer(ops, rng, "[dropout] probability=.4", lambda x, _: x * (scaled_mask > 0) / 0.6)


@pytest.mark.parametrize("ending", ["", "[cost]"])
def test_softmax_gives_the_gradient_of_cross_entropy_once(ops, rng, ending):
    net = network_on(ops, write_cfg(f"[net] width=2 height=1 channels=5 [softmax] groups=2 {ending}"))
    x, truth = (
        np.float64(rng.standard_normal((3, 2, 5), np.float32)) + 90,
        np.eye(5)[rng.integers(5, size=(3, 2))],
    )
    x = np.float64(np.float32(x))  # large enough to overflow a naive exp

    def loss():
        return -np.sum(truth * np.log(reference.softmax(x)))

    plan = train_pass(net, x, truth)
    assert_close(ops.download(plan.output), reference.softmax(x))
    assert_close(darknet_order(ops, plan.steps[0].buffers.dx), reference.numerical_gradient(loss, x))
    if not ending:
        assert_close(ops.download(plan.training.loss).sum(), loss())


@pytest.mark.parametrize("options", ["sqrt=1 rescore=1", "sqrt=0", "sqrt=1 forced=1"])
def test_detection_loss_is_half_the_papers(ops, rng, options):
    scales = "coord_scale=5 noobject_scale=.5 object_scale=2 class_scale=3"
    net = network_on(ops, write_cfg(f"[net] inputs=153 [detection] side=3 num=3 classes=2 coords=4 {scales} {options}"))
    grid = net.layers[0].grid
    frozen, truth = (
        np.float64(rng.uniform(-0.3, 1, (3, 153)).astype(np.float32)),
        random_truth(rng, net.layers[0], 3),
    )
    plan = train_pass(net, frozen, truth)
    terms, dx = (
        ops.download(plan.training.loss).reshape(3, 9, 5).sum(1),
        ops.download(plan.steps[0].buffers.dx),
    )
    for n, y in enumerate(frozen.copy()):

        def loss(y=y, n=n):
            return reference.detection_terms(y, frozen[n], truth[n], grid)

        assert_close(terms[n], loss())
        assert_close(dx[n], reference.numerical_gradient(lambda: loss().sum(), y))


def test_random_assignment_picks_every_box_at_first(ops, rng):
    net = network_on(ops, write_cfg("[net] inputs=16 [detection] side=1 num=3 classes=1 coords=4 random=1"))
    plan = train_pass(net, np.zeros((60, 16)), np.tile([1, 1, 0.5, 0.5, 0.2, 0.2], (60, 1)))
    chosen = ops.download(plan.steps[0].buffers.dx).reshape(60, 16)[:, 1:4] < 0
    assert (chosen.sum(axis=1) == 1).all() and (chosen.sum(axis=0) > 10).all()


def test_clipping_limits_the_gradient_entering_connected(ops):
    net = network_on(ops, write_cfg("[net] inputs=2 [connected] output=3 activation=linear [cost]"))
    for clip, want in [(False, [-7, 0.5, 3]), (True, [-1, 0.5, 1])]:
        plan = train_pass(net, np.zeros((1, 2)), [[7, -0.5, -3]], clip)
        assert_close(ops.download(plan.steps[0].buffers.grads["biases"]), want)
