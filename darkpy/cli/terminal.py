"""Results go to standard output, all else to standard error. Users' text is never read as markup or escapes."""

import io
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from darkpy.debug.table import Table

QUIET_SECONDS = 10  # between lines of progress, where there is no terminal to redraw


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def _discard(stream: TextIO) -> None:
    """For a stream whose reader has gone: what is left in its buffer would fail again as Python exits."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def show(text: str) -> None:
    try:
        print(printable(text), flush=True)
    except OSError:
        _discard(sys.stdout)
        raise


def say(text: str) -> None:
    """A closed pipe or terminal is no reason to stop work that is being saved."""
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


class _Terminal(io.FileIO):
    """Drops what it is given once the terminal has closed. Rich cannot recover from a write that fails."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage())


def show_table(rows: Sequence[Sequence[object]], align: str) -> None:
    """`align` has a < or a > for each column."""
    show(repr(Table([[printable(str(cell)) for cell in row] for row in rows], align)))


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int | None, str], None]]:
    """Gives a function of the work done, the total if it is known, and a few words."""
    if not sys.stderr.isatty():
        next_line = 0.0

        def write_line(done: int, total: int | None, words: str) -> None:
            nonlocal next_line
            if done == total or time.monotonic() >= next_line:
                say(f"{done} {words}" if total is None else f"{done}/{total} {words}")
                next_line = time.monotonic() + QUIET_SECONDS

        yield write_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    raw = _Terminal(sys.stderr.fileno(), "w", closefd=False)
    terminal = io.TextIOWrapper(io.BufferedWriter(raw), sys.stderr.encoding, sys.stderr.errors)
    bar = Progress(
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        console=Console(file=terminal),
        refresh_per_second=4,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=None)

    def redraw(done: int, total: int | None, words: str) -> None:
        bar.update(task, completed=done, total=total, description=words)
        bar.start()  # not before there is something to show

    try:
        yield redraw
    finally:
        bar.stop()
