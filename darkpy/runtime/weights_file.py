"""Weights files against a network's layers. Every byte must be accounted for."""

import hashlib
import mmap
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from darkpy.backends.device import Floats
from darkpy.errors import DarkpyError, NotFinite
from darkpy.formats.files import PathLike, explained
from darkpy.formats.weights import Header, file_digest, is_weights, read_header, write_weights
from darkpy.graph.architecture import Architecture
from darkpy.layers import Connected
from darkpy.layers.base import Layer
from darkpy.pretrained.registry import require_fetched
from darkpy.runtime.finite import is_finite

# The bytes after the header, in the files that YOLOv1's author published.
PUBLISHED = {
    789_312_972: "yolov1.weights, which fits cfg/yolov1.cfg",
    777_018_872: "the two-box release of yolov1.weights, which fits cfg/yolov1-2box.cfg",
    108_399_800: "tiny-yolov1.weights, which fits cfg/yolov1-tiny.cfg",
    1_086_814_200: "yolo.weights of 2015, which fits cfg/yolov1-paper.cfg",
    375_881_720: "yolo-small.weights, which fits cfg/yolov1-small.cfg",
    180_357_496: "yolo-tiny.weights of 2015, which fits cfg/yolov1-fast.cfg",
    89_721_600: "extraction.conv.weights, a starting point for training cfg/yolov1.cfg",
    89_612_544: "extraction.conv.weights of 2015, a starting point for training cfg/yolov1-paper.cfg",
}


class WeightsFile:
    """A file that is known to hold the first `layer_count` layers of a network: all, unless `partial` is allowed."""

    def __init__(
        self, path: PathLike, architecture: Architecture, partial: bool = False, check_finite: bool = True
    ) -> None:
        self.path = path
        self._checks_finite = check_finite
        self._architecture = architecture
        self._ends = list(accumulate(4 * layer.params.size for layer in architecture.layers))
        require_fetched(path)
        with explained(path, "read"), open(path, "rb") as file:
            self.header, self._payload = read_header(file)
            self.layer_count = sum(end <= self._payload for end in self._ends)
            if self._payload != self._ends[-1] and not (partial and self._ends_between_layers):
                raise self._mismatch()
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    @property
    def _ends_between_layers(self) -> bool:
        return self._payload > 0 and self._payload in self._ends

    def _mismatch(self) -> DarkpyError:
        cfg = self._architecture.path
        layers = self._architecture.layers
        start = self.header.layout.size
        message = f"{self.path}: has {start + self._payload:,} bytes, but {cfg} needs {start + self._ends[-1]:,}."
        if self._payload > self._ends[-1]:
            message += f" {self._payload - self._ends[-1]:,} are left over after the last layer."
        elif self._ends_between_layers:
            message += (
                f" It is a partial file, with layers 0 to {self.layer_count - 1} only."
                " `darkpy train` can start from it, but it cannot detect or classify."
            )
        else:
            message += f" They run out in {layers[self.layer_count].title}."
        if self._payload in PUBLISHED:
            message += f"\nThat is the size of {PUBLISHED[self._payload]}."
        elif not self._ends_between_layers:
            message += (
                "\nThe file is incomplete or belongs to another cfg."
                " To train from the first layers of another network, cut them out with `darkpy partial CFG IN OUT N`."
            )
        return DarkpyError(message)

    def floats(self, start: int, count: int) -> Floats:
        """`start` counts bytes from the end of the header."""
        return np.frombuffer(self._map, "<f4", count, self.header.layout.size + start)

    def _arrays(self) -> Iterator[tuple[Layer, str, Floats]]:
        """Flat, and in the file's order."""
        start = 0
        for layer in self._architecture.layers[: self.layer_count]:
            for name, spec in layer.params.specs.items():
                yield layer, name, self.floats(start, spec.size)
                start += 4 * spec.size
            self._map.madvise(mmap.MADV_DONTNEED)  # or the whole file would count toward our memory

    def _check(self, layer: Layer, name: str, values: Floats) -> None:
        if not is_finite(values):
            count = np.count_nonzero(~np.isfinite(values))
            raise NotFinite(
                f"{self.path}: {count} of the {values.size} {name} of {layer.title} are NaN or infinite. "
                "The file is damaged, or its training diverged: take an earlier checkpoint.",
                layer.index,
            )

    def require_finite(self, layer_count: int | None = None) -> None:
        """Of all layers, or of the first few."""
        for layer, name, values in self._arrays():
            if layer_count is None or layer.index < layer_count:
                self._check(layer, name, values)

    def load_into(self, layers: list[Layer]) -> None:
        for layer, name, values in self._arrays():
            if self._checks_finite:
                self._check(layer, name, values)
            shape = layer.params.specs[name].shape
            flipped = _stored_transposed(self.header, layer, name)
            layers[layer.index].params[name] = values.reshape(shape[::-1]).T if flipped else values.reshape(shape)


def _stored_transposed(header: Header, layer: Layer, name: str) -> bool:
    return header.from_2015 and isinstance(layer, Connected) and name == "weights"


def save_layers(path: PathLike, header: Header, layers: list[Layer]) -> None:
    def arrays() -> Iterator[Floats]:
        for layer in layers:
            for name, values in layer.params.items():
                yield values.T if _stored_transposed(header, layer, name) else values

    write_weights(path, header, arrays())


def cut_weights(cfg: PathLike, source: PathLike, target: PathLike, layer_count: int, overwrite: bool = False) -> None:
    """Darknet's `partial`: the first layers of a weights file, in the same era, with `seen` at 0."""
    architecture = Architecture(cfg)
    weights = WeightsFile(source, architecture, partial=True)
    if not 1 <= layer_count <= weights.layer_count:
        raise DarkpyError(f"cannot keep {layer_count} layers: {source} holds {weights.layer_count}, pools included")
    if os.path.exists(target) and any(os.path.samefile(given, target) for given in (source, architecture.path)):
        raise DarkpyError(f"{target}: that is the input, which would be lost. Choose another name.")
    weights.require_finite(layer_count)
    count = sum(layer.params.size for layer in architecture.layers[:layer_count])
    header = replace(weights.header, seen=0)
    values = weights.floats(0, count)
    if os.path.isfile(target) and not overwrite and is_weights(target):
        digest = hashlib.sha256(bytes(header))
        digest.update(values.data)
        if file_digest(target) != digest.hexdigest():
            raise DarkpyError(
                f"{target}: holds other weights. Choose another name or, to delete them, add --overwrite."
            )
    write_weights(target, header, [values])
