"""A dataset, whatever its format: class names and splits. A layout fills it, and every command reads it."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from darkpy.data.annotate import SampleMaker, whole_image
from darkpy.data.copies import Copies
from darkpy.data.dataset import Dataset
from darkpy.data.label_files import LabelFiles
from darkpy.data.splits import ALL, TEST, TRAIN, TRAINVAL, VALID, held_out, role_in, role_of
from darkpy.errors import DarkpyError, log, suggestion
from darkpy.formats.annotations import Annotation, Id
from darkpy.formats.datafile import DataFile
from darkpy.formats.names import order_differs


class Entry(NamedTuple):
    image: str
    annotation: Annotation | None = None  # None where the image has a label file of its own


@dataclass
class Listing:
    """The images of a split, before any is opened."""

    entries: list[Entry] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    metric: str = "voc12"
    labels_withheld: bool = False
    category_ids: dict[str, Id] = field(default_factory=dict)

    @property
    def images(self) -> list[str]:
        return [entry.image for entry in self.entries]


Split = Callable[[], Listing]  # lazy, so that a command is not held up by a split that it does not use


def joined(listings: Iterable[Listing]) -> Listing:
    whole = Listing()
    for listing in listings:
        whole.entries += listing.entries
        whole.errors += listing.errors
        whole.notices += listing.notices
        whole.labels_withheld |= listing.labels_withheld
        whole.category_ids = listing.category_ids | whole.category_ids
        if listing.metric != "voc12":
            whole.metric = listing.metric
    return whole


@dataclass
class Catalog:
    """A split's name may join several with +."""

    path: Path
    splits: dict[str, Split]  # `all`, and any of train, valid and test
    label_files: LabelFiles
    classifier: bool = False
    other_split: Callable[[str], Split | None] = lambda name: None  # by the name that it has in the files
    roles: dict[str, str] = field(default_factory=dict)  # the name of the split that has each role
    trained: str | None = None  # the split to train on, if not the one with that role
    scored: str | None = None  # the split to score, if not the held-out one
    declared_names: list[str] | None = None  # by a file that describes the whole dataset
    names_with_parents: list[str] | None = None
    data_file: DataFile | None = None
    files: list[str] = field(default_factory=list)  # all in the folder, where one was given
    pictures: list[str] = field(default_factory=list)  # the images among them
    notices: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.roles = self.roles or {role: role for role in (TRAIN, VALID, TEST) if role in self.splits}
        self._listings: dict[str, Listing] = {}
        self._read_ahead: dict[str, Annotation | None] = {}
        self._owners: dict[str, str] = {}  # the image of each label file
        self.copies = Copies()

    def training_split(self) -> str:
        if self.trained:
            return self.trained
        if not self.roles:
            raise DarkpyError(f"{self.path}: names no list of images. It needs train= or valid=.")
        if TRAIN not in self.roles:
            held_out = " and ".join(self.roles)
            raise DarkpyError(f"{self.path}: has no training split, only {held_out}. Add one, or pass --split {ALL}.")
        return self.roles[TRAIN]

    def validation_split(self) -> str | None:
        return None if self.trained else self.roles.get(VALID)

    def hold_out(self, share: float) -> None:
        """Where there is no validation split, makes one of this share of the training images. No file changes."""
        if not share or self.trained or TRAIN not in self.roles or VALID in self.roles:
            return
        whole = self.listing(self.roles[TRAIN])
        chosen = held_out(whole.images, share)
        if not chosen:
            return
        self._listings[TRAIN] = replace(whole, entries=[entry for entry in whole.entries if entry.image not in chosen])
        self._listings[VALID] = replace(whole, entries=[entry for entry in whole.entries if entry.image in chosen])
        self.roles = {TRAIN: TRAIN, VALID: VALID} | {role: name for role, name in self.roles.items() if role != TRAIN}

    def scoring_split(self) -> str:
        return self.scored or self.roles.get(VALID) or self.roles.get(TEST) or self.training_split()

    @cached_property
    def listed_names(self) -> list[str] | None:
        """The names whose order the files give. Lists in several folders are merged, that for training first."""
        if self.declared_names or self.classifier:
            return self.declared_names
        images = self.listing(f"{self.roles.get(TRAIN, ALL)}+{ALL}").images
        lists = filter(None, map(self.label_files.names_for, dict.fromkeys(map(os.path.dirname, images))))
        merged = list(next(lists, []))
        for names in lists:
            if names != merged:
                merged += [name for name in dict.fromkeys(names) if name not in merged]
        return merged or None

    @cached_property
    def names(self) -> list[str] | None:
        """Those that no file lists are sorted over all splits, so that a class has one number in all."""
        if self.listed_names:
            return self.listed_names
        found: set[str] = set()
        for image, annotation in self.listing(ALL).entries:
            path = None if annotation else self.label_files.find(image)
            if path and not path.lower().endswith(".txt"):
                with suppress(DarkpyError):  # reported with the split that holds it
                    annotation = self._read_ahead[path] = self.label_files.read(path)
            if annotation:
                found.update(str(label.kind) for label in annotation.labels)
        return sorted(found) or None

    def listing(self, split: str) -> Listing:
        return joined(map(self._listing, split.split("+")))

    def read(self, split: str, classes: int | None = None, labels: bool = True) -> Dataset:
        """For scoring, so an image that is listed twice counts once. `classes` are the network's."""
        listing = self.listing(split)
        listing.entries = list({os.path.abspath(entry.image): entry for entry in listing.entries}.values())
        listing.labels_withheld |= not labels
        return self._dataset(split, listing, classes)

    def read_scored(self, split: str | None, classes: int) -> Dataset:
        """The split that was asked for or else the held-out one, with a warning of all that bears on its score."""
        split = split or self.scoring_split()
        dataset = self.read(split, classes).require_sound()
        for notice in (*self.notices, *dataset.notices):
            log.warning(notice)
        if self._holds_training_images(split):
            log.warning("These include the training images, so a network that was trained on this data has seen them.")
        return dataset

    def read_training(self, split: str, classes: int | None = None) -> Dataset:
        """Without the images of the held-out splits, unless `split` names those or nothing else would be left."""
        listing = self.listing(split)
        asked = {ALL if part == ALL else role_in(part) for part in split.split("+")}
        asked |= {VALID} if TRAINVAL in asked else set()
        for role in (TEST, VALID):
            if role not in self.roles or asked & {ALL, role}:
                continue
            shared = self._copies_in(self.roles[role], listing.images)
            kept = [entry for entry in listing.entries if entry.image not in shared]
            if shared and kept:
                listing.entries = kept
                listing.notices.append(
                    f"{len(shared)} images are also in split {role}, by path or by content, and are left out of "
                    f"training, such as {min(shared)}."
                )
            elif shared:
                listing.notices.append(
                    f"All {len(shared)} training images are also in split {role}: it holds none out."
                )
        return self._dataset(split, listing, classes)

    def read_as_written(self, split: str, classes: int | None) -> Dataset:
        """With its held-out images and repeated boxes, as the runs of darkpy 0.1.0 have it."""
        return self._dataset(split, self.listing(split), classes, keep_repeats=True)

    def _copies_in(self, split: str, images: Iterable[str]) -> set[str]:
        """Those of `images` that the split has too, under any name."""
        return self.copies.among(images, self.listing(split).images)

    def _holds_training_images(self, split: str) -> bool:
        """Whether the split has all that `read_training` gives by default."""
        if TRAIN not in self.roles:
            return False
        training = self.listing(self.roles[TRAIN]).images
        return bool(training and self._copies_in(split, training[:1])) and self._copies_in(split, training) == set(
            training
        )

    def leftovers(self) -> list[str]:
        """Notices of the images and labels that no split has."""
        used = set(map(os.path.abspath, self.listing("+".join(self.roles.values())).images))
        unused = [image for image in self.pictures if os.path.abspath(image) not in used]
        found = []
        if unused:
            found.append(f"{len(unused)} images are in no split and are left out, such as {unused[0]}.")
        if not self.classifier:
            for image in self.pictures:  # so that it knows the label folders of splits that were not read, too
                self.label_files.find(image)
            if orphans := self.label_files.orphans(self.files):
                found.append(f"{len(orphans)} label files have no image, such as {orphans[0]}.")
        return found

    def _listing(self, name: str) -> Listing:
        if name not in self._listings:
            role = role_of(name) or ""
            if split := self.splits.get(name) or (name and self.other_split(name)):
                self._listings[name] = split()
            elif role in self.roles and name != self.roles[role] and not any(map(str.isdigit, name)):
                self._listings[name] = self.listing(self.roles[role])
            else:
                known = [ALL, *"+".join(self.roles.values()).split("+")]
                raise DarkpyError(f"{self.path}: has no split called {name}. {suggestion(name, known)}")
        return self._listings[name]

    def _dataset(self, split: str, listing: Listing, classes: int | None, keep_repeats: bool = False) -> Dataset:
        with_parents = self.names_with_parents
        dataset = Dataset(
            title=f"{self.path}, split {split}",
            names=with_parents if with_parents and len(with_parents) == classes else self.names,
            ordered=bool(self.listed_names) and not (self.classifier and self.data_file is None),
            labels_withheld=listing.labels_withheld,
            metric=listing.metric,
            category_ids=listing.category_ids,
            errors=listing.errors,
            notices=listing.notices,
        )
        if not listing.entries and not listing.errors:
            raise DarkpyError(f"{dataset.title}: has no images")
        maker = SampleMaker(dataset, classes, keep_repeats)
        annotate = self._classifying() if self.classifier else self._with_label_files(dataset)
        for entry in listing.entries:
            image = Path(entry.image)
            try:
                maker.add(image, entry.annotation or annotate(entry.image))
            except DarkpyError as error:
                dataset.errors.append(str(error))
        maker.finish()
        dataset.errors = list(dict.fromkeys(dataset.errors))
        unlabelled = [] if dataset.labels_withheld else dataset.unlabelled
        if unlabelled and len(unlabelled) == len(listing.entries):
            tried = "\n  ".join(self.label_files.expected(str(unlabelled[0])))
            dataset.errors.append(f"{dataset.title}: no image has a label file. For {unlabelled[0]}, tried:\n  {tried}")
        elif unlabelled:
            dataset.notices.append(
                f"{len(unlabelled)} images have no label file and count as background, such as {unlabelled[0]}."
            )
        self._drop_spare_names(dataset, classes)
        return dataset

    def _drop_spare_names(self, dataset: Dataset, classes: int | None) -> None:
        """A names file may go on past the network's classes, as labelImg's and Darknet's ImageNet list do."""
        from_names_file = dataset.ordered and (self.data_file or not self.declared_names)
        if not (from_names_file and classes and dataset.names and len(dataset.names) > classes):
            return
        if all(sample.classes.max(initial=0) < classes for sample in dataset.samples):
            dataset.names = dataset.names[:classes]

    def _classifying(self) -> Callable[[str], Annotation]:
        labels = (self.data_file and self.data_file.labels) or self.declared_names
        if not labels:
            raise DarkpyError(f"{self.path}: a classifier needs labels=, a file with one class on each line")
        ids = {label: index for index, label in enumerate(labels)}
        return lambda image: whole_image(Path(image), ids)

    def _with_label_files(self, dataset: Dataset) -> Callable[[str], Annotation]:
        def annotate(image: str) -> Annotation:
            path = None if dataset.labels_withheld else self.label_files.find(image)
            annotation = path and (self._read_ahead.pop(path, None) or self.label_files.read(path))
            if not path or not annotation:
                dataset.unlabelled.append(Path(image))
                return Annotation(image)
            owner = self._owners.setdefault(path, image)
            if owner != image and not self.copies.among([image], [owner]):
                raise DarkpyError(f"{path}: two different pictures take these labels, {owner} and {image}. Rename one.")
            if annotation.labels and isinstance(annotation.labels[0].kind, int):
                annotation.names = self._own_names(image, path)
            return annotation

        return annotate

    def _own_names(self, image: str, path: str) -> list[str] | None:
        """The list that a numbered label file is read by, if that is not the dataset's."""
        folder = os.path.dirname(image)
        own = self.label_files.names_for(folder)
        if self.names and not self.listed_names:
            raise DarkpyError(
                f"{path}: numbers its classes, while XML files name them. "
                "List the names in order, in classes.txt or names=."
            )
        if own is None or own == self.names:
            return None
        if not self.declared_names:
            return own
        if order_differs(own, self.declared_names):
            raise DarkpyError(
                f"{self.path}: has its classes in another order than the list of names near {folder}, so the numbers "
                "in the label files could mean either. Delete or correct the one that is wrong."
            )
        return None
