"""`darkpy train`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from darkpy.cli import options
from darkpy.cli.terminal import progress_bar, say, show
from darkpy.distributed.ranks import Stopped

if TYPE_CHECKING:
    from darkpy.training.status import Status


def train(
    cfg: options.Cfg,
    weights: Annotated[Path | None, typer.Argument(help="Weights to start from. A partial file will do.")] = None,
    data: Annotated[
        Path | None,
        typer.Option(help=f"{options.DATA_HELP} The default is VOCdevkit, or else a demonstration."),
    ] = None,
    split: options.Split = None,
    backup: Annotated[
        Path | None, typer.Option(help="The folder for checkpoints: the .data file's, or backup.")
    ] = None,
    batch: Annotated[int | None, typer.Option(help="Images in one step, instead of the cfg's.")] = None,
    subdivisions: Annotated[int | None, typer.Option(help="Passes in one step, instead of the cfg's.")] = None,
    max_batches: Annotated[
        int | None, typer.Option(help="Steps in all, instead of the cfg's. Fewer also scale its warm-up and steps=.")
    ] = None,
    stop_at: Annotated[int | None, typer.Option(help="Stop early at this step, on the unchanged schedule.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="Decides fresh weights, data order and augmentation. The default is 0.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoints of an earlier run.")] = False,
    clip: Annotated[
        bool | None, typer.Option(help="Limit the gradient entering each [connected] to +-1, the default.")
    ] = None,
    save_every: Annotated[
        int | None, typer.Option(min=1, help="Steps between checkpoints, instead of a few minutes.")
    ] = None,
    score_every: Annotated[
        int | None, typer.Option(min=1, help="Steps between validations, instead of a twentieth of the run.")
    ] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also log for TensorBoard.")] = False,
    resize: options.Resize = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
    conv: options.Conv = "auto",
) -> None:
    """Train a network, and print the path of its final weights.

    Without data, this is a demonstration in which the network memorises a few generated scenes. With --max-batches
    or --resume it is an ordinary run on many of them.
    """
    settings = dict(locals())
    del settings["cfg"], settings["weights"]
    from darkpy.training.loop import train_with_report
    from darkpy.training.options import Options

    with training_progress() as on_step:
        outcome = train_with_report(cfg, weights, Options(**settings), on_step)
    show(str(outcome.weights))
    if outcome.report:
        say(outcome.report)


@contextmanager
def training_progress() -> "Iterator[Callable[[Status], None]]":
    from darkpy.training.status import reporting_to

    try:
        with progress_bar() as update:
            yield reporting_to(update)
    except Stopped as stop:  # which Typer would take for a plain Ctrl-C
        raise typer.Exit(stop.exit_status) from None
