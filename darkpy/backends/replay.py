"""Repeated work as a recording: a CUDA graph, or a tape of native calls."""

from collections.abc import Callable

from darkpy.backends.base import Backend


class Replay:
    """Work that only launches kernels. Its first run allocates, its second is recorded, and the rest are replays."""

    def __init__(self, ops: Backend, work: Callable[[], None]) -> None:
        self._ops, self._work = ops, work
        self.forget()

    def forget(self) -> None:
        self._has_run = False
        self._recording: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._recording:
            self._recording()
        elif self._has_run:
            self._recording = self._ops.record(self._work)
        else:
            self._work()
            self._has_run = True
