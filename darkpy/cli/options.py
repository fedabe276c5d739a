"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Cfg = Annotated[Path, typer.Argument(metavar="CFG", help="A Darknet .cfg file. cfg/NAME also finds those of darkpy.")]
Weights = Annotated[Path, typer.Argument(metavar="WEIGHTS", help="A Darknet .weights file.")]
DATA_HELP = "A dataset's folder, or its main file: .data, data.yaml, COCO JSON and others."
Data = Annotated[Path, typer.Option(help=DATA_HELP)]
Split = Annotated[str | None, typer.Option(help="The split of the data. Join several with +.")]
Names = Annotated[Path | None, typer.Option(help="A file with one class name on each line.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, typer.Option(help="fp32; int16 for CPU inference; on a GPU tf32, fp16, bf16 or auto.")]
Conv = Annotated[str, typer.Option(help="auto, or im2col for the plain im2col + GEMM in every convolution.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. The default is one for each core.")]
Thresh = Annotated[float | None, typer.Option(help="Keep scores above this: 0.2 for YOLOv1, else 0.25.")]
Nms = Annotated[float | None, typer.Option(help="Suppress overlaps above this IoU: 0.4 for YOLOv1, else 0.45.")]
Size = Annotated[str | None, typer.Option(metavar="WxH", help="Another input size, if the network allows it.")]
Resize = Annotated[str | None, typer.Option(help="stretch or letterbox. The default is stretch, unless letter_box=1.")]
