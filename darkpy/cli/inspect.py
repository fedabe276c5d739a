"""`darkpy inspect`: one image's trace, and a diagnosis."""

from pathlib import Path
from typing import Annotated

import typer

from darkpy.cli import options
from darkpy.cli.terminal import say, show


def inspect(
    cfg: options.Cfg,
    weights: options.Weights,
    image: Annotated[Path, typer.Argument(metavar="IMAGE")],
    html: Annotated[Path | None, typer.Option(help="Also write a page with feature maps and the grid.")] = None,
    truth: Annotated[
        Path | None, typer.Option(help="The image's .txt or .xml labels, for the loss, the gradients and the page.")
    ] = None,
    names: options.Names = None,
    thresh: options.Thresh = None,
    nms: options.Nms = None,
    resize: options.Resize = None,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    threads: options.Threads = None,
    conv: options.Conv = "auto",
) -> None:
    """Trace an image through the layers, and diagnose."""
    from darkpy.api.model import load
    from darkpy.debug.diagnose import diagnose
    from darkpy.debug.report import report
    from darkpy.debug.truth import true_objects
    from darkpy.formats.files import write_text
    from darkpy.formats.overwriting import refuse_overwriting

    refuse_overwriting(html, cfg, weights, image, truth, names)
    network = load(
        cfg, weights, names, device, precision, threads=threads, conv=conv, resize=resize, check_finite=False
    )
    if network.is_detector:
        network.limits(thresh, nms)
    say(f"Running on {network.device}.")
    trace = network.trace(image, truth)
    symptoms = diagnose(network, trace, thresh)
    show(f"{trace}\n")
    for layer, text in symptoms:
        show(f"{network.layers[layer].title}: {text}")
    if not symptoms:
        show("No NaN, dead layer, exploding value or constant output.")
    if html:
        files = {"image": str(image), "cfg": str(cfg), "weights": str(weights)}
        truths = true_objects(network, truth, image) if truth and network.is_detector else None
        write_text(html, report(network, trace, symptoms, files, thresh, nms, truths))
        say(f"Wrote {html}.")
