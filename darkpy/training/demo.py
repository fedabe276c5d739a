"""What `darkpy train CFG` does without data: the network memorises a few generated scenes.

No CPU trains a useful detector in minutes. Overfitting one batch does take minutes, and it shows the whole path at
work: the loss, the gradients, the update, the weights file and detection.
"""

import shlex
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from darkpy.backends.cuda import probe
from darkpy.data.dataset import Dataset, Sample
from darkpy.data.loader import Example
from darkpy.data.scenes import scenes
from darkpy.distributed.ranks import Stopped, world
from darkpy.errors import DarkpyError, log
from darkpy.evaluation.precision import Doubles, overlaps
from darkpy.formats.files import PathLike, make_folder
from darkpy.graph.architecture import Architecture
from darkpy.layers.crop import Crop
from darkpy.layers.dropout import Dropout
from darkpy.layers.weighted import Weighted
from darkpy.runtime.drawing import contact_sheet, draw_detections, save_picture
from darkpy.runtime.network import Network
from darkpy.runtime.results import Detection
from darkpy.runtime.signals import deferred_signals
from darkpy.training.checkpoints import RunState, save_weights
from darkpy.training.data_setup import DataSetup, TrainingData
from darkpy.training.memory import NoRoom
from darkpy.training.options import Options, find_data
from darkpy.training.run import Outcome, Run
from darkpy.training.run_files import RunFiles
from darkpy.training.status import Status

SCENES = 4
MAX_STEPS = 150
CHECK_EVERY = 10  # steps
TARGET_SCORE = 0.75  # well above 0.5, so that another device or precision still finds every object
TARGET_IOU = 0.7

LEARNING_RATE = 0.003  # at its peak; it then decays to 0, so that the boxes come to rest
WARM_UP_STEPS = 10
ADAM = (0.8, 0.99, 1e-8)  # beta 1, beta 2 and epsilon
FULL_RATE_FAN_IN = 32  # layers with more inputs for each output get a lower rate

LONG_RUN_OPTIONS = ("split", "save_every", "keep_every", "score_every", "tensorboard")


def is_wanted(options: Options) -> bool:
    """With a number of steps or a run to resume, training on generated scenes is an ordinary run."""
    has_length = options.max_batches is not None or options.stop_at is not None
    return find_data(options) is None and not has_length and not options.resume


class Evidence(NamedTuple):
    """What inference finds in the scenes, as `darkpy test` would."""

    detections: list[list[Detection]]  # for each scene
    scores: list[float]  # for each object: that of the best detection with its class and box, or 0

    @property
    def found(self) -> int:
        return sum(score >= TARGET_SCORE for score in self.scores)

    @property
    def false_positives(self) -> int:
        return sum(map(len, self.detections)) - sum(score > 0 for score in self.scores)

    @property
    def is_flawless(self) -> bool:
        return self.found == len(self.scores) and self.false_positives == 0


class DemoFiles(RunFiles):
    """One weights file. A run's end in _final, _best, _last or a step, so this name is never one of theirs."""

    def weights(self, which: str = "final") -> Path:
        return self.folder / f"{self.stem}.weights"


class DemoRun(Run):
    """The set-up of a run, with a few scenes for its data and a training configuration made for overfitting them.

    What it changes in the layers is undone when `changes` closes, since a loaded network is the caller's.
    """

    def __init__(self, cfg: PathLike | Network, weights: PathLike | None, options: Options, changes: ExitStack) -> None:
        self._changes = changes
        self._scene_count = SCENES if options.batch is None else options.batch
        super().__init__(cfg, weights, options)

    def _announce_scenes(self) -> None:
        log.info(
            "No data was given and there is no VOCdevkit/ here, so this is a demonstration: the network memorises "
            f"{self._scene_count} generated scenes. Pass --data to train on your own images."
        )

    def _protect_earlier_run(self) -> None:
        """The demonstration writes none of a run's files."""

    def _settle(self, saved: RunState | None, setup: DataSetup) -> RunState:
        architecture = self.architecture
        options = self.options
        config = architecture.config
        schedule = replace(
            config.schedule,
            learning_rate=LEARNING_RATE,
            policy="poly",
            power=2,
            burn_in=WARM_UP_STEPS,
            max_batches=MAX_STEPS,
        )
        architecture.config = replace(config, adam=ADAM, decay=0, schedule=schedule, ema_alpha=0)
        self._change_layers()
        # Each rank's pass holds every scene, so that batch norm's statistics are those that inference will use.
        self.options = replace(
            options,
            batch=SCENES * self.ranks.size if options.batch is None else options.batch,
            subdivisions=self.ranks.size if options.subdivisions is None else options.subdivisions,
            max_batches=MAX_STEPS,
        )
        return super()._settle(saved, setup)

    def _change_layers(self) -> None:
        """Turns off what is there to prevent overfitting, and gives each layer its learning rate."""
        for head in self.architecture.detectors:
            self._change(head, "multi_scale", False)
        for layer in self.architecture.layers:
            self._change(layer, "frozen_steps", 0)  # which would outlast the demonstration
            if isinstance(layer, Dropout):
                self._change(layer, "probability", 0.0)
            elif isinstance(layer, Crop):
                plain = layer.cropping._replace(flip=False, angle=0, saturation=1, exposure=1, shift=0)
                self._change(layer, "cropping", plain)
            elif isinstance(layer, Weighted):
                self._change(layer, "rate_scale", layer.rate_scale * _rate_scale(layer))

    def _change(self, owner: object, name: str, value: object) -> None:
        self._changes.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _read(self, setup: DataSetup, saved_digest: str | None) -> TrainingData:
        dataset = _learnable_scenes(self.architecture, min(self._scene_count, self.state.batch))
        return DataSetup(dataset, self.architecture).read(self.state.split, saved_digest)


def _rate_scale(layer: Weighted) -> float:
    """Adam moves every weight by about the rate, and so an output by the rate times its number of inputs.

    Dividing by the fan-in lets one rate suit every cfg, with or without batch norm.
    """
    fan_in = layer.params.specs["weights"].device_shape[-1]
    return min(1.0, FULL_RATE_FAN_IN / fan_in)


def _learnable_scenes(architecture: Architecture, count: int) -> Dataset:
    """A scene with two objects in one YOLOv1 cell is left out, as the network could never find both."""
    head = architecture.detectors[-1] if architecture.detectors else None

    def is_learnable(sample: Sample) -> bool:
        return head is None or len(head.objects(head.encode(sample.corners, sample.classes))) == len(sample.classes)

    side = max(architecture.input_shape[:2])
    dataset = scenes(20 * count, architecture.classes, side, seed=0, most_objects=3 if head else 1)
    dataset.samples = list(filter(is_learnable, dataset.samples))[:count]
    return dataset


def demonstrate(
    cfg: PathLike | Network, weights: PathLike | None, options: Options, on_step: Callable[[Status], None] | None
) -> Outcome:
    for name in LONG_RUN_OPTIONS:
        if getattr(options, name) not in (None, False):
            raise DarkpyError(
                f"--{name.replace('_', '-')} does not apply to the demonstration that runs without data. Pass --data, "
                "or --max-batches for an ordinary run on generated scenes."
            )
    with ExitStack() as changes:
        try:
            setup = DemoRun(cfg, weights, options, changes)
        except NoRoom:
            is_ours_to_choose = options.device == "auto" and not isinstance(cfg, Network) and world().size == 1
            if not is_ours_to_choose or probe.obstacle():
                raise
            log.warning("The GPU has too little memory for the demonstration, so it runs on the CPU.")
            setup = DemoRun(cfg, weights, replace(options, device="cpu"), changes)
        return Demo(setup).run(on_step)


class Demo:
    def __init__(self, setup: DemoRun) -> None:
        self.setup = setup
        self.trainer = setup.trainer
        self.network = setup.trainer.network
        self.samples = setup.dataset.samples
        self.pictures = [sample.pixels() for sample in self.samples]
        name = f"{setup.architecture.path.stem}_demo"
        self.files = DemoFiles(setup.files.folder / name, name)
        self.scene_paths = [self.files.folder / f"scene-{number + 1}.png" for number in range(len(self.samples))]
        self.drawing = self.files.folder / "detections.png"

    def run(self, on_step: Callable[[Status], None] | None) -> Outcome:
        ranks = self.setup.ranks
        log.info(f"Training on {self.network.device} until it finds every object, for at most {MAX_STEPS} steps.")
        with ExitStack() as stack:
            if ranks.leads:
                make_folder(self.files.folder)
                stack.enter_context(self.files.claimed())
            evidence = self._train(on_step)
            if ranks.leads:
                self._save(evidence)
            ranks.gather(None)  # so that the files are there when any rank returns
        return Outcome(self.files.weights(), self._report(evidence))

    def _train(self, on_step: Callable[[Status], None] | None) -> Evidence:
        trainer = self.trainer
        ranks = self.setup.ranks
        batch = trainer.config.batch
        examples = [self._example(index) for index in range(len(self.samples))]
        share = [examples[number % len(examples)] for number in trainer.share(0)]
        if trainer.config.subdivisions == 1:
            # Every pass sees the same images, so the last batch statistics are right, and an average would only lag.
            trainer.plan.training.rolling_weight = 1.0
        started = time.monotonic()
        with deferred_signals() as signals, self.network.selector.paused(), self.network.unchecked():
            while True:
                before = time.monotonic()
                result = trainer.step_on(iter(share))
                now = time.monotonic()

                evidence = None
                if result.step % CHECK_EVERY == 0 or result.step == MAX_STEPS:
                    evidence = ranks.gather(self._evidence())[0]
                finished = evidence is not None and (evidence.is_flawless or result.step == MAX_STEPS)
                if on_step:
                    last_step = result.step if finished else MAX_STEPS
                    seconds_left = (last_step - result.step) * (now - started) / result.step
                    on_step(Status(result, last_step, batch / (now - before), seconds_left, batch))
                stop = max(ranks.gather(signals[0] if signals else 0))
                if stop:
                    log.info(f"Stopped after step {result.step}. The demonstration has saved nothing.")
                    ranks.gather(None)  # a launcher may end the job as soon as one rank has left
                    raise Stopped(stop)
                if evidence is not None and finished:
                    return evidence

    def _example(self, index: int) -> Example:
        """A scene exactly as inference sees it."""
        architecture = self.network.architecture
        sample = self.samples[index]
        piece = self.network.fit(self.pictures[index]).staged(self.network.backend)
        if not self.network.is_detector:
            truth = np.zeros(architecture.classes, np.float32)
            truth[sample.classes] = 1
            return Example([piece], truth)
        patch = piece.patch
        shape = architecture.input_shape
        in_pixels = sample.corners * np.tile([patch.width, patch.height], 2) + np.tile([patch.left, patch.top], 2)
        corners = (in_pixels / np.tile([shape.width, shape.height], 2)).astype(np.float32)
        return Example([piece], architecture.detectors[-1].encode(corners, sample.classes))

    def _evidence(self) -> Evidence:
        detections = self._detect()
        scores = []
        for sample, found in zip(self.samples, detections, strict=True):
            boxes = np.array([detection.box for detection in found], float).reshape(-1, 4)
            ious = overlaps(_boxes(sample), boxes)
            for class_id, row in zip(sample.classes, ious, strict=True):
                matches = [d for d, iou in zip(found, row, strict=True) if d.class_id == class_id and iou >= TARGET_IOU]
                scores.append(max((match.score for match in matches), default=0.0))
        return Evidence(detections, scores)

    def _detect(self) -> list[list[Detection]]:
        """A classifier's best guess counts as a detection of the scene's one object."""
        if self.network.is_detector:
            return [list(found) for found in self.network.detect(self.pictures)]
        detections = []
        for sample, (guess,) in zip(self.samples, self.network.classify(self.pictures, top=1), strict=True):
            left, top, right, bottom = _boxes(sample)[0].tolist()
            detections.append([Detection(guess.class_id, guess.name, guess.score, (left, top, right, bottom))])
        return detections

    def _save(self, evidence: Evidence) -> None:
        save_weights(self.network, self.files.weights())
        for picture, path in zip(self.pictures, self.scene_paths, strict=True):
            save_picture(Image.fromarray(picture), path)
        drawn = list(map(draw_detections, self.pictures, evidence.detections))
        save_picture(contact_sheet(drawn), self.drawing)

    def _report(self, evidence: Evidence) -> str:
        steps = self.trainer.steps_done
        objects = len(evidence.scores)
        if evidence.found == objects:
            verdict = (
                f"After {steps} steps the network has memorised the scenes: it finds all {objects} objects, "
                f"and the lowest score is {min(evidence.scores):.2f}."
            )
        else:
            verdict = (
                f"The network did not memorise the scenes in {steps} steps: it finds {evidence.found} of "
                f"{objects} objects with a score of {TARGET_SCORE} or more."
            )
        if evidence.false_positives:
            verdict += f" False positives: {evidence.false_positives}."
        kind = "detector" if self.network.is_detector else "classifier"
        return (
            f"{verdict}\n"
            f"A few scenes do not make a usable {kind}. Pass --data to train one.\n"
            f"The result is drawn in {self.drawing}. Try it yourself:\n"
            f"  {self._test_command()}"
        )

    def _test_command(self) -> str:
        options = self.setup.options
        fullest = int(np.argmax([len(sample.classes) for sample in self.samples]))
        paths = [self.setup.architecture.path, self.files.weights(), self.scene_paths[fullest]]
        words = [*program(), "test", *map(_argument, paths)]
        if options.resize:
            words += ["--resize", options.resize]
        if options.device != "auto":
            words += ["--device", options.device]
        if options.conv != "auto":
            words += ["--conv", options.conv]
        if options.threads:
            words += ["--threads", str(options.threads)]
        return shlex.join(words)


def _boxes(sample: Sample) -> Doubles:
    """The corners in pixels."""
    return np.asarray(sample.corners * np.tile([sample.width, sample.height], 2), float)


def program() -> list[str]:
    """How the user's shell finds this darkpy. A virtual environment need not be on the PATH."""
    script = Path(sys.executable).with_name("darkpy")
    on_path = shutil.which("darkpy")
    if script.is_file():
        return ["darkpy"] if on_path and script.samefile(on_path) else [str(script)]
    return ["darkpy"] if on_path else [sys.executable, "-m", "darkpy"]


def _argument(path: Path) -> str:
    """A path that cannot be taken for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)
