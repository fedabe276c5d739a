"""Sets up a training run, fresh or resumed: data, configuration, network and files, each checked before step 1."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darkpy.backends import open_device
from darkpy.backends.cpu import CpuDevice
from darkpy.data.dataset import Dataset
from darkpy.data.examples import Examples
from darkpy.data.loader import AHEAD_BYTES
from darkpy.distributed.ranks import world
from darkpy.errors import DarkpyError, log, suggestion
from darkpy.formats.files import PathLike, make_folder
from darkpy.formats.names import default_names
from darkpy.formats.training_config import Schedule
from darkpy.formats.weights import file_digest
from darkpy.graph.architecture import RESIZES, Architecture
from darkpy.graph.fusion import FusedGraph
from darkpy.runtime.network import Network, conv_selector
from darkpy.runtime.weights_file import WeightsFile
from darkpy.training import checks, resuming
from darkpy.training.checkpoints import RunState, holds_weights, read_state, restore_arrays
from darkpy.training.data_setup import DataSetup, TrainingData
from darkpy.training.memory import NoRoom, check_memory
from darkpy.training.options import Options, find_data
from darkpy.training.run_files import RunFiles
from darkpy.training.schedule import describe_change, shortened
from darkpy.training.trainer import Trainer


class Outcome(NamedTuple):
    weights: Path  # the final ones
    report: str = ""  # the demonstration's last words


class Run:
    """It changes no file of a run. The Saver does that, once the files are claimed."""

    def __init__(self, cfg: PathLike | Network, weights: PathLike | None, options: Options) -> None:
        self.options = options
        self._network = cfg if isinstance(cfg, Network) else None
        self.ranks = world()
        self.weights = None if weights is None else Path(weights)
        self.origin = self.weights and self.weights.resolve()
        data = find_data(options)
        self._check_options(data)
        if data is None:
            self._announce_scenes()
        if isinstance(cfg, Network):
            self.architecture = copy.copy(cfg.architecture)  # the same layers, with this run's training configuration
            self.architecture.letterbox = cfg.letterbox
        else:
            self.architecture = Architecture(cfg, options.resize)
        setup = DataSetup(data, self.architecture)
        folder = Path(options.backup or setup.backup or "backup")
        stem = self.architecture.path.stem
        self.files = RunFiles(folder, f"{stem}_scenes" if data is None else stem)

        saved = resuming.find_state(self.files, self.weights, options)
        self.continues = saved is not None and saved.resolve() == self.files.state.resolve()
        # With Darknet's command, going back to a run's earlier weights is the usual way to resume.
        self.sets_aside = options.clear or (options.darknet is not None and options.resume and self._starts_in_folder)
        if not (self.continues or options.overwrite or self.sets_aside):
            self._protect_earlier_run()
        file = None if saved or weights is None else WeightsFile(weights, self.architecture, partial=True)
        self.state = self._settle(read_state(saved) if saved else None, setup)
        if file:
            self.state.start_digest = file_digest(file.path)
            if options.resume:
                self.state.step = file.header.seen // self.state.batch
        self._require_steps_left(saved)

        resumed = saved or weights
        if options.resume and resumed:
            setup.keep_class_order_of(resumed)
        read = self._read(setup, saved_digest=self.state.data_digest if saved else None)
        self.dataset = read.training
        self.validation = read.validation
        self.state.data_digest = read.digest
        if options.score_every and self.validation is None:
            log.warning("There is nothing to score every so many steps: the data has no validation images.")
        make_folder(folder)
        try:
            self.trainer = self._trainer(file, saved)
        except NoRoom as error:
            if saved is None:
                raise
            shortage, _, _ = str(error).partition(" Pass --subdivisions")
            raise NoRoom(f"{shortage} A resumed run keeps its subdivisions, so it needs more free memory.") from None

    def _check_options(self, data: PathLike | Dataset | None) -> None:
        """An option takes effect or is refused."""
        o = self.options
        if not 0 <= (o.seed or 0) < 2**63:
            raise DarkpyError(f"--seed must be from 0 to 2^63 - 1, not {o.seed}")
        for name in ("stop_at", "save_every", "keep_every", "score_every"):
            value = getattr(o, name)
            if value is not None and value < 1:
                raise DarkpyError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
        if o.split and (data is None or isinstance(data, Dataset)):
            raise DarkpyError(f"generated scenes have no split {o.split}. Pass --data, or leave out --split.")
        if o.resize not in (None, *RESIZES):
            raise DarkpyError(f"unknown resize {o.resize}. {suggestion(str(o.resize), RESIZES)}")
        network = self._network
        if network is None:
            return
        if self.weights:
            raise DarkpyError("a network that is already loaded has its weights")
        agrees = {
            "device": o.device == "auto" or network.device.startswith(o.device),
            "precision": o.precision in ("auto", network.backend.precision),
            "threads": o.threads in (None, getattr(network.backend, "threads", o.threads)),
            "conv": o.conv == "auto" or type(network.selector) is type(conv_selector(network.backend, o.conv)),
        }
        for name, is_so in agrees.items():
            if not is_so:
                raise DarkpyError(f"a network that is already loaded keeps its own {name}. Give that to load().")

    @property
    def _starts_in_folder(self) -> bool:
        return self.origin in [path.resolve() for path in (*self.files.checkpoints, *self.files.numbered())]

    def to_go_on(self) -> str:
        """Advice, for once the run has been saved."""
        without = []
        is_last = self.origin == self.files.weights("last").resolve()
        if self.weights and not is_last and (self._starts_in_folder or self.weights.with_suffix(".state").exists()):
            without.append(str(self.weights))
        if self.options.stop_at and self.options.stop_at <= self.state.step:
            without.append("--stop-at")
        return self.options.to_go_on(without)

    def _announce_scenes(self) -> None:
        log.info(
            "No data was given and there is no VOCdevkit/ here, so this trains on generated scenes. "
            "Pass --data to use your own."
        )

    def _protect_earlier_run(self) -> None:
        earlier = self.files.existing()
        if not earlier:
            return
        lines = [f"{earlier[0]} is from an earlier run."]
        if self.files.state.exists():
            lines.append(
                f"To go on with it, {self.options.to_go_on(without=[str(self.weights)] if self.weights else [])}."
            )
        lines.append("To keep it, pass --backup with another folder.")
        if self.options.darknet:
            lines.append(f"To move it aside and start again, {self.options.to_start_again()}.")
        lines.append("To delete it, add --overwrite.")
        raise DarkpyError("\n".join(lines))

    def _require_steps_left(self, saved: Path | None) -> None:
        """A run that was killed after its last step still has its final weights to write."""
        o = self.options
        step = self.state.step
        last = self.architecture.config.schedule.max_batches
        lacks_final = saved is not None and step == last and not holds_weights(saved, self.files.weights("final"))
        if step >= last and not lacks_final:
            weights = (
                "" if self.weights or not saved else f", and then name {saved.with_suffix('.weights')} after the cfg"
            )
            raise DarkpyError(
                f"{saved or self.weights}: this run is over, at step {step} of {last}.\n"
                f"To go on, pass --max-batches {2 * step} or any other number above {step}.\n"
                f"To start the schedule again from its weights, {o.to_start_again()}{weights}."
            )
        if o.stop_at and o.stop_at <= step:
            raise DarkpyError(f"this run is already at step {step}. To go on, leave out --stop-at.")

    def _settle(self, saved: RunState | None, setup: DataSetup) -> RunState:
        """Merges the options, the saved run and the cfg, and gives the architecture its training configuration."""
        o = self.options
        architecture = self.architecture
        if saved:
            resuming.check_cfg(architecture, saved, o)
            self._refuse_changed_options(saved)
        kept = saved or o
        max_batches = kept.max_batches if o.max_batches is None else o.max_batches
        cfg_schedule = architecture.config.schedule
        architecture.config = checks.settle_config(architecture, kept.batch, kept.subdivisions, max_batches)
        config = architecture.config
        architecture.config = checks.share_config(architecture, self.ranks.size)
        scale = saved.schedule_scale if saved else self._schedule_scale(cfg_schedule)
        schedule = replace(shortened(cfg_schedule, scale), max_batches=config.schedule.max_batches)
        architecture.config = replace(architecture.config, schedule=schedule)
        if schedule.burn_in >= schedule.max_batches:
            log.warning(
                f"The run ends at step {schedule.max_batches}, within its warm-up of burn_in={schedule.burn_in}."
            )
        if kept.resize:
            architecture.letterbox = kept.resize == "letterbox"
        return RunState(
            step=saved.step if saved else 0,
            seed=kept.seed or 0,
            batch=config.batch,
            subdivisions=config.subdivisions,
            max_batches=max_batches,
            clip=kept.clip is not False,
            split=o.split or kept.split or setup.default_split(),
            data_digest=saved.data_digest if saved else "",
            best_score=saved.best_score if saved and self.continues else None,
            resize=RESIZES[architecture.letterbox],
            schedule_scale=scale,
            cfg=resuming.record_cfg(architecture),
            start_digest=saved.start_digest if saved else None,
            own_weights=saved.own_weights if saved and self.continues else {},
        )

    def _refuse_changed_options(self, saved: RunState) -> None:
        for name in ("batch", "subdivisions", "seed", "resize", "clip"):
            given = getattr(self.options, name)
            if given not in (None, getattr(saved, name)):
                flag = "--no-clip" if given is False else f"--{name}"
                raise DarkpyError(
                    f"a resumed run keeps its own {name}, which is {getattr(saved, name)}. To go on, leave out {flag}."
                )

    def _schedule_scale(self, cfg_schedule: Schedule) -> float:
        """When --max-batches shortens a fresh run, its warm-up and its drops of the rate come sooner too."""
        steps = self.options.max_batches
        if self.options.resume or steps is None or steps >= cfg_schedule.max_batches:
            return 1
        scale = steps / cfg_schedule.max_batches
        change = describe_change(cfg_schedule, shortened(cfg_schedule, scale))
        if change:
            log.info(
                f"The cfg's schedule of {cfg_schedule.max_batches} steps is scaled to {steps}: {change}. "
                f"To stop early on the cfg's own, pass --stop-at {steps} in place of --max-batches."
            )
        return scale

    def _read(self, setup: DataSetup, saved_digest: str | None) -> TrainingData:
        return setup.read(self.state.split, saved_digest)

    def _photo_bytes(self) -> int:
        """Of a step's examples, which are all decoded before it begins, and of those made ahead."""
        one = Examples(self.dataset, self.architecture, self.state.seed).mean_bytes
        step = one * self.state.batch // self.ranks.size
        return step + min(2 * step, AHEAD_BYTES)

    def _trainer(self, file: WeightsFile | None, saved: Path | None) -> Trainer:
        architecture = self.architecture
        state = self.state
        o = self.options
        device_name, threads = self.ranks.place(o.device, o.threads)
        device = self._network.backend if self._network else open_device(device_name, o.precision, threads)
        validates = self.validation is not None
        photo_bytes = self._photo_bytes() if isinstance(device, CpuDevice) else 0
        fit = check_memory(
            architecture,
            device,
            self.ranks.size,
            validates,
            weights_loaded=self._network is not None,
            photo_bytes=photo_bytes,
        )
        network = self._network or Network(architecture, device, file, state.seed, conv_selector(device, o.conv))
        network.letterbox = architecture.letterbox
        network.names = self.dataset.names or default_names(architecture.classes)
        if validates:
            network.inference_batch = fit.validation_batch
            # All trials run now, training's first: none runs once training has begun.
            for training, batch in (
                (True, fit.mini_batches * architecture.config.mini_batch),
                (False, fit.validation_batch),
            ):
                network.selector.tune(
                    FusedGraph(architecture, device.dtype, fuse=True, training=training).problems(batch)
                )
        trainer = Trainer(network, state.seed, state.clip, self.ranks, architecture, fit.mini_batches)
        fit.passes.reserve_workspaces(device)
        trainer.steps_done = state.step
        if saved:
            restore_arrays(saved, state, trainer)
            log.info(f"Resuming from {saved} after step {state.step}.")
            return trainer
        fresh = [layer for layer in network.layers[network.loaded_layers :] if layer.params]
        _start_heads(network, self.dataset)
        if file and fresh:
            log.info(
                f"Layers {', '.join(str(layer.index) for layer in fresh)} start fresh; "
                f"the others come from {file.path}."
            )
        made_for_it = architecture.path.with_suffix(".conv.weights")
        if not network.loaded_layers and made_for_it.is_file():
            log.warning(f"Starting from random weights. For the pre-trained ones, name {made_for_it} after the cfg.")
        if frozen := [layer.index for layer in fresh if layer.index < architecture.first_learner]:
            log.warning(f"stopbackward freezes layers that have only random weights: {', '.join(map(str, frozen))}.")
        return trainer


def _start_heads(network: Network, dataset: Dataset) -> None:
    """A fresh layer before a head first predicts what is typical of the data, instead of zeros."""
    corners = np.concatenate([sample.corners for sample in dataset.samples]).clip(0, 1)
    classes = np.concatenate([sample.classes for sample in dataset.samples])
    if not len(classes):
        return
    for head in network.architecture.detectors:
        before = network.layers[head.index - 1]
        biases = head.starting_biases(corners, classes)
        has_fresh_biases = before.index >= network.loaded_layers and "biases" in before.params
        if has_fresh_biases and not before.params["biases"].any() and before.params["biases"].shape == biases.shape:
            before.params["biases"] = biases
