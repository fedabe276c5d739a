"""Choosing the score threshold: precision, recall and F1 at every thousandth, from histograms of the scores."""

from dataclasses import dataclass

import numpy as np

from darkpy.evaluation.precision import IGNORED, Boxes, Outcomes

STEPS = 1000
THRESHOLDS = (np.arange(STEPS + 1) / STEPS).astype(np.float32)  # NMS compares in float32 too


@dataclass(frozen=True)
class OperatingPoint:
    """One class at one threshold. With no detections, its precision is 0."""

    precision: float
    recall: float
    f1: float


class ThresholdSweep:
    """NMS and matching both go best first, so raising the threshold changes the outcome of no box that remains."""

    def __init__(self, classes: int) -> None:
        # [false or true positive, class, how many of the thresholds the score is above]
        self._counts = np.zeros((2, classes, len(THRESHOLDS) + 1), np.int64)

    def add(self, found: Boxes, outcomes: Outcomes) -> None:
        counted = outcomes != IGNORED
        passed = np.searchsorted(THRESHOLDS, found.scores[counted].astype(np.float32))
        np.add.at(self._counts, (outcomes[counted], found.classes[counted], passed), 1)

    def best(self, truths: dict[int, int], lowest: float) -> tuple[float, dict[int, OperatingPoint]]:
        """The threshold with the highest mean F1 over the classes in `truths`, and each of them there.

        `lowest` is the one that the detections were made with. Of a run of equally good ones, it takes the middle.
        """
        counts = self._counts[:, list(truths)]
        false, true = counts.sum(axis=2, keepdims=True) - counts.cumsum(axis=2)[..., :-1]  # [class, threshold]
        wanted = np.array(list(truths.values()))[:, None]
        precision = true / np.maximum(true + false, 1)
        recall = true / wanted
        f1 = 2 * true / (true + false + wanted)

        mean = np.where(np.float32(lowest) <= THRESHOLDS, f1.mean(axis=0), -1)
        first = int(mean.argmax())
        run = int(np.logical_and.accumulate(mean[first:] == mean[first]).sum())
        step = first + (run - 1) // 2
        points = {
            class_id: OperatingPoint(float(precision[row, step]), float(recall[row, step]), float(f1[row, step]))
            for row, class_id in enumerate(truths)
        }
        return step / STEPS, points
