"""The lowest layer of the CUDA back end: memory, launches and graphs, by CuPy."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from darkpy.backends.cuda import probe
from darkpy.backends.cuda.compiler import cached_cubin
from darkpy.backends.cuda.sources import Signature
from darkpy.errors import DarkpyError
from darkpy.formats.files import packaged


class CupyRuntime:
    """One GPU, with a stream that computes and one that uploads pictures.

    The caller's current device and stream are left as they were.
    """

    def __init__(self, index: int) -> None:
        import cupy

        if index >= (count := probe.device_count()):
            raise DarkpyError(f"there is no cuda:{index}: this machine has {count} GPU{'s' * (count != 1)}")
        self._cupy, self._device = cupy, cupy.cuda.Device(index)
        self._stream, self._uploads, self._turn = self.new_stream(), self.new_stream(), threading.RLock()
        self._modules: dict[tuple[str, int], Any] = {}
        self._kernels: dict[tuple[str, int], Any] = {}
        self.stream: int = self._stream.ptr
        self.architecture = int(self._device.compute_capability)
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.model: str = properties["name"].decode()
        self.processors: int = properties["multiProcessorCount"]
        self.name = f"cuda:{index} ({self.model})"
        self.trial_command = [sys.executable, "-P", "-m", "darkpy.backends.cuda.trials", str(index)]

    @contextmanager
    def current(self) -> Iterator[Any]:
        """Gives the stream that computes. One thread at a time, or a capture would take in another's launches."""
        with self._turn, self._device, self._stream:
            yield self._stream

    def new_stream(self) -> Any:
        with self._device:
            return self._cupy.cuda.Stream(non_blocking=True)

    def load_cublas(self) -> ctypes.CDLL:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        with self.current():
            return self._cupy.empty(shape, dtype)

    def write(self, values: NDArray[Any], out: Any) -> None:
        # From pageable memory, the copy has left `values` when this returns.
        with self.current():
            out.set(np.ascontiguousarray(values).reshape(out.shape), self._stream)

    def stage(self, values: NDArray[Any]) -> Any:
        """An upload beside the stream that computes. Only from pinned memory can the copy engine do that."""
        import cupyx

        with self._device, self._uploads:
            pinned, out = cupyx.empty_pinned(values.shape, values.dtype), self._cupy.empty(values.shape, values.dtype)
            np.copyto(pinned, values)
            out.set(pinned, self._uploads)
            self._uploads.synchronize()
        return out

    def download(self, x: Any) -> NDArray[Any]:
        with self.current():
            values: NDArray[Any] = x.get(self._stream)
        self.wait()
        return values

    def wait(self) -> None:
        with self._turn:
            self._stream.synchronize()

    def adopt(self, values: Any) -> Any:
        """The caller's CuPy array, once the caller's stream has produced it. One from another GPU is copied."""
        with values.device:
            values = self._cupy.ascontiguousarray(values)
            self._cupy.cuda.get_current_stream().synchronize()
        return values if values.device == self._device else self.duplicate(values)

    def duplicate(self, x: Any) -> Any:
        """A fresh CuPy array that any stream may read."""
        out = self.empty(x.shape, x.dtype)
        with self.current():
            out.data.copy_from_device_async(x.data, x.nbytes, self._stream)
        self.wait()
        return out

    def free_memory(self) -> int:
        with self.current():
            return int(self._device.mem_info[0] + self._cupy.get_default_memory_pool().free_bytes())

    def launch(
        self,
        kernel: Signature,
        precision: int,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        shared_bytes: int,
        arguments: tuple[Any, ...],
    ) -> None:
        """A kernel must ask for the same `shared_bytes` each time."""
        with self.current():
            if (kernel.name, precision) not in self._kernels:
                if (kernel.unit, precision) not in self._modules:
                    cubin = cached_cubin(packaged("kernels") / "cuda" / kernel.unit, self.architecture, precision)
                    self._modules[kernel.unit, precision] = self._cupy.RawModule(path=str(cubin))
                raw_kernel = self._modules[kernel.unit, precision].get_function(kernel.name)
                if shared_bytes:
                    raw_kernel.max_dynamic_shared_size_bytes = shared_bytes
                self._kernels[kernel.name, precision] = raw_kernel
            self._kernels[kernel.name, precision](grid, block, arguments, shared_mem=shared_bytes)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A CUDA graph of what `work` launches, none of which has run yet. It holds addresses, not memory."""
        with self.current():
            self._stream.begin_capture()
            try:
                work()
            finally:
                graph = self._stream.end_capture()

        def replay() -> None:
            with self.current():
                graph.launch(self._stream)

        return replay
