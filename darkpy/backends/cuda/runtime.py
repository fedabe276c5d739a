"""The lowest layer of the CUDA back end, and the only one that touches CuPy: memory, launches and cuBLAS's library."""

import ctypes
from collections.abc import Iterator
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
    """One GPU and one stream on it. The caller's current device and stream are left as they were."""

    def __init__(self, index: int) -> None:
        import cupy

        if index >= (count := probe.device_count()):
            raise DarkpyError(f"there is no cuda:{index}: this machine has {count} GPU{'s' * (count != 1)}")
        self._cupy, self._device = cupy, cupy.cuda.Device(index)
        with self._device:
            self._stream = cupy.cuda.Stream(non_blocking=True)
        self._modules: dict[str, Any] = {}
        self._kernels: dict[str, Any] = {}
        self.stream: int = self._stream.ptr
        self.architecture = int(self._device.compute_capability)
        self.name = f"cuda:{index} ({cupy.cuda.runtime.getDeviceProperties(index)['name'].decode()})"

    @contextmanager
    def current(self) -> Iterator[None]:
        with self._device, self._stream:
            yield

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

    def download(self, x: Any) -> NDArray[Any]:
        with self.current():
            values: NDArray[Any] = x.get(self._stream)
        self.wait()
        return values

    def wait(self) -> None:
        self._stream.synchronize()

    def adopt(self, values: Any) -> Any:
        """A copy of the caller's CuPy array, made once the caller's stream has produced it."""
        with values.device:
            values = self._cupy.ascontiguousarray(values)
            self._cupy.cuda.get_current_stream().synchronize()
        return self.duplicate(values)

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
        self, kernel: Signature, grid: tuple[int, ...], block: tuple[int, ...], arguments: tuple[Any, ...]
    ) -> None:
        with self.current():
            if kernel.name not in self._kernels:
                if kernel.unit not in self._modules:
                    cubin = cached_cubin(packaged("kernels") / "cuda" / kernel.unit, self.architecture)
                    self._modules[kernel.unit] = self._cupy.RawModule(path=str(cubin))
                self._kernels[kernel.name] = self._modules[kernel.unit].get_function(kernel.name)  # a RawKernel
            self._kernels[kernel.name](grid, block, arguments)
