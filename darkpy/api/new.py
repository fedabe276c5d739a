"""`darkpy.new`."""

import math
import os
from pathlib import Path

from darkpy.api.fetch import fetch
from darkpy.backends import open_device
from darkpy.data.anchors import box_sizes
from darkpy.data.dataset import Dataset
from darkpy.data.sources import open_source
from darkpy.data.splits import TRAIN
from darkpy.errors import DarkpyError, log, suggesting_keywords, suggestion
from darkpy.evaluation.score import has_truths
from darkpy.formats.files import PathLike, make_folder
from darkpy.formats.names import numbers_as_names
from darkpy.layers.base import Shape
from darkpy.pretrained.registry import model_named
from darkpy.recipes.recipe import Recipe
from darkpy.recipes.start import Start
from darkpy.runtime.input_size import Size, parse_size

HEADS = ("yolo", "detection")
HELD_OUT_SHARE = 0.15
MOST_HELD_OUT = 500  # images
SIZES = range(64, 4097)
FEW_EPOCHS = 10


@suggesting_keywords
def new(
    name: PathLike,
    data: PathLike,
    *,
    start: PathLike = "resnet18",
    weights: PathLike | None = None,
    head: str = "yolo",
    size: Size | None = None,
    minutes: float = 5,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> tuple[Path, Path]:
    """Writes NAME.cfg and NAME.conv.weights, a detector for the data that is ready to train, and returns their paths.

    `start` is the command's --from: a model that `fetch` knows, which is fetched, or a cfg that goes with `weights`.
    `size` is as in `load`. The run is sized to take `minutes` on this device, by timing a few steps.
    """
    _check_options(start, head, minutes)
    sides = None if size is None else _checked_sides(size)
    cfg, conv_weights = _free_paths(name)
    opened = open_device(device, precision, threads)
    training, validation, hold_out = _read(data)
    names = training.names or _numbered_classes([training, validation or training])
    recipe = Recipe(_open_start(start, weights), head, names, training, validation, hold_out)

    plan, seconds = recipe.plan(opened, minutes, sides)
    recipe.write(plan, cfg, conv_weights)
    log.info(
        f"Wrote {cfg} and {conv_weights}: {plan.shape.width}x{plan.shape.height} pixels, {plan.steps} steps of "
        f"{plan.batch} images, about {seconds / 60:.1f} minutes on {opened.description}."
    )
    if seconds > 60 * minutes:
        log.warning(f"Even the shortest run takes over {minutes:g} minutes.")
    elif plan.steps * plan.batch < FEW_EPOCHS * len(training.samples):
        log.warning(f"That shows each image fewer than {FEW_EPOCHS} times. More --minutes would train it better.")
    return cfg, conv_weights


def _checked_sides(size: Size) -> tuple[int, int]:
    width, height = parse_size(size)
    if width not in SIZES or height not in SIZES:
        raise DarkpyError(f"--size must be from {SIZES[0]} to {SIZES[-1]} a side, not {width}x{height}")
    return width, height


def _check_options(start: PathLike, head: str, minutes: float) -> None:
    if not isinstance(start, str | os.PathLike):
        raise DarkpyError(f"start is a model's name, or a cfg that goes with weights=, not {type(start).__name__}")
    if head not in HEADS:
        raise DarkpyError(f"unknown head {head}. {suggestion(str(head), HEADS)}")
    if not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise DarkpyError(f"--minutes must be a number above 0, not {minutes!r}")


def _free_paths(name: PathLike) -> tuple[Path, Path]:
    path = Path(name)
    stem = path.name.removesuffix(".cfg")
    if stem in ("", ".."):
        raise DarkpyError(f"{os.fspath(name)!r} is no name for a network. Give one such as pets.")
    paths = path.with_name(f"{stem}.cfg"), path.with_name(f"{stem}.conv.weights")
    for target in paths:
        if os.path.lexists(target):
            raise DarkpyError(f"{target}: already exists. Choose another name, or delete it.")
    make_folder(path.parent)
    return paths


def _read(data: PathLike) -> tuple[Dataset, Dataset | None, float]:
    """The training and validation splits, and the share that was held out to make the second."""
    catalog = open_source(data)
    if not catalog.trained and TRAIN not in catalog.roles:
        raise DarkpyError(f"{data}: has no training split. List its images in train.txt, or put them in train/.")
    hold_out = 0.0
    if catalog.validation_split() is None:
        count = len(catalog.listing(catalog.training_split()).entries)
        share = float(f"{min(HELD_OUT_SHARE, MOST_HELD_OUT / max(1, count)):.2g}")
        catalog.hold_out(share)
        hold_out = share if catalog.validation_split() else 0
    training = catalog.read_training(catalog.training_split()).require_sound()
    if not training.samples or not len(box_sizes(training, Shape(1, 1, 3), letterbox=False)):
        raise DarkpyError(f"{training.title}: has no boxes to learn from")
    log.info(f"Data: {len(training.samples)} images of {training.title}.")
    split = catalog.validation_split()
    if split is None:
        log.warning("There are too few images to hold any out, so the run will not be validated.")
        return training, None, hold_out
    validation = catalog.read(split).require_sound()
    if hold_out:
        log.info(f"The data has no validation split, so {len(validation.samples)} more are held out as one.")
    return training, validation if has_truths(validation) else None, hold_out


def _numbered_classes(datasets: list[Dataset]) -> list[str]:
    last = max(sample.classes.max(initial=0) for dataset in datasets for sample in dataset.samples)
    return numbers_as_names(int(last) + 1)


def _open_start(start: PathLike, weights: PathLike | None) -> Start:
    is_cfg = os.fspath(start).endswith(".cfg")
    if is_cfg and weights is None:
        raise DarkpyError(f"{start}: a cfg needs its pre-trained weights. Pass --weights.")
    if weights is not None:
        if not is_cfg:
            raise DarkpyError(f"--weights needs the cfg that they belong to. Pass --from CFG, not {start}.")
        return Start(start, weights)
    model_named(os.fspath(start))  # or an error
    log.info(f"Starting from {start}, which is fetched unless it is in the cache.")
    return Start(*fetch(os.fspath(start)))
