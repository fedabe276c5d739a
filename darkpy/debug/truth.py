"""The ways in which a user can say what is in an image, turned into a head's own layout."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from darkpy.backends.device import Floats
from darkpy.data.mixup import class_truth
from darkpy.errors import DarkpyError
from darkpy.formats.darknet_labels import read_darknet_labels
from darkpy.formats.files import PathLike
from darkpy.formats.images import ImageLike
from darkpy.formats.voc import read_voc_labels
from darkpy.layers import Detector
from darkpy.ops.resize import Piece
from darkpy.runtime.network import Network

# A label file, a classifier's class by id or name, rows of (class, x, y, width, height), or the head's own layout.
ImageTruth = PathLike | int | Sequence[Sequence[float | str]] | NDArray[np.generic]
Truth = ImageTruth | Sequence[ImageTruth]


def encode_truth(network: Network, truth: Any, pieces: list[Piece | None], single: bool) -> Floats:
    """`pieces` has each image's place in the input, where it came as an image. `single` is one image, not in a list."""
    head = network.architecture.head
    batch = len(pieces)
    if head is None:
        raise network.layers[-1].section.error("has no loss, so there is nothing to compare a truth with")
    if isinstance(truth, np.ndarray) and not truth.ndim:
        truth = truth.item()
    if isinstance(truth, np.ndarray) and truth.size == batch * head.truth_size and truth.shape[-1] != 5:  # not rows
        return truth.astype(np.float32).reshape(batch, -1)
    truths = [truth] if single else truth
    if isinstance(truths, str) or not hasattr(truths, "__len__") or len(truths) != batch:
        raise DarkpyError(f"truth needs one entry for each of the {batch} images, or {head.truth_size} values for each")
    if isinstance(head, Detector):
        return np.stack(
            [_objects(network, head, one, piece).ravel() for one, piece in zip(truths, pieces, strict=True)]
        )
    smoothing = network.architecture.config.label_smoothing
    return np.stack([class_truth(_class_id(network, one), head.classes, smoothing) for one in truths])


def true_objects(network: Network, truth: ImageTruth, image: ImageLike) -> Floats:
    """Those that a detector's loss sees, as rows of x, y, width and height in fractions of the input, and class."""
    head = network.architecture.detectors[-1]
    return head.objects(_objects(network, head, truth, network.fit(image)))


def _class_id(network: Network, kind: Any) -> int:
    return network.class_ids([kind])[0]


def _objects(network: Network, head: Detector, truth: Any, piece: Piece | None) -> Floats:
    shape = network.architecture.input_shape
    if isinstance(truth, str | os.PathLike):
        path = Path(truth)
        height, width, _ = piece.pixels.shape if piece else shape
        found = read_voc_labels(path) if path.suffix.lower() == ".xml" else read_darknet_labels(path)
        if found.errors:
            raise DarkpyError(found.errors[0])
        boxes = zip(found.labels, found.fractions(width, height), strict=True)
        objects = [(label.kind, box) for label, box in boxes if not label.difficult]
    else:
        try:
            objects = [(kind, (x - w / 2, y - h / 2, x + w / 2, y + h / 2)) for kind, x, y, w, h in truth]
        except (TypeError, ValueError):
            raise DarkpyError("an image's truth is a label file, or rows of (class, x, y, width, height)") from None
    corners = np.array([box for _, box in objects], float).reshape(-1, 2, 2)
    if not (abs(corners - 0.5) < 1.5).all():
        raise DarkpyError("a truth's x, y, width and height are fractions of the image, from 0 to 1")
    if piece:
        corners = (corners.clip(0, 1) * piece.patch[2:] + piece.patch[:2]) / (shape.width, shape.height)
    classes = np.array([_class_id(network, kind) for kind, _ in objects], np.int64)
    return head.encode(corners.reshape(-1, 4).astype(np.float32), classes)
