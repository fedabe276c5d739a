"""Anchor boxes by k-means, with 1 - IoU as the distance (the YOLOv2 paper's dimension clusters)."""

import numpy as np
from numpy.typing import NDArray

from darkpy.data.dataset import Dataset
from darkpy.errors import DarkpyError
from darkpy.layers.base import Shape
from darkpy.runtime.preprocessing import patch_for

Sizes = NDArray[np.float64]
RESTARTS = 8
MAX_ITERATIONS = 100
MAX_BOXES = 50_000


def box_sizes(dataset: Dataset, target: Shape, letterbox: bool) -> Sizes:
    """Widths and heights in pixels of the network's input."""
    sizes = []
    for sample in dataset.samples:
        corners = sample.corners[~sample.difficult].clip(0, 1)
        sizes.append((corners[:, 2:] - corners[:, :2]) * patch_for(sample.width, sample.height, target, letterbox)[2:])
    joined = np.concatenate(sizes, dtype=np.float64)
    return np.asarray(joined[joined.min(axis=1) > 0])


def anchor_iou(sizes: Sizes, anchors: Sizes) -> Sizes:
    """The IoU of each box with each anchor, when their centres coincide."""
    intersection = np.minimum(sizes[:, :1], anchors[:, 0]) * np.minimum(sizes[:, 1:], anchors[:, 1])
    return np.asarray(intersection / (sizes.prod(axis=1)[:, None] + anchors.prod(axis=1) - intersection))


def small_side(sizes: Sizes) -> float:
    """The side of a square with the area that one box in twenty is under."""
    return float(np.percentile(np.sqrt(sizes.prod(axis=1)), 5))


def count_distinct(sizes: Sizes) -> int:
    return len(np.unique(sizes.round(2), axis=0))


def cluster(sizes: Sizes, count: int, seed: int = 0) -> tuple[Sizes, float]:
    """The anchors from small to large, and the mean IoU of each box with its best one."""
    rng = np.random.default_rng(seed)
    sample = rng.permutation(sizes)[:MAX_BOXES]
    if (distinct := count_distinct(sample)) < count:
        raise DarkpyError(f"{count} anchors need as many different box sizes, and the data has {distinct}")
    candidates = [_k_means(sample, count, rng) for _ in range(RESTARTS)]
    best = max(candidates, key=lambda a: anchor_iou(sample, a).max(axis=1).mean())
    return best[best.prod(axis=1).argsort()], float(anchor_iou(sizes, best).max(axis=1).mean())


def refine(anchors: Sizes, sizes: Sizes) -> Sizes:
    """One step of k-means: each anchor moves to the boxes that it fits best. One that fits none best stays."""
    assignments = anchor_iou(sizes, anchors).argmax(axis=1)
    # Medians, since IoU cares for ratios and a mean is dragged toward the largest boxes.
    return np.array(
        [np.median(sizes[assignments == i], axis=0) if i in assignments else old for i, old in enumerate(anchors)]
    )


def _k_means(sizes: Sizes, count: int, rng: np.random.Generator) -> Sizes:
    anchors = sizes[rng.integers(len(sizes), size=1)]
    while len(anchors) < count:  # k-means++: far boxes are likelier to start a cluster
        weights = (1 - anchor_iou(sizes, anchors).max(axis=1)) ** 2
        anchors = np.vstack([anchors, sizes[rng.choice(len(sizes), p=weights / weights.sum())]])
    for _ in range(MAX_ITERATIONS):
        moved = refine(anchors, sizes)
        if np.array_equal(moved, anchors):
            break
        anchors = moved
    return anchors
