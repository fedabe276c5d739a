"""Runs the real .cu files through the real launch code on the host. Test equipment only: it gives no timings.

It stands in for darkpy.backends.cuda.runtime and for nothing above it.
"""

import ctypes
import hashlib
import math
import os
import random
import subprocess
import sys
import threading
import weakref
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from darkpy.backends.cuda import CudaBackend, sources
from darkpy.backends.cuda.choices import Choices
from darkpy.backends.cuda.cublas import PROTOTYPES
from darkpy.formats.files import packaged

HERE = Path(__file__).parent
GUARD = 256
POISON = 0xFF  # as float32 a NaN, so that a read of a guard or of unwritten memory shows


FAULTS = ["", "wrong arguments", "divergent barrier", "divergent warp", "bad address", "bank conflict"]
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
LIBRARIES = HERE.parents[1] / "build" / "emulator"  # kept, for the next run and for the processes of trials


def header(*names):
    return "".join((HERE / name).read_text() for name in names)


@cache
def compiled(source):
    library = LIBRARIES / f"{hashlib.sha256(repr((source, FLAGS)).encode()).hexdigest()[:20]}.so"
    if not library.exists():
        LIBRARIES.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *FLAGS, "-x", "c++", "-", "-o", draft], input=source.encode(), check=True)
        draft.rename(library)
    return ctypes.CDLL(library)


class DeviceArray:
    """Offers only what the product may do with a CuPy array, so arithmetic on the host fails."""

    def __init__(self, values, allocation):
        self.values, self.allocation = values, allocation
        self.shape, self.size, self.dtype, self.flags = values.shape, values.size, values.dtype, values.flags
        self.data = SimpleNamespace(ptr=values.ctypes.data)

    def reshape(self, shape):
        return DeviceArray(self.values.reshape(shape), self.allocation)

    def __getitem__(self, index):
        return DeviceArray(self.values[index], self.allocation)


class Allocation:
    def __init__(self, size):
        memory = np.full(size + 3 * GUARD, POISON, np.uint8)
        start = GUARD + -memory.ctypes.data % GUARD
        self.bytes = memory[start : start + size]
        self.start, self.end = self.bytes.ctypes.data, self.bytes.ctypes.data + size
        self.guards = memory[start - GUARD : start], memory[start + size : start + size + GUARD]

    def check(self, culprit):
        assert all(guard.min() == POISON for guard in self.guards), f"{culprit} wrote outside a buffer"


class Library:
    """cuBLAS as the product sees it. During a capture its products join the graph."""

    def __init__(self, runtime):
        library = compiled(header("numbers.h", "cublas.cpp"))
        for name in PROTOTYPES:
            setattr(self, name, partial(self.call, weakref.proxy(runtime), name, getattr(library, name)))

    @staticmethod
    def call(runtime, name, function, *arguments):
        function.argtypes = PROTOTYPES[name]
        if "Gemm" not in name:
            return function(*arguments)

        def multiply():
            assert function(*arguments) == 0, f"{name} refuses its arguments"

        addresses = [a for a, kind in zip(arguments[1:], function.argtypes[1:], strict=True) if kind is ctypes.c_void_p]
        runtime.submit(multiply, addresses)
        return 0


class EmulatedRuntime:
    name = model = "emulator"
    architecture, processors, stream = 90, 3, 0
    current = nullcontext
    trial_command = (sys.executable, "-m", "emulator.trials")

    def __init__(self, descending=False, edit=lambda source: source):
        """`edit` may change each source before it is compiled, to plant a fault."""
        self.descending, self.edit = descending, edit
        self.graph = None  # while one is captured
        self.launched, self.launches, self.replays = set(), 0, 0
        self.allocations, self.lock = weakref.WeakSet(), threading.Lock()
        self.libraries = {}

    @property
    def capturing(self):
        return self.graph is not None

    def capture(self, work):
        """Like a CUDA graph: nothing runs yet, arguments are frozen, and memory is not kept alive.

        Allocation, copies to or from the host, and waits are refused.
        """
        graph = self.graph = []
        try:
            work()
        finally:
            self.graph = None

        def replay():
            self.replays += 1
            for run, used in graph:
                assert all(allocation() for allocation in used), "a graph uses memory that has been freed"
                run()

        return replay

    def submit(self, run, addresses):
        self.launches += 1
        if not self.capturing:
            return run()
        with self.lock:
            used = [weakref.ref(a) for a in self.allocations if any(a.start <= at < a.end for at in addresses)]
        self.graph.append((run, used))

    def load_cublas(self):
        return Library(self)

    def stage(self, values):
        """On another stream, and so also during a capture."""
        out = self.allocate(values.shape, values.dtype)
        out.values[:] = values
        return out

    def free_memory(self):
        return 1 << 34

    def empty(self, shape, dtype):
        assert not self.capturing, "allocation during capture"
        return self.allocate(shape, dtype)

    def allocate(self, shape, dtype):
        allocation = Allocation(math.prod(shape) * np.dtype(dtype).itemsize)
        with self.lock:
            self.allocations.add(allocation)
        return DeviceArray(allocation.bytes.view(dtype).reshape(shape), allocation)

    def write(self, values, out):
        assert not self.capturing, "copy from the host during capture"
        np.copyto(out.values, values.reshape(out.shape), casting="no")

    def wait(self):
        assert not self.capturing, "wait during capture"
        with self.lock:
            for allocation in self.allocations:
                allocation.check("a kernel or cuBLAS")

    def download(self, x):
        self.wait()
        return x.values.copy()

    def library(self, unit, precision):
        if (unit, precision) not in self.libraries:
            entries = "".join(f"EMULATE({s.name})\n" for s in sources.signatures().values() if s.unit == unit)
            define, source = self.edit(sources.program(packaged("kernels") / "cuda" / unit, precision)).split("\n", 1)
            prelude = header("shim.h", "numbers.h", "ptx.h")
            self.libraries[unit, precision] = compiled(f"{define}\n{prelude}{source}{entries}")
        return self.libraries[unit, precision]

    def launch(self, kernel, precision, grid, block, shared_bytes, arguments):
        grid, block = (*grid, 1)[:2], (*block, 1)[:2]
        assert math.prod(block) in range(32, 257, 32) and 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16
        assert shared_bytes <= 99 << 10, "the cards with the least shared memory give a block 99 KB"
        arrays = [a for a in arguments if isinstance(a, DeviceArray)]
        values, touched = [as_cupy_passes(a) for a in arguments], [weakref.ref(a.allocation) for a in arrays]
        function, descending = getattr(self.library(kernel.unit, precision), f"emulate_{kernel.name}"), self.descending

        def run():
            status = function(
                (ctypes.c_uint * 5)(*grid, *block, shared_bytes),
                descending,
                ctypes.c_size_t(len(values)),
                (ctypes.c_char_p * len(values))(*values),
                (ctypes.c_size_t * len(values))(*map(len, values)),
            )
            assert status == 0, f"{kernel.name}: {FAULTS[status]}"
            for allocation in touched:
                allocation().check(kernel.name)

        self.launched.add(kernel.name)
        self.submit(run, [array.data.ptr for array in arrays])


def as_cupy_passes(argument):
    if argument is None or isinstance(argument, DeviceArray):
        return np.uint64(argument.data.ptr if argument else 0).tobytes()
    assert argument.size == 1, "CuPy takes no host arrays"
    return argument.tobytes()


class Lottery(Choices):
    """Picks one of our own kernels wherever there is one. Trials would be slow here, and their times mean nothing."""

    def tune(self, products):
        for product in products:
            if not self.best(product) and (candidates := self.candidates(product)):
                self.force(product, random.Random(repr(product)).choice(candidates))


def emulated_backend(descending=False, precision="fp32", **options):
    ops = CudaBackend(EmulatedRuntime(descending, **options), precision)
    ops.max_blocks, ops.column_values = 3, 1 << 14  # so that small tests stride the grid and take turns
    ops.choices = Lottery(ops.runtime, precision)
    return ops
