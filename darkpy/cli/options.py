"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Cfg = Annotated[Path, typer.Argument(metavar="CFG", help="A Darknet .cfg file. cfg/NAME also finds those of darkpy.")]
Weights = Annotated[Path, typer.Argument(metavar="WEIGHTS", help="A Darknet .weights file.")]
DATA_HELP = "A .data file, a VOC folder, a COCO JSON file, or a folder of images and labels."
Data = Annotated[Path, typer.Option(help=DATA_HELP)]
Split = Annotated[str | None, typer.Option(help="The split of the data. Join several with +.")]
Names = Annotated[Path | None, typer.Option(help="A file with one class name on each line.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, typer.Option(help="fp32, tf32, or auto for tf32 on a GPU that has it.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. The default is one for each core.")]
