"""Which algorithm computes each product: the fastest that gave the right answer on this card, remembered on disk.

The trials run in a process of their own (trials.py), because a kernel that faults ruins its CUDA context.
"""

import fcntl
import hashlib
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from darkpy.backends.cuda import algorithms, compiler, sources
from darkpy.backends.cuda.algorithms import MOST_STREAMED, Choice
from darkpy.backends.records import Product
from darkpy.errors import log
from darkpy.formats.files import make_folder, write_text

if TYPE_CHECKING:
    from darkpy.backends.cuda.runtime import CupyRuntime

BASE = "im2col and cuBLAS"
PATIENCE = 600  # seconds, after which a trial is taken to hang

Times = dict[str, float | None]  # seconds by algorithm; None where it faulted or was wrong


def _typical(product: Product) -> Product:
    """Batches share their trials with the power of two below, or every last part of a folder would wait for some."""
    batch = product.batch
    return (
        product
        if batch <= MOST_STREAMED
        else product._replace(batch=max(MOST_STREAMED + 1, 1 << batch.bit_length() - 1))
    )


class Choices:
    def __init__(self, runtime: "CupyRuntime", precision: str) -> None:
        self._runtime, self._precision = runtime, precision
        self._best: dict[Product, Choice | None] = {}

    def candidates(self, product: Product) -> list[Choice]:
        return algorithms.candidates(product, self._precision, self._runtime.architecture, self._runtime.processors)

    def best(self, product: Product) -> Choice | None:
        """None is im2col and cuBLAS, which also computes whatever has not been tuned."""
        return self._best.get(product)

    def force(self, product: Product, choice: Choice | None) -> None:
        self._best[product] = choice

    @cached_property
    def _folder(self) -> Path:
        code = [*map(sources.expanded, sources.units()), Path(algorithms.__file__).read_text()]
        return make_folder(compiler.cache_path("trials", self._runtime.model, self._precision, code))

    def _path(self, product: Product) -> Path:
        return self._folder / f"{hashlib.sha256(repr(product).encode()).hexdigest()[:20]}.json"

    def times(self, product: Product) -> Times:
        path = self._path(product)
        return dict(json.loads(path.read_bytes())["seconds"]) if path.exists() else {}

    def note(self, product: Product, times: Times) -> None:
        write_text(self._path(product), json.dumps({"product": repr(product), "seconds": times}, indent=1))

    def _trials_left(self, product: Product) -> int:
        return len({BASE, *map(str, self.candidates(product))} - self.times(product).keys())

    def tune(self, products: Sequence[Product]) -> None:
        new = [product for product in products if product not in self._best and self.candidates(product)]
        if not new:
            return
        with open(self._folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # other processes with such a card wait, and then share the results
            self._run_trials(list(dict.fromkeys(map(_typical, new))))
        for product in new:
            times = {name: seconds for name, seconds in self.times(_typical(product)).items() if seconds is not None}
            fitting = {choice.kernel for choice in self.candidates(product)}
            named = {str(choice): choice for choice in self.candidates(_typical(product)) if choice.kernel in fitting}
            self._best[product] = named.get(min(times, key=times.__getitem__, default=BASE))

    def _run_trials(self, products: list[Product]) -> None:
        """A trial is noted as failed before it starts, so after a fault the next process goes on past it."""
        left, complaint = sum(map(self._trials_left, products)), b""
        if left:
            log.info(f"Trying {left} kernels on {self._runtime.model}. The choices are kept for later runs.")
        while left:
            with suppress(subprocess.TimeoutExpired):
                complaint = subprocess.run(
                    [*self._runtime.trial_command, self._precision],
                    input=pickle.dumps(products),
                    capture_output=True,
                    timeout=PATIENCE,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                ).stderr
            before, left = left, sum(map(self._trials_left, products))
            if left == before:
                reason = complaint.decode(errors="replace").strip().rpartition("\n")[2]
                return log.warning(f"The trials could not run, so {BASE} compute those layers. {reason}")
