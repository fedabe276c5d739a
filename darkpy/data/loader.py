"""The endless stream of training examples. Example i follows from the seed and i alone, so a run can resume."""

import itertools
import threading
from collections.abc import Generator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from darkpy.architecture import Architecture
from darkpy.backends.base import Floats
from darkpy.backends.structs import View
from darkpy.data import augment
from darkpy.data.dataset import Dataset
from darkpy.data.prefetch import prefetched
from darkpy.formats.images import Pixels
from darkpy.layers import Detection

CACHE_BYTES = 2 << 30
ORDER, AUGMENTATION = 1 << 20, 2 << 20  # streams of random numbers; a layer's initial weights use its index


class Example(NamedTuple):
    pixels: Pixels
    view: View
    truth: Floats


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(count)


class Loader:
    """Each epoch shows every image once. (Darknet draws with replacement.)"""

    def __init__(self, dataset: Dataset, architecture: Architecture, seed: int, cache_bytes: int = CACHE_BYTES) -> None:
        self._samples, self._architecture, self._seed = dataset.samples, architecture, seed
        # Filled once and never evicted: under shuffling, no other policy would hit more often.
        self._cache: dict[int, Pixels] = {}
        self._room, self._lock = cache_bytes, threading.Lock()

    def _pixels(self, index: int) -> Pixels:
        if index in self._cache:
            return self._cache[index]
        pixels = self._samples[index].pixels(self._architecture.input_shape.channels)
        with self._lock:
            if pixels.nbytes <= self._room and index not in self._cache:
                self._cache[index] = pixels
                self._room -= pixels.nbytes
        return pixels

    def example(self, number: int) -> Example:
        epoch, place = divmod(number, len(self._samples))
        index = int(_shuffled(len(self._samples), self._seed, epoch)[place])
        sample, rng = self._samples[index], np.random.default_rng([self._seed, AUGMENTATION, number])
        head, shape = self._architecture.head, self._architecture.input_shape
        options = self._architecture.recipe.augmentation
        if isinstance(head, Detection):
            view, corners = augment.jittered(sample, rng, options, head.jitter, shape)
            order = rng.permutation(np.flatnonzero(~sample.difficult))  # so that no box always loses its cell
            truth = head.encode(corners[order], sample.classes[order])
        else:
            view, truth = (
                augment.cropped(sample, rng, options, shape),
                np.zeros(self._architecture.classes, np.float32),
            )
            truth[sample.classes] = 1
        return Example(self._pixels(index), view, truth)

    def stream(self, first: int, ahead: int) -> Generator[Example, None, None]:
        return prefetched(self.example, itertools.count(first), ahead)
