"""Our own kernels for matrix products (kernels/cuda/implicit.cu and stream.cu): where each applies, and its launch."""

from typing import TYPE_CHECKING, NamedTuple

from darkpy.backends.records import UNFINISHED, Convolution, Finish, Product, Tensor
from darkpy.backends.structs import Filters, Window

if TYPE_CHECKING:
    from darkpy.backends.cuda import CudaBackend

STREAM, MOST_STREAMED = "stream_weights", 4  # images
THREADS, STAGES, STEP_BYTES = 128, 3, 128  # as in tensor_tile.h
FORWARD_TILES = ((128, 128), (128, 64), (64, 32))
GRADIENT_TILES = ((128, 128), (64, 128))
MOST_VALUES = (1 << 31) - (1 << 24)  # the kernels count in int, and a little past the end


class Choice(NamedTuple):
    kernel: str
    tile: tuple[int, int] = (0, 0)
    parts: int = 1  # that the sum is cut into

    def __str__(self) -> str:
        return self.kernel + "_{}x{}".format(*self.tile) * any(self.tile) + f" in {self.parts}" * (self.parts > 1)


class Regrouping(NamedTuple):
    """A convolution over channels that are no whole packs, as one of stride 1 over channels that are."""

    pixels: Window  # the squares of the input that become one pixel each
    taps: Window  # the same for the filters
    result: Window


def _regrouping(w: Window, pack: int) -> Regrouping | None:
    if w.channels % pack == 0:
        return None
    side, size = min(w.size, w.stride), -(-w.size // w.stride)
    height, width, channels = (
        w.out_height + size - 1,
        w.out_width + size - 1,
        -(-side * side * w.channels // pack) * pack,
    )
    return Regrouping(
        Window(w.height, w.width, w.channels, height, width, side, w.stride, w.margin),
        Window(w.size, w.size, w.channels, size, size, side, w.stride, 0),
        Window(height, width, channels, w.out_height, w.out_width, size, 1, 0),
    )


def candidates(product: Product, precision: str, architecture: int, processors: int) -> list[Choice]:
    """What is worth a trial against im2col and cuBLAS."""
    role, conv, batch = product
    w, pack, found = conv.window, 4 if precision in ("fp32", "tf32") else 8, []
    if conv.depthwise:
        return []
    if role in ("raw", "finished") and conv.pointwise and w.positions == 1 and batch <= MOST_STREAMED:
        found.append(Choice(STREAM))
    if precision == "fp32" or architecture < 80 or conv.groups > 1:
        return found
    if role.endswith("gradient") and conv.filters % pack:
        return found
    if role == "input gradient":
        if w.stride > 1 or w.margin >= w.size:
            return found
        conv = conv.backward
    regrouping = _regrouping(conv.window, pack)
    w = regrouping.result if regrouping else conv.window
    pixels = batch * w.positions
    if max(batch * w.height * w.width * w.channels, pixels * conv.filters, conv.filters * w.cells) > MOST_VALUES:
        return found

    gradient = role == "weight gradient"
    rows, columns, depth = (conv.filters, w.cells, pixels) if gradient else (pixels, conv.filters, w.cells)
    for tile in GRADIENT_TILES if gradient else FORWARD_TILES:
        # With too few tiles for the card, cut the sum into parts, of at least four steps each.
        tiles, steps = -(-rows // tile[0]) * -(-columns // tile[1]), depth // (8 * pack)
        for parts in sorted({max(1, min(waves * processors // tiles, steps // 4)) for waves in (1, 2, 4)}):
            found.append(Choice("weight_gradient" if gradient else "convolve", tile, parts))
    return found


def _launch_tiles(ops: "CudaBackend", choice: Choice, rows: int, columns: int, *arguments: object) -> None:
    height, width = choice.tile
    grid, shared = (-(-rows // height) * -(-columns // width), choice.parts), STAGES * (height + width) * STEP_BYTES
    ops.launch_grid(f"{choice.kernel}_{height}x{width}", grid, (THREADS,), *arguments, shared_bytes=shared)


def _regrouped(ops: "CudaBackend", purpose: str, x: Tensor, count: int, squares: Window, channels: int) -> Tensor:
    out = ops.workspace(purpose, count, squares.positions, channels, dtype=x.dtype)
    ops.launch("regroup", out.size, x, squares, channels, out)
    return out


def _convolve(
    ops: "CudaBackend",
    choice: Choice,
    x: Tensor,
    window: Window,
    w: Tensor,
    filters: Filters,
    finish: Finish,
    pool: bool,
    out: Tensor,
) -> None:
    batch, count = x.shape[0], filters.filters
    pixels = batch * window.positions
    sums = ops.workspace("parts", choice.parts, pixels, count) if choice.parts > 1 else None
    _launch_tiles(ops, choice, pixels, count, x, batch, window, w, filters, *finish, pool, out, sums)
    if sums is not None:
        ops.launch("finish_parts", out.size, sums, choice.parts, count, *finish, pool, out)


def forward(
    ops: "CudaBackend", choice: Choice, x: Tensor, w: Tensor, conv: Convolution, out: Tensor, finish: Finish, pool: bool
) -> None:
    if choice.kernel == STREAM:
        return ops.launch_teams(STREAM, conv.filters, x, w, x.shape[0], *w.shape, *finish, out)
    window = conv.window
    if regrouping := _regrouping(window, 16 // x.dtype.itemsize):
        window = regrouping.result
        x = _regrouped(ops, "regrouped", x, x.shape[0], regrouping.pixels, window.channels)
        w = _regrouped(ops, "filters", w, conv.filters, regrouping.taps, window.channels)
    _convolve(ops, choice, x, window, w, Filters(conv.filters, 0, window.cells, window.channels), finish, pool, out)


def input_gradient(ops: "CudaBackend", choice: Choice, dy: Tensor, w: Tensor, conv: Convolution, out: Tensor) -> None:
    """The convolution of dy with the filters as [taps, channels, filters], read from the last tap back."""
    turned, tap = ops.workspace("filters", w.size, dtype=w.dtype), conv.window.channels * conv.filters
    ops.transpose(w, conv.filters, conv.window.cells, turned)
    filters = Filters(conv.window.channels, w.size - tap, conv.filters, -tap)
    _convolve(ops, choice, dy, conv.backward.window, turned, filters, UNFINISHED, False, out)


def weight_gradient(
    ops: "CudaBackend", choice: Choice, x: Tensor, dy: Tensor, conv: Convolution, add_to: Tensor
) -> None:
    window, batch, size = conv.window, x.shape[0], conv.window.size
    taps = Window(size, size, window.channels, size, size, 1, 1, 0)
    if regrouping := _regrouping(window, 16 // x.dtype.itemsize):
        _, taps, window = regrouping
        x = _regrouped(ops, "regrouped", x, batch, regrouping.pixels, window.channels)
    direct = choice.parts == 1 and not regrouping
    sums = add_to if direct else ops.workspace("parts", choice.parts, conv.filters, window.cells)
    _launch_tiles(ops, choice, conv.filters, window.cells, x, dy, batch, window, conv.filters, direct, sums)
    if not direct:
        part_size = conv.filters * window.cells
        ops.launch("add_weight_parts", add_to.size, sums, choice.parts, part_size, taps, window.channels, add_to)
