"""Darknet's augmentation. This draws a view and moves the boxes with it; the device does the sampling."""

import math

import numpy as np

from darkpy.backends.base import Floats
from darkpy.backends.structs import View
from darkpy.data.dataset import Sample
from darkpy.formats.recipe import Augmentation
from darkpy.layers.base import Shape
from darkpy.views import window_view


def _factor(rng: np.random.Generator, limit: float) -> float:
    """Between 1 and limit, or the reciprocal of that (rand_scale)."""
    value = 1 + rng.random() * (limit - 1)
    return value if rng.random() < 0.5 else 1 / value


def _flip_and_colour(view: View, rng: np.random.Generator, options: Augmentation, target: Shape) -> tuple[View, bool]:
    flipped = options.flip and rng.random() < 0.5
    if flipped:
        last = target.width - 1
        view = View(view.left + last * view.xx, -view.xx, view.xy, view.top + last * view.yx, -view.yx, view.yy)
    hue = (2 * rng.random() - 1) * options.hue
    return View(*view[:6], hue, _factor(rng, options.saturation), _factor(rng, options.exposure)), flipped


def jittered(
    sample: Sample, rng: np.random.Generator, options: Augmentation, jitter: float, target: Shape
) -> tuple[View, Floats]:
    """For [detection] (load_data_region): each edge moves in or out. Gives the boxes' corners in the view."""
    size = np.array([sample.width, sample.height])
    start, end = np.trunc(rng.uniform(-1, 1, (2, 2)) * np.floor(jitter * size))
    extent = size - start - end
    (left, top), (width, height) = start.tolist(), extent.tolist()
    view, flipped = _flip_and_colour(window_view(left, top, width, height, target), rng, options, target)
    corners = ((sample.corners.reshape(-1, 2, 2) * size - start) / extent).astype(np.float32)
    if flipped:
        corners[:, :, 0] = 1 - corners[:, ::-1, 0]
    return view, corners.reshape(-1, 4)


def cropped(sample: Sample, rng: np.random.Generator, options: Augmentation, target: Shape) -> View:
    """For a classifier (random_augment_image): scaled, stretched, turned, and cut at a random place."""
    aspect = _factor(rng, options.aspect)
    shorter = options.min_crop + rng.random() * (options.max_crop - options.min_crop)
    down = min(sample.height, sample.width / aspect) / shorter  # source pixels for one of the input's
    across = down * aspect
    turn = math.radians((2 * rng.random() - 1) * options.angle)
    xx, xy, yx, yy = (
        across * math.cos(turn),
        -across * math.sin(turn),
        down * math.sin(turn),
        down * math.cos(turn),
    )
    x = (sample.width - 1) / 2 + (rng.random() - 0.5) * (sample.width - across * target.width)
    y = (sample.height - 1) / 2 + (rng.random() - 0.5) * (sample.height - down * target.height)
    middle_x, middle_y = (target.width - 1) / 2, (target.height - 1) / 2
    view = View(x - middle_x * xx - middle_y * xy, xx, xy, y - middle_x * yx - middle_y * yy, yx, yy)
    return _flip_and_colour(view, rng, options, target)[0]
