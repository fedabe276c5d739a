"""Darknet's commands that score."""

import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np

from darkpy.cli.darknet.commands import network_for
from darkpy.cli.terminal import say, show
from darkpy.data.sources import DataFile, open_source
from darkpy.errors import DarkpyError
from darkpy.evaluation import outputs
from darkpy.evaluation.precision import curves, outcomes_of, overlaps
from darkpy.evaluation.score import find_objects, score_classes
from darkpy.formats.coco import CATEGORY_IDS
from darkpy.formats.files import make_folder


def valid(args: Namespace) -> None:
    """A detector's result files need no labels. `yolo valid` has no .data file, and takes VOCdevkit's 2007 test."""
    network = network_for(args)
    source = open_source(args.data or "VOCdevkit", classifier=not network.is_detector)
    dataset = source.read(source.scoring_split(), network.architecture.classes, labels=False).require_sound()
    if not network.is_detector:
        accuracy = score_classes(network, dataset)
        return show(f"top 1: {accuracy.top1:f}, top 5: {accuracy.top5:f}")

    is_v1, folder = args.command == "yolo valid", make_folder(source.results or Path("results"))
    kind = source.section.choice("eval", "voc", ("voc", "coco")) if isinstance(source, DataFile) else "voc"
    findings = find_objects(network, dataset, nms=0.5 if is_v1 else 0.6)
    if kind == "coco":
        for sample in dataset.samples:  # as in COCO_val2014_000000000042.jpg
            number = re.search(r"[0-9]+$", sample.path.stem)
            sample.coco_id = int(number[0]) if number else None
        dataset.coco_categories = CATEGORY_IDS if len(findings.names) == len(CATEGORY_IDS) else None
        outputs.write_coco_results(findings, folder)
    else:
        outputs.write_voc_results(findings, folder, first_pixel=0 if is_v1 else 1)
    say(f"The result files are in {folder}.")


def mean_average_precision(args: Namespace) -> None:
    if args.points not in (None, 0, 11):
        raise DarkpyError(f"-points {args.points}: choose 0 or 11. For COCO's 101, use `darkpy valid --metric coco`.")
    network, source = network_for(args), open_source(args.data)
    dataset = source.read(source.scoring_split(), network.architecture.classes).require_sound()
    thresh, min_iou = 0.25 if args.thresh is None else args.thresh, args.iou_thresh or 0.5
    findings = find_objects(network, dataset, thresh=0.005, nms=0.45)
    # Darknet's IoU does not count both edge pixels, as VOC's does.
    truths, detections = (
        [replace(b, corners=b.corners - (0, 0, 1, 1)) for b in x] for x in (findings.truths, findings.detections)
    )
    by_class = curves(truths, detections, min_iou)
    if not by_class:
        raise DarkpyError(f"{dataset.title}: has no boxes to score against")

    tallies, total_iou = np.zeros((2, len(findings.names)), int), 0.0  # false, then true
    for truth, found in zip(truths, detections, strict=True):
        outcomes = np.where(found.scores > thresh, outcomes_of(truth, found, min_iou), -1)
        np.add.at(tallies, (outcomes[outcomes >= 0], found.classes[outcomes >= 0]), 1)
        iou = overlaps(found.corners, truth.corners) * (found.classes[:, None] == truth.classes)
        total_iou += iou[outcomes == 1].max(axis=1, initial=0).sum()

    precisions = [
        by_class[c].average_precision(args.points == 11) if c in by_class else 0 for c in range(len(findings.names))
    ]
    for c, (name, (false, true)) in enumerate(zip(findings.names, tallies.T, strict=True)):
        show(f"class_id = {c}, name = {name}, ap = {precisions[c]:.2%}   \t (TP = {true}, FP = {false}) ")
    (false, true), wanted = tallies.sum(axis=1), sum(curve.truths for curve in by_class.values())
    made, start, mean = max(true + false, 1), f" for conf_thresh = {thresh:.2f},", np.mean(precisions)
    show(
        f"\n{start} precision = {true / made:.2f}, recall = {true / wanted:.2f}, "
        f"F1-score = {2 * true / (made + wanted):.2f} "
    )
    show(f"{start} TP = {true}, FP = {false}, FN = {wanted - true}, average IoU = {100 * total_iou / made:.2f} % ")
    method = "11 Recall-points" if args.points else "Area-Under-Curve for each unique Recall"
    show(f"\n IoU threshold = {100 * min_iou:.0f} %, used {method} ")
    show(f" mean average precision (mAP@{min_iou:.2f}) = {mean:f}, or {100 * mean:.2f} % ")
    if absent := len(precisions) - len(by_class):
        say(f"As in Darknet, the {absent} classes with no truth count as 0. `darkpy valid` leaves them out.")
