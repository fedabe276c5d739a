"""The pictures of `valid --plot`."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from darkpy.errors import DarkpyError, require
from darkpy.evaluation.mistakes import BACKGROUND, ImageMistakes, Mistakes
from darkpy.evaluation.precision import Doubles, areas
from darkpy.evaluation.score import PROTOCOLS, Scores
from darkpy.formats.files import replacing

MOST_CLASSES = 30  # in the confusion matrix
MOST_LABELS = 6  # on one image, for its largest mistakes. More would hide the picture
COLUMNS = 4
THUMBNAIL = (640, 640)
STYLES: dict[str, dict[str, Any]] = {
    "correct": {"edgecolor": "#22dd66", "linewidth": 1},
    "false positive": {"edgecolor": "#ff4040", "linewidth": 1.8},
    "missed": {"edgecolor": "#ffd21e", "linewidth": 1.8, "linestyle": "--"},
}


class PlotPaths(NamedTuple):
    precision: Path
    confusion: Path
    worst: Path


def plot_paths(path: Path) -> PlotPaths:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise DarkpyError(f"{path}: a plot is a .png, .svg or .pdf file")
    return PlotPaths(path, path.with_stem(f"{path.stem}_confusion"), path.with_stem(f"{path.stem}_worst"))


def draw_plots(scores: Scores, mistakes: Mistakes, paths: PlotPaths) -> None:
    require("matplotlib", "--plot")
    from matplotlib import rc_context

    with rc_context({"text.parse_math": False}):  # a class name with dollar signs is no formula
        _save(_precision_curves(scores), paths.precision)
        _save(_confusion_matrix(mistakes), paths.confusion)
        _save(_worst_images(mistakes), paths.worst)


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _save(figure: Any, path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _precision_curves(scores: Scores) -> Any:
    figure = _figure(8, 6)
    axes = figure.subplots()
    styles = ("-", "--", ":", "-.")
    lines = []
    for i, (name, curve) in enumerate(scores.curves.items()):
        # Each true positive is a step, so that a class with only one has a line too.
        recall = np.append(0, curve.recall)
        precision = np.append(curve.precision[:1] if len(curve.precision) else 0, curve.precision)
        [line] = axes.plot(recall, precision, styles[i // 10 % 4], drawstyle="steps-pre")
        point = scores.by_class[name]
        axes.plot(point.recall, point.precision, "o", color=line.get_color(), clip_on=False)
        lines.append(line)
    labels = [f"{name} {value:.3f}" for name, value in scores.classes.items()]
    figure.legend(lines, labels, loc="outside right center", ncols=1 + len(labels) // 30, fontsize="small")
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="recall", ylabel="precision at IoU 0.5")
    title = f"mAP {scores.map:.3f}, with dots at threshold {scores.best_threshold:g}\n{PROTOCOLS[scores.metric]}"
    axes.set_title(title, fontsize="medium")
    return figure


def _confusion_matrix(mistakes: Mistakes) -> Any:
    wrong: Counter[int] = Counter()
    for (true, detected), count in mistakes.confusion.items():
        for class_id in {true, detected} - {BACKGROUND}:
            wrong[class_id] += 0 if true == detected else count
    classes = sorted(class_id for class_id, _ in wrong.most_common(MOST_CLASSES))
    shown = [*classes, BACKGROUND]
    counts = np.array([[mistakes.confusion[true, detected] for detected in shown] for true in shown])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)

    side = 4.5 + 0.28 * len(shown)
    figure = _figure(side, side)
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        ink = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], color=ink, ha="center", va="center", fontsize="small")
    names = [mistakes.names[class_id] for class_id in classes]
    axes.set_xticks(range(len(shown)), [*names, "(missed)"], rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(shown)), [*names, "(background)"])
    axes.set(xlabel="detected as", ylabel="truth")
    title = f"Boxes at threshold {mistakes.threshold:g} and IoU 0.5\nShaded by their share of the row"
    if len(wrong) > len(classes):
        title += f"\nThe {len(classes)} of {len(wrong)} classes with the most mistakes"
    axes.set_title(title, fontsize="medium")
    return figure


def _worst_images(mistakes: Mistakes) -> Any:
    from matplotlib.patches import Patch

    rows = math.ceil(len(mistakes.worst) / COLUMNS)
    columns = min(COLUMNS, len(mistakes.worst))
    figure = _figure(max(6, 4 * columns), 1 + 3.4 * rows)
    title = "The images with the most mistakes" if mistakes.worst else "No image has a mistake"
    figure.suptitle(f"{title} at threshold {mistakes.threshold:g}")
    for place, judged in enumerate(mistakes.worst, start=1):
        _show_image(figure.add_subplot(rows, columns, place), judged, mistakes.names)
    keys = [Patch(fill=False, label=kind, **style) for kind, style in STYLES.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return figure


def _show_image(axes: Any, judged: ImageMistakes, names: list[str]) -> None:
    sample, truth, found = judged.image
    picture = Image.fromarray(sample.pixels())
    picture.thumbnail(THUMBNAIL)
    axes.imshow(picture, extent=(0, sample.width, sample.height, 0))
    axes.set_axis_off()
    false = np.flatnonzero(~judged.correct)
    missed = np.flatnonzero(judged.missed)
    axes.set_title(f"{sample.path.name}\n{len(false)} false, {len(missed)} missed", fontsize="small")

    for corners in found.corners[judged.correct]:
        _show_box(axes, corners, "correct")
    wrong = [(truth.corners[i], "missed", names[truth.classes[i]]) for i in missed]
    wrong += [(found.corners[i], "false positive", f"{names[found.classes[i]]} {found.scores[i]:.2f}") for i in false]
    wrong.sort(key=lambda box: areas(box[0][None], edge=0).item(), reverse=True)
    for place, (corners, kind, label) in enumerate(wrong):
        _show_box(axes, corners, kind, label if place < MOST_LABELS else "")


def _show_box(axes: Any, corners: Doubles, kind: str, label: str = "") -> None:
    """A truth is named at its bottom and a detection at its top, since the two often coincide."""
    from matplotlib.patches import Rectangle

    left, top, right, bottom = corners
    axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, **STYLES[kind]))
    if label:
        y, align = (bottom, "bottom") if kind == "missed" else (top, "top")
        backing = {"facecolor": STYLES[kind]["edgecolor"], "linewidth": 0, "pad": 1, "alpha": 0.8}
        axes.text(left, y, label, fontsize="x-small", va=align, bbox=backing, clip_on=True)
