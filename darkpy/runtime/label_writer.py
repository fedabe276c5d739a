"""Detections as a Darknet label file, to correct by hand and train on."""

import os
from collections.abc import Iterable
from pathlib import Path

from darkpy.errors import DarkpyError, log
from darkpy.formats.files import explained, files_in, make_folder, write_text
from darkpy.formats.names import read_names
from darkpy.runtime.results import Detection


def label_path(image: Path) -> Path:
    """Beside the image, or in VOC's layout in labels/ beside JPEGImages/."""
    folders = ["labels" if name == "JPEGImages" else name for name in image.parent.parts]
    return Path(*folders, f"{image.stem}.txt")


def prepare_label_folder(folder: Path, images: list[Path], names: list[str], overwrite: bool) -> dict[Path, Path]:
    """Writes classes.txt, and gives the label file to write for each image. Subfolders mirror those of the images.

    A file that is there may have been made or corrected by hand, so without `overwrite` its image is left out.
    """
    shared = os.path.commonpath([os.path.dirname(os.path.abspath(image)) for image in images])
    class_list = folder / "classes.txt"
    owners: dict[Path, Path | str] = {class_list: "the class names"}
    files = {}
    for image in images:
        file = folder / Path(os.path.relpath(image, shared)).with_suffix(".txt")
        if file in owners:
            raise DarkpyError(f"{file}: would be the file of both {owners[file]} and {image}. Rename that image.")
        owners[file] = image
        if overwrite or not os.path.lexists(file):
            files[image] = file

    make_folder(folder)
    # A new list of classes would give other names to the numbers in the label files that stay.
    staying = {Path(file) for file in files_in(folder) if file.endswith(".txt")} - {class_list, *files.values()}
    if not staying and (overwrite or not class_list.exists()):
        write_text(class_list, "".join(f"{name}\n" for name in names))
    elif not class_list.exists():
        raise DarkpyError(
            f"{folder}: has label files, whose classes may not be the network's. "
            f"Choose another --out, or list their classes in {class_list}."
        )
    elif read_names(class_list) != names:
        raise DarkpyError(f"{class_list}: lists other classes than the network's. Choose another --out.")
    if kept := len(images) - len(files):
        log.warning(f"{kept} of the label files in {folder} exist, and are kept. --overwrite replaces them.")
    return files


def relative_box(detection: Detection, width: int, height: int) -> tuple[float, float, float, float]:
    """Centre and size, in fractions of the image."""
    x0, y0, x1, y1 = detection.box
    return (x0 + x1) / 2 / width, (y0 + y1) / 2 / height, (x1 - x0) / width, (y1 - y0) / height


def write_labels(path: Path, detections: Iterable[Detection], width: int, height: int) -> None:
    """A line of `class x y width height` for each box. One that passes for several classes gets its best."""
    lines: dict[tuple[float, ...], str] = {}
    for detection in sorted(detections, key=lambda detection: detection.score, reverse=True):
        box = relative_box(detection, width, height)
        lines.setdefault(box, f"{detection.class_id} {' '.join(f'{value:.4f}' for value in box)}\n")
    with explained(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "".join(lines.values()))
