"""Average precision as the PASCAL VOC devkit computes it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]


@dataclass
class Boxes:
    """One image's truths or detections. Corners are in pixels."""

    corners: Doubles
    classes: NDArray[np.int64]
    scores: Doubles  # detections only
    difficult: NDArray[np.bool_]  # truths only


@dataclass
class Curve:
    """One class's detections, best first, as the precision and recall after each."""

    precision: Doubles
    recall: Doubles
    truths: int

    def average_precision(self, eleven_points: bool = False) -> float:
        """The area under the curve made monotone: exactly (VOC 2010 on), or at recalls 0, 0.1 ... 1 (VOC 2007)."""
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        if eleven_points:
            return float(np.append(envelope, 0)[np.searchsorted(self.recall, np.arange(11) / 10)].mean())
        return float(envelope @ np.diff(self.recall, prepend=0))


def overlaps(a: Doubles, b: Doubles) -> Doubles:
    """IoU [len(a), len(b)]. VOC counts both edge pixels, so every side is one longer."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2]) + 1
    shared = sides.clip(0).prod(axis=2)
    area_a, area_b = ((boxes[:, 2:] - boxes[:, :2] + 1).prod(axis=1) for boxes in (a, b))
    result: Doubles = shared / (area_a[:, None] + area_b - shared)
    return result


def outcomes_of(truth: Boxes, found: Boxes, min_iou: float) -> NDArray[np.int64]:
    """For each detection: 1 if it is the best on a truth, 0 if false, -1 if on a difficult truth and so not counted."""
    outcomes = np.zeros(len(found.classes), np.int64)
    if len(truth.classes):
        iou = overlaps(found.corners, truth.corners) * (found.classes[:, None] == truth.classes)
        nearest, taken = iou.argmax(axis=1), set()
        hits = np.flatnonzero(iou.max(axis=1) >= min_iou)
        for i in hits[np.argsort(-found.scores[hits], kind="stable")]:
            outcomes[i] = -1 if truth.difficult[nearest[i]] else nearest[i] not in taken
            taken.add(nearest[i])
    return outcomes


def curves(truths: list[Boxes], detections: list[Boxes], min_iou: float = 0.5) -> dict[int, Curve]:
    """By class, for the classes that have truths. Equal scores keep their order."""
    outcomes = np.concatenate([outcomes_of(*pair, min_iou) for pair in zip(truths, detections, strict=True)])
    classes = np.concatenate([found.classes for found in detections])
    scores = np.concatenate([found.scores for found in detections])
    counts = np.bincount(np.concatenate([truth.classes[~truth.difficult] for truth in truths]))
    result = {}
    for class_id in np.flatnonzero(counts).tolist():
        counted = (classes == class_id) & (outcomes >= 0)
        correct = outcomes[counted][np.argsort(-scores[counted], kind="stable")].cumsum()
        precision = correct / np.arange(1, len(correct) + 1)
        result[class_id] = Curve(precision, correct / counts[class_id], int(counts[class_id]))
    return result
