"""The one interface that layers call.

A device supplies memory, a way to launch kernels by name, and GEMM. Everything else is written here once.
Images are [N, H, W, C]. Results overwrite `out`, and are added to `add_to`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from darkpy.backends.structs import Activation, Cropping, Gemm, Grid, View, Window

Floats = NDArray[np.float32]


class Tensor(Protocol):
    """A contiguous array on the device: NumPy's or CuPy's. It is sliced and reshaped, never computed with."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def size(self) -> int: ...
    def reshape(self, shape: Any, /) -> "Tensor": ...
    def __getitem__(self, index: Any, /) -> "Tensor": ...


class Finish(NamedTuple):
    """What follows a matrix product z: activation(z * gain + shift), per channel. A plain bias has no gain."""

    gain: Tensor | None
    shift: Tensor | None
    activation: Activation


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


class Convolution(NamedTuple):
    """Its weights are [groups, filters / groups, size * size * channels / groups]."""

    window: Window
    filters: int
    groups: int

    @property
    def pointwise(self) -> bool:
        """Whether each window is one pixel, so that the input is already the matrix that im2col would make."""
        return (self.window.size, self.window.stride, self.window.margin) == (1, 1, 0)


class Backend(ABC):
    description: str
    inference_batch: int  # images in one pass; more are taken in turns
    column_floats: int  # im2col takes as many images at a time as fit in this
    fuses_pooling = False

    def __init__(self) -> None:
        self._workspaces: dict[str, Tensor] = {}

    # What each device supplies.

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Tensor: ...

    @abstractmethod
    def write(self, values: NDArray[Any], out: Tensor) -> None:
        """Copies a host array of the same size and type to the device."""

    @abstractmethod
    def download(self, x: Tensor) -> NDArray[Any]:
        """A fresh host copy. Waits for the device."""

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def launch(self, kernel: str, items: int, *arguments: object) -> None:
        """Runs a kernel that takes Items (kernels/common/portable.h)."""

    @abstractmethod
    def launch_rows(self, kernel: str, rows: int, width: int, *arguments: object) -> None:
        """Runs a kernel whose items are single values on a GPU, and rows of `width` values on the CPU."""

    @abstractmethod
    def launch_sums(self, kernel: str, *arguments: object, rows: int, width: int, sums: Tensor) -> None:
        """Runs the first stage of a sum over rows, into sums [parts, 2, width]."""

    @abstractmethod
    def gemm(self, a: Tensor, b: Tensor, shape: Gemm, c: Tensor) -> None: ...

    @abstractmethod
    def transpose(self, x: Tensor, rows: int, columns: int, out: Tensor) -> None:
        """[..., rows, columns] -> [..., columns, rows]"""

    # Memory.

    def upload(self, values: NDArray[Any]) -> Tensor:
        out = self.empty(values.shape, values.dtype)
        self.write(values, out)
        return out

    def borrow(self, values: Any) -> Tensor:
        """A NumPy or CuPy array as a tensor that is only read. A copy is made only where one is needed."""
        return self.upload(values if isinstance(values, np.ndarray) else values.get())

    def export(self, x: Tensor, like: Any) -> Any:
        """A fresh copy of a tensor, as a NumPy or a CuPy array."""
        if isinstance(like, np.ndarray):
            return self.download(x)
        import cupy

        return cupy.asarray(self.download(x))

    def zeros(self, shape: tuple[int, ...]) -> Tensor:
        out = self.empty(shape)
        self.fill(0, out)
        return out

    def workspace(self, purpose: str, *shape: int) -> Tensor:
        """Scratch memory, valid until the next call for the same purpose. It grows on the first pass only."""
        size = math.prod(shape)
        if purpose not in self._workspaces or self._workspaces[purpose].size < size:
            self._workspaces[purpose] = self.empty((size,))
        return self._workspaces[purpose][:size].reshape(shape)

    def fill(self, value: float, out: Tensor) -> None:
        self.launch("fill_values", out.size, value, out)

    def copy(self, x: Tensor, out: Tensor) -> None:
        self.launch("copy_values", out.size, x, out)

    def clip(self, x: Tensor, limit: float) -> None:
        self.launch("clip_values", x.size, limit, x)

    # The three products of every layer with weights, for x [M, G, K], w [G, F, K] and y [M, G, F].
    # G is 1 for [connected], the groups of [convolutional], and the positions of [local].

    def multiply(self, x: Tensor, w: Tensor, out: Tensor) -> None:
        g, f, k = w.shape
        self.gemm(x, w, Gemm(x.size // (g * k), f, k, g, 0, 1, g * k, k, g * f, k, f * k, f, 0), out)

    def multiply_input_gradient(self, dy: Tensor, w: Tensor, out: Tensor) -> None:
        g, f, k = w.shape
        self.gemm(dy, w, Gemm(dy.size // (g * f), k, f, g, 0, 0, g * f, k, g * k, f, f * k, k, 0), out)

    def multiply_weight_gradient(self, x: Tensor, dy: Tensor, add_to: Tensor) -> None:
        g, f, k = add_to.shape
        self.gemm(dy, x, Gemm(f, k, x.size // (g * k), g, 1, 0, g * f, g * k, k, f, k, f * k, 1), add_to)

    # Convolution as im2col and those products. A device may override these with something faster.

    def im2col(self, x: Tensor, window: Window, groups: int, out: Tensor) -> None:
        self.launch_rows("im2col", out.size // window.cells, window.cells, x, window, groups, out)

    def col2im(self, columns: Tensor, window: Window, groups: int, out: Tensor) -> None:
        self.launch_rows("col2im", out.size // window.channels, window.channels, columns, window, groups, out)

    def _turns(self, batch: int, window: Window) -> Iterator[tuple[slice, Tensor]]:
        """Runs of images, each with room for its columns."""
        step = max(1, self.column_floats // (window.positions * window.cells))
        for first in range(0, batch, step):
            count = min(step, batch - first)
            yield (
                slice(first, first + count),
                self.workspace("columns", count * window.positions, window.cells),
            )

    def pack_filters(self, w: Tensor, reuse: Tensor | None = None) -> Tensor:
        """The weights as `convolve` wants them. `reuse` is an earlier result, whose memory may serve again."""
        return w

    def convolve(
        self,
        x: Tensor,
        packed: Tensor,
        conv: Convolution,
        out: Tensor,
        finish: Finish | None,
        pool: bool = False,
    ) -> None:
        """`pool` adds 2x2 max-pooling, on a device that `fuses_pooling`."""
        assert not pool
        if conv.pointwise:
            self.multiply(x, packed, out)
        else:
            for images, columns in self._turns(x.shape[0], conv.window):
                self.im2col(x[images], conv.window, conv.groups, columns)
                self.multiply(columns, packed, out[images])
        if finish:
            self.activate(out, finish, out)

    def convolve_input_gradient(self, dy: Tensor, w: Tensor, conv: Convolution, out: Tensor) -> None:
        if conv.pointwise:
            return self.multiply_input_gradient(dy, w, out)
        for images, columns in self._turns(dy.shape[0], conv.window):
            self.multiply_input_gradient(dy[images], w, columns)
            self.col2im(columns, conv.window, conv.groups, out[images])

    def convolve_weight_gradient(self, x: Tensor, dy: Tensor, conv: Convolution, add_to: Tensor) -> None:
        if conv.pointwise:
            return self.multiply_weight_gradient(x, dy, add_to)
        for images, columns in self._turns(x.shape[0], conv.window):
            self.im2col(x[images], conv.window, conv.groups, columns)
            self.multiply_weight_gradient(columns, dy[images], add_to)

    # Batch norm, bias and activation (kernels/common/normalize.h).

    def _sums(self, rows: int, width: int) -> Tensor:
        return self.workspace("sums", min(256, max(1, rows // 128)), 2, width)

    def activate(self, z: Tensor, finish: Finish, out: Tensor) -> None:
        assert finish.shift is not None
        width = finish.shift.size
        self.launch_rows("activate", z.size // width, width, z, width, *finish, out)

    def batch_moments(self, z: Tensor, out: Moments, rolling: Moments, rolling_weight: float) -> None:
        width = out.mean.size
        rows = z.size // width
        sums = self._sums(rows, width)
        self.launch_sums("sum_moments", z, rows=rows, width=width, sums=sums)
        self.launch("finish_moments", width, z, rows, width, sums, sums.shape[0], rolling_weight, *out, *rolling)

    def fold_batchnorm(self, scales: Tensor, biases: Tensor, moments: Moments, old_divisor: bool, out: Finish) -> None:
        self.launch("fold_batchnorm", scales.size, scales, biases, *moments, old_divisor, out.gain, out.shift)

    def activate_backward(
        self,
        z: Tensor,
        dy: Tensor,
        finish: Finish,
        moments: Moments | None,
        dbiases: Tensor,
        dscales: Tensor | None,
    ) -> None:
        """Turns dy into dz in place, and adds to dbiases and dscales. `moments` are the batch's, with batch norm."""
        width = dbiases.size
        rows = z.size // width
        mean, variance = moments or (None, None)
        sums, terms = self._sums(rows, width), self.workspace("terms", 2, width)
        self.launch_sums("sum_gradients", z, dy, *finish, mean, rows=rows, width=width, sums=sums)
        self.launch(
            "finish_gradient_sums",
            *(
                width,
                rows,
                width,
                sums,
                sums.shape[0],
                finish.gain,
                variance,
                dbiases,
                dscales,
                terms[0],
                terms[1],
            ),
        )
        self.launch_rows("activate_backward", rows, width, z, width, *finish, mean, terms[0], terms[1], dy)

    # Layers without weights. `clock` keys the random numbers (kernels/common/random.h).

    def maxpool(self, x: Tensor, window: Window, out: Tensor, winner: Tensor | None = None) -> None:
        self.launch_rows("maxpool", out.size // window.channels, window.channels, x, window, out, winner)

    def maxpool_backward(self, dy: Tensor, winner: Tensor, window: Window, out: Tensor) -> None:
        self.launch_rows("maxpool_backward", out.size // window.channels, window.channels, dy, winner, window, out)

    def avgpool(self, x: Tensor, out: Tensor) -> None:
        self.launch("avgpool", out.size, x, x.size // out.size, x.shape[-1], out)

    def avgpool_backward(self, dy: Tensor, out: Tensor) -> None:
        self.launch("avgpool_backward", out.size, dy, out.size // dy.size, out.shape[-1], out)

    def dropout(self, x: Tensor, probability: float, clock: Tensor, layer: int, out: Tensor) -> None:
        self.launch("dropout", x.size, x, x.size // x.shape[0], probability, clock, layer, out)

    def crop(self, x: Tensor, cropping: Cropping, clock: Tensor | None, layer: int, out: Tensor) -> None:
        self.launch("crop", out.size // cropping.channels, x, cropping, clock, layer, out)

    # Heads. Each loss writes its gradient to `out` and adds its value to `loss`.

    def softmax(self, x: Tensor, size: int, temperature: float, out: Tensor) -> None:
        self.launch("softmax", x.size // size, x, size, temperature, out)

    def cross_entropy(self, p: Tensor, truth: Tensor, out: Tensor, loss: Tensor) -> None:
        self.launch("cross_entropy", p.shape[0], p, truth, p.size // p.shape[0], out, loss)

    def squared_error(self, x: Tensor, truth: Tensor, scale: float, out: Tensor, loss: Tensor) -> None:
        self.launch("squared_error", x.shape[0], x, truth, x.size // x.shape[0], scale, out, loss)

    def detection_softmax(self, y: Tensor, grid: Grid) -> None:
        self.launch("detection_softmax", y.shape[0] * grid.side**2, grid, y)

    def detection_loss(
        self, y: Tensor, truth: Tensor, grid: Grid, clock: Tensor, layer: int, out: Tensor, loss: Tensor
    ) -> None:
        self.launch("detection_loss", y.shape[0] * grid.side**2, y, truth, grid, clock, layer, out, loss)

    def detection_decode(self, y: Tensor, grid: Grid, boxes: Tensor, scores: Tensor) -> None:
        self.launch("detection_decode", boxes.size // 4, y, grid, boxes, scores)

    def suppress(self, boxes: Tensor, scores: Tensor, threshold: float, max_iou: float) -> None:
        """Zeroes the scores [N, classes, count] that are too low, or lose to an overlapping box."""
        batch, classes, count = scores.shape
        self.launch("suppress", batch * classes, boxes, count, classes, threshold, max_iou, scores)

    # Images and the update.

    def sample_image(self, pixels: NDArray[np.uint8], view: View, out: Tensor) -> None:
        """Host bytes [height, width, C] -> one network input [H, W, C]."""
        height, width, _ = out.shape
        self.launch("sample_image", height * width, self.borrow(pixels), *pixels.shape, view, width, out)

    def sgd_update(
        self,
        w: Tensor,
        velocity: Tensor,
        rate: Tensor,
        rate_scale: float,
        momentum: float,
        decay: float,
        batch: int,
    ) -> None:
        self.launch("sgd_update", w.size, rate, rate_scale, momentum, decay, batch, w, velocity)
