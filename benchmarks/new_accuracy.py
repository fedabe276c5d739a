"""The AP50 that `darkpy new` and the train line that it prints reach, on a dataset's test split.

    python benchmarks/new_accuracy.py DATA... [--from MODEL...] [--minutes M] [--seeds N...]

Each seed runs the three commands as a user would, in a fresh folder. Times are those of `darkpy train`. To use one
core, run this under `taskset -c 0`.
"""

import argparse
import json
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from darkpy.graph.architecture import Architecture


def darkpy(*arguments, folder):
    done = subprocess.run(
        [sys.executable, "-m", "darkpy", *map(str, arguments)], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.strip()


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(data, start, minutes, seed):
    with tempfile.TemporaryDirectory() as folder:
        line = darkpy("new", "net", "--data", data, "--from", start, "--minutes", minutes, folder=folder)
        started = time.monotonic()
        cpu_before = cpu_seconds()
        weights = darkpy(*shlex.split(line)[1:], "--seed", seed, folder=folder)
        seconds = time.monotonic() - started
        cpu = cpu_seconds() - cpu_before
        scores = json.loads(
            darkpy("valid", "net.cfg", weights, "--data", data, "--split", "test", "--json", folder=folder)
        )
        net = Architecture(Path(folder, "net.cfg"))
    classes = ", ".join(f"{name} {ap:.3f}" for name, ap in scores["classes"].items())
    print(
        f"{data.name} from {start}, seed {seed}: AP50 {scores['ap50']:.3f} ({classes}); {net.input_shape}, "
        f"{net.config.schedule.max_batches} steps of {net.config.batch}, {seconds:.0f} s, {cpu:.0f} CPU s",
        flush=True,
    )
    return scores["ap50"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--from", dest="starts", nargs="+", default=["yolo-fastest", "resnet18"])
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for start in args.starts:
        for data in args.data:
            scores = [run(data.resolve(), start, args.minutes, seed) for seed in args.seeds]
            print(f"{data.name} from {start}: mean AP50 {statistics.mean(scores):.3f}", flush=True)


if __name__ == "__main__":
    main()
