"""The CUDA back end: how many threads each kernel of kernels/cuda gets, and GEMM by cuBLAS."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from darkpy.backends.base import Backend, Tensor
from darkpy.backends.cuda.cublas import WORKSPACE_BYTES, Cublas
from darkpy.backends.cuda.sources import signatures
from darkpy.backends.structs import Gemm, Window
from darkpy.errors import DarkpyError

if TYPE_CHECKING:
    from darkpy.backends.cuda.runtime import CupyRuntime

THREADS = 256
TILE = (32, 8)  # the block of the kernels that use shared memory


def _address(x: Any) -> int:
    assert x.dtype == np.float32 and x.flags.c_contiguous
    return int(x.data.ptr)


class CudaBackend(Backend):
    inference_batch = 32
    column_floats = 1 << 26
    max_blocks = 1 << 16  # beyond this, each thread takes several items

    def __init__(self, runtime: "CupyRuntime", precision: str = "fp32") -> None:
        super().__init__()
        has_tf32 = runtime.architecture >= 80
        if precision == "auto":
            precision = "tf32" if has_tf32 else "fp32"
        if precision == "tf32" and not has_tf32:
            raise DarkpyError(f"{runtime.name} has no tf32, which came with Ampere. Use fp32.")
        self.runtime = runtime
        self.description = f"{runtime.name}, {precision}"
        self._cublas_workspace = self.empty((WORKSPACE_BYTES // 4,))
        with runtime.current():
            self._cublas = Cublas(runtime.load_cublas(), runtime.stream, _address(self._cublas_workspace), precision)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Tensor:
        tensor: Tensor = self.runtime.empty(shape, dtype)
        return tensor

    def write(self, values: NDArray[Any], out: Tensor) -> None:
        self.runtime.write(values, out)

    def download(self, x: Tensor) -> NDArray[Any]:
        return self.runtime.download(x)

    def borrow(self, values: Any) -> Tensor:
        return self.upload(values) if isinstance(values, np.ndarray) else self.runtime.adopt(values)

    def export(self, x: Tensor, like: Any) -> Any:
        return self.download(x) if isinstance(like, np.ndarray) else self.runtime.duplicate(x)

    def wait(self) -> None:
        self.runtime.wait()

    def free_memory(self) -> int:
        return self.runtime.free_memory()

    def _launch(self, kernel: str, grid: tuple[int, ...], block: tuple[int, ...], *arguments: object) -> None:
        signature = signatures()[kernel]
        self.runtime.launch(signature, grid, block, signature.convert(arguments))

    def launch(self, kernel: str, items: int, *arguments: object) -> None:
        self._launch(kernel, (min(-(-items // THREADS), self.max_blocks),), (THREADS,), items, *arguments)

    def launch_rows(self, kernel: str, rows: int, width: int, *arguments: object) -> None:
        self.launch(kernel, rows * width, *arguments)

    def launch_sums(self, kernel: str, *arguments: object, rows: int, width: int, sums: Tensor) -> None:
        parts = sums.shape[0]
        self._launch(kernel, (-(-width // 32), parts), TILE, *arguments, rows, width, parts, sums)

    def gemm(self, a: Tensor, b: Tensor, shape: Gemm, c: Tensor) -> None:
        with self.runtime.current():
            self._cublas.gemm(_address(a), _address(b), shape, _address(c))

    def transpose(self, x: Tensor, rows: int, columns: int, out: Tensor) -> None:
        tiles = x.size // (rows * columns) * -(-rows // 32) * -(-columns // 32)
        self._launch("transpose", (tiles,), TILE, x, rows, columns, out)

    def im2col(self, x: Tensor, window: Window, groups: int, out: Tensor) -> None:
        if window.channels // groups % 4 == 0:
            self.launch("im2col_by_four", out.size // 4, x, window, groups, out)
        else:
            super().im2col(x, window, groups, out)
