"""The back ends' operations against float64 NumPy. Each test runs on the CPU, the emulator and a GPU."""

import colorsys

import numpy as np
import pytest
import reference
from helpers import as_scores, assert_close, darknet_order

from darkpy.backends.cpu import CpuDevice, native
from darkpy.ops.activation import Activation, Epilogue, activate, activate_backward
from darkpy.ops.batchnorm import (
    BatchStatistics,
    batch_statistics,
    batchnorm_backward,
    fold_batchnorm,
    update_rolling_statistics,
)
from darkpy.ops.conv import conv_forward, conv_input_gradient, conv_weight_gradient, pack_weights
from darkpy.ops.conv_problem import Convolution, ConvProblem
from darkpy.ops.crop import Cropping, crop
from darkpy.ops.dropout import dropout
from darkpy.ops.matmul import matmul, matmul_input_gradient, matmul_weight_gradient
from darkpy.ops.maxpool import maxpool, maxpool_backward
from darkpy.ops.nms import BROKEN_SCORE, NmsLimits, non_maximum_suppression
from darkpy.ops.optimizer import adam_update, sgd_update
from darkpy.ops.resize import Patch, Piece, View, sample_images
from darkpy.ops.transpose import transpose
from darkpy.ops.window import Window
from darkpy.runtime.network import conv_selector


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def channels_last(device, x):
    return device.upload(np.ascontiguousarray(x.transpose(0, 2, 3, 1)))


def unwritten(device, *shape):
    return device.upload(np.full(shape, np.nan, np.float32))


def clock(device, seed, seen):
    return device.upload(np.array([seed, seen], np.int64))


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 33, 65), (2, 3, 300), (40, 9, 5), (1, 270, 290)])
def test_transpose(device, rng, shape):
    x, out = normal(rng, *shape), unwritten(device, shape[0], shape[2], shape[1])
    transpose(device, device.upload(x), *shape[1:], out)
    np.testing.assert_array_equal(device.download(out), x.transpose(0, 2, 1))


@pytest.mark.parametrize(
    "m, groups, f, k",
    [(1, 1, 1, 1), (2, 1, 7, 9001), (5, 3, 9, 37), (3000, 1, 19, 21), (200, 1, 210, 300), (8, 4, 33, 1100)],
)
def test_the_three_gemms(device, rng, m, groups, f, k):
    x, w, dy, before = (
        normal(rng, m, groups, k),
        normal(rng, groups, f, k),
        normal(rng, m, groups, f),
        normal(rng, groups, f, k),
    )
    y, dx, dw = unwritten(device, *dy.shape), unwritten(device, *x.shape), device.upload(before)
    matmul(device, device.upload(x), device.upload(w), y)
    matmul_input_gradient(device, device.upload(dy), device.upload(w), dx)
    matmul_weight_gradient(device, device.upload(x), device.upload(dy), dw)
    assert_close(device.download(y), np.einsum("mgk,gfk->mgf", np.float64(x), w))
    assert_close(device.download(dx), np.einsum("mgf,gfk->mgk", np.float64(dy), w))
    assert_close(device.download(dw), before + np.einsum("mgf,mgk->gfk", np.float64(dy), x))


def convolution_results(device, choice, conv, x, weights, dy, epilogue, pool):
    """The bare result, the one with the epilogue, and both gradients, by the algorithms that --conv would choose."""
    selector = conv_selector(device, choice)
    forward, for_input, for_weights = (
        selector.select(ConvProblem(role, conv, x.shape[0]))
        for role in ("forward", "input gradient", "weight gradient")
    )
    batch, height, width, filters = dy.shape
    z = unwritten(device, *dy.shape)
    y = unwritten(device, batch, height // 2, width // 2, filters) if pool else unwritten(device, *dy.shape)
    dx = unwritten(device, *x.shape)
    dweights = device.upload(np.ones(weights.shape, np.float32))
    packed = pack_weights(device, forward, weights, conv)
    conv_forward(device, forward, x, packed, conv, out=z)
    conv_forward(device, forward, x, packed, conv, out=y, epilogue=epilogue, pool=pool)
    conv_input_gradient(device, for_input, dy, weights, conv, out=dx)
    conv_weight_gradient(device, for_weights, x, dy, conv, add_to=dweights)
    return [device.download(result) for result in (z, y, dx, dweights)]


def check_convolution(device, rng, batch, height, width, channels, filters, size, stride, padding, groups):
    """Holds im2col + GEMM to NumPy, and the algorithm that is chosen by default to both."""
    x = normal(rng, batch, channels, height, width)
    weights = normal(rng, filters, channels // groups, size, size)
    gain = normal(rng, filters)
    shift = normal(rng, filters)
    z = reference.convolve(x, weights, stride, padding, groups)
    dy = normal(rng, *z.shape)
    y = reference.ACTIVATIONS["leaky"](z * gain[:, None, None] + shift[:, None, None])
    pool = groups == 1 and z.shape[2] % 2 == z.shape[3] % 2 == 0
    if pool:
        y = reference.maxpool(y, 2, 2, 0)
    dx, dweights = reference.convolve_gradients(x, weights, dy, stride, padding, groups)
    wanted = [values.transpose(0, 2, 3, 1) for values in (z, y, dx, 1 + dweights)]

    operands = {
        "conv": Convolution(Window(height, width, channels, *z.shape[2:], size, stride, padding), filters, groups),
        "x": channels_last(device, x),
        "weights": channels_last(device, weights).reshape((groups, filters // groups, -1)),
        "dy": channels_last(device, dy),
        "epilogue": Epilogue(device.upload(gain), device.upload(shift), Activation.leaky),
        "pool": pool,
    }
    plain_results = convolution_results(device, "im2col", **operands)
    fast_results = convolution_results(device, "auto", **operands)
    for name, plain, fast, want in zip(("z", "y", "dx", "dw"), plain_results, fast_results, wanted, strict=True):
        assert_close(plain, want, what=f"{name} by im2col")
        assert_close(fast, want, what=name)
        assert_close(fast, plain, what=f"{name} against im2col")


CONVOLUTIONS = {  # batch, height, width, channels, filters, size, stride, padding, groups
    "first layer": (2, 20, 27, 3, 32, 7, 2, 3, 1),
    "first layer, pooled": (2, 6, 38, 3, 16, 3, 1, 1, 1),
    "first layer, pooled with a stride": (1, 8, 44, 3, 37, 3, 2, 1, 1),
    "first layer, narrow": (3, 5, 3, 3, 8, 3, 1, 0, 1),
    "pointwise, thin": (2, 25, 27, 4, 24, 1, 1, 0, 1),
    "pointwise": (3, 6, 10, 21, 35, 1, 1, 0, 1),
    "pointwise, deep": (1, 4, 2, 600, 20, 1, 1, 0, 1),
    "pointwise with a stride": (2, 7, 6, 8, 5, 1, 2, 0, 1),
    "pointwise in groups": (2, 3, 5, 12, 9, 1, 1, 0, 3),
    "groups": (2, 9, 8, 8, 6, 3, 2, 1, 2),
    "depthwise": (2, 8, 6, 19, 19, 5, 1, 2, 19),
    "depthwise with a stride": (3, 13, 21, 24, 24, 3, 2, 1, 24),
    "depthwise, wider than its image": (1, 2, 3, 5, 5, 5, 1, 4, 5),
    "depthwise 3 x 3": (2, 5, 13, 12, 12, 3, 1, 1, 12),
    "depthwise with a stride, even width": (1, 6, 8, 9, 9, 3, 2, 1, 9),
    "depthwise, one pixel": (2, 1, 1, 3, 3, 3, 1, 1, 3),
    "depthwise 7 x 7 with a stride": (1, 9, 20, 8, 8, 7, 3, 3, 8),
    "groups of 4": (2, 5, 11, 20, 20, 3, 1, 1, 5),
    "groups of 4, narrow image": (1, 4, 2, 8, 8, 3, 1, 1, 2),
    "groups of 8": (1, 9, 7, 24, 24, 3, 2, 1, 3),
    "even size": (1, 7, 9, 5, 3, 2, 1, 1, 1),
    "stride over size": (2, 11, 10, 4, 7, 2, 3, 0, 1),
    "long window rows": (1, 5, 5, 190, 17, 3, 2, 1, 1),
    "winograd": (2, 10, 14, 32, 64, 3, 1, 1, 1),
    "winograd, four tiles": (1, 7, 8, 80, 64, 3, 1, 1, 1),
    "winograd, one pixel": (1, 1, 1, 32, 32, 3, 1, 1, 1),
    "winograd, unpadded": (2, 9, 7, 160, 32, 3, 1, 0, 1),
    "winograd, wide padding": (1, 5, 6, 32, 160, 3, 1, 2, 1),
    "winograd, many tiles": (3, 29, 23, 64, 32, 3, 1, 1, 1),
    "winograd, many tiles of few channels": (12, 17, 17, 32, 64, 3, 1, 1, 1),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(device, rng, case):
    check_convolution(device, rng, *CONVOLUTIONS[case])


@pytest.mark.parametrize("instruction_set", native.instruction_sets())
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_the_number_of_threads_changes_no_bit_of_a_convolution(rng, case, instruction_set):
    batch, height, width, channels, filters, size, stride, padding, groups = CONVOLUTIONS[case]
    out_size = [(side + 2 * padding - size) // stride + 1 for side in (height, width)]
    operands = {
        "conv": Convolution(Window(height, width, channels, *out_size, size, stride, padding), filters, groups),
        "x": normal(rng, batch, height, width, channels),
        "weights": normal(rng, groups, filters // groups, size * size * channels // groups),
        "dy": normal(rng, batch, *out_size, filters),
        "epilogue": Epilogue(normal(rng, filters), normal(rng, filters), Activation.leaky),
        "pool": False,
    }
    wanted = convolution_results(CpuDevice(1, instruction_set), "auto", **operands)
    for threads in 2, 5:
        results = convolution_results(CpuDevice(threads, instruction_set), "auto", **operands)
        assert all(map(np.array_equal, results, wanted))


def test_convolutions_of_random_shapes(device, rng):
    for _ in range(25):
        size, stride, groups, batch = rng.integers(1, [5, 4, 4, 4]).tolist()
        height, width = (size + rng.integers(0, 9, 2)).tolist()
        channels, filters = (groups * rng.choice([1, 2, 3, 4, 16, 17], 2)).tolist()
        check_convolution(
            device, rng, batch, height, width, channels, filters, size, stride, int(rng.integers(size)), groups
        )


@pytest.mark.parametrize("size, stride, padding", [(2, 2, 1), (2, 1, 1), (3, 2, 2), (3, 3, 0), (2, 3, 1), (5, 1, 4)])
def test_maxpool_padding_never_wins(device, rng, size, stride, padding):
    x = -1 - rng.random((2, 19, 13, 7), np.float32)  # all negative: padding with zeros would show
    want = reference.maxpool(x, size, stride, padding)
    out = unwritten(device, 2, *want.shape[2:], 19)
    maxpool(device, channels_last(device, x), Window(13, 7, 19, *want.shape[2:], size, stride, padding // 2), out)
    np.testing.assert_array_equal(darknet_order(device, out), want)


def test_maxpool_of_many_channels_and_its_gradient(device, rng):
    x = normal(rng, 1, 83, 5, 5)
    window = Window(5, 5, 83, 1, 1, size=5, stride=1, padding=0)
    y, dx = unwritten(device, 83), unwritten(device, 1, 5, 5, 83)
    argmax = device.empty((83,), np.int32)
    for kept in None, argmax:
        maxpool(device, channels_last(device, x), window, y, kept)
        np.testing.assert_array_equal(device.download(y), x.max(axis=(0, 2, 3)))
    maxpool_backward(device, y, argmax, window, dx)
    np.testing.assert_array_equal(darknet_order(device, dx), x * (x == x.max(axis=(2, 3), keepdims=True)))


def test_maxpool_gives_a_tie_to_the_first_and_passes_nan_on(device):
    x = np.float32([[0, 1, 5, np.nan], [1, 1, 6, 7]]).reshape(1, 2, 4, 1)
    window, y, argmax, dx = (
        Window(2, 4, 1, 1, 2, 2, 2, 0),
        device.empty((2,)),
        device.empty((2,), np.int32),
        unwritten(device, 8),
    )
    maxpool(device, device.upload(x), window, y, argmax)
    maxpool_backward(device, device.upload(np.float32([2, 3])), argmax, window, dx)
    np.testing.assert_array_equal(device.download(y), [1, np.nan])
    np.testing.assert_array_equal(device.download(dx), [0, 2, 0, 3, 0, 0, 0, 0])


@pytest.mark.parametrize("rows, width", [(2, 1), (1000, 35), (40_000, 3)])
def test_moments_of_nearly_constant_channels(device, rng, rows, width):
    z = 100 + 0.01 * normal(rng, rows, width)
    batch = BatchStatistics(unwritten(device, width), unwritten(device, width))
    rolling = BatchStatistics(*(device.upload(np.full(width, value, np.float32)) for value in (50, 1e-4)))
    batch_statistics(device, device.upload(z), batch)
    update_rolling_statistics(device, batch, rolling, weight=0.25)
    mean, variance = np.float64(z).mean(0), np.float64(z).var(0, ddof=1)
    assert_close(device.download(batch.mean), mean, 1e-7)
    assert_close(device.download(batch.variance), variance)
    assert_close(device.download(rolling.mean), 0.75 * 50 + 0.25 * mean)
    assert_close(device.download(rolling.variance), 0.75e-4 + 0.25 * variance)


def test_batchnorm_gradient_over_many_rows(device, rng):
    z, dy, scales, biases = 3 + normal(rng, 700, 37), normal(rng, 700, 37), normal(rng, 37), normal(rng, 37)
    statistics, epilogue = (
        BatchStatistics(device.empty((37,)), device.empty((37,))),
        Epilogue(device.empty((37,)), device.empty((37,)), Activation.tanh),
    )
    zs, dz, dbiases, dscales = device.upload(z), device.upload(dy), device.zeros((37,)), device.zeros((37,))
    batch_statistics(device, zs, statistics)
    fold_batchnorm(device, device.upload(scales), device.upload(biases), statistics, epilogue)
    terms = batchnorm_backward(device, zs, dz, epilogue, statistics, dbiases, dscales)
    activate_backward(device, zs, dz, epilogue, terms)

    deviation = np.sqrt(np.float64(z).var(0, ddof=1) + 1e-5)
    normalised = (z - np.float64(z).mean(0)) / deviation
    g = dy / np.cosh(normalised * scales + biases) ** 2
    assert_close(device.download(dbiases), g.sum(0))
    assert_close(device.download(dscales), (g * normalised).sum(0))
    assert_close(device.download(dz), scales / deviation * (g - g.mean(0) - normalised * (g * normalised).sum(0) / 699))


def test_dropout_masks_follow_the_image_not_the_batch(device):
    def masks(seed, seen, layer, batch):
        out = unwritten(device, batch, 5000)
        dropout(device, device.upload(np.ones((batch, 5000), np.float32)), 0.25, clock(device, seed, seen), layer, out)
        return device.download(out)

    first = masks(1, 0, 3, 4)
    assert set(first.ravel()) == {0, np.float32(1 / 0.75)}
    assert abs((first == 0).mean() - 0.25) < 0.01
    np.testing.assert_array_equal(masks(1, 2, 3, 2), first[2:])
    for other in masks(2, 0, 3, 1)[0], masks(1, 0, 4, 1)[0], first[1], np.roll(first[0], 1):
        assert abs(np.corrcoef(other, first[0])[0, 1]) < 0.05


def test_crop_takes_the_centre_or_any_mirrored_window(device, rng):
    x = np.repeat(rng.random((1, 6, 7, 3), np.float32), 150, axis=0)
    cropping, out = Cropping(6, 7, 3, 5, 4, 1, 0, 0, 1, 1, 0), unwritten(device, 150, 5, 4, 3)
    crop(device, device.upload(x), cropping, None, 0, out)
    assert_close(device.download(out), 2 * x[:, :5, 1:5] - 1)

    crop(device, device.upload(x), cropping, clock(device, 0, 0), 0, out)
    windows = np.array(
        [2 * x[0, y : y + 5, left : left + 4][:, ::way] - 1 for y, left in np.ndindex(2, 4) for way in (1, -1)]
    )
    matches = abs(device.download(out)[:, None] - windows).max(axis=(2, 3, 4)) < 1e-6
    assert matches.any(axis=1).all() and matches.any(axis=0).all()


def test_sampling_is_bilinear_and_repeats_the_edge(device):
    y, x = np.mgrid[:9, :13]
    pixels = np.stack([10 * x, 20 * y, x * y], axis=2).astype(np.uint8)  # bilinear in x and y, so exact anywhere
    out = unwritten(device, 1, 11, 10, 3)
    sample_images(device, [[Piece(pixels, View(14.5, -1.7, 0.1, -2, 0.2, 1.1), Patch(0, 0, 10, 11))]], out)
    y, x = np.mgrid[:11, :10]
    x, y = (14.5 - 1.7 * x + 0.1 * y).clip(0, 12), (-2 + 0.2 * x + 1.1 * y).clip(0, 8)
    assert_close(device.download(out), np.stack([10 * x, 20 * y, x * y], axis=2) / 255)


@pytest.mark.parametrize("hue, saturation, exposure", [(0.1, 1.5, 0.7), (-0.3, 0.6, 1.4)])
def test_colour_shift_is_hsv(device, rng, hue, saturation, exposure):
    pixels = rng.integers(256, size=(1, 300, 3), dtype=np.uint8)
    pixels[0, :4] = [(0, 0, 0), (90, 90, 90), (255, 255, 0), (7, 200, 200)]
    out = unwritten(device, 1, 1, 300, 3)
    sample_images(
        device, [[Piece(pixels, View(0, 1, 0, 0, 0, 1, hue, saturation, exposure), Patch(0, 0, 300, 1))]], out
    )
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels[0] / 255]
    want = [colorsys.hsv_to_rgb((h + hue) % 1, s * saturation, v * exposure) for h, s, v in hsv]
    assert_close(device.download(out), np.clip(want, 0, 1))


@pytest.mark.parametrize("threshold, max_iou, power", [(0.2, 0.4, 0), (0, 0.1, 0), (0.99, 0.5, 0), (0, 0.2, 0.6)])
def test_suppression_is_greedy_within_each_class(device, rng, threshold, max_iou, power):
    boxes, scores = rng.uniform(0.2, 0.6, (2, 75, 4)).astype(np.float32), np.round(normal(rng, 2, 3, 75), 1)
    scores[0, 0, 0] = np.nan
    found = non_maximum_suppression(
        device, device.upload(boxes), device.upload(scores), NmsLimits(threshold, max_iou, power)
    )
    want = [[reference.suppress(boxes[n], row, threshold, max_iou, power) for row in scores[n]] for n in range(2)]
    np.testing.assert_array_equal([as_scores(own, boxes[n], 3) for n, own in enumerate(found)], want)
    assert found[0].best_score > BROKEN_SCORE and found[1].best_score == scores[1].max()


def test_an_nms_limit_of_1_keeps_even_equal_boxes(device):
    boxes = device.upload(np.full((1, 2, 4), 0.5, np.float32))
    scores = device.upload(np.float32([[[0.75, 0.5]]]))
    [found] = non_maximum_suppression(device, boxes, scores, NmsLimits(0.2, 1))
    assert found.scores.tolist() == [0.75, 0.5]


def test_sgd_update(device, rng):
    w, v = normal(rng, 1003), normal(rng, 1003)
    ws, vs = device.upload(w), device.upload(v)
    sgd_update(device, ws, vs, rate=device.upload(np.float32([0.5])), rate_scale=3, momentum=0.9, decay=0.01, batch=8)
    pull = v + 0.01 * 8 * np.float64(w)
    assert_close(device.download(ws), w - 0.5 * 3 / 8 * pull)
    assert_close(device.download(vs), 0.9 * pull)


def test_adam_update(device, rng):
    w, g, mean, square = normal(rng, 1003), normal(rng, 1003), normal(rng, 1003), rng.random(1003, np.float32)
    ws, state = device.upload(w), [device.upload(values) for values in (g, mean, square)]
    adam_update(
        device,
        ws,
        state[0],
        mean=state[1],
        square=state[2],
        step=device.upload(np.float32([0.5, 0.19, 0.75])),
        rate_scale=3,
        beta1=0.9,
        beta2=0.5,
        epsilon=0.01,
        decay=0.01,
        batch=8,
    )
    pull = g + 0.08 * np.float64(w)
    mean, square = 0.9 * mean + 0.1 * pull, 0.5 * square + 0.5 * pull**2
    assert_close(device.download(ws), w - 1.5 * (mean / 0.19) / (np.sqrt(square / 0.75) + 0.01))
    assert_close([device.download(values) for values in state], [0 * g, mean, square])


@pytest.mark.parametrize("name", ["logistic", "swish", "mish"])
def test_smooth_activations_far_from_zero(device, name):
    x = np.float32([*np.linspace(-30, 30, 601), -700, -100, 100, 700, np.nan])[:, None]
    epilogue, y, dx = (
        Epilogue(None, None, Activation[name]),
        unwritten(device, *x.shape),
        device.upload(np.ones_like(x)),
    )
    activate(device, device.upload(x), epilogue, y)
    activate_backward(device, device.upload(x), dx, epilogue)
    f, x = reference.ACTIVATIONS[name], np.float64(x[:-1])
    assert np.isnan(device.download(y)[-1]).all()
    np.testing.assert_allclose(device.download(y)[:-1], f(x), rtol=2e-6, atol=1e-30, equal_nan=False)
    assert_close(device.download(dx)[:-1], (f(x + 1e-5) - f(x - 1e-5)) / 2e-5)
