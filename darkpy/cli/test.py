"""`darkpy test`: detection or classification of images and videos."""

import json
import os
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from darkpy.cli import options
from darkpy.cli.terminal import say, show
from darkpy.distributed.ranks import world
from darkpy.errors import DarkpyError, require

if TYPE_CHECKING:
    from darkpy.formats.images import Pixels
    from darkpy.formats.video import Stream
    from darkpy.runtime.results import Prediction

DEFAULT_OUT = Path("predictions")


def test(
    cfg: options.Cfg,
    weights: options.Weights,
    images: Annotated[
        list[str] | None,
        typer.Argument(help="Images, folders, videos, stream URLs or /dev/video0. The default is standard input's."),
    ] = None,
    names: options.Names = None,
    thresh: options.Thresh = None,
    nms: options.Nms = None,
    classes: Annotated[list[str] | None, typer.Option(help="Keep only these classes, by name or id: cat,dog.")] = None,
    out: Annotated[Path | None, typer.Option(help="The folder for pictures: predictions, or none with --json.")] = None,
    save_labels: Annotated[
        bool, typer.Option("--save-labels", help="Write Darknet label files in that folder's labels/.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace label files that are there.")] = False,
    resize: options.Resize = None,
    size: options.Size = None,
    as_json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    threads: options.Threads = None,
    conv: options.Conv = "auto",
) -> None:
    """Detect and draw objects, or classify images."""
    from darkpy.api.model import load
    from darkpy.cli.video import play
    from darkpy.formats.files import make_folder
    from darkpy.formats.images import read_image
    from darkpy.formats.video import BadVideo, is_video
    from darkpy.pretrained.registry import refuse_model_name
    from darkpy.runtime.drawing import draw_detections, save_picture
    from darkpy.runtime.label_writer import prepare_label_folder, write_labels
    from darkpy.runtime.prefetch import prefetched

    refuse_model_name(cfg)  # before waiting for paths, since the image was then taken for the weights
    ranks = world()
    device, threads = ranks.place(device, threads)
    given = ranks.gather(_expanded(images or _typed_paths()) if ranks.leads else [])[0]
    videos = [path for path in given if is_video(path)]
    paths = [path for path in given if isinstance(path, Path) and not is_video(path)]
    if videos:
        require("av", "Video")
    if videos and save_labels:
        raise DarkpyError(f"--save-labels is for images, and {videos[0]} is a video")
    network = load(cfg, weights, names, device, precision, threads=threads, conv=conv, resize=resize, size=size)
    if not network.is_detector and (thresh is not None or nms is not None or classes is not None or save_labels):
        raise DarkpyError(
            f"{cfg} is a classifier, which has no boxes. Leave out --thresh and --nms, --classes and --save-labels."
        )
    wanted = None if classes is None else network.class_ids(_listed_classes(",".join(classes), network.names))
    say(f"Running on {network.device}.")
    folder = out or (None if as_json else DEFAULT_OUT)
    pictures = _picture_paths(given, make_folder(folder)) if folder and network.is_detector else {}
    labels: dict[Path, Path] = {}
    label_folder = (out or DEFAULT_OUT) / "labels"
    if save_labels and ranks.leads:
        labels = prepare_label_folder(label_folder, paths, network.names, overwrite)
    labels = ranks.gather(labels)[0]
    batch_size = min(ranks.gather(network.inference_batch))
    channels = network.architecture.input_shape.channels
    unread = []

    def read(path: Path) -> "tuple[Path, Pixels | DarkpyError]":
        try:
            return path, read_image(path, channels)
        except DarkpyError as error:
            return path, error

    def results() -> "Iterator[tuple[Path, Pixels, Any]]":
        """The ranks take the images in turn. After each round of batches, the leader prints all their results."""
        decoded = prefetched(read, paths[ranks.rank :: ranks.size], ahead=2 * batch_size)
        for first in range(0, len(paths), batch_size * ranks.size):
            batch = dict(islice(decoded, batch_size))
            good = {path: pixels for path, pixels in batch.items() if not isinstance(pixels, DarkpyError)}
            arrays = list(good.values())
            found: list[Any] = (
                network.detect(arrays, thresh, nms, classes=wanted) if network.is_detector else network.classify(arrays)
            )
            seen = {path: (good[path].shape[1::-1], items) for path, items in zip(good, found, strict=True)}
            outcomes: Mapping[Path, Any] = ChainMap(*ranks.gather(batch | seen))
            for path in paths[first : first + batch_size * ranks.size]:
                outcome = outcomes[path]
                if isinstance(outcome, DarkpyError):
                    say(f"error: {outcome}")
                    unread.append(path)
                else:
                    (width, height), items = outcome
                    _print(path, width, height, items, as_json, filtered=wanted is not None)
            yield from zip(good, arrays, found, strict=True)

    def save(result: "tuple[Path, Pixels, Any]") -> None:
        path, pixels, detections = result
        if pictures:
            save_picture(draw_detections(pixels, detections), pictures[path])
        if path in labels:
            write_labels(labels[path], detections, width=pixels.shape[1], height=pixels.shape[0])

    done = sum(ranks.gather(sum(1 for _ in prefetched(save, results(), ahead=batch_size))))
    if not ranks.leads:
        return
    if pictures and done:
        say(f"Drew {pictures[paths[0]]}." if len(paths) == 1 else f"Drew {done} pictures in {folder}.")
    if labels.keys() - unread:
        say(f"Wrote labels in {label_folder}.")
    bad_videos = 0
    for video in videos:
        try:
            play(network, video, pictures.get(video), thresh=thresh, nms=nms, classes=wanted, as_json=as_json)
        except BadVideo as error:
            say(f"error: {error}")
            bad_videos += 1
    if unread and len(paths) > 1:
        raise DarkpyError(f"{len(unread)} of {len(paths)} images could not be read")
    if unread or bad_videos:
        raise typer.Exit(2)


def _listed_classes(text: str, names: list[str]) -> list[str | int]:
    words = [word.strip() for word in text.split(",")]
    if not all(words):
        raise DarkpyError("--classes takes names or ids with commas between them, such as cat,dog")
    return [int(word) if word.isdecimal() and word not in names else word for word in words]


def _typed_paths() -> list[str]:
    if sys.stdin.isatty():
        say("Type image paths, one on each line, then Ctrl-D.")
    paths = [line.strip() for line in sys.stdin if line.strip()]
    if not paths:
        raise DarkpyError("no image was given")
    return paths


def _expanded(given: list[str]) -> "list[Path | Stream]":
    from darkpy.formats.images import images_in, is_own_output
    from darkpy.formats.video import Stream, parse_source

    paths: list[Path | Stream] = []
    for path in map(parse_source, given):
        if isinstance(path, Stream):
            paths.append(path)
            continue
        inside = images_in(path) if os.path.isdir(path) else [path]
        if not inside:
            raise DarkpyError(f"{path}: has no images")
        # A folder may hold the pictures of an earlier run.
        paths += [image for image in inside if not is_own_output(image)] or inside
    return list(dict.fromkeys(paths))


def _picture_paths(images: "list[Path | Stream]", folder: Path) -> "dict[Path | Stream, Path]":
    """Distinct from each other and from every input."""
    from darkpy.formats.images import DRAWN
    from darkpy.formats.video import is_video

    home = folder.resolve()
    pictures = {}
    taken = {image.resolve() for image in images if isinstance(image, Path)}
    numbers: dict[str, int] = {}
    for image in images:
        ending = DRAWN + (".mp4" if is_video(image) else ".jpg")
        name = image.stem + ending
        while home / name in taken:
            numbers[image.stem] = numbers.get(image.stem, 1) + 1
            name = f"{image.stem}-{numbers[image.stem]}{ending}"
        taken.add(home / name)
        pictures[image] = folder / name
    return pictures


def _print(path: Path, width: int, height: int, items: "Sequence[Prediction]", as_json: bool, filtered: bool) -> None:
    from darkpy.runtime.results import Detection, Detections, as_record

    if filtered and not items:
        say(f"{path}: nothing of those classes scores above the threshold.")
    elif isinstance(items, Detections) and not items:
        say(f"{path}: nothing scores above the threshold. The best score is {items.best_score:.3f}.")
    if as_json:
        print(json.dumps({"image": str(path), "width": width, "height": height} | as_record(items)), flush=True)
        return
    lines = [f"{path} ({width}x{height})"]
    for item in items:
        box = "  [{:.0f}, {:.0f}, {:.0f}, {:.0f}]".format(*item.box) if isinstance(item, Detection) else ""
        lines.append(f"  {item.name}: {item.score:.1%}{box}")
    show("\n".join(lines))
