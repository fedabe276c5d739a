"""Runs the real .cu files through the real launch code on the host. Test equipment only: it gives no timings.

It stands in for darkpy.backends.cuda.runtime and for nothing above it.
"""

import ctypes
import math
import subprocess
import tempfile
import weakref
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from darkpy.backends.cuda import CudaBackend, sources
from darkpy.formats.files import packaged

HERE = Path(__file__).parent
GUARD = 256
POISON = 0xFF  # as float32 a NaN, so that a read of a guard or of unwritten memory shows


@cache
def compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "emulated.so"
        flags = [
            "-std=c++17",
            "-O2",
            "-shared",
            "-fPIC",
            "-fsanitize=alignment",
            "-fsanitize-undefined-trap-on-error",
        ]
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", library], input=source.encode(), check=True)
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
        self.guards = memory[start - GUARD : start], memory[start + size : start + size + GUARD]

    def check(self, culprit):
        assert all(guard.min() == POISON for guard in self.guards), f"{culprit} wrote outside a buffer"


class EmulatedRuntime:
    name, architecture, stream = "emulator", 90, 0
    current = nullcontext

    def __init__(self, descending=False, edit=lambda source: source):
        """`edit` may change each source before it is compiled, to plant a fault."""
        self.descending, self.edit = descending, edit
        self.capturing = False
        self.launched = set()
        self.allocations = weakref.WeakSet()
        self.libraries = {}

    @contextmanager
    def capture(self):
        """Forbids what a CUDA graph cannot hold: allocation, copies to or from the host, and waits."""
        self.capturing = True
        try:
            yield
        finally:
            self.capturing = False

    def load_cublas(self):
        return compiled((HERE / "cublas.cpp").read_text())

    def free_memory(self):
        return 1 << 34

    def empty(self, shape, dtype):
        assert not self.capturing, "allocation during capture"
        allocation = Allocation(math.prod(shape) * np.dtype(dtype).itemsize)
        self.allocations.add(allocation)
        return DeviceArray(allocation.bytes.view(dtype).reshape(shape), allocation)

    def write(self, values, out):
        assert not self.capturing, "copy from the host during capture"
        np.copyto(out.values, values.reshape(out.shape), casting="no")

    def wait(self):
        assert not self.capturing, "wait during capture"
        for allocation in self.allocations:
            allocation.check("a kernel or cuBLAS")

    def download(self, x):
        self.wait()
        return x.values.copy()

    def library(self, unit):
        if unit not in self.libraries:
            entries = "".join(f"EMULATE({s.name})\n" for s in sources.signatures().values() if s.unit == unit)
            source = self.edit(sources.expanded(packaged("kernels") / "cuda" / unit))
            self.libraries[unit] = compiled((HERE / "shim.h").read_text() + source + entries)
        return self.libraries[unit]

    def launch(self, kernel, grid, block, arguments):
        grid, block = (*grid, 1)[:2], (*block, 1)[:2]
        assert 0 < math.prod(block) <= 1024 and 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16
        arrays = [a for a in arguments if isinstance(a, DeviceArray)]
        values = [as_cupy_passes(a) for a in arguments]
        status = getattr(self.library(kernel.unit), f"emulate_{kernel.name}")(
            (ctypes.c_uint * 4)(*grid, *block),
            self.descending,
            ctypes.c_size_t(len(values)),
            (ctypes.c_char_p * len(values))(*values),
            (ctypes.c_size_t * len(values))(*map(len, values)),
        )
        assert status == 0, f"{kernel.name}: {['', 'wrong arguments', 'divergent barrier'][status]}"
        for array in arrays:
            array.allocation.check(kernel.name)
        self.launched.add(kernel.name)


def as_cupy_passes(argument):
    if argument is None or isinstance(argument, DeviceArray):
        return np.uint64(argument.data.ptr if argument else 0).tobytes()
    assert argument.size == 1, "CuPy takes no host arrays"
    return argument.tobytes()


def emulated_backend(descending=False, **options):
    ops = CudaBackend(EmulatedRuntime(descending, **options))
    ops.max_blocks, ops.column_floats = 3, 1 << 14  # so that small tests stride the grid and take turns
    return ops
