import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from darkpy.cli import options
from darkpy.cli.terminal import progress_bar, say, show, show_table
from darkpy.distributed.ranks import world

if TYPE_CHECKING:
    from darkpy.evaluation.score import Accuracy, Scores


def valid(
    cfg: options.Cfg,
    weights: options.Weights,
    data: options.Data,
    split: options.Split = None,
    names: options.Names = None,
    metric: Annotated[
        str | None,
        typer.Option(
            help="voc07, voc12 or coco. The default is voc07 for VOC 2007, coco for a COCO file, and else voc12."
        ),
    ] = None,
    thresh: Annotated[float, typer.Option(help="Score the boxes above this.")] = 0.001,
    nms: Annotated[float | None, typer.Option(help="The IoU of suppression: 0.5 for YOLOv1, else 0.45.")] = None,
    results: Annotated[
        Path | None,
        typer.Option(help="The folder for the official result files: the .data file's, or results."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(
            help="A .png, .svg or .pdf for precision against recall. The confusion matrix and the worst images "
            "go beside it."
        ),
    ] = None,
    errors: Annotated[bool, typer.Option("--errors", help="Add the paper's breakdown of errors.")] = False,
    resize: options.Resize = None,
    size: options.Size = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    threads: options.Threads = None,
    conv: options.Conv = "auto",
) -> None:
    """Score a network on labelled images."""
    from darkpy.api.model import load
    from darkpy.evaluation.score import Accuracy
    from darkpy.evaluation.validation import LabelsWithheld

    device, threads = world().place(device, threads)
    network = load(cfg, weights, names, device, precision, threads=threads, conv=conv, resize=resize, size=size)
    try:
        with progress_bar() as update:
            scores = network.valid(
                data,
                split,
                metric=metric,
                thresh=thresh,
                nms=nms,
                results=results or True,
                plot=plot,
                errors=errors,
                on_progress=lambda done, total: update(done, total, "images"),
            )
    except LabelsWithheld as withheld:
        return say(str(withheld))
    if isinstance(scores, Accuracy):
        _print_accuracy(scores, as_json)
    elif as_json:
        print(json.dumps(_record(scores)))
    else:
        _show_scores(scores)


def _print_accuracy(accuracy: "Accuracy", as_json: bool) -> None:
    if as_json:
        return print(json.dumps({"metric": "accuracy", **asdict(accuracy)}))
    show_table([("class", "top-1"), *((name, f"{value:.4f}") for name, value in accuracy.classes.items())], "<>")
    show(f"top-1 {accuracy.top1:.4f}, top-5 {accuracy.top5:.4f} (centre crops)")


def _record(scores: "Scores") -> dict[str, object]:
    keys = ("metric", "map", "ap50", "classes", "best_threshold", "precision", "recall", "f1")
    record = {key: getattr(scores, key) for key in keys}
    record["by_class"] = {name: asdict(point) for name, point in scores.by_class.items()}
    return record if scores.errors is None else record | {"errors": scores.errors}


def _show_scores(scores: "Scores") -> None:
    from darkpy.evaluation.breakdown import KINDS
    from darkpy.evaluation.score import PROTOCOLS

    errors = scores.errors or {}
    kinds = KINDS if errors else ()
    rows: list[tuple[object, ...]] = [("class", "truths", "AP", "precision", "recall", "F1", *kinds)]
    for name, point in scores.by_class.items():
        values = [f"{value:.4f}" for value in (scores.classes[name], point.precision, point.recall, point.f1)]
        shares = [f"{errors[name][kind]:.1%}" if name in errors else "" for kind in kinds]
        rows.append((name, scores.curves[name].truths, *values, *shares))
    values = [f"{value:.4f}" for value in (scores.map, scores.precision, scores.recall, scores.f1)]
    shares = [f"{sum(own[kind] for own in errors.values()) / len(errors):.1%}" for kind in kinds]
    rows.append(("mean", "", *values, *shares))
    show_table(rows, "<" + ">" * (len(rows[0]) - 1))
    show(f"Precision, recall and F1 are at IoU 0.5 and --thresh {scores.best_threshold:g}, where the mean F1 is best.")
    ap50 = f", AP50 {scores.ap50:.4f}" if scores.metric == "coco" else ""
    show(f"mAP {scores.map:.4f}{ap50} ({PROTOCOLS[scores.metric]})")
