import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from darkpy.cli import options
from darkpy.cli.terminal import progress_bar, say, show, show_table
from darkpy.distributed.ranks import world
from darkpy.errors import DarkpyError, require

if TYPE_CHECKING:
    from darkpy.data.dataset import Dataset
    from darkpy.evaluation.score import Accuracy, Precision
    from darkpy.runtime.network import Network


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
    plot: Annotated[Path | None, typer.Option(help="Draw precision against recall in this .png, .svg or .pdf.")] = None,
    errors: Annotated[bool, typer.Option("--errors", help="Add the paper's breakdown of errors.")] = False,
    resize: options.Resize = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    threads: options.Threads = None,
    conv: options.Conv = "auto",
) -> None:
    """Score a network on labelled images."""
    from darkpy.api.model import load
    from darkpy.evaluation import outputs, score
    from darkpy.evaluation.breakdown import ErrorBreakdown
    from darkpy.formats.files import make_folder

    ranks = world()
    device, threads = ranks.place(device, threads)
    network = load(cfg, weights, names, device, precision, threads=threads, conv=conv, resize=resize)
    dataset, usual_results = _read(network, weights, data, split, has_names=names is not None)
    total = len(dataset.samples)
    say(f"Scoring {total} images of {dataset.title}, on {network.device}.")
    if not network.is_detector:
        with progress_bar() as update:
            accuracy = score.score_classes(network, dataset, lambda done: update(done, total, "images"), ranks)
        return _print_accuracy(accuracy, as_json)

    metric = metric or dataset.metric
    score.check_metric(metric)
    if plot:
        require("matplotlib", "--plot")
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise DarkpyError(f"{plot}: a plot is a .png, .svg or .pdf file")
        options.refuse_overwriting(plot, *(sample.path for sample in dataset.samples))
        make_folder(plot.parent)
    folder = make_folder(results or usual_results or "results")
    with progress_bar() as update:
        findings = score.find_objects(
            network, dataset, lambda done: update(done, total, "images"), thresh=thresh, nms=nms, ranks=ranks
        )
        if not ranks.leads:
            for _ in findings:  # the leader gathers what this rank finds
                pass
            return None
        breakdown = ErrorBreakdown(findings) if errors else None
        result = None
        with (outputs.coco_results if metric == "coco" else outputs.voc_results)(findings, folder) as write:
            if score.has_truths(dataset):
                result = score.score_objects(findings, metric, [write, breakdown.add] if breakdown else [write])
            else:
                for image in findings:
                    write(image)
    say(f"The result files are in {folder}.")
    if dataset.labels_withheld:
        return say("This split's labels are not public, so only its evaluation server can score them.")
    if result is None:
        raise score.nothing_to_score(dataset)
    if plot:
        outputs.plot_precision(result, plot)
    _print_precision(result, breakdown.shares() if breakdown else None, as_json)


def _read(
    network: "Network", weights: Path, data: Path, split: str | None, has_names: bool
) -> "tuple[Dataset, Path | None]":
    """The split, and the folder that a .data file gives for results."""
    from darkpy.data.sources import open_for
    from darkpy.evaluation.classes import require_known_order, take_names

    catalog = open_for(network.architecture, data)
    data_file = catalog.data_file
    dataset = catalog.read_scored(split, network.architecture.classes)
    if not has_names:
        if data_file and data_file.names:
            take_names(network, weights, catalog)
        require_known_order(network, weights, dataset)
    return dataset, data_file.results if data_file else None


def _print_accuracy(accuracy: "Accuracy", as_json: bool) -> None:
    if as_json:
        return print(json.dumps({"metric": "accuracy", **asdict(accuracy)}))
    show_table([("class", "top-1"), *((name, f"{value:.4f}") for name, value in accuracy.classes.items())], "<>")
    show(f"top-1 {accuracy.top1:.4f}, top-5 {accuracy.top5:.4f} (centre crops)")


def _print_precision(score: "Precision", errors: dict[str, dict[str, float]] | None, as_json: bool) -> None:
    from darkpy.evaluation.breakdown import KINDS
    from darkpy.evaluation.score import PROTOCOLS

    if as_json:
        record = {"metric": score.metric, "map": score.map, "ap50": score.ap50, "classes": score.classes}
        return print(json.dumps(record | ({} if errors is None else {"errors": errors})))
    kinds = KINDS if errors else ()
    rows: list[tuple[object, ...]] = [("class", "truths", "AP", *kinds)]
    for name, value in score.classes.items():
        shares = [f"{errors[name][kind]:.1%}" if errors and name in errors else "" for kind in kinds]
        rows.append((name, score.curves[name].truths, f"{value:.4f}", *shares))
    if errors:
        means = [f"{sum(shares[kind] for shares in errors.values()) / len(errors):.1%}" for kind in kinds]
        rows.append(("mean", "", f"{score.map:.4f}", *means))
    show_table(rows, "<>>" + ">" * len(kinds))
    ap50 = f", AP50 {score.ap50:.4f}" if score.metric == "coco" else ""
    show(f"mAP {score.map:.4f}{ap50} ({PROTOCOLS[score.metric]})")
