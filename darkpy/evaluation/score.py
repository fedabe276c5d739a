"""Runs a network over a dataset and scores what it finds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np

from darkpy.data.dataset import Dataset, Sample
from darkpy.distributed.ranks import ALONE, Ranks
from darkpy.errors import DarkpyError, suggestion
from darkpy.evaluation import coco
from darkpy.evaluation.classes import match_classes
from darkpy.evaluation.precision import ELEVEN_POINTS, Boxes, Curve, Outcomes, voc_outcomes
from darkpy.evaluation.ranking import Ranking
from darkpy.evaluation.threshold import OperatingPoint, ThresholdSweep
from darkpy.formats.images import Pixels
from darkpy.runtime.network import Network
from darkpy.runtime.prefetch import prefetched
from darkpy.runtime.results import Detections

THRESHOLD = 0.001  # that of `darknet yolo valid`
PROTOCOLS = {
    "voc07": "VOC 2007: 11-point AP at IoU 0.5",
    "voc12": "VOC 2012: all-point AP at IoU 0.5",
    "coco": "COCO: AP averaged over IoU 0.5 to 0.95, as in pycocotools",
}
RECALLS = {"voc07": ELEVEN_POINTS, "voc12": None, "coco": coco.RECALLS}  # at which precision is sampled

T = TypeVar("T")
Progress = Callable[[int], None]  # told how many images are done


@dataclass
class Accuracy:
    """A classifier's score on centre crops."""

    top1: float
    top5: float
    classes: dict[str, float]  # top-1 of each


class ImageFindings(NamedTuple):
    sample: Sample
    truth: Boxes
    found: Boxes


@dataclass
class Findings:
    """A detector's boxes beside the truth, image by image. Classes are numbered as in the dataset.

    It can be iterated once, and keeps nothing: a dataset's detections would not fit in memory.
    """

    dataset: Dataset
    names: list[str]
    detections: Iterable[Boxes]
    threshold: float = THRESHOLD  # that they score above

    def __iter__(self) -> Iterator[ImageFindings]:
        for sample, found in zip(self.dataset.samples, self.detections, strict=True):
            yield ImageFindings(sample, truth_of(sample), found)


@dataclass
class Scores:
    """A detector's. Classes with no truth in the split have no scores and are left out of the means."""

    metric: str
    map: float
    ap50: float
    classes: dict[str, float]  # the AP of each
    best_threshold: float  # for the mean of the classes' F1, at IoU 0.5
    precision: float  # these three are means over the classes, at that threshold
    recall: float
    f1: float
    by_class: dict[str, OperatingPoint] = field(repr=False)
    curves: dict[str, Curve] = field(repr=False)  # at IoU 0.5
    errors: dict[str, dict[str, float]] | None = field(default=None, repr=False)  # see ErrorBreakdown


def _look_at_all(
    network: Network, dataset: Dataset, look: Callable[[list[Pixels]], list[T]], progress: Progress | None, ranks: Ranks
) -> Iterator[T]:
    """What `look` gives for each image, in order. The ranks take the images in turn, and each gets all results."""
    size = min(ranks.gather(network.inference_batch))
    channels = network.architecture.input_shape.channels
    total = len(dataset.samples)
    samples = dataset.samples[ranks.rank :: ranks.size]
    with closing(prefetched(lambda sample: sample.pixels(channels), samples, ahead=2 * size)) as pictures:
        for first in range(0, total, size * ranks.size):
            batch = list(islice(pictures, size))
            shares = ranks.gather(look(batch) if batch else [])
            count = sum(map(len, shares))
            if progress:
                progress(first + count)
            yield from (shares[i % ranks.size][i // ranks.size] for i in range(count))


def truth_of(sample: Sample) -> Boxes:
    size = (sample.width, sample.height, sample.width, sample.height)
    corners = sample.corners.astype(np.float64) * size
    return Boxes(corners.round(3), sample.classes, scores=np.empty(0), difficult=sample.difficult)


def find_objects(
    network: Network,
    dataset: Dataset,
    progress: Progress | None = None,
    thresh: float = THRESHOLD,
    nms: float | None = None,
    ranks: Ranks = ALONE,
) -> Findings:
    """The network runs as the result is iterated, which all ranks must do together."""
    names, numbers = match_classes(network, dataset)
    nms = network.architecture.detectors[-1].scoring_iou if nms is None else nms

    def as_boxes(detections: Detections) -> Boxes:
        rows = np.array([(*d.box, d.score, numbers[d.class_id]) for d in detections], np.float64).reshape(-1, 6)
        rows = rows[rows[:, 5] >= 0]
        return Boxes(rows[:, :4], rows[:, 5].astype(np.int64), rows[:, 4], np.empty(0, bool))

    def look(batch: list[Pixels]) -> list[Boxes]:
        return list(map(as_boxes, network.detect(batch, thresh, nms)))

    return Findings(dataset, names, _look_at_all(network, dataset, look, progress, ranks), thresh)


def check_metric(metric: str) -> None:
    if metric not in PROTOCOLS:
        raise DarkpyError(f"unknown metric {metric}. {suggestion(metric, PROTOCOLS)}")


def has_truths(dataset: Dataset) -> bool:
    return not all(sample.difficult.all() for sample in dataset.samples)


def nothing_to_score(dataset: Dataset) -> DarkpyError:
    return DarkpyError(f"{dataset.title}: has no boxes to score against")


def outcomes_by(metric: str, truth: Boxes, found: Boxes) -> Outcomes:
    """[IoU threshold, detection]. The first threshold is 0.5."""
    return coco.coco_outcomes(truth, found) if metric == "coco" else voc_outcomes(truth, found)[None]


def score_objects(findings: Findings, metric: str, observers: Sequence[Callable[[ImageFindings], None]] = ()) -> Scores:
    """`observers` see each image as it passes."""
    if not has_truths(findings.dataset):
        raise nothing_to_score(findings.dataset)
    names = findings.names
    sweep = ThresholdSweep(len(names))
    with closing(Ranking(len(names), thresholds=len(coco.IOU_THRESHOLDS) if metric == "coco" else 1)) as ranking:
        for image in findings:
            outcomes = outcomes_by(metric, image.truth, image.found)
            ranking.add(image.truth, image.found, outcomes)
            sweep.add(image.found, outcomes[0])
            for observe in observers:
                observe(image)
        curves = ranking.curves()
    at_half = curves[0]
    # [threshold, class]
    precisions = np.array([[curve.average_precision(RECALLS[metric]) for curve in own.values()] for own in curves])
    truths = {class_id: curve.truths for class_id, curve in at_half.items()}
    best_threshold, points = sweep.best(truths, lowest=findings.threshold)
    return Scores(
        metric,
        map=float(precisions.mean()),
        ap50=float(precisions[0].mean()),
        classes={names[class_id]: float(own.mean()) for class_id, own in zip(at_half, precisions.T, strict=True)},
        best_threshold=best_threshold,
        precision=fmean(point.precision for point in points.values()),
        recall=fmean(point.recall for point in points.values()),
        f1=fmean(point.f1 for point in points.values()),
        by_class={names[class_id]: point for class_id, point in points.items()},
        curves={names[class_id]: curve for class_id, curve in at_half.items()},
    )


def score_classes(
    network: Network, dataset: Dataset, progress: Progress | None = None, ranks: Ranks = ALONE
) -> Accuracy:
    names, numbers = match_classes(network, dataset)

    def look(batch: list[Pixels]) -> list[list[int]]:
        return [[numbers[guess.class_id] for guess in ranked] for ranked in network.classify(batch, top=5)]

    guesses = np.array(list(_look_at_all(network, dataset, look, progress, ranks)))
    wanted = np.concatenate([sample.classes for sample in dataset.samples])
    right = guesses == wanted[:, None]
    by_class = {names[c]: float(right[wanted == c, 0].mean()) for c in np.unique(wanted)}
    return Accuracy(float(right[:, 0].mean()), float(right.any(axis=1).mean()), by_class)
