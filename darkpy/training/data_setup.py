"""The data of a training run: the split that it trains on, and the one that scores it."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from darkpy.data.catalog import Catalog
from darkpy.data.dataset import Dataset
from darkpy.data.scenes import scenes
from darkpy.data.sources import open_for
from darkpy.errors import DarkpyError, log
from darkpy.evaluation.score import has_truths
from darkpy.formats.files import PathLike
from darkpy.formats.names import names_beside, order_differs, read_names
from darkpy.graph.architecture import Architecture
from darkpy.training import checks

SCENES = 20_000


class TrainingData(NamedTuple):
    training: Dataset
    validation: Dataset | None
    digest: str  # of the training split, stored with the run


class DataSetup:
    """Opening is quick, and `read` is not. Without data, the run trains on generated scenes."""

    def __init__(self, data: PathLike | Dataset | None, architecture: Architecture) -> None:
        if problem := checks.channel_mismatch(architecture):
            raise DarkpyError(problem)
        self._architecture = architecture
        self._given = data if isinstance(data, Dataset) else None
        self._learnt_names: list[str] = []
        self._catalog = None
        if data is not None and not isinstance(data, Dataset):
            self._catalog = open_for(architecture, data)

    @property
    def backup(self) -> Path | None:
        """Where a .data file asks for the checkpoints."""
        return self._catalog.data_file.backup if self._catalog and self._catalog.data_file else None

    def default_split(self) -> str:
        return self._catalog.training_split() if self._catalog else ""

    def keep_class_order_of(self, checkpoint: PathLike) -> None:
        """A resumed run numbers its classes as it did, whatever order the data now gives."""
        if names_beside(checkpoint).is_file():
            self._learnt_names = read_names(names_beside(checkpoint))

    def read(self, split: str, saved_digest: str | None) -> TrainingData:
        """`saved_digest` is that of the run being resumed."""
        if self._catalog:
            training = self._training(self._catalog, split, saved_digest)
            validation = self._validation(self._catalog, training)
        else:
            training = self._fitting(self._given or self._scenes())
            validation = None
        digest = _digest(training)
        if saved_digest not in (None, digest):
            log.warning("The images or labels have changed since the run was saved. It goes on with the new ones.")
        return TrainingData(training, validation, digest)

    def _scenes(self) -> Dataset:
        architecture = self._architecture
        side = max(architecture.input_shape[:2])
        return scenes(SCENES, architecture.classes, side, seed=0, most_objects=3 if architecture.detectors else 1)

    def _fitting(self, dataset: Dataset) -> Dataset:
        if mismatch := checks.class_mismatch(dataset, self._architecture):
            raise DarkpyError(mismatch)
        return dataset

    def _training(self, catalog: Catalog, split: str, saved_digest: str | None) -> Dataset:
        classes = self._architecture.classes
        dataset = self._fitting(catalog.read_training(split, classes).require_sound())
        if dataset.labels_withheld:
            raise DarkpyError(f"{dataset.title}: cannot be trained on, as its test labels are not public")
        if saved_digest is None or _digest(dataset) != saved_digest:
            if saved_digest and _digest(as_written := catalog.read_as_written(split, classes)) == saved_digest:
                dataset = as_written
            else:
                self._restore_order(dataset)
        log.info(f"Data: {len(dataset.samples)} images of {dataset.title}.")
        cautions = checks.cautions(dataset, self._architecture)
        for notice in dict.fromkeys([*catalog.notices, *dataset.notices, *cautions, *catalog.leftovers()]):
            log.warning(notice)
        return dataset

    def _restore_order(self, dataset: Dataset) -> None:
        learnt = self._learnt_names
        if not dataset.names or not order_differs(learnt, dataset.names):
            return
        if sorted(learnt) != sorted(dataset.names):
            raise DarkpyError(
                f"{dataset.title}: has the classes {', '.join(dataset.names)}, but the run has learnt "
                f"{', '.join(learnt)}. Restore them, or start a new run from its weights."
            )
        log.info("The data has its classes in another order than the run, which keeps its own.")
        dataset.reorder(learnt)

    def _validation(self, catalog: Catalog, training: Dataset) -> Dataset | None:
        split = catalog.validation_split()
        if split is None:
            return None
        dataset = self._fitting(catalog.read(split, self._architecture.classes).require_sound())
        trained_on = catalog.copies.among(_paths(dataset), _paths(training))
        if trained_on:
            log.warning(
                f"{len(trained_on)} of the {len(dataset.samples)} images of split {split} are trained on, "
                "and so not scored."
            )
            dataset.samples = [sample for sample in dataset.samples if str(sample.path) not in trained_on]
        return dataset if has_truths(dataset) else None


def _paths(dataset: Dataset) -> list[str]:
    return [str(sample.path) for sample in dataset.samples]


def _digest(dataset: Dataset) -> str:
    """Leaves out the folders, so that a dataset may move."""
    digest = hashlib.sha256()
    for sample in dataset.samples:
        digest.update(os.fsencode(sample.path.name) + sample.corners.tobytes() + sample.classes.tobytes())
    return digest.hexdigest()
