"""How long work takes on a device, apart from the cost of launching it."""

import time
from collections.abc import Callable

from darkpy.backends.base import Backend


def seconds_on_device(ops: Backend, work: Callable[[], None], repeats: int = 4, rounds: int = 3) -> float:
    """The best of some rounds. `work` only launches kernels, and has run before."""

    def repeated() -> None:
        for _ in range(repeats):
            work()

    replay, times = ops.record(repeated), []
    for _ in range(rounds):
        ops.wait()
        start = time.perf_counter()
        replay()
        ops.wait()
        times.append(time.perf_counter() - start)
    return min(times) / repeats
