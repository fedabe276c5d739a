"""`darkpy export`: a network as ONNX."""

from pathlib import Path
from typing import Annotated

import typer

from darkpy.cli import options
from darkpy.cli.terminal import show


def export(
    cfg: options.Cfg,
    weights: options.Weights,
    out: Annotated[
        Path | None, typer.Argument(help="The file to write. The default is the weights' name with .onnx.")
    ] = None,
    names: options.Names = None,
    size: options.Size = None,
) -> None:
    """Write a network as ONNX, with decoded boxes."""
    from darkpy.api.model import load
    from darkpy.formats.overwriting import refuse_overwriting

    out = out or Path(f"{weights.stem}.onnx")
    refuse_overwriting(out, names)
    show(str(load(cfg, weights, names, device="cpu", size=size).export(out)))
