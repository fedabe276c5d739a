"""The layers of a new detector, and its starting weights: a whole [yolo] detector refitted, or a head on a backbone."""

import math
from typing import NamedTuple

import numpy as np

from darkpy.backends.device import Floats
from darkpy.data.anchors import Sizes, cluster, count_distinct, refine, small_side
from darkpy.formats.coco import SPELLINGS
from darkpy.layers.anchored import Yolo
from darkpy.layers.base import Layer, Shape
from darkpy.layers.crop import Crop
from darkpy.recipes.sections import comment, convolution, inherited, section
from darkpy.recipes.start import Start

BOX_VALUES = 5  # before an anchor's class scores: x, y, width, height and objectness
NEW_ANCHORS = 3
NECK_FILTERS = 128
CONTEXT_LAYERS = 3  # 3x3 convolutions on the coarsest features, so that a cell sees all of a large object
AMPLE_BOXES = 2500  # with fewer to learn from, a backbone at the full rate overfits
CLASSIFIER_RATE = 0.4  # a further factor on a backbone's rate, under a head whose first gradients are noise
JITTER = 0.2
# The keys of a pre-trained [yolo] that say what its outputs mean.
DECODING_KEYS = ("mask", "scale_x_y", "new_coords")


class Draft(NamedTuple):
    sections: list[str]  # all but [net]
    arrays: list[Floats]  # of the layers that do not start fresh, in the order of a weights file


def _yolo(anchors: Sizes, classes: int, decoding: dict[str, str]) -> str:
    options = {
        **decoding,
        "anchors": ", ".join(f"{width:.0f},{height:.0f}" for width, height in anchors),
        "num": len(anchors),
        "classes": classes,
        "jitter": JITTER,
        "resize": 1.5,
        "ignore_thresh": 0.7,
        "iou_thresh": 0.25,
        "iou_loss": "ciou",
        "iou_normalizer": 0.1,
        "max_delta": 2,
        "nms_kind": "greedynms",
    }
    notes = {
        "anchors": "Typical widths and heights of the data's boxes, in pixels of the input.",
        "jitter": "In training, each edge of the image moves by up to this fraction, and it is zoomed in or out.",
        "ignore_thresh": "A box that overlaps a truth by more than this is not taught as background.",
        "iou_thresh": "Every anchor whose shape fits a truth this well learns it, and not only the best.",
        "iou_loss": "The box loss, its weight, and the limit of its gradient.",
        "nms_kind": "Of two boxes that overlap, NMS is likelier to keep both if their centres are apart.",
    }
    return section("yolo", options, notes)


def _backbone_rate(boxes: int) -> float:
    """As a factor on the rate of [net]."""
    return round(min(1, math.sqrt(boxes / AMPLE_BOXES)), 2)


def _whole_pixels(anchors: Sizes) -> Sizes:
    return np.maximum(anchors.round(), 1)


def refitted_detector(start: Start, names: list[str], sizes: Sizes) -> Draft:
    """Every layer keeps its weights. Only the convolution before each head is rebuilt, for the new classes."""
    heads = {head.index: head for head in start.yolo_heads}
    rows = _matching_classes(start.class_names(), names)
    draft = Draft([], [])
    for layer in start.layers:
        options = inherited(layer)
        if head := heads.get(layer.index + 1):
            options["filters"] = head.num * (BOX_VALUES + len(names))
            draft.sections.append(section("convolutional", options, {"filters": "Anchors in mask * (5 + classes)."}))
            draft.arrays.extend(_refitted_predictor(layer, head, _refined_anchors(head, sizes), rows))
        elif head := heads.get(layer.index):
            decoding = {key: value for key, value in head.section.values().items() if key in DECODING_KEYS}
            draft.sections.append(_yolo(_refined_anchors(head, sizes), len(names), decoding))
        else:
            if layer.params and layer.index < len(start.backbone):
                options["learning_rate"] = _backbone_rate(len(sizes))
            draft.sections.append(section(layer.section.kind, options))
            draft.arrays.extend(layer.params.values())
    return draft


def _refined_anchors(head: Yolo, sizes: Sizes) -> Sizes:
    return _whole_pixels(refine(np.reshape(head.anchors, (-1, 2)), sizes))


def _matching_classes(old: list[str], new: list[str]) -> list[int | None]:
    """For each new class, the old one of the same name. Mere numbers name nothing."""

    def spelt(name: str) -> str:
        return SPELLINGS.get(name.lower(), name.lower())

    numbers = {spelt(name): number for number, name in enumerate(old) if not name.isdigit()}
    return [numbers.get(spelt(name)) for name in new]


def _refitted_predictor(layer: Layer, head: Yolo, anchors: Sizes, rows: list[int | None]) -> list[Floats]:
    """Its biases and weights. Boxes, objectness and known classes stay as they were, and new classes start level."""
    old_biases = layer.params["biases"].reshape(head.num, -1)
    old_weights = layer.params["weights"].reshape(*old_biases.shape, -1)
    biases = np.full((head.num, BOX_VALUES + len(rows)), -math.log(len(rows)), np.float32)
    weights = np.zeros((*biases.shape, old_weights.shape[-1]), np.float32)
    sources = [*range(BOX_VALUES), *(None if row is None else BOX_VALUES + row for row in rows)]
    for target, source in enumerate(sources):
        if source is not None:
            biases[:, target] = old_biases[:, source]
            weights[:, target] = old_weights[:, source]
    if not head.options.new_coords:  # a size is anchor * e^w, so this leaves the boxes where they were
        biases[:, 2:4] += np.log(np.reshape(head.anchors, (-1, 2)) / anchors)[head.mask]
    return [biases, weights]


def _backbone(start: Start, boxes: int, shape: Shape) -> Draft:
    """The first layers are frozen: they are the most general, and much of a step's time."""
    frozen = start.features(stride=4 if boxes >= AMPLE_BOXES else 8)
    notes = {"stopbackward": "This layer and all before it stay as they are. Delete the line to train them too."}
    draft = Draft([], [])
    for layer in start.backbone:
        options = inherited(layer)
        if isinstance(layer, Crop):  # it keeps only its change of range: boxes would not follow its random views
            options = {"crop_width": shape.width, "crop_height": shape.height, "noadjust": int(layer.cropping.noadjust)}
        if layer.params and not (frozen and layer.index <= frozen.index):
            options["learning_rate"] = round(CLASSIFIER_RATE * _backbone_rate(boxes), 3)
        if layer is frozen:
            options["stopbackward"] = 1
        draft.sections.append(section(layer.section.kind, options, notes))
        draft.arrays.extend(layer.params.values())
    draft.sections.append(comment("The pre-trained layers end here."))
    return draft


def _head_stride(sizes: Sizes) -> int:
    """8 where small boxes span under two cells of 16, unless the typical box would then span over ten."""
    is_fine = small_side(sizes) < 2 * 16 and np.median(np.sqrt(sizes.prod(axis=1))) <= 10 * 8
    return 8 if is_fine else 16


def backbone_with_yolo(start: Start, classes: int, sizes: Sizes, shape: Shape) -> Draft:
    """One head. As in a feature pyramid, coarser features are upsampled to its stride and joined with finer ones."""
    draft = _backbone(start, len(sizes), shape)
    sections = draft.sections
    sections.append(convolution(NECK_FILTERS, size=1))
    sections += [convolution(NECK_FILTERS, size=3) for _ in range(CONTEXT_LAYERS)]
    stride = start.stride(start.backbone[-1])
    filters = NECK_FILTERS
    while stride > _head_stride(sizes) and (finer := start.features(stride // 2)):
        stride //= 2
        filters = NECK_FILTERS if stride > 8 else NECK_FILTERS // 2
        sections += [
            section("upsample", {"stride": 2}),
            section("route", {"layers": f"-1,{finer.index}"}),
            convolution(filters, size=1),
        ]
    sections.append(convolution(filters, size=3))
    anchors, _ = cluster(sizes, min(NEW_ANCHORS, count_distinct(sizes)))
    predictor = {"filters": len(anchors) * (BOX_VALUES + classes), "size": 1, "stride": 1, "activation": "linear"}
    sections.append(section("convolutional", predictor, {"filters": "Anchors in mask * (5 + classes)."}))
    sections.append(_yolo(_whole_pixels(anchors), classes, {"mask": ",".join(map(str, range(len(anchors))))}))
    return draft


def backbone_with_detection(start: Start, classes: int, sizes: Sizes, shape: Shape) -> Draft:
    """YOLOv1's head, with a cell for each pixel of the backbone's last feature map."""
    draft = _backbone(start, len(sizes), shape)
    side = shape.width // start.stride(start.backbone[-1])
    connected = {"output": side * side * (BOX_VALUES + classes), "activation": "linear", "learning_rate": 0.1}
    detection = {
        "classes": classes,
        "coords": 4,
        "side": side,
        "num": 1,
        "sqrt": 1,
        "rescore": 1,
        "jitter": JITTER,
        "coord_scale": 5,
        "noobject_scale": 0.5,
    }
    notes = {
        "output": "side*side * (5*num + classes).",
        "sqrt": "Predict the square roots of width and height, and train confidence toward the IoU.",
        "coord_scale": "The paper's lambda_coord and lambda_noobj.",
    }
    draft.sections.extend([
        convolution(NECK_FILTERS, size=1),
        convolution(NECK_FILTERS, size=3),
        comment("Each cell has its own rows of the connected matrix. Few channels leave it less to learn by heart."),
        convolution(16, size=1),
        section("connected", connected, notes),
        section("detection", detection, notes),
    ])  # fmt: skip
    return draft
