"""Progress for the Python API. A script stays silent, and the commands have a bar of their own."""

import builtins
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

Update = Callable[[int, int, str], None]  # told the work done, the total, and a few words


@contextmanager
def ipython_bar() -> Iterator[Update]:
    """A line of text that is redrawn, which a terminal and a notebook both show, with no widgets."""
    if not hasattr(builtins, "__IPYTHON__"):
        yield lambda done, total, words: None
        return
    from tqdm import tqdm

    bar = None

    def update(done: int, total: int, words: str) -> None:
        nonlocal bar
        if bar is None:  # not before there is something to show
            bar = stack.enter_context(tqdm(total=total, bar_format="{bar:20} {n}/{total} {desc}", mininterval=0.25))
        bar.total = total
        bar.desc = words
        bar.update(done - bar.n)

    with ExitStack() as stack:
        yield update
