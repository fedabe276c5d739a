"""The files that scoring leaves: results in the benchmarks' official formats, and a plot."""

import json
import re
from pathlib import Path

from darkpy.errors import require
from darkpy.evaluation.coco import coco_results
from darkpy.evaluation.score import PROTOCOLS, Findings, Precision
from darkpy.formats.files import make_folder, replacing, write_text


def write_coco_results(findings: Findings, folder: Path) -> None:
    write_text(
        make_folder(folder) / "coco_results.json",
        json.dumps(coco_results(findings.dataset, findings.detections)),
    )


def write_voc_results(findings: Findings, folder: Path, first_pixel: int = 1) -> None:
    """A file per class, with lines `image score xmin ymin xmax ymax`."""
    lines: list[list[str]] = [[] for _ in findings.names]
    for sample, found in zip(findings.dataset.samples, findings.detections, strict=True):
        corners = (found.corners + first_pixel).clip(first_pixel, (sample.width, sample.height) * 2).tolist()
        for class_id, score, box in zip(found.classes, found.scores.tolist(), corners, strict=True):
            lines[class_id].append("{} {:f} {:f} {:f} {:f} {:f}\n".format(sample.path.stem, score, *box))
    labels = [re.sub(r"[^\w -]", "_", name)[:60] for name in findings.names]  # a name must not become a path
    make_folder(folder)
    for class_id, label in enumerate(labels):
        unique = label if labels.count(label) == 1 else f"{label}.{class_id}"
        write_text(folder / f"comp4_det_test_{unique}.txt", "".join(lines[class_id]))


def plot_precision(score: Precision, path: Path) -> None:
    require("matplotlib", "--plot")
    from matplotlib.figure import Figure

    figure = Figure((8, 6), layout="constrained")
    axes = figure.subplots()
    styles = ("-", "--", ":", "-.")
    lines = [axes.plot(c.recall, c.precision, styles[i // 10 % 4])[0] for i, c in enumerate(score.curves.values())]
    labels = [f"{name} {score.classes.get(name, 0):.3f}" for name in score.curves]
    legend = figure.legend(lines, labels, loc="outside right center", ncols=1 + len(labels) // 30, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)  # a class name with dollar signs is no formula
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="recall", ylabel="precision at IoU 0.5")
    axes.set_title(f"mAP {score.map:.3f}\n{PROTOCOLS[score.metric]}", fontsize="medium")
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or "png")
