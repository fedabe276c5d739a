"""Darknet's own command line."""

import io
import json
import re
import sys
from pathlib import Path

import pytest
from datasets import TINY_YOLO, blank, put, voc_folder
from helpers import write_cfg
from PIL import Image

import darkpy


@pytest.fixture
def fastest(data):
    put("coco.data", f"classes=80\nvalid=list.txt\neval=coco\nnames={data}/yolo-fastest-1.1/coco.names")
    return [data / f"yolo-fastest-1.1/yolo-fastest-1.1.{suffix}" for suffix in ("cfg", "weights")]


@pytest.fixture
def project():
    voc_folder("set", {"train": 8, "val": 4})
    for split in ("train", "val"):
        put(f"{split}.txt", "\n".join(map(str, sorted(Path("set/JPEGImages").glob(f"*{split}*")))))
    return put("obj.data", "classes=3\ntrain=train.txt\nvalid=val.txt\nbackup=kept"), write_cfg(TINY_YOLO)


def test_detector_test_prints_darknets_lines(cli, data, fastest):
    dog = data / "tiny-darknet/dog.jpg"
    out = cli("-i", 0, "detector", "test", "coco.data", *fastest, "-thresh", ".6", dog, "-dont_show", "-ext_output").out
    first, *lines = out.splitlines()
    assert re.fullmatch(rf"{dog}: Predicted in \d+\.\d{{6}} milli-seconds\.", first)
    pattern = r"(\w+): \d\d%\t\(left_x: [ \d]{4}   top_y: [ \d]{4}   width: [ \d]{4}   height: [ \d]{4}\)"
    assert [re.fullmatch(pattern, line)[1] for line in lines] == ["dog", "car"]
    assert Image.open("predictions.jpg").size == (768, 576)
    assert re.search(r"(?m)^bicycle: \d\d%$", cli("detect", *fastest, dog, "-nogpu").out)


def test_paths_on_standard_input_and_json(cli, data, fastest, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.StringIO(f"{data}/tiny-darknet/dog.jpg\r\ngone.jpg\n{data}/tiny-darknet/eagle.jpg")
    )
    result = cli("detector", "test", "coco.data", *fastest, "-out", "result.json", status=2)
    assert result.out.count("Enter Image Path: ") == 4 and "gone.jpg" in result.err
    _, eagle = json.loads(Path("result.json").read_text())
    assert (eagle["frame_id"], eagle["objects"][0]["name"]) == (2, "bird")
    assert 0.3 < eagle["objects"][0]["relative_coordinates"]["center_x"] < 0.6


def test_detector_valid_writes_coco_results_without_labels(cli, data, fastest):
    put("list.txt", str(put("COCO_val2014_000000000042.jpg", (data / "tiny-darknet/dog.jpg").read_bytes())))
    cli("detector", "valid", "coco.data", *fastest)
    results = json.loads(Path("results/coco_results.json").read_text())
    assert [(r["image_id"], r["category_id"]) for r in results[:2]] == [(42, 3), (42, 18)]  # car and dog


def test_detector_map_agrees_with_valid(cli, quickstart):
    model = "cfg/quickstart.cfg", "quickstart/quickstart_final.weights"
    voc_folder("set", {"val": 40})
    put("val.txt", "\n".join(map(str, Path("set/JPEGImages").iterdir())))
    put("obj.data", "classes=3\nvalid=val.txt\nnames=quickstart/quickstart_final.names")
    out = cli("detector", "map", "obj.data", *model).out
    ours = json.loads(cli("valid", *model, "--data", "obj.data", "--json").out)["map"]
    assert float(
        re.search(r" mean average precision \(mAP@0.50\) = (0\.\d{6}|1\.0+), or \d+\.\d\d % ", out)[1]
    ) == pytest.approx(ours, abs=0.05)
    rows = re.findall(r"class_id = \d, name = [\w ]+, ap = \d+\.\d\d%   \t \(TP = (\d+), FP = (\d+)\) ", out)
    assert (
        len(rows) == 3
        and f"TP = {sum(int(true) for true, _ in rows)}, FP = {sum(int(false) for _, false in rows)}," in out
    )
    assert "mAP@0.90) = 0." in cli("detector", "map", "obj.data", *model, "-iou_thresh", 0.9, "-points", 11).out


def test_detector_train_continues_unless_cleared(cli, project):
    out = cli("detector", "train", *project, "-dont_show", "-map").out
    assert re.match(r" 1: [\d.]+, [\d.]+ avg loss, 0.003000 rate, [\d.]+ seconds, 8 images, [\d.]+ hours left\n", out)
    write_cfg(TINY_YOLO.replace("max_batches=6", "max_batches=9"))
    assert cli("detector", "train", *project, "kept/net_last.weights").out.startswith(" 7: ")
    assert darkpy.load("net.cfg", "kept/net_final.weights").header.seen == 72
    assert cli("detector", "train", *project, "kept/net_final.weights", "-clear").out.startswith(" 1: ")
    assert (
        "anchors="
        in cli("detector", "calc_anchors", project[0], "-num_of_clusters", 2, "-width", 64, "-height", 64).out
    )


def test_the_yolo_commands(cli):
    voc_folder("VOCdevkit/VOC2007", {"trainval": 8, "test": 2})
    cli("yolo", "train", write_cfg(TINY_YOLO))
    model = "net.cfg", "backup/net_final.weights"
    assert re.search(r"(?m)^red disc: \d+%$", cli("yolo", "test", *model, put("a.png", blank()), "-thresh", 0).out)
    cli("yolo", "valid", *model)
    assert re.match(r"0_test_0( \d+\.\d{6}){5}\n", Path("results/comp4_det_test_red disc.txt").read_text())


def test_the_classifier_commands(cli):
    for i in range(8):
        put(f"pictures/{i}_{'dark' if i % 2 else 'light'}.png", Image.new("RGB", (9, 9), "black" if i % 2 else "white"))
    put("list.txt", "\n".join(map(str, Path("pictures").iterdir())))
    put("labels.txt", "dark\nlight")
    data = put("my.data", "classes=2\ntrain=list.txt\nvalid=list.txt\nlabels=labels.txt\ntop=2")
    cfg = write_cfg(
        "[net] batch=4 width=4 height=4 channels=3 learning_rate=.1 max_batches=30 "
        "[conn] output=2 activation=linear [soft]"
    )
    cli("classifier", "train", data, cfg)
    model = data, cfg, "backup/net_final.weights"
    assert re.search(
        r"\nlight: 0\.9\d{5}\ndark: 0\.0\d{5}\n|\nlight: 1\.0+\n",
        cli("classifier", "predict", *model, "pictures/0_light.png").out,
    )
    assert cli("classifier", "valid", *model).out == "top 1: 1.000000, top 5: 1.000000\n"


@pytest.mark.parametrize(
    "words, message",
    [
        ("detector tset a b c", "Did you mean detector test"),
        ("detect a", "usage: darkpy detect CFG WEIGHTS"),
        ("detect a b -zap", "unrecognized"),
    ],
)
def test_mistakes(cli, words, message):
    assert message in cli(*words.split(), status=2).err


@pytest.mark.parametrize("image, labels", [("dog.v2.jpg", "dog.v2.txt"), ("JPEGImages/dog.jpg", "labels/dog.txt")])
def test_save_labels_writes_the_detections(cli, data, fastest, image, labels):
    Path(image).parent.mkdir(exist_ok=True)
    Path(image).write_bytes((data / "tiny-darknet/dog.jpg").read_bytes())
    cli("detector", "test", "coco.data", *fastest, image, "-thresh", ".6", "-save_labels", "-out", "found.json")
    [frame] = json.loads(Path("found.json").read_text())
    want = [[found["class_id"], *found["relative_coordinates"].values()] for found in frame["objects"]]
    rows = [[float(word) for word in line.split()] for line in Path(labels).read_text().splitlines()]
    assert len(want) == 2
    assert rows == [pytest.approx(row, abs=1e-4) for row in want]


def test_save_labels_keeps_a_label_file_that_exists(cli, data, fastest):
    Path("dog.jpg").write_bytes((data / "tiny-darknet/dog.jpg").read_bytes())
    Path("dog.txt").write_text("0 .5 .5 .1 .1\n")
    assert "dog.txt exists, and is kept" in cli("detect", *fastest, "dog.jpg", "-save_labels").err
    assert Path("dog.txt").read_text() == "0 .5 .5 .1 .1\n"


def test_yolo_train_takes_a_data_file(cli, project):
    cli("yolo", "train", *project)
    assert Path("kept/net_final.weights").is_file()
    assert "-save_labels does not apply" in cli("yolo", "train", *project, "-save_labels", status=2).err
