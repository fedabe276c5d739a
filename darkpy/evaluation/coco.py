"""COCO's result format, and its AP through pycocotools."""

import io
import json
from contextlib import redirect_stdout
from typing import Any

from darkpy.data.dataset import Dataset
from darkpy.evaluation.precision import Boxes


def _image_ids(dataset: Dataset) -> list[int]:
    return [index if sample.coco_id is None else sample.coco_id for index, sample in enumerate(dataset.samples)]


def _records(dataset: Dataset, images: list[Boxes]) -> list[dict[str, Any]]:
    categories = dataset.coco_categories
    return [
        {
            "image_id": image_id,
            "category_id": categories[class_id] if categories else class_id,
            "bbox": [round(value, 3) for value in (x0, y0, x1 - x0, y1 - y0)],
        }
        for image_id, boxes in zip(_image_ids(dataset), images, strict=True)
        for (x0, y0, x1, y1), class_id in zip(boxes.corners.tolist(), boxes.classes.tolist(), strict=True)
    ]


def coco_results(dataset: Dataset, detections: list[Boxes]) -> list[dict[str, Any]]:
    scores = (score for boxes in detections for score in boxes.scores.tolist())
    return [record | {"score": score} for record, score in zip(_records(dataset, detections), scores, strict=True)]


def _instances(dataset: Dataset, names: list[str], truths: list[Boxes]) -> dict[str, Any]:
    """The dataset's own file, or one made up from its boxes, with the difficult ones as crowds."""
    if dataset.coco_file:
        content: dict[str, Any] = json.loads(dataset.coco_file.read_bytes())
    else:
        crowds = (flag for boxes in truths for flag in boxes.difficult.tolist())
        content = {
            "images": [{"id": image_id} for image_id in _image_ids(dataset)],
            "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
            "annotations": [
                r | {"iscrowd": int(crowd)} for r, crowd in zip(_records(dataset, truths), crowds, strict=True)
            ],
        }
    # pycocotools needs these keys, and takes an annotation whose id is 0 for unmatched.
    content["annotations"] = [
        {"iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]} | entry | {"id": number}
        for number, entry in enumerate(content["annotations"], start=1)
    ]
    return {"info": {}} | content


def coco_average_precision(
    dataset: Dataset, names: list[str], truths: list[Boxes], detections: list[Boxes]
) -> tuple[dict[int, float], float]:
    """The AP of each class that has truths, and the mean AP at IoU 0.5."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    results = coco_results(dataset, detections)
    with redirect_stdout(io.StringIO()):
        wanted = COCO()
        wanted.dataset = _instances(dataset, names, truths)
        wanted.createIndex()
        evaluation = COCOeval(wanted, wanted.loadRes(results) if results else COCO(), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][:, :, :, 0, -1]  # [IoU, recall, class], any area, 100 detections
    present = [c for c in range(precision.shape[2]) if precision[0, 0, c] >= 0]
    return {c: float(precision[:, :, c].mean()) for c in present}, float(precision[0][:, present].mean())
