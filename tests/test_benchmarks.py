"""The benchmarks' logic, at toy size on the CPU. No time is held to anything."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from conftest import missing
from helpers import SMALL_YOLO, write_cfg

SCRIPT = Path(__file__).parents[1] / "benchmarks/against_pytorch.py"
TOY = """[net] width=32 height=32 channels=3 momentum=.9 decay=.0005 hue=.1 saturation=1.5 exposure=1.5 max_batches=9
[conv] batch_normalize=1 filters=8 size=3 stride=2 pad=1 activation=leaky [maxpool] size=2 stride=2
[local] filters=4 size=3 stride=2 pad=1 activation=leaky [dropout] [connected] output=108 activation=linear
[detection] classes=2 coords=4 side=3 num=2 sqrt=1 rescore=1 coord_scale=5 noobject_scale=.5"""
BRANCHED = """[net] width=16 height=16 channels=3 [conv] batch_normalize=1 filters=8 size=3 pad=1 activation=leaky
[conv] batch_normalize=1 filters=8 groups=8 size=3 pad=1 activation=linear [dropout] [shortcut] from=0
activation=leaky [max] size=3 stride=1 [conv] filters=7 size=3 stride=2 pad=1 activation=linear
[yolo] classes=2 anchors=4,5
[route] layers=-2 [upsample] [route] layers=-1,3 [conv] filters=7 activation=linear [yolo] classes=2 anchors=4,5"""


def benchmark(*arguments):
    if not find_spec("torch"):
        missing("PyTorch")
    result = subprocess.run([sys.executable, SCRIPT, "--seconds=0", *arguments], capture_output=True, text=True)
    records = list(map(json.loads, Path("results/pytorch-cpu.jsonl").read_text().splitlines()))
    return result, records


def test_every_kind_of_work_agrees_with_pytorch():
    rows = [f"{work}:{write_cfg(TOY)}:3:fp32" for work in ("infer", "train", "files", "memory", "detect")]
    rows += [f"{work}:{write_cfg(BRANCHED, 'branched.cfg')}:2:fp32" for work in ("infer", "train")]
    result, records = benchmark(*rows)
    assert result.returncode == 0, [record.get("log") for record in records]
    assert [record["row"] for record in records] == rows
    assert all(list(r["figures"]) == ["darkpy", "eager"] and min(r["figures"].values()) > 0 for r in records)
    assert len(re.findall(r"(ms|GB) \| [\d.]+ eager \| [\d.]+ \|", result.stdout)) == len(rows)


def test_it_stops_in_time_and_goes_on_past_a_failure():
    rows = ["infer:later.cfg:1:fp32", f"infer:{write_cfg(TOY)}:1:fp32"]
    result, records = benchmark(*rows, "--minutes=0.001")
    assert records == [] and result.stdout.count("not run") == 2 and "Out of time" in result.stderr
    result, records = benchmark(*rows)
    assert result.returncode == 1 and ["failed" in record for record in records] == [True, False]
    write_cfg(TOY, "later.cfg")
    result, records = benchmark(*rows)
    assert result.returncode == 0 and [record["row"] for record in records] == [*rows, rows[0]]


@pytest.mark.parametrize("options, passes", [([], {"forward"}), (["--train"], {"forward", "backward"})])
def test_darkpy_bench(cli, device_name, options, passes):
    out = cli("bench", write_cfg(SMALL_YOLO), "--seconds", 0, "--batch", 3, "--device", device_name, *options).out
    assert set(re.findall(r"convolutional \+ maxpool +(\w+)", out)) == passes and "floor" in out.splitlines()[0]
    assert re.search(
        r"Ceilings: [\d,]+ GFLOP/s.*\nLatency: [\d.]+ ms.*\nThroughput: [\d,.]+ images/s in batches of 3", out
    )
