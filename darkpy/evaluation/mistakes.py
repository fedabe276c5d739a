"""What goes wrong at one threshold: the confusion matrix, and the images with the most mistakes."""

import heapq
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile, gettempdir

import numpy as np
from numpy.typing import NDArray

from darkpy.evaluation.precision import IGNORED, TRUE_POSITIVE, Boxes, overlaps
from darkpy.evaluation.score import Findings, ImageFindings, outcomes_by
from darkpy.formats.files import explained

BACKGROUND = -1  # stands for the class of no truth, or of no detection
WORST_IMAGES = 12
BYTES_IN_MEMORY = 1 << 18
RECORD = np.dtype([("corners", np.float32, 4), ("score", np.float32), ("class", np.int32)])


@dataclass
class ImageMistakes:
    image: ImageFindings  # with only the detections that count
    correct: NDArray[np.bool_]  # of the detections
    missed: NDArray[np.bool_]  # of the truths

    @property
    def count(self) -> int:
        return int((~self.correct).sum() + self.missed.sum())


@dataclass
class Mistakes:
    names: list[str]
    threshold: float
    confusion: Counter[tuple[int, int]]  # by the true class and the detected one
    worst: list[ImageMistakes]  # the worst first


class DetectionSpool:
    """Detections wait in a temporary file, because the best threshold is only known after the last image."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(max_size=BYTES_IN_MEMORY)  # noqa: SIM115
        self._counts: list[int] = []

    def close(self) -> None:
        with suppress(OSError):  # closing retries a write that `add` has reported
            self._file.close()

    def add(self, image: ImageFindings) -> None:
        records = np.empty(len(image.found.scores), RECORD)
        records["corners"] = image.found.corners
        records["score"] = image.found.scores
        records["class"] = image.found.classes
        self._counts.append(len(records))
        with explained(gettempdir(), "keep detections in this temporary folder"):
            self._file.write(records.tobytes())
            self._file.flush()

    def above(self, threshold: float) -> Iterator[Boxes]:
        self._file.seek(0)
        for count in self._counts:
            records = np.frombuffer(self._file.read(count * RECORD.itemsize), RECORD)
            records = records[records["score"] > np.float32(threshold)]
            yield Boxes(
                corners=records["corners"].astype(np.float64),
                classes=records["class"].astype(np.int64),
                scores=records["score"].astype(np.float64),
                difficult=np.empty(0, bool),
            )


def find_mistakes(findings: Findings, metric: str, threshold: float) -> Mistakes:
    """`findings` has only the detections above `threshold`."""
    confusion: Counter[tuple[int, int]] = Counter()

    def flawed_images() -> Iterator[ImageMistakes]:
        for image in findings:
            judged = _judge(image, metric)
            confusion.update(_class_pairs(judged))
            if judged.count:
                yield judged

    worst = heapq.nlargest(WORST_IMAGES, flawed_images(), key=lambda judged: judged.count)
    return Mistakes(findings.names, threshold, confusion, worst)


def _judge(image: ImageFindings, metric: str) -> ImageMistakes:
    """The metric says which detections are right, so that these agree with its precision and recall."""
    _, truth, found = image
    outcomes = outcomes_by(metric, truth, found)[0]
    order = np.argsort(-found.scores, kind="stable")
    order = order[outcomes[order] != IGNORED]
    found = replace(found, corners=found.corners[order], classes=found.classes[order], scores=found.scores[order])
    correct = outcomes[order] == TRUE_POSITIVE
    iou = overlaps(found.corners, truth.corners) * (found.classes[:, None] == truth.classes)
    missed = ~truth.difficult
    for row in iou[correct]:
        missed[(row * missed).argmax()] = False
    return ImageMistakes(image._replace(found=found), correct, missed)


def _class_pairs(judged: ImageMistakes) -> Iterator[tuple[int, int]]:
    """Best first, a false positive takes the missed truth of another class with the highest IoU, from 0.5 up."""
    _, truth, found = judged.image
    iou = overlaps(found.corners, truth.corners) * (found.classes[:, None] != truth.classes)
    free = judged.missed.copy()
    for class_id, is_correct, row in zip(found.classes.tolist(), judged.correct, iou, strict=True):
        if is_correct:
            yield class_id, class_id
        elif (row * free).max(initial=0) >= 0.5:
            taken = (row * free).argmax()
            free[taken] = False
            yield int(truth.classes[taken]), class_id
        else:
            yield BACKGROUND, class_id
    for class_id in truth.classes[free].tolist():
        yield class_id, BACKGROUND
