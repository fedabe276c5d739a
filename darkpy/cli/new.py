"""`darkpy new`."""

import shlex
from typing import Annotated

import typer

import darkpy
from darkpy.cli import options
from darkpy.cli.terminal import say, show


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Writes NAME.cfg and NAME.conv.weights.")],
    data: options.Data,
    start: Annotated[
        str, typer.Option("--from", help="A model of `darkpy fetch`, which is fetched. Or a cfg, with --weights.")
    ] = "resnet18",
    weights: Annotated[str | None, typer.Option(help="The pre-trained weights of the cfg in --from.")] = None,
    head: Annotated[str, typer.Option(help="yolo, or detection for YOLOv1's.")] = "yolo",
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="The input size, instead of the data's choice.")
    ] = None,
    minutes: Annotated[float, typer.Option(help="How long training may take on this device.")] = 5,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Fit a pre-trained network to your data, and print the command that trains it."""
    cfg, conv_weights = darkpy.new(
        name,
        data,
        start=start,
        weights=weights,
        head=head,
        size=size,
        minutes=minutes,
        device=device,
        precision=precision,
        threads=threads,
    )
    command = ["darkpy", "train", str(cfg), str(conv_weights), "--data", str(data)]
    for option, value in {"--device": device, "--precision": precision, "--threads": threads}.items():
        if value not in ("auto", None):  # the schedule was timed with it
            command += [option, str(value)]
    say("To train it:")
    show(shlex.join(command))
