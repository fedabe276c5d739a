"""The choices that follow from the data and the time allowed: input size, batch, steps and rates."""

import math
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from darkpy.backends.device import Device
from darkpy.data.anchors import box_sizes, small_side
from darkpy.data.dataset import Dataset
from darkpy.errors import DarkpyError
from darkpy.formats.files import write_text
from darkpy.formats.weights import write_weights
from darkpy.layers.base import Shape
from darkpy.recipes import heads
from darkpy.recipes.sections import comment, section
from darkpy.recipes.start import Start
from darkpy.recipes.timing import Costs, measure
from darkpy.training.loop import steps_between_scores

SIZE_STEP = 32
LEAST_SIDE = 160  # however little time there is
USUAL_SIDE = 256
MOST_SIDE = 640
MOST_DETECTION_SIDE = 448  # YOLOv1's connected layer grows with the fourth power of it
LEAST_CELLS = 7  # along a side of YOLOv1's grid, as in the paper
SMALL_BOX_PIXELS = 24  # that a small box should measure in the input
MOST_ASPECT = 2

BATCH = 8
LARGE_BATCH = 16
LARGE_BATCH_FROM = 8000  # steps at the small one
WANTED_STEPS = 600  # the input shrinks to afford so many
LEAST_STEPS = 10
MOST_EPOCHS = 300
FEW_STEPS = 1000  # a tiny dataset may have so many, however many epochs they are
TIME_SHARE = 0.89  # of the time allowed. The rest is for checkpoints, and for error in the measurement
START_SECONDS = 3

RATE = 0.003
WARM_UP_SHARE = 0.05
CROWDED = 8  # boxes in an image. Such photos are varied enough without mosaics, whose seams would cut many boxes


class Plan(NamedTuple):
    shape: Shape
    batch: int
    steps: int


@dataclass
class Recipe:
    start: Start
    head: str
    names: list[str]
    training: Dataset
    validation: Dataset | None
    hold_out: float

    def plan(self, device: Device, minutes: float, size: tuple[int, int] | None) -> tuple[Plan, float]:
        """With the seconds that it should take."""
        seconds = 60 * minutes * TIME_SHARE - START_SECONDS
        side = self._wanted_side()
        plan = Plan(self._given_shape(*size) if size else self._shape(side), BATCH, WANTED_STEPS)
        costs = self._measure(plan, device)
        steps = _steps_within(seconds, costs)

        better = plan
        if steps >= LARGE_BATCH_FROM and self._most_steps(BATCH) >= LARGE_BATCH_FROM:
            better = plan._replace(batch=LARGE_BATCH)
        elif steps < WANTED_STEPS and not size:  # a step's time grows with the input's area
            better = plan._replace(shape=self._shape(side * math.sqrt(steps / WANTED_STEPS)))
        if better != plan:
            plan = better
            costs = self._measure(plan, device)
        steps = min(_steps_within(seconds, costs), self._most_steps(plan.batch))
        return plan._replace(steps=steps), START_SECONDS + _duration(steps, costs)

    def _most_steps(self, batch: int) -> int:
        return max(FEW_STEPS, MOST_EPOCHS * len(self.training.samples) // batch)

    def _measure(self, plan: Plan, device: Device) -> Costs:
        with TemporaryDirectory() as folder:
            cfg = Path(folder, "trial.cfg")
            weights = Path(folder, "trial.weights")
            self.write(plan, cfg, weights)
            return measure(cfg, weights, device, self.training, self.validation)

    @property
    def _refits(self) -> bool:
        return self.head == "yolo" and bool(self.start.yolo_heads)

    @property
    def _size_step(self) -> int:
        kept = self.start.layers if self._refits else self.start.backbone
        # Past a squeeze-and-excitation block's [avgpool] there is one pixel, at any size.
        return max([SIZE_STEP, *(self.start.stride(layer) for layer in kept if layer.output_shape.width > 1)])

    def _wanted_side(self) -> float:
        """Of a square with the input's area: enough for the small boxes, and no more than the photos have."""
        small = small_side(box_sizes(self.training, Shape(1, 1, 3), letterbox=False))  # as a fraction of the side
        photos = np.median([math.sqrt(sample.width * sample.height) for sample in self.training.samples])
        most = MOST_DETECTION_SIDE if self.head == "detection" else MOST_SIDE
        return min(max(USUAL_SIDE, SMALL_BOX_PIXELS / small), float(photos), most)

    def _shape(self, side: float) -> Shape:
        """In the proportions of the typical photo. YOLOv1's grid is square."""
        aspect = float(np.median([sample.width / sample.height for sample in self.training.samples]))
        aspect = min(max(aspect, 1 / MOST_ASPECT), MOST_ASPECT)
        side = max(side, LEAST_SIDE)
        if self.head == "detection":
            aspect = 1
            side = max(side, LEAST_CELLS * self.start.stride(self.start.backbone[-1]))
        step = self._size_step
        width = max(1, round(side * math.sqrt(aspect) / step)) * step
        height = max(1, round(side / math.sqrt(aspect) / step)) * step
        return self.start.architecture.input_shape._replace(height=height, width=width)

    def _given_shape(self, width: int, height: int) -> Shape:
        step = self._size_step
        if width % step or height % step:
            raise DarkpyError(f"--size must be a multiple of {step} for this network, not {width}x{height}")
        if self.head == "detection" and width != height:
            raise DarkpyError(f"YOLOv1's grid is square, so --size cannot be {width}x{height}")
        return self.start.architecture.input_shape._replace(height=height, width=width)

    def _draft(self, shape: Shape) -> heads.Draft:
        sizes = box_sizes(self.training, shape, letterbox=False)
        if self._refits:
            return heads.refitted_detector(self.start, self.names, sizes)
        if self.head == "yolo":
            return heads.backbone_with_yolo(self.start, len(self.names), sizes, shape)
        return heads.backbone_with_detection(self.start, len(self.names), sizes, shape)

    def _net(self, plan: Plan) -> str:
        boxes_an_image = np.mean([len(sample.classes) for sample in self.training.samples])
        options = {
            "width": plan.shape.width,
            "height": plan.shape.height,
            "channels": plan.shape.channels,
            "batch": plan.batch,
            "subdivisions": 1,
            "max_batches": plan.steps,
            "adam": 1,
            "B1": 0.9,
            "B2": 0.99,
            "decay": 0,
            "learning_rate": RATE,
            "burn_in": math.ceil(plan.steps * WARM_UP_SHARE),
            "policy": "poly",
            "power": 1,
            "flip": 1,
            "mosaic": int(self.head == "yolo" and boxes_an_image < CROWDED),
            "hue": 0.05,
            "saturation": 1.5,
            "exposure": 1.5,
        }
        if self.hold_out:
            options["hold_out"] = self.hold_out
        epochs = plan.steps * plan.batch / len(self.training.samples)
        notes = {
            "width": f"Photos are stretched to this size, which must be a multiple of {self._size_step}.",
            "batch": "The images of one step. More subdivisions need less memory.",
            "max_batches": f"The steps of the run: {epochs:.1f} epochs.",
            "adam": "Adam, which gets further than SGD in a short run.",
            "learning_rate": "The rate rises for burn_in steps, and then falls in a straight line to 0. "
            "A layer's own learning_rate is a factor on it, which spares what the layer has already learnt.",
            "flip": "Augmentation. Set flip=0 if left and right tell classes apart, and hue=0 if fine colours do.",
            "mosaic": "With 1, half of the examples are pieced together from four photos.",
            "hold_out": "The data has no validation split, so darkpy makes one of this share. Darknet ignores the key.",
        }
        return section("net", options, notes)

    def write(self, plan: Plan, cfg: Path, weights: Path) -> None:
        draft = self._draft(plan.shape)
        heading = comment(
            f"Written by `darkpy new`, from {Path(self.start.weights).name}, for {len(self.training.samples)} "
            f"training images. The classes: {', '.join(self.names)}."
        )
        write_weights(weights, self.start.header, draft.arrays)
        write_text(cfg, "\n".join([heading, self._net(plan), *draft.sections]))


def _duration(steps: int, costs: Costs) -> float:
    validations = math.ceil(steps / steps_between_scores(steps))
    return costs.first_epoch + steps * costs.step + validations * costs.validation


def _steps_within(seconds: float, costs: Costs) -> int:
    steps = int(seconds / costs.step)
    while steps > LEAST_STEPS and _duration(steps, costs) > seconds:
        steps = int(steps * 0.99)
    return max(LEAST_STEPS, steps)
