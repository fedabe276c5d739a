"""One self-contained HTML page about one image's way through a network."""

import base64
import io
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from darkpy.backends.device import Floats
from darkpy.debug.diagnose import Symptom
from darkpy.debug.explain import Candidates
from darkpy.debug.trace import LayerTrace, Trace
from darkpy.debug.values import statistics
from darkpy.formats.images import read_image
from darkpy.layers import Convolutional
from darkpy.runtime.drawing import class_colour
from darkpy.runtime.network import Network

MAPS = 24  # the most feature maps shown for a layer
MAP_SIDE = 56
BINS = 60  # of a layer's histogram
MOST_BOXES = 1500
# Blue through white to red, with zero in the middle.
PALETTE = np.stack(
    [np.interp(range(256), (0, 128, 255), stops) for stops in ((33, 247, 178), (102, 247, 24), (172, 247, 43))], 1
)


def _data_uri(image: Image.Image, kind: str = "png") -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _photo(values: Any) -> Image.Image:
    """[C, H, W] in 0..1"""
    planes = np.asarray(values[:3] if len(values) >= 3 else values[:1])
    pixels = (np.nan_to_num(planes).clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(read_image(pixels.transpose(1, 2, 0)))


def _heat(values: Any) -> str:
    """Scaled to its own 99.5th percentile, so that one wild value does not blank the rest."""
    values = np.nan_to_num(np.asarray(values), nan=0, posinf=0, neginf=0)
    image = Image.fromarray(
        (128 + 127 * (values / (np.percentile(abs(values), 99.5) or 1)).clip(-1, 1)).astype(np.uint8)
    )
    image.thumbnail((MAP_SIDE, MAP_SIDE))
    image.putpalette(PALETTE.astype(np.uint8).tobytes())
    return _data_uri(image)


def _layer(traced: LayerTrace, network: Network, maps: int) -> dict[str, Any]:
    layer = network.layers[traced.index]
    y = np.asarray(traced.output[0])
    if y[0].size == 1:  # a vector, folded into a square
        side = int(np.ceil(np.sqrt(y.size)))
        pictures = [("all values, row by row", _heat(np.pad(y.ravel(), (0, side * side - y.size)).reshape(side, side)))]
    else:
        lively = np.argsort(-np.nan_to_num(y.std(axis=(1, 2), dtype=float)))[:maps]
        pictures = [(str(channel), _heat(y[channel])) for channel in sorted(lively)]
    counts, _ = np.histogram(y[np.isfinite(y)].astype(float), BINS)
    return {
        "index": traced.index,
        "kind": traced.kind,
        "where": f"line {layer.section.line} of the cfg",
        "details": f"{layer.details} {layer.activation.name if layer.activation is not None else ''}",
        "shape": layer.output_shape,
        "parameters": layer.params.size,
        "stats": statistics(traced.output),
        "maps": pictures,
        "bars": (np.log1p(counts) / np.log1p(max(counts.max(), 1))).round(3).tolist(),
    }


def _filters(network: Network) -> list[str]:
    first = next((layer for layer in network.layers if isinstance(layer, Convolutional)), None)
    weights: Any = np.nan_to_num(first.params["weights"][:128]) if first else []
    return [_data_uri(_photo(0.5 + one / (2 * abs(one).max() or 1))) for one in weights]


def _detector(candidates: Candidates, thresh: float | None, nms: float | None) -> dict[str, Any]:
    thresh = candidates.limits.threshold if thresh is None else thresh
    nms = candidates.limits.max_iou if nms is None else nms
    scores = np.nan_to_num(np.asarray(candidates.scores[0]))
    boxes = np.nan_to_num(candidates.boxes[0]).clip(-9, 9)
    stories = candidates.stories(range(len(boxes)), image=0, thresh=thresh, nms=nms)
    best = scores.max(axis=0)
    kinds = scores.argmax(axis=0)
    heads = []
    first = 0
    for head, grid in enumerate(candidates.grids):
        cells = []
        for row, column in np.ndindex(grid.rows, grid.columns):
            cell = candidates.cell(row, column, image=0, head=head, known=stories)
            strongest = first + best[first : first + grid.num].argmax()
            lines = [[story.name, f"{story.score:.3f}", story.fate] for story in cell.boxes]
            cells.append([first, int(kinds[strongest]), round(float(best[strongest]), 3), lines, cell.verdict])
            first += grid.num
        heads.append({**grid._asdict(), "cells": cells})
    kept = np.argwhere((scores > thresh) & (candidates.suppressed_by(0, thresh, nms) < 0))
    kept = kept[np.argsort(scores[tuple(kept.T)])][-MOST_BOXES:]  # the best are drawn last
    return {
        "heads": heads,
        "boxes": boxes.astype(float).round(4).tolist(),
        "strongest": [[i, round(float(best[i]), 3)] for i in np.argsort(-best)[:MOST_BOXES].tolist()],
        "kept": [[i, c, round(float(scores[c, i]), 2)] for c, i in kept.tolist()],
        "names": candidates.names,
        "colours": ["rgb({},{},{})".format(*class_colour(c)) for c in range(len(candidates.names))],
        "thresh": thresh,
        "nms": nms,
    }


def report(
    network: Network,
    trace: Trace,
    symptoms: list[Symptom],
    files: dict[str, str],
    thresh: float | None = None,
    nms: float | None = None,
    truths: Floats | None = None,
) -> str:
    """`files` names what was loaded, for the heading. `truths` has rows of x, y, width, height and class."""
    is_classifier = not network.is_detector and network.layers[-1].output_shape.pixels == 1
    ranked = np.argsort(-trace.outputs[0].ravel())[:5].tolist() if is_classifier else []
    maps = max(4, min(MAPS, 1500 // len(trace)))  # fewer for deep networks, to keep the page small
    template = resources.files("darkpy.debug").joinpath("report.html").read_text(encoding="utf-8")
    page: jinja2.Template = jinja2.Template(template, autoescape=True)
    return page.render(
        files=files,
        device=network.device,
        symptoms=symptoms,
        size=network.architecture.input_shape,
        photo=_data_uri(_photo(trace.input[0]), "jpeg"),
        layers=[_layer(traced, network, maps) for traced in trace],
        filters=_filters(network),
        classes=[(network.names[i], float(trace.outputs[0].ravel()[i])) for i in ranked],
        truths=[] if truths is None else truths.astype(float).round(4).tolist(),
        detector=_detector(trace.candidates, thresh, nms) if trace.candidates else None,
    )
