"""What --data can be: a dataset's folder, or its main file."""

import os
from pathlib import Path

from darkpy.data.catalog import Catalog
from darkpy.data.label_files import read_json_labels
from darkpy.data.layouts import exports
from darkpy.data.layouts.devkit import devkit_catalog, is_devkit
from darkpy.data.layouts.folder import folder_catalog
from darkpy.data.layouts.manifests import manifest_catalog, read_manifest
from darkpy.data.splits import TRAIN
from darkpy.errors import DarkpyError
from darkpy.formats.files import PathLike
from darkpy.graph.architecture import Architecture


def open_source(data: PathLike, classifier: bool = False) -> Catalog:
    path = Path(data)
    if not os.path.exists(path):
        raise DarkpyError(f"{path}: there is no such file or folder")
    if path.is_dir():
        devkit = next(filter(is_devkit, (path, path / "VOCdevkit")), None)
        return devkit_catalog(devkit) if devkit and not classifier else folder_catalog(path, classifier)
    if path.suffix.lower() in exports.SUFFIXES:
        return _annotation_file(path, classifier)
    manifest = read_manifest(path)
    if manifest.data_file is None and (manifest.missing or not manifest.by_key) and TRAIN not in manifest.splits():
        return folder_catalog(path.parent, classifier, manifest)  # a data.yaml with only its names to go by
    return manifest_catalog(manifest, classifier)


def open_for(architecture: Architecture, data: PathLike) -> Catalog:
    """The data as a cfg sees it: with classes or boxes, and with the validation split that its hold_out makes."""
    catalog = open_source(data, classifier=not architecture.detectors)
    catalog.hold_out(architecture.config.hold_out)
    return catalog


def _annotation_file(path: Path, classifier: bool) -> Catalog:
    if classifier:
        raise DarkpyError(f"{path}: holds boxes, but the network is a classifier")
    if export := exports.read_export(path):
        return exports.file_catalog(export)
    if path.suffix.lower() == ".json" and read_json_labels(str(path)):
        return folder_catalog(path.parent, classifier)
    raise DarkpyError(
        f"{path}: is not COCO instances, which have images and categories, nor a file of CVAT, Label Studio or "
        "LabelMe. If each image has a label file, give their folder as --data."
    )
