"""`darkpy fetch`."""

from typing import Annotated

import typer

import darkpy
from darkpy.cli.terminal import show, show_table
from darkpy.pretrained.registry import MODELS


def fetch(name: Annotated[str | None, typer.Argument(help="A model. Without one, they are listed.")] = None) -> None:
    """Download a published model, and print the paths of its cfg and weights."""
    if name is None:
        rows = [
            [name, model.description, f"{model.size / 1e6:.1f}", model.licence, model.source]
            for name, model in MODELS.items()
        ]
        show_table([["name", "is", "MB", "licence", "source"], *rows], "<<><<")
        return
    for path in darkpy.fetch(name):
        show(str(path))
