"""Darknet's commands that run and train."""

import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from darkpy.api.model import Model, load
from darkpy.cli.anchors import anchors
from darkpy.cli.terminal import say, show
from darkpy.cli.video import play
from darkpy.data.sources import open_source
from darkpy.distributed.ranks import Stopped
from darkpy.errors import DarkpyError, log
from darkpy.evaluation.classes import take_names
from darkpy.formats.files import write_text
from darkpy.formats.images import Pixels, read_image
from darkpy.formats.overwriting import refuse_overwriting
from darkpy.formats.video import parse_source
from darkpy.graph.architecture import Architecture
from darkpy.runtime.drawing import draw_detections, save_picture
from darkpy.runtime.label_writer import label_path, relative_box, write_labels
from darkpy.runtime.results import Detection
from darkpy.runtime.weights_file import WeightsFile
from darkpy.training.demo import is_wanted as wants_demonstration
from darkpy.training.loop import train_with_report
from darkpy.training.options import DarknetLine, Options
from darkpy.training.status import Status


def network_for(args: Namespace) -> Model:
    catalog = open_source(args.data) if args.data and not args.names else None
    network = load(args.cfg, args.weights, args.names, args.device, resize=args.resize)
    if network.is_detector == args.command.startswith("classifier"):
        kind = "not a classifier" if network.is_detector else "a classifier"
        raise DarkpyError(f"{args.cfg} is {kind}, so `{args.command}` cannot run it")
    if catalog:
        take_names(network, args.weights, catalog)
    say(f"Running on {network.device}.")
    return network


def _typed_paths() -> Iterator[Path]:
    while True:
        print("Enter Image Path: ", end="", flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield Path(line.strip())


def _each_image(args: Namespace, handle: Callable[[Path, Pixels], None]) -> int:
    """The image given, or else each path on standard input as it comes."""
    status = 0
    for path in [args.image] if args.image else _typed_paths():
        try:
            pixels = read_image(path)
        except DarkpyError as error:
            say(f"error: {error}")
            status = 2
        else:
            handle(path, pixels)
    return status


def _timed(path: Path, function: Callable[[], Any]) -> Any:
    started = time.perf_counter()
    result = function()
    show(f"{path}: Predicted in {(time.perf_counter() - started) * 1000:f} milli-seconds.")
    return result


def _object(d: Detection, width: int, height: int) -> dict[str, object]:
    box = dict(zip(("center_x", "center_y", "width", "height"), relative_box(d, width, height), strict=True))
    return {"class_id": d.class_id, "name": d.name, "relative_coordinates": box, "confidence": d.score}


def detect(args: Namespace) -> int:
    refuse_overwriting(args.out, args.data, args.cfg, args.weights, args.image)
    network = network_for(args)
    picture = Path("predictions.jpg")
    thresh = args.thresh if args.thresh is not None else {"yolo test": 0.2, "detect": 0.24}.get(args.command, 0.25)
    frames: list[dict[str, object]] = []

    def handle(path: Path, pixels: Pixels) -> None:
        refuse_overwriting(picture, path)
        found = _timed(path, lambda: network.detect(pixels, thresh, 0.4 if args.command == "yolo test" else 0.45))
        for d in sorted(found, key=lambda d: d.box[0]):
            x0, y0, x1, y1 = d.box
            where = f"\t(left_x: {x0:4.0f}   top_y: {y0:4.0f}   width: {x1 - x0:4.0f}   height: {y1 - y0:4.0f})"
            label = f"{d.name}: {d.score:.0%}"
            show(label + where if args.ext_output else label)
        save_picture(draw_detections(pixels, found), picture)
        if args.save_labels:
            labels = label_path(path)
            if os.path.lexists(labels):  # it may have been made by hand
                log.warning(f"{labels} exists, and is kept. Delete it to have new labels written.")
            else:
                write_labels(labels, found, width=pixels.shape[1], height=pixels.shape[0])
        if args.out:
            objects = [_object(d, pixels.shape[1], pixels.shape[0]) for d in found]
            frames.append({"frame_id": len(frames) + 1, "filename": str(path), "objects": objects})

    status = _each_image(args, handle)
    if args.out:
        write_text(args.out, json.dumps(frames, indent=1))
    return status


def predict(args: Namespace) -> int:
    network = network_for(args)
    data_file = open_source(args.data).data_file
    top = args.t or (data_file.section.int("top", 1) if data_file else 1)

    def handle(path: Path, pixels: Pixels) -> None:
        for guess in _timed(path, lambda: network.classify(pixels, top)):
            show(f"{guess.name}: {guess.score:f}")

    return _each_image(args, handle)


def demo(args: Namespace) -> None:
    source = parse_source(args.video or args.c or 0)
    refuse_overwriting(args.out_filename, args.image, args.data, args.cfg, args.weights)
    play(network_for(args), source, args.out_filename, thresh=args.thresh, as_json=True)


def calc_anchors(args: Namespace) -> None:
    anchors(args.data, num=args.num_of_clusters or 5, width=args.width, height=args.height, resize=args.resize)


def train(args: Namespace) -> int:
    """Like Darknet, continues from whole weights that have seen images, unless -clear is given."""
    architecture = Architecture(args.cfg)
    average = None
    file = WeightsFile(args.weights, architecture, partial=True) if args.weights and args.weights.exists() else None
    whole = file is not None and file.layer_count == len(architecture.layers)
    is_trained = bool(file and whole and file.header.seen)
    resume = args.resume or (is_trained and not args.clear)
    if resume and not args.resume:
        say(f"{args.weights} has been trained, so the schedule goes on from there. -clear starts it again.")

    def on_step(status: Status) -> None:
        nonlocal average
        step, rate, _ = status.result
        loss = status.result.loss
        batch = status.batch
        average = loss if average is None else 0.9 * average + 0.1 * loss
        timing = f"{batch / status.images_per_second:f} seconds, {step * batch} images, {status.seconds_left / 3600:f}"
        show(f" {step}: {loss:f}, {average:f} avg loss, {rate:f} rate, {timing} hours left")

    options = Options(
        data=args.data,
        split=args.split,
        backup=args.backup,
        batch=args.batch,
        subdivisions=args.subdivisions,
        max_batches=args.max_batches,
        stop_at=args.stop_at,
        seed=args.seed,
        resume=resume,
        overwrite=args.overwrite,
        resize=args.resize,
        device=args.device,
        darknet=DarknetLine(clear=args.clear, typed_resume=args.resume),
    )
    if not wants_demonstration(options):
        options.keep_every = 1000 if architecture.config.schedule.max_batches <= 10_000 else 10_000
    try:
        outcome = train_with_report(args.cfg, args.weights, options, on_step)
    except Stopped as stop:
        return stop.exit_status
    say(f"Saving weights to {outcome.weights}")
    if outcome.report:
        say(outcome.report)
    return 0
