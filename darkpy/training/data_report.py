"""What `darkpy check` finds: each split as training and scoring would get it, with every image decoded."""

from dataclasses import dataclass, field
from pathlib import Path

from darkpy.data.catalog import Catalog
from darkpy.data.dataset import Dataset
from darkpy.data.sources import open_for, open_source
from darkpy.data.splits import TEST, TRAIN, role_of
from darkpy.errors import DarkpyError
from darkpy.graph.architecture import Architecture
from darkpy.training.checks import cautions, channel_mismatch, class_mismatch


@dataclass
class DataReport:
    splits: dict[str, Dataset] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def classes(self) -> list[str]:
        """Numbers, where the data has no names."""
        datasets = self.splits.values()
        if names := max((dataset.names or [] for dataset in datasets), key=len, default=[]):
            return names
        last = max((sample.classes.max(initial=-1) for dataset in datasets for sample in dataset.samples), default=-1)
        return [str(class_id) for class_id in range(last + 1)]


def report_on(data: Path, architecture: Architecture | None, split: str | None) -> DataReport:
    report = DataReport()
    if architecture and (problem := channel_mismatch(architecture)):
        report.problems.append(problem)
    try:
        catalog = open_for(architecture, data) if architecture else open_source(data)
        report.notices += catalog.notices
        splits = {_reported(split): split} if split else catalog.roles or {TRAIN: catalog.training_split()}
        for name, own in splits.items():
            _add_split(report, name, _read(catalog, name, own, architecture), architecture)
        report.notices += [] if split else catalog.leftovers()
    except DarkpyError as error:
        report.problems.append(str(error))
    mismatches = (class_mismatch(dataset, architecture) for dataset in report.splits.values() if architecture)
    if mismatch := next(filter(None, mismatches), None):
        report.problems.insert(0, mismatch)
    report.problems = list(dict.fromkeys(report.problems))
    return report


def _reported(split: str) -> str:
    role = role_of(split)
    return role if role and "+" not in split else split


def _read(catalog: Catalog, name: str, split: str, architecture: Architecture | None) -> Dataset:
    classes = architecture.classes if architecture else None
    if name == TRAIN:
        return catalog.read_training(split, classes)
    dataset = catalog.read(split, classes)
    if name == TEST and TRAIN in catalog.roles and dataset.samples and len(dataset.unlabelled) >= len(dataset.samples):
        dataset = catalog.read(split, classes, labels=False)
        dataset.notices.append("Its images have no labels, so they cannot be scored here.")
    return dataset


def _add_split(report: DataReport, name: str, dataset: Dataset, architecture: Architecture | None) -> None:
    dataset.decode_all()
    notices = [*dataset.notices, *cautions(dataset, architecture)]
    if dataset.rotated:
        notices.append(f"{len(dataset.rotated)} images are turned upright by their EXIF tag.")
    report.splits[name] = dataset
    report.problems += [*dataset.errors, *dataset.damaged]
    report.notices += [f"{name}: {notice}" for notice in dict.fromkeys(notices)]
