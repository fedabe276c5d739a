"""What can be found wrong before step 1."""

from dataclasses import replace

import numpy as np

from darkpy.architecture import Architecture
from darkpy.backends.base import Backend
from darkpy.data.dataset import Dataset
from darkpy.errors import DarkpyError, log
from darkpy.formats.recipe import UNIMPLEMENTED, Recipe
from darkpy.layers import Detection
from darkpy.layers.detection import SMALLEST_BOX
from darkpy.layers.weighted import Weighted
from darkpy.plan import TrainingPlan


def _divisors(number: int) -> list[int]:
    return [d for d in range(1, min(number, 1 << 16) + 1) if number % d == 0]


def settle_recipe(
    architecture: Architecture, batch: int | None, subdivisions: int | None, max_batches: int | None
) -> Recipe:
    """The cfg's recipe with the user's changes, if the network can train on it."""
    recipe, net = architecture.recipe, architecture.net
    for name, value in (("batch", batch), ("subdivisions", subdivisions), ("max-batches", max_batches)):
        if value is not None and not 1 <= value < 2**31:
            raise DarkpyError(f"--{name} must be at least 1 and below 2^31, not {value}")
    if architecture.head is None:
        raise architecture.layers[-1].section.error("has no loss. End the cfg in [detection], [softmax] or [cost].")
    if architecture.first_learner == len(architecture.layers):
        raise DarkpyError(
            f"{architecture.path}: no layer with weights comes after stopbackward, so nothing would learn"
        )
    net.refuse(**dict.fromkeys(UNIMPLEMENTED, 0))

    if batch and not subdivisions:  # passes no larger than the cfg's, and never of one image if that can be helped
        most = recipe.mini_batch if recipe.mini_batch > 1 else batch
        subdivisions = batch // max((size for size in _divisors(batch) if 1 < size <= most), default=batch)
    batch, subdivisions = batch or recipe.batch, subdivisions or recipe.subdivisions
    if subdivisions > batch:
        raise DarkpyError(f"{subdivisions} subdivisions are more than the batch of {batch} images")
    if batch % subdivisions:
        log.warning(
            f"{subdivisions} subdivisions do not divide a batch of {batch}: as in Darknet, the rest is dropped."
        )
    schedule = replace(recipe.schedule, max_batches=max_batches or recipe.schedule.max_batches)
    recipe = replace(recipe, batch=batch - batch % subdivisions, subdivisions=subdivisions, schedule=schedule)

    if not schedule.max_batches:
        raise net.error("does not say how long to train. Set max_batches, or pass --max-batches.")
    normalized = [layer for layer in architecture.layers if isinstance(layer, Weighted) and layer.batch_normalize]
    if normalized and recipe.batch == 1:
        raise net.error(
            "is set for testing, with batch=1, and batch norm cannot learn from one image. Pass --batch 64.",
            "batch",
        )
    if recipe.mini_batch == 1 and any(layer.output_shape.pixels == 1 for layer in normalized):
        raise net.error(
            "leaves one image a pass, whose variance batch norm cannot take. Lower --subdivisions.",
            "subdivisions",
        )
    return recipe


def check_memory(architecture: Architecture, ops: Backend) -> None:
    recipe, free = architecture.recipe, ops.free_memory()

    def needed(subdivisions: int) -> int:
        weights = 4 * sum(layer.params.size for layer in architecture.layers)
        return weights + TrainingPlan.bytes_needed(architecture, recipe.batch // subdivisions)

    if needed(recipe.subdivisions) > free:
        fitting = next((count for count in _divisors(recipe.batch) if needed(count) <= free), None)
        raise DarkpyError(
            f"{recipe.mini_batch} images a pass need about {needed(recipe.subdivisions) / 1e9:.1f} GB, but "
            f"{ops.description} has {free / 1e9:.1f} GB free. "
            + (f"Pass --subdivisions {fitting}." if fitting else "Even one image a pass would not fit.")
        )


def class_mismatch(dataset: Dataset, architecture: Architecture) -> str | None:
    head, names = architecture.head, dataset.names
    if head is None or names is None or len(names) == head.classes:
        return None
    message = f"{dataset.title}: has {len(names)} classes, but {architecture.path} has {head.classes}."
    if not isinstance(head, Detection):
        return f"{message} Give its last layer with weights {len(names)} outputs."
    outputs = head.grid.side**2 * (5 * head.grid.num + len(names))
    return f"{message}\nSet classes={len(names)} at {head.section.where('classes')}, and output={outputs} before it."


def cautions(dataset: Dataset, architecture: Architecture | None) -> list[str]:
    """What training will pass over, though nothing is wrong with the files."""
    head = architecture.head if architecture else None
    usable = tiny = placed = 0
    for sample in dataset.samples:
        corners = sample.corners[~sample.difficult].clip(0, 1)
        usable += len(corners)
        tiny += int(np.count_nonzero((corners[:, 2:] - corners[:, :2]).min(axis=1) < SMALLEST_BOX))
        if isinstance(head, Detection):
            placed += int(head.encode(corners, np.zeros(len(corners), np.int64))[:, 0].sum())
    found = []
    if dataset.unlabelled:
        found.append(
            f"{len(dataset.unlabelled)} images have no label file and count as background, "
            f"such as {dataset.unlabelled[0]}."
        )
    if tiny:
        found.append(
            f"{tiny} of {usable} boxes are too thin to train on "
            f"(zero area, or under {SMALLEST_BOX:.1%} of the image's side)."
        )
    if isinstance(head, Detection) and (crowded := usable - tiny - placed):
        side = head.grid.side
        found.append(
            f"{crowded} of {usable} boxes share a cell of the {side}x{side} grid, which holds one. "
            "Each pass picks among them at random."
        )
    return found
