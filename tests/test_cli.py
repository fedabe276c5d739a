"""The commands, as a user types them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from datasets import TINY_YOLO, blank, put, voc_folder
from helpers import seeded_weights, write_cfg
from PIL import Image

from darkpy.training import data_setup


@pytest.fixture
def model():
    voc_folder("set", {"train": 8, "val": 3})
    put("net.names", "red disc\ngreen square\nblue triangle")
    return write_cfg(TINY_YOLO), seeded_weights("net.cfg")


def test_help_imports_nothing_heavy():
    code = "import sys, darkpy.cli.main; assert not {'numpy', 'PIL', 'cupy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_mistake_is_one_error_with_no_traceback():
    done = subprocess.run([sys.executable, "-m", "darkpy", "summary", "none.cfg"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: none.cfg: cannot read: No such file or directory\n"


def test_json_is_a_line_for_each_image_and_nothing_else(cli, model):
    lines = cli("test", *model, "set/JPEGImages", "--json", "--thresh", 0.01).out.splitlines()
    records = [json.loads(line) for line in lines]
    assert len(records) == 11 and not Path("predictions").exists()
    assert list(records[0]) == ["image", "width", "height", "detections"]
    first = records[0]["detections"][0]
    assert list(first) == ["class", "name", "score", "box"] and all(0 <= value <= 64 for value in first["box"])


def test_a_folder_run_finishes_past_a_bad_image_and_overwrites_no_input(cli, model):
    for name in ("a/x.png", "a/x.jpg", "a/deeper/x.png", "b/x_detections.jpg"):
        put(name, blank())
    put("a/broken.jpg", "no picture")
    before = Path("b/x_detections.jpg").read_bytes()
    result = cli("test", *model, "a", "b/x_detections.jpg", "--out", "b", "--thresh", 1, status=2)
    assert "a/broken.jpg: not an image" in result.err and "1 of 5 images could not be read" in result.err
    assert len(os.listdir("b")) == 5 and Path("b/x_detections.jpg").read_bytes() == before


def test_nothing_detected_tells_the_best_score(cli, model):
    weights = cli("train", model[0], "--data", "set").out.strip()
    assert re.search(
        r"The best score is 0\.\d+", cli("test", model[0], weights, put("a.png", blank()), "--thresh", 0.99).err
    )


def test_names_are_shown_as_text(cli, model):
    put("net.names", "[red]x[/red]\n\x1b[2J$\\frac$\n_猫")
    out = cli("test", *model, "set/JPEGImages", "--thresh", 0).out
    assert "[red]x[/red]" in out and "\\x1b[2J" in out and "\x1b" not in out and "_猫" in out


def test_tiny_darknet_names_dog_breeds(cli, data):
    folder = data / "tiny-darknet"

    def classes(cfg):
        rest = [folder / "tiny.weights", folder / "dog.jpg", "--names", folder / "imagenet.shortnames.list", "--json"]
        return {item["name"]: item["score"] for item in json.loads(cli("test", cfg, *rest).out)["classes"]}

    assert {"malamute", "Eskimo dog"} < set(classes(folder / "tiny.cfg"))
    # Its author published these for the whole photo, which is 298x224. JPEG decoders move them a little.
    published = {
        "malamute": 0.167168,
        "Eskimo dog": 0.065828,
        "dogsled": 0.06302,
        "standard schnauzer": 0.051153,
        "Siberian husky": 0.037506,
    }
    uncropped = classes(put("wide.cfg", (folder / "tiny.cfg").read_text().replace("width=224", "width=298")))
    assert list(uncropped) == list(published) and uncropped == pytest.approx(published, abs=0.004)


def test_summary_and_partial(cli, model):
    out = cli("summary", "cfg/yolov1.cfg").out
    assert "197,328,243 parameters, 40.42 GFLOP" in out and re.search(r"28 +local .* 7x7x256 +115,618,048", out)
    cli("partial", *model, "cut.weights", 2)
    assert "is partial, with layers 0 to 1" in cli("summary", model[0], "cut.weights").out
    assert "partial file" in cli("test", model[0], "cut.weights", "set", status=2).err
    assert "Layers 2, 4 start fresh" in cli("train", model[0], "cut.weights", "--data", "set").err


def test_with_max_batches_or_resume_and_no_data_it_is_an_ordinary_run_on_scenes(cli, monkeypatch):
    monkeypatch.setattr(data_setup, "SCENES", 50)
    for options, steps in ((["--max-batches", 3], 3), (["--max-batches", 5, "--resume"], 5)):
        result = cli("train", "cfg/quickstart.cfg", *options)
        assert result.err.startswith("No data was given") and result.out == "backup/quickstart_scenes_final.weights\n"
        assert len(Path("backup/quickstart_scenes_log.csv").read_text().splitlines()) == 1 + steps
    assert "this run is over, at step 5" in cli("train", "cfg/quickstart.cfg", "--resume", status=2).err


def test_train_and_valid_find_vocdevkit(cli, model):
    voc_folder("VOCdevkit/VOC2007", {"trainval": 5, "test": 3})
    voc_folder("VOCdevkit/VOC2012", {"trainval": 4, "test": 2}, seed=1)
    assert "9 images of VOCdevkit, split 2007_trainval+2012_trainval" in cli("train", model[0]).err
    command = ("valid", model[0], "backup/net_final.weights", "--data", "VOCdevkit")
    score = json.loads(cli(*command, "--json").out)
    assert list(score)[:4] == ["metric", "map", "ap50", "classes"] and score["metric"] == "voc07"
    out = cli(*command, "--errors", "--plot", "plots/pr.png", "--metric", "coco").out
    assert "localisation" in out and "pycocotools" in out and Image.open("plots/pr.png").width > 500
    assert cli(*command, "--split", "2012_test", "--results", "upload").out == ""
    assert Path("upload/comp4_det_test_red disc.txt").read_text().startswith("1_test_0 ")


def test_check_lists_every_problem_or_draws_samples(cli, model):
    out = cli("check", "--data", "set", model[0], "--draw", "samples.png").out
    assert re.search(r"images +8 +3", out) and "No problems" in out and Image.open("samples.png").size == (140, 140)
    put("set/classes.txt", Path("net.names").read_text())
    put("set/JPEGImages/0_train_1.txt", "0 5 5 5 5\n1 .5 .5\n9 .5 .5 .1 .1\n8 .5 .5 .1 .1")
    put("set/JPEGImages/0_val_0.jpg", "")
    result = cli("check", "--data", "set", status=2)
    assert re.findall(r"0_train_1.txt:(\d)", result.out) == list("1234") and "0_val_0.jpg: not an image" in result.out
    assert "3 more problems" in cli("train", model[0], "--data", "set", status=2).err


def test_doctor_reports_the_machine(cli):
    assert re.search(r"CPU +cpu \(\w+, \d+ thread(.|\n)*driver(.|\n)*CuPy", cli("doctor").out)


def test_quickstart_learns(cli, quickstart):
    assert float(re.search(r"AP50 ([\d.]+)", quickstart)[1]) >= 0.8
    assert Image.open("quickstart/detections.png").width > 800
    assert re.search(r"(disc|square|triangle): \d", cli(*quickstart.splitlines()[-1].split()[1:]).out)
