"""The paper's error analysis, after Hoiem et al. (2012): why the best detections are wrong."""

import numpy as np

from darkpy.evaluation.precision import overlaps
from darkpy.evaluation.score import Findings

KINDS = ("correct", "localisation", "similar", "other", "background")
SIMILAR = (
    {"aeroplane", "bicycle", "boat", "bus", "car", "motorbike", "train"},
    {"bird", "cat", "cow", "dog", "horse", "person", "sheep"},
    {"chair", "diningtable", "sofa"},
    {"aeroplane", "bird"},
)


def error_breakdown(findings: Findings) -> dict[str, dict[str, float]]:
    """For each class with N truths, the share of each kind among its N best detections.

    Correct is IoU over 0.5 with a truth of the class, localisation is over 0.1. Similar and other are over 0.1 with
    another class, and background is the rest. Only VOC's classes are known to be similar.
    """
    names = findings.names
    similar = np.array([[any({a, b} <= group for group in SIMILAR) for b in names] for a in names])
    kinds = []
    for truth, found in zip(findings.truths, findings.detections, strict=True):
        iou, same = overlaps(found.corners, truth.corners), found.classes[:, None] == truth.classes
        alike, near = similar[np.ix_(found.classes, truth.classes)], iou > 0.1
        tests = [same & (iou > 0.5), same & near, alike & near, near]
        kinds.append(np.select([test.any(axis=1) for test in tests], [0, 1, 2, 3], 4))
    order = np.argsort(-np.concatenate([found.scores for found in findings.detections]), kind="stable")
    ranked, classes = (
        np.concatenate(kinds)[order],
        np.concatenate([found.classes for found in findings.detections])[order],
    )
    counts = np.bincount(np.concatenate([truth.classes[~truth.difficult] for truth in findings.truths]))
    shares = {}
    for class_id, count in enumerate(counts):
        if len(best := ranked[classes == class_id][:count]):
            shares[names[class_id]] = dict(
                zip(KINDS, (np.bincount(best, minlength=5) / len(best)).tolist(), strict=True)
            )
    return shares
