"""How long a cfg takes to train on a device, from a few real steps."""

import statistics
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from darkpy.backends.cpu.limits import available_cores, available_memory
from darkpy.backends.device import Device
from darkpy.data.dataset import Dataset
from darkpy.data.examples import Examples
from darkpy.data.loader import CACHE_BYTES, Loader
from darkpy.errors import DarkpyError
from darkpy.evaluation.score import find_objects
from darkpy.graph.architecture import Architecture
from darkpy.runtime.network import Network
from darkpy.runtime.weights_file import WeightsFile
from darkpy.training.memory import NoRoom, check_memory
from darkpy.training.trainer import Trainer

PHOTOS = 8  # that stand for a split
WARM_UP_STEPS = 3  # which plan, tune and record
TIMED_SECONDS = 1.5
MOST_TIMED_STEPS = 20


class Costs(NamedTuple):
    """In seconds."""

    step: float
    first_epoch: float  # of decoding the photos that the loader then keeps
    validation: float


def measure(cfg: Path, weights: Path, device: Device, training: Dataset, validation: Dataset | None) -> Costs:
    architecture = Architecture(cfg)
    try:
        check_memory(architecture, device, ranks=1, validates=validation is not None, weights_loaded=False)
    except NoRoom as error:
        shortage, _, _ = str(error).partition(" Pass --subdivisions")
        raise DarkpyError(f"{shortage} Pass a smaller --size, or start from a smaller network.") from None
    network = Network(architecture, device, WeightsFile(weights, architecture, partial=True))
    few = _few(training)
    step = _step_seconds(network, few)

    # The loader decodes on every core, and again in each epoch the photos that its cache has no room for.
    examples = Examples(few, architecture, seed=0)
    started = time.perf_counter()
    photo_bytes = statistics.mean(examples.decode(index).nbytes for index in range(len(few.samples)))
    decoding = (time.perf_counter() - started) / len(few.samples) / available_cores()
    cached = min(len(training.samples), min(CACHE_BYTES, available_memory() // 4) / photo_bytes)
    photos_a_step = architecture.config.batch * examples.mean_bytes / photo_bytes
    step += decoding * photos_a_step * (1 - cached / len(training.samples))
    return Costs(step, decoding * cached, _validation_seconds(network, validation) if validation else 0)


def _few(dataset: Dataset) -> Dataset:
    spacing = max(1, len(dataset.samples) // PHOTOS)
    return replace(dataset, samples=dataset.samples[::spacing][:PHOTOS])


def _step_seconds(network: Network, dataset: Dataset) -> float:
    trainer = Trainer(network)
    loader = Loader(dataset, network.architecture, seed=0, stage=network.backend.stage)
    times: list[float] = []
    with closing(loader.stream(0, ahead=2 * trainer.config.batch)) as examples:
        for _ in range(WARM_UP_STEPS):
            trainer.step_on(examples)
        while sum(times) < TIMED_SECONDS and len(times) < MOST_TIMED_STEPS:
            started = time.perf_counter()
            trainer.step_on(examples)
            times.append(time.perf_counter() - started)
    return statistics.median(times)


def _validation_seconds(network: Network, dataset: Dataset) -> float:
    few = _few(dataset)
    if few.names:
        network.names = few.names
    with network.unchecked():
        list(find_objects(network, few))  # which plans
        started = time.perf_counter()
        list(find_objects(network, few))
    return (time.perf_counter() - started) / len(few.samples) * len(dataset.samples)
