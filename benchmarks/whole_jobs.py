"""Whole jobs on the CPU, as a user meets them: start-up, a folder of photos, a video, and a trace.

    python benchmarks/whole_jobs.py PHOTO

The weights are fresh ones, so little is detected and drawn. Debian's darknet is timed too, if it is installed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
from timing import provenance, race

import darkpy
from darkpy.formats.images import read_image
from darkpy.formats.video import Frame, write_video
from darkpy.plan import Plan

COUNT = 400  # photos in the folder, and frames in the video
DARKNET = Path("/usr/share/darknet")


def timed(*command, repeats=1):
    """The best wall time in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(command, capture_output=True, check=command[0] != "darknet")  # which aborts without a display
        times.append(time.perf_counter() - start)
    return min(times)


def ours(*arguments, repeats=1):
    return timed(
        sys.executable, "-m", "darkpy", *arguments, *["--device", "cpu"] * (len(arguments) > 1), repeats=repeats
    )


def start_up(photo):
    print(f"darkpy --help: {ours('--help', repeats=5):.2f} s")
    darkpy.load("cfg/yolov1.cfg", device="cpu").save("v1.weights")
    print(f"darkpy test, yolov1.cfg, one photo: {ours('test', 'cfg/yolov1.cfg', 'v1.weights', photo, repeats=3):.2f} s")
    if shutil.which("darknet"):
        os.environ.pop("DISPLAY", None)
        os.symlink(DARKNET / "data", "data")
        seconds = timed("darknet", "yolo", "test", DARKNET / "cfg/yolov1.cfg", "v1.weights", photo)
        print(f"darknet yolo test: {seconds:.2f} s")


def streams(photo):
    network, pixels = darkpy.load("cfg/yolov1-tiny.cfg", device="cpu"), read_image(photo)
    network.save("tiny.weights")
    os.mkdir("photos")
    with write_video(Path("clip.mp4"), Fraction(25)) as add:
        for i in range(COUNT):
            shutil.copy(photo, f"photos/{i}{photo.suffix}")
            add(Frame(np.roll(pixels, i, axis=1), i / 25))
    x = np.zeros((8, 3, 448, 448), np.float32)
    print(f"yolov1-tiny.cfg alone: {8000 / race({'': lambda: network.forward(x)}, 2)['']:.0f} images/s")
    for source in ("photos", "clip.mp4"):
        for options in ([], ["--json"]):
            rate = COUNT / ours("test", "cfg/yolov1-tiny.cfg", "tiny.weights", source, *options)
            print(f"darkpy test {source} {' '.join(options)}: {rate:.0f} images/s")


def trace():
    network, x = darkpy.load("cfg/yolov1.cfg", device="cpu"), np.ones((1, 3, 448, 448), np.float32)
    plan = Plan(network.architecture, network.ops, 1, fuse=False)
    plan.set_input(x)
    full, unfused = race({"trace": lambda: network.trace(x), "unfused": plan.forward}, 4).values()
    print(f"a full trace of yolov1.cfg: {full:.0f} ms, {full / unfused:.2f} times an unfused pass of {unfused:.0f} ms")


if __name__ == "__main__":
    picture = Path(sys.argv[1]).resolve()
    print(provenance())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        start_up(picture)
        streams(picture)
        trace()
