"""The files that scoring leaves: results in the benchmarks' official formats."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import numpy as np

from darkpy.data.dataset import Sample
from darkpy.evaluation.score import Findings, ImageFindings
from darkpy.formats.annotations import Id
from darkpy.formats.files import explained, make_folder, replacing, write_text

BUFFERED_LINES = 100_000

Writer = Callable[[ImageFindings], None]  # takes each image of the dataset in turn


@contextmanager
def coco_results(findings: Findings, folder: Path) -> Iterator[Writer]:
    """Ids and pixels are those of the dataset's JSON. Where it gives no ids, coco_images.json tells ours."""
    dataset = findings.dataset
    image_ids: list[Id | None] = [sample.coco_id for sample in dataset.samples]
    make_folder(folder)
    if None in image_ids or len(set(image_ids)) < len(image_ids):
        image_ids = list(range(len(image_ids)))
        images = [{"id": index, "file_name": str(sample.path)} for index, sample in enumerate(dataset.samples)]
        write_text(folder / "coco_images.json", json.dumps(images))
    known = dataset.category_ids
    categories = [known.get(name) if known else index for index, name in enumerate(findings.names)]
    upcoming = iter(image_ids)
    separator = b""

    def write(image: ImageFindings) -> None:
        nonlocal separator
        sample, _, found = image
        image_id = next(upcoming)
        size = (sample.width, sample.height)
        corners = found.corners * np.tile(np.divide(sample.drawn_size or size, size), 2)
        boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(3)
        records = [
            {"image_id": image_id, "category_id": categories[class_id], "bbox": box, "score": score}
            for class_id, box, score in zip(found.classes.tolist(), boxes.tolist(), found.scores.tolist(), strict=True)
            if categories[class_id] is not None
        ]
        if records:
            file.write(separator + json.dumps(records)[1:-1].encode())
            separator = b", "

    with replacing(folder / "coco_results.json") as file:
        file.write(b"[")
        yield write
        file.write(b"]")


@contextmanager
def voc_results(findings: Findings, folder: Path, first_pixel: int = 1) -> Iterator[Writer]:
    """A file per class, with lines `image score xmin ymin xmax ymax`."""
    labels = [re.sub(r"[^\w -]", "_", name)[:60] for name in findings.names]  # a name must not become a path
    uses = Counter(labels)
    unique = [label if uses[label] == 1 else f"{label}.{class_id}" for class_id, label in enumerate(labels)]
    files = [f"comp4_det_test_{label}.txt" for label in unique]
    lines: list[list[str]] = [[] for _ in files]
    upcoming = iter(_voc_image_ids(findings.dataset.samples))
    buffered = 0

    def flush() -> None:
        """There may be more classes than a process can have open files."""
        for name, own in zip(files, lines, strict=True):
            with open(Path(drafts, name), "a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(own)
            own.clear()

    def write(image: ImageFindings) -> None:
        nonlocal buffered
        sample, _, found = image
        image_id = next(upcoming)
        corners = (found.corners + first_pixel).clip(first_pixel, np.tile((sample.width, sample.height), 2))
        for class_id, score, box in zip(found.classes.tolist(), found.scores.tolist(), corners.tolist(), strict=True):
            left, top, right, bottom = box
            lines[class_id].append(f"{image_id} {score:f} {left:f} {top:f} {right:f} {bottom:f}\n")
        buffered += len(corners)
        if buffered > BUFFERED_LINES:
            flush()
            buffered = 0

    with explained(folder, "write"), TemporaryDirectory(prefix=".", dir=make_folder(folder)) as drafts:
        yield write
        flush()
        for name in files:
            os.replace(Path(drafts, name), folder / name)


def _voc_image_ids(samples: list[Sample]) -> list[str]:
    """The stems or, where those repeat, the paths below the folder that all share. Blanks are written as in a URL."""
    ids = [sample.path.stem for sample in samples]
    if len(set(ids)) < len(ids):
        paths = [os.path.abspath(sample.path) for sample in samples]
        shared = os.path.commonpath(paths)
        ids = [os.path.relpath(path, shared) for path in paths]
    return [re.sub(r"[\s%]", lambda match: quote(match[0]), image_id) for image_id in ids]
