"""A network's latency and throughput, and each layer against what the device can do at best."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from darkpy.backends.base import Backend
from darkpy.backends.cpu import CpuBackend
from darkpy.backends.records import Convolution
from darkpy.backends.structs import Window
from darkpy.backends.timing import seconds_on_device
from darkpy.network import Network
from darkpy.plan import Plan


class Ceilings(NamedTuple):
    flops: float  # a second, in one large matrix product
    bytes: float  # a second, read and written by one large copy

    def floor(self, flops: float, moved: float) -> float:
        return max(flops / self.flops, moved / self.bytes)


def measure_ceilings(ops: Backend) -> Ceilings:
    side, values = (768, 1 << 25) if isinstance(ops, CpuBackend) else (4096, 1 << 27)
    conv = Convolution(Window(side, 1, side, side, 1, 1, 1, 0), side, 1)
    x, out = (ops.empty((1, side, 1, side), ops.real) for _ in range(2))
    ops.write(np.random.default_rng(0).standard_normal(x.shape, np.float32), x)  # zeros would let a GPU clock higher
    packed = ops.pack_filters(x.reshape((1, side, side)), conv)
    source, target = ops.zeros((values,)), ops.zeros((values,))
    works: list[Callable[[], None]] = [
        lambda: ops.convolve(x, packed, conv, out, None),
        lambda: ops.copy(source, target),
    ]
    for work in works:
        work()
    multiplying, copying = (seconds_on_device(ops, work) for work in works)
    return Ceilings(2 * side**3 / multiplying, 8 * values / copying)


def pass_seconds(network: Network, batch: int, seconds: float) -> float:
    """The median time of a forward pass, from an input on the device to the end of its work."""
    ops, plan = network.ops, Plan(network.architecture, network.ops, batch)
    times: list[float] = []
    ops.write(np.random.default_rng(0).random(plan.input.shape, np.float32), plan.input)
    for _ in range(2):  # the first allocates, the second is recorded
        plan.forward()
    ops.wait()
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        plan.forward()
        ops.wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
