"""Darknet's commands that score."""

import re
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from darkpy.cli.darknet.commands import network_for
from darkpy.cli.terminal import say, show
from darkpy.data.sources import open_for
from darkpy.errors import DarkpyError
from darkpy.evaluation import outputs
from darkpy.evaluation.precision import ELEVEN_POINTS, FALSE_POSITIVE, TRUE_POSITIVE, Boxes, overlaps, voc_outcomes
from darkpy.evaluation.ranking import Ranking
from darkpy.evaluation.score import find_objects, has_truths, nothing_to_score, score_classes
from darkpy.formats.coco import CATEGORY_IDS


def valid(args: Namespace) -> None:
    """A detector's result files need no labels. `yolo valid` has no .data file, and takes VOCdevkit's 2007 test."""
    network = network_for(args)
    catalog = open_for(network.architecture, args.data or "VOCdevkit")
    dataset = catalog.read(catalog.scoring_split(), network.architecture.classes, labels=False).require_sound()
    if not network.is_detector:
        accuracy = score_classes(network, dataset)
        return show(f"top 1: {accuracy.top1:f}, top 5: {accuracy.top5:f}")

    is_v1 = args.command == "yolo valid"
    data_file = catalog.data_file
    folder = (data_file and data_file.results) or Path("results")
    findings = find_objects(network, dataset, nms=0.5 if is_v1 else 0.6)
    if data_file and data_file.section.choice("eval", "voc", ("voc", "coco")) == "coco":
        for sample in dataset.samples:  # as in COCO_val2014_000000000042.jpg
            number = re.search(r"[0-9]+$", sample.path.stem)
            sample.coco_id = int(number[0]) if number else None
        if len(set(findings.names)) == len(CATEGORY_IDS):
            dataset.category_ids = dict(zip(findings.names, CATEGORY_IDS, strict=False))
        results = outputs.coco_results(findings, folder)
    else:
        results = outputs.voc_results(findings, folder, first_pixel=0 if is_v1 else 1)
    with results as write:
        for image in findings:
            write(image)
    say(f"The result files are in {folder}.")


def _without_edge(boxes: Boxes) -> Boxes:
    """Darknet's IoU does not count both edge pixels, as VOC's does."""
    return replace(boxes, corners=boxes.corners - (0, 0, 1, 1))


def mean_average_precision(args: Namespace) -> None:
    if args.points not in (None, 0, 11):
        raise DarkpyError(f"-points {args.points}: choose 0 or 11. For COCO's 101, use `darkpy valid --metric coco`.")
    network = network_for(args)
    dataset = open_for(network.architecture, args.data).read_scored(None, network.architecture.classes)
    if not has_truths(dataset):
        raise nothing_to_score(dataset)
    thresh = 0.25 if args.thresh is None else args.thresh
    min_iou = args.iou_thresh or 0.5
    findings = find_objects(network, dataset, thresh=0.005, nms=0.45)
    classes = len(findings.names)

    true = np.zeros(classes, int)
    false = np.zeros(classes, int)
    total_iou = 0.0
    with closing(Ranking(classes)) as ranking:
        for image in findings:
            truth = _without_edge(image.truth)
            found = _without_edge(image.found)
            outcomes = voc_outcomes(truth, found, min_iou)
            ranking.add(truth, found, outcomes)
            confident = found.scores > thresh
            hits = confident & (outcomes == TRUE_POSITIVE)
            np.add.at(true, found.classes[hits], 1)
            np.add.at(false, found.classes[confident & (outcomes == FALSE_POSITIVE)], 1)
            iou = overlaps(found.corners[hits], truth.corners) * (found.classes[hits, None] == truth.classes)
            total_iou += iou.max(axis=1, initial=0).sum()
        [curves] = ranking.curves()

    recalls = ELEVEN_POINTS if args.points else None
    precisions = [curves[c].average_precision(recalls) if c in curves else 0 for c in range(classes)]
    for c, name in enumerate(findings.names):
        show(f"class_id = {c}, name = {name}, ap = {precisions[c]:.2%}   \t (TP = {true[c]}, FP = {false[c]}) ")
    truths = sum(curve.truths for curve in curves.values())
    _show_totals(thresh, true=true.sum(), false=false.sum(), truths=truths, total_iou=total_iou)
    method = "11 Recall-points" if args.points else "Area-Under-Curve for each unique Recall"
    mean = np.mean(precisions)
    show(f"\n IoU threshold = {100 * min_iou:.0f} %, used {method} ")
    show(f" mean average precision (mAP@{min_iou:.2f}) = {mean:f}, or {100 * mean:.2f} % ")
    if absent := classes - len(curves):
        say(f"As in Darknet, the {absent} classes with no truth count as 0. `darkpy valid` leaves them out.")


def _show_totals(thresh: float, true: int, false: int, truths: int, total_iou: float) -> None:
    made = max(true + false, 1)
    start = f" for conf_thresh = {thresh:.2f},"
    show(
        f"\n{start} precision = {true / made:.2f}, recall = {true / truths:.2f}, "
        f"F1-score = {2 * true / (made + truths):.2f} "
    )
    show(f"{start} TP = {true}, FP = {false}, FN = {truths - true}, average IoU = {100 * total_iou / made:.2f} % ")
