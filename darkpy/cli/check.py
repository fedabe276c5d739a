import json
from pathlib import Path
from typing import Annotated

import typer

from darkpy.cli import options
from darkpy.cli.terminal import show, show_table
from darkpy.errors import DarkpyError


def check(
    data: options.Data,
    cfg: Annotated[Path | None, typer.Argument(help="The network that the data is meant for.")] = None,
    split: options.Split = None,
    draw: Annotated[
        Path | None, typer.Option(help="Draw 16 augmented training samples in this picture. Needs CFG.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Count a dataset's boxes and list every problem."""
    from darkpy.api.check import check

    report = check(data, cfg, split=split, draw=draw)
    if as_json:
        print(json.dumps(report.as_record()))
    elif report.splits:
        table = report.table()
        show_table(table.rows, table.align)
        show(table.footer)
    else:
        raise DarkpyError("\n".join(report.problems))
    if count := len(report.problems):
        raise DarkpyError(f"{count} {'problems' if count > 1 else 'problem'} in {data}")
