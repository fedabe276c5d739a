"""The `darkpy` command."""

import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from darkpy import __version__
from darkpy.cli import (
    anchors,
    bench,
    check,
    darknet,
    doctor,
    export,
    fetch,
    inspect,
    launch,
    new,
    partial,
    quickstart,
    summary,
    test,
    train,
    valid,
)
from darkpy.cli.terminal import Notices, say
from darkpy.errors import DarkpyError, log

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog=f"{darknet.HELP} train, valid and test run on several GPUs with -gpus 0,1, or under mpiexec.",
)
for command in (
    quickstart.quickstart,
    fetch.fetch,
    test.test,
    new.new,
    train.train,
    valid.valid,
    check.check,
    summary.summary,
    inspect.inspect,
    partial.partial,
    anchors.anchors,
    export.export,
    bench.bench,
    doctor.doctor,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def darkpy(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Run, train and debug YOLO from Darknet's .cfg and .weights files."""
    if version:
        print(__version__)
        raise typer.Exit


def _run(arguments: list[str]) -> int | str | None:
    """Gives the exit status."""
    gpus, arguments = launch.take_gpus(arguments)
    if len(gpus) > 1:
        launch.start_ranks(gpus, arguments)
    is_darknet = darknet.is_meant(arguments)
    if gpus:
        arguments += ["-i", gpus[0]] if is_darknet else ["--device", f"cuda:{gpus[0]}"]
    shares_work = "train" in arguments[:4] if is_darknet else arguments[:1] in (["train"], ["valid"], ["test"])
    with launch.as_rank(shares_work):
        try:
            return darknet.run(arguments) if is_darknet else app(arguments, prog_name="darkpy")
        except SystemExit as end:  # Typer's way to return
            return end.code


def main() -> None:
    # NumPy only does bookkeeping here. Its idle BLAS threads would spin on the cores that our kernels need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding lacks
    log.handlers = [Notices()]
    log.setLevel(logging.INFO)
    try:
        sys.exit(_run(sys.argv[1:]))
    except DarkpyError as error:
        say(f"error: {error}")
        sys.exit(2)
    except typer.Exit as stop:  # Darknet's commands run outside Typer
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as under `| head`
        sys.exit(128 + signal.SIGPIPE)
    except MemoryError as error:
        say(f"error: out of memory. {error}\nIn training, more --subdivisions need less.")
        sys.exit(2)
