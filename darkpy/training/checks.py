"""What can be found wrong before step 1."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from darkpy.backends.device import Floats, divide_up
from darkpy.data.dataset import Dataset
from darkpy.errors import DarkpyError, log
from darkpy.formats.images import MODES
from darkpy.formats.training_config import TrainingConfig
from darkpy.graph.architecture import Architecture
from darkpy.layers import Detection, Detector
from darkpy.layers.anchored import AnchoredHead
from darkpy.layers.weighted import Weighted


def divisors(number: int) -> list[int]:
    return [d for d in range(1, min(number, 1 << 16) + 1) if number % d == 0]


def require_trainable(architecture: Architecture) -> None:
    architecture.require_loss(for_a_run=True)
    if architecture.first_learner == len(architecture.layers):
        raise DarkpyError(
            f"{architecture.path}: no layer with weights comes after stopbackward, so nothing would learn"
        )


def _normalized(architecture: Architecture) -> list[Weighted]:
    return [layer for layer in architecture.layers if isinstance(layer, Weighted) and layer.batch_normalize]


def normalizes_single_values(architecture: Architecture) -> bool:
    """Whether a batch norm gets one value a channel from each image, so that one image has no variance."""
    return any(layer.output_shape.pixels == 1 for layer in _normalized(architecture))


def settle_config(
    architecture: Architecture, batch: int | None, subdivisions: int | None, max_batches: int | None
) -> TrainingConfig:
    """The cfg's training configuration with the user's changes, if the network can train on it."""
    config = architecture.config
    net = architecture.net
    for name, value in (("batch", batch), ("subdivisions", subdivisions), ("max-batches", max_batches)):
        if value is not None and not 1 <= value < 2**31:
            raise DarkpyError(f"--{name} must be at least 1 and below 2^31, not {value}")
    require_trainable(architecture)

    if batch and not subdivisions:  # passes no larger than the cfg's, and never of one image if that can be helped
        most = config.mini_batch if config.mini_batch > 1 else batch
        subdivisions = batch // max((size for size in divisors(batch) if 1 < size <= most), default=batch)
    batch = batch or config.batch
    subdivisions = subdivisions or config.subdivisions
    if subdivisions > batch:
        raise DarkpyError(f"{subdivisions} subdivisions are more than the batch of {batch} images")
    if batch % subdivisions:
        log.warning(
            f"{subdivisions} subdivisions do not divide a batch of {batch}: as in Darknet, the rest is dropped."
        )
    schedule = replace(config.schedule, max_batches=max_batches or config.schedule.max_batches)
    config = replace(config, batch=batch - batch % subdivisions, subdivisions=subdivisions, schedule=schedule)

    if not schedule.max_batches:
        raise net.error("does not say how long to train. Set max_batches, or pass --max-batches.")
    normalized = _normalized(architecture)
    if normalized and config.batch == 1 and architecture.config.batch > 1:
        raise DarkpyError("batch norm cannot learn from one image. Pass a --batch of 2 or more.")
    if normalized and config.batch == 1:
        raise net.error(
            "is set for testing, with batch=1, and batch norm cannot learn from one image. Pass --batch 64.",
            "batch",
        )
    if config.mini_batch == 1 and normalizes_single_values(architecture):
        raise net.error(
            "leaves one image a pass, whose variance batch norm cannot take. Lower --subdivisions.",
            "subdivisions",
        )
    return config


def share_config(architecture: Architecture, ranks: int) -> TrainingConfig:
    """Each rank takes as many passes. There are more of them than the cfg's only if those cannot be shared out."""
    config = architecture.config
    if ranks == 1:
        return config
    has_batch_norm = bool(_normalized(architecture))
    least = 2 if has_batch_norm else 1  # images in a pass
    fewest = divide_up(config.subdivisions, ranks) * ranks  # passes in a step
    passes = next((n for n in range(fewest, config.batch // least + 1, ranks) if config.batch % n == 0), None)
    if passes is None:
        fitting = max(least, divide_up(config.batch, fewest)) * fewest
        size = " of the 2 images or more that batch norm needs" if has_batch_norm else ""
        raise DarkpyError(
            f"a batch of {config.batch} cannot be shared by {ranks} ranks in {fewest} equal passes{size}. "
            f"Pass --batch {fitting} --subdivisions {fewest}, or use fewer ranks."
        )
    if passes != config.subdivisions:
        log.info(f"{ranks} ranks take {passes} passes a step instead of {config.subdivisions}.")
    return replace(config, subdivisions=passes)


def channel_mismatch(architecture: Architecture) -> str | None:
    channels = architecture.input_shape.channels
    if channels in MODES:
        return None
    return f"{architecture.net.where('channels')}: has channels={channels}, but images are read with 1 or 3. Set one."


def class_mismatch(dataset: Dataset, architecture: Architecture) -> str | None:
    head = architecture.head
    names = dataset.names
    if head is None or names is None or len(names) == head.classes:
        return None
    message = f"{dataset.title}: has {len(names)} classes, but {architecture.path} has {head.classes}."
    if not isinstance(head, Detector):
        return f"{message} Give its last layer with weights {len(names)} outputs."
    if not isinstance(head, Detection):
        filters = head.num * (5 + len(names))
        return f"{message}\nSet classes={len(names)} in each [{head.section.kind}], and filters={filters} before it."
    outputs = head.grid.side**2 * (5 * head.grid.num + len(names))
    return f"{message}\nSet classes={len(names)} at {head.section.where('classes')}, and output={outputs} before it."


def _crowded_out(head: Detector, owners: NDArray[np.int64], corners: Floats) -> int:
    """How many boxes find no place in their image's truth. `owners` has the image of each."""
    if isinstance(head, Detection):
        side = head.grid.side
        centres = (corners[:, :2].astype(np.float64) + corners[:, 2:]) / 2
        columns, rows = (centres * side).astype(np.int64).T
        return len(owners) - len(np.unique((owners * side + rows) * side + columns))
    assert isinstance(head, AnchoredHead)
    return int((np.bincount(owners) - head.most_truths).clip(0).sum())


def cautions(dataset: Dataset, architecture: Architecture | None) -> list[str]:
    """What training will pass over, though nothing is wrong with the files."""
    head = architecture.detectors[-1] if architecture and architecture.detectors else None
    smallest = (head or Detector).smallest_box
    if not dataset.samples:
        return []
    owners = np.repeat(np.arange(len(dataset.samples)), [len(sample.classes) for sample in dataset.samples])
    corners = np.concatenate([sample.corners for sample in dataset.samples]).clip(0, 1)
    easy = ~np.concatenate([sample.difficult for sample in dataset.samples])
    trainable = easy & ((corners[:, 2:] - corners[:, :2]).min(axis=1) >= smallest)
    usable = np.count_nonzero(easy)
    thin = usable - np.count_nonzero(trainable)
    found = []
    if thin:
        found.append(
            f"{thin} of {usable} boxes are too thin to train on: zero area, or under {smallest:.1%} of a side."
        )
    if head and (crowded := _crowded_out(head, owners[trainable], corners[trainable])):
        grid = f"share a cell of the {head.columns}x{head.rows} grid, which holds one"
        reason = grid if isinstance(head, Detection) else "are more than max= allows in one image"
        found.append(f"{crowded} of {usable} boxes {reason}. Each pass picks among them at random.")
    return found
