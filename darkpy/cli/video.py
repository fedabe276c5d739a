"""`darkpy test` on a video. Decoding, the network and encoding run side by side, a few frames apart."""

import json
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import typer

from darkpy.cli.terminal import progress_bar, say, show
from darkpy.errors import NotFinite
from darkpy.formats.files import replacing
from darkpy.formats.video import BadVideo, Frame, Stream, VideoSource, is_live, write_video
from darkpy.runtime.network import Classes, Network
from darkpy.runtime.prefetch import prefetched
from darkpy.runtime.results import as_record
from darkpy.runtime.signals import deferred_signals
from darkpy.runtime.video import FrameDetections


def play(
    network: Network,
    source: VideoSource,
    target: Path | None,
    *,
    thresh: float | None,
    nms: float | None = None,
    classes: Classes | None = None,
    as_json: bool,
) -> None:
    """Damage or a signal ends it with the frames that are done. For a live source, Ctrl-C is no error."""
    done = 0
    started = time.monotonic()
    trouble: Exception | None = None
    with ExitStack() as stack:
        address = source.url if isinstance(source, Stream) else source
        video = stack.enter_context(network.detect_video(address, thresh, nms, classes=classes))
        signals = stack.enter_context(deferred_signals())
        lines = stack.enter_context(replacing(target.with_suffix(".jsonl"))) if target else None
        add = stack.enter_context(write_video(target, video.rate)) if target else None
        update = stack.enter_context(progress_bar())

        def detected() -> Iterator[FrameDetections]:
            nonlocal trouble
            try:
                for frame in video:
                    yield frame
                    if signals or trouble:
                        return
            except (BadVideo, NotFinite) as error:
                trouble = error

        def record(frame: FrameDetections) -> None:
            nonlocal done, trouble
            height, width, _ = frame.pixels.shape
            where = {"image": str(source), "frame": frame.number, "time": round(frame.time, 4)}
            line = json.dumps(where | {"width": width, "height": height} | as_record(frame))
            if add and lines:
                lines.write(f"{line}\n".encode())
                add(Frame(np.asarray(frame.draw()), frame.time, frame.pixel_aspect))
            done += 1
            total = video.length if video.length and done <= video.length else None  # it may be an estimate
            try:
                if as_json:
                    show(line)
                update(done, total, f"frames, {done / (time.monotonic() - started):.1f} a second")
            except OSError as error:  # the pipe or the terminal has closed
                trouble = error

        ahead = 1 if is_live(source) else network.inference_batch
        with suppress(KeyboardInterrupt):  # a second Ctrl-C
            for _ in stack.enter_context(closing(prefetched(record, detected(), ahead, threads=1))):
                pass
        if not done:  # which leaves no files
            raise trouble or typer.Exit(128 + signals[0])

    noun = "frame" if done == 1 else "frames"
    summary = f"{source}: {done} {noun} at {done / (time.monotonic() - started):.1f} a second."
    say(f"{summary} Wrote {target}." if target else summary)
    if signals and not (is_live(source) and signals[0] == signal.SIGINT):
        say("Stopped.")
        raise typer.Exit(128 + signals[0])
    if trouble:
        raise trouble
