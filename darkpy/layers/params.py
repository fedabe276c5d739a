"""A layer's arrays. They live on the device, channels last; users and files see Darknet's order."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from darkpy.backends.base import Backend
from darkpy.backends.records import Floats, Tensor
from darkpy.errors import DarkpyError

T = TypeVar("T")
ROUNDED, PACKED = "rounded weights", "packed"  # names of derived arrays that an update keeps right


@dataclass(frozen=True)
class Param:
    """What one array is.

    Seen as [..., channels, pixels], Darknet's order has its last two axes swapped on the device.
    """

    shape: tuple[int, ...]  # Darknet's
    device_shape: tuple[int, ...]
    channels: int = 1
    pixels: int = 1
    start: float = 0  # the value before training
    spread: float = 0  # the standard deviation round it
    trained: bool = True
    decays: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def swapped(self) -> bool:
        return self.channels > 1 and self.pixels > 1

    def to_device(self, ops: Backend, values: Floats, out: Tensor) -> None:
        if self.swapped:
            ops.transpose(ops.borrow(values), self.channels, self.pixels, out)
        else:
            ops.write(values, out)

    def from_device(self, ops: Backend, tensor: Tensor) -> Floats:
        """Also serves this array's gradient and momentum."""
        if self.swapped:
            tensor, source = ops.empty(tensor.shape), tensor
            ops.transpose(source, self.pixels, self.channels, tensor)
        return ops.download(tensor).reshape(self.shape)


class Params(Mapping[str, Floats]):
    """Arrays by name, in the order of a weights file.

    Reading gives a read-only copy in Darknet's shape. To change an array, assign it:

    >>> layer.params["weights"] = layer.params["weights"] * 2
    """

    edits = 0  # of any layer's arrays, so that a plan can tell at a glance that none has changed

    def __init__(self, **specs: Param) -> None:
        self.specs = specs
        self.tensors: dict[str, Tensor] = {}
        self._derived: dict[str, Any] = {}
        self._fresh: set[str] = set()

    def allocate(self, ops: Backend) -> None:
        self._ops = ops
        self.tensors = {name: ops.empty(spec.device_shape) for name, spec in self.specs.items()}

    def initialise(self, rng: np.random.Generator) -> None:
        for name, spec in self.specs.items():
            if spec.spread:  # uniform, which is three times as quick to draw as normal
                values = rng.random(spec.shape, np.float32)
                values -= 0.5
                values *= spec.spread * math.sqrt(12)
                self[name] = values
            else:
                self[name] = np.full(spec.shape, spec.start, np.float32)

    def __getitem__(self, name: str) -> Floats:
        with self._ops.lock:
            values = self.specs[name].from_device(self._ops, self.tensors[name])
        values.flags.writeable = False  # an edit to this copy would vanish
        return values

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        spec, array = self.specs[name], np.asarray(values, np.float32)
        if array.shape != spec.shape:
            raise DarkpyError(f"{name} must have the shape {spec.shape}, not {array.shape}")
        with self._ops.lock:
            spec.to_device(self._ops, array, self.tensors[name])
            self.changed()

    def __contains__(self, name: object) -> bool:
        return name in self.specs

    def __iter__(self) -> Iterator[str]:
        return iter(self.specs)

    def __len__(self) -> int:
        return len(self.specs)

    @property
    def size(self) -> int:
        return sum(spec.size for spec in self.specs.values())

    def rounded(self, name: str) -> Tensor:
        """An array as products read it: at 16 bits a copy, which the update keeps in step with the original."""
        ops, tensor = self._ops, self.tensors[name]

        def copy(last: Tensor | None) -> Tensor:
            out = ops.empty(tensor.shape, ops.real) if last is None else last
            ops.copy(tensor, out)
            return out

        return tensor if tensor.dtype == ops.real else self.derived(f"rounded {name}", copy)

    def rounded_copy(self, name: str) -> Tensor | None:
        """For the update to write, if products have asked for one."""
        return self._derived.get(f"rounded {name}")

    def changed(self, *still_right: str) -> None:
        """Marks all that is derived from the arrays as out of date, but for what is named."""
        self._fresh.intersection_update(still_right)
        Params.edits += 1

    def derived(self, name: str, compute: Callable[[T | None], T]) -> T:
        """Something computed from the arrays, kept until they change. `compute` gets its last result to reuse."""
        if name not in self._fresh:
            self._derived[name] = compute(self._derived.get(name))
            self._fresh.add(name)
        result: T = self._derived[name]
        return result
