"""The CPU device: NumPy's memory, and the kernels of kernels/cpu through pybind11."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from darkpy.backends.cpu import native
from darkpy.backends.cpu.limits import available_cores, available_memory
from darkpy.backends.device import Device, Gemm, Rows, Tensor, Warps, Work
from darkpy.backends.precision import Precision
from darkpy.backends.signatures import pack_struct
from darkpy.errors import DarkpyError

MAX_THREADS = 1024
CACHE_LINE = 64


class CpuDevice(Device):
    max_batch = 8
    column_values = 1 << 23
    reduction_parts = 256
    packs_weights = True

    def __init__(self, threads: int | None = None, instruction_set: str | None = None, precision: str = "fp32") -> None:
        super().__init__()
        self._chosen = (threads, instruction_set, precision)
        self.threads = available_cores() if threads is None else threads
        if not 1 <= self.threads <= MAX_THREADS:
            raise DarkpyError(f"threads must be between 1 and {MAX_THREADS}, not {threads}")
        instruction_set = instruction_set or native.instruction_sets()[0]
        self._module = native.load(instruction_set)
        self.precision = Precision(precision)
        self.vnni: bool = self._module.has_vnni()
        self._recording = threading.local()
        self.panel_width: int = self._module.PANEL  # the columns of the GEMM microkernel's tile
        self.int16_slab: int = self._module.INT16_SLAB  # the channels that share a scale
        noun = "thread" if self.threads == 1 else "threads"
        self.description = f"cpu ({instruction_set}, {self.threads} {noun}), {precision}"

    def __reduce__(self) -> tuple[object, ...]:
        """A copy may be on another machine, where it makes its own choice of what was left open."""
        return CpuDevice, self._chosen

    def launch(self, kernel: str, work: Work, /, **arguments: object) -> None:
        signature = native.signatures()[kernel]
        match work:
            case Rows(items, _) | Warps(items) | int(items) if signature.types[0] == "Items":
                ordered = signature.in_order(items, arguments)
            case _:  # the kernel shares out its own work
                ordered = signature.in_order(None, arguments)
        packed = [pack_struct(argument) if isinstance(argument, tuple) else argument for argument in ordered]
        tape = getattr(self._recording, "tape", None)
        getattr(self._module, kernel)(self.threads, tape, *packed)

    def gemm(self, shape: Gemm, a: Tensor, b: Tensor, c: Tensor) -> None:
        self.launch("gemm", None, a=a, b=b, shape=shape, c=c)

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A tape of native calls. In a small network, the Python between kernels takes a good part of the time."""
        tape = self._module.Tape()
        self._recording.tape = tape
        try:
            work()
        finally:
            del self._recording.tape
        replay: Callable[[], None] = tape.replay
        return replay

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Tensor:
        # NumPy aligns to 16 bytes only, which would split every other vector over two cache lines.
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.empty(size + CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE
        return memory[start : start + size].view(dtype).reshape(shape)

    def write(self, values: NDArray[Any], out: Tensor) -> None:
        np.copyto(np.asarray(out), values.reshape(out.shape), casting="no")

    def download(self, x: Tensor) -> NDArray[Any]:
        return np.array(x)

    def borrow(self, values: Any) -> Tensor:
        return np.require(values, requirements=["C", "A"]) if isinstance(values, np.ndarray) else super().borrow(values)

    def address(self, x: Tensor) -> int:
        return int(np.asarray(x).__array_interface__["data"][0])

    def wait(self) -> None:
        """Kernels return when they are done."""

    def free_memory(self) -> int:
        return available_memory()
