"""What goes into `detect` and what comes out, and the options of `darkpy test` that rest on them."""

import copy
import io
import json
import os
import pickle
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from datasets import TINY_YOLO, put, voc_folder
from helpers import SMALL_V4, seeded_weights, write_cfg
from PIL import Image

import darkpy
from darkpy.data.sources import open_source
from darkpy.runtime import image_refs


@pytest.fixture
def model():
    put("net.names", "cat\ndog\n")
    return write_cfg(SMALL_V4), seeded_weights("net.cfg")


@pytest.fixture
def net(model):
    return darkpy.load(*model)


@pytest.fixture
def pixels(rng):
    return rng.integers(256, size=(60, 80, 3), dtype=np.uint8)


@pytest.fixture
def photo(pixels):
    return put("a.png", Image.fromarray(pixels))


def test_bytes_and_opencvs_arrays_give_what_the_file_gives(net, pixels, photo):
    want = net.detect(photo)
    content = photo.read_bytes()
    bgr = pixels[..., ::-1].copy()
    bgra = np.dstack([bgr, np.full((60, 80), 255, np.uint8)])
    for image in (content, bytearray(content), memoryview(content), bgr, bgra, photo):
        found = net.detect(image, bgr=True)
        assert found == want != []
        assert found.draw() == want.draw()
    assert net.detect(bgr) != want
    assert net.detect([content, content]) == net.detect([photo, photo])
    np.testing.assert_array_equal(bgr, pixels[..., ::-1])


@pytest.mark.parametrize("classes", [["dog"], "dog", 1, (1,), np.array([1]), {"dog", 1}])
def test_classes_keeps_only_those(net, photo, classes):
    everything = net.detect(photo)
    assert set(everything.class_ids) == {0, 1}
    assert net.detect(photo, classes=classes) == [found for found in everything if found.name == "dog"]


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"image": b""}, "the bytes: not an image"),
        ({"classes": ["dgo"]}, "dgo is not one of the network's classes. Did you mean dog?"),
        ({"classes": [2]}, "the class is 2, but the range is 0 to 1"),
        ({"classes": 0.5}, "the class is 0.5, but the range is 0 to 1"),
    ],
)
def test_bad_input_gets_one_line(net, photo, keywords, message):
    with pytest.raises(darkpy.DarkpyError) as error:
        net.detect(**{"image": photo} | keywords)
    assert str(error.value) == message


@pytest.mark.parametrize("thresh", [0.25, 1])
def test_arrays_and_supervision_hold_what_the_list_holds(net, photo, thresh):
    found = net.detect(photo, thresh)
    theirs = found.to_supervision()
    assert found.boxes.shape == (len(found), 4)
    for boxes in (found.boxes, theirs.xyxy):
        np.testing.assert_allclose(boxes.ravel(), [value for one in found for value in one.box], rtol=1e-6)
    assert found.scores.tolist() == theirs.confidence.tolist() == [one.score for one in found]
    assert found.class_ids.tolist() == theirs.class_id.tolist() == [one.class_id for one in found]
    assert list(theirs["class_name"]) == [one.name for one in found]


def test_a_part_or_a_copy_of_the_results_has_their_arrays_and_their_image(net, pixels):
    found = net.detect(pixels)
    dogs = net.detect(pixels, classes="dog")
    assert found[found.class_ids == 1].draw() == dogs.draw() != found.draw()
    np.testing.assert_array_equal(found[1:3].boxes, found.boxes[1:3])
    assert found[np.array([2, 0])] == [found[2], found[np.array(0)]]
    assert found[:0].best_score == found.best_score
    assert copy.deepcopy(found).draw() == found.draw()


def test_a_notebook_shows_the_drawing_also_from_another_folder(net, pixels, photo):
    found = net.detect(photo)
    os.chdir(put("elsewhere/file", "").parent)
    shown = Image.open(io.BytesIO(found._repr_png_()))
    np.testing.assert_array_equal(shown, found.draw(pixels))
    assert (np.asarray(shown) != pixels).any()


def test_kept_results_do_not_keep_every_image(net, pixels, monkeypatch):
    monkeypatch.setattr(image_refs, "KEPT_BYTES", 2 * image_refs.LEAST_BYTES)
    own = net.detect(pixels)
    alive = []
    results = []
    for _ in range(10):
        frame = pixels.copy()
        alive.append(weakref.ref(frame))
        results.append(net.detect(frame))
    assert [ref() is not None for ref in alive] == [False] * 7 + [True] * 3
    assert own.draw() == results[-3].draw() == results[0].draw(pixels)
    assert results[0]._repr_png_() is None
    with pytest.raises(darkpy.DarkpyError, match=r"draw\(image\)"):
        results[0].draw()


def test_a_pickled_result_leaves_its_pixels_behind_but_not_its_path(net, pixels, photo):
    assert len(pickle.dumps(net.detect(pixels, thresh=1))) < 1000
    assert pickle.loads(pickle.dumps(net.detect(photo))).draw() == net.detect(photo).draw()


@pytest.mark.parametrize("size", [(64, 48), "64x48"])
def test_another_size_gives_what_an_edited_cfg_gives(cli, model, photo, size):
    edited = write_cfg(SMALL_V4.replace("width=32 height=32", "width=64 height=48"), "edited.cfg")
    net = darkpy.load(*model, size=size)
    assert net.detect(photo) == darkpy.load(edited, model[1]).detect(photo) != darkpy.load(*model).detect(photo)
    assert pickle.loads(pickle.dumps(net)).detect(photo) == net.detect(photo)
    assert cli("test", *model, photo, "--size", "64x48").out == cli("test", edited, model[1], photo).out


@pytest.mark.parametrize(
    "cfg, size, message",
    [
        ("cfg/yolov1.cfg", 320, "ties the network to its input size of 448x448"),
        ("cfg/yolov3-tiny.cfg", 300, "300x300 does not suit this network"),
        ("cfg/yolov3-tiny.cfg", "0x32", "a size is a side"),
        ("cfg/yolov3-tiny.cfg", 320_000, "is the limit"),
    ],
)
def test_a_size_that_cannot_be_is_refused_in_a_line(cfg, size, message):
    with pytest.raises(darkpy.DarkpyError, match=message) as error:
        darkpy.load(cfg, size=size)
    assert "\n" not in str(error.value)


def test_the_command_takes_classes_by_name_or_id(cli, model, photo):
    by_name = cli("test", *model, photo, "--json", "--classes", "dog").out
    assert {found["name"] for found in json.loads(by_name)["detections"]} == {"dog"}
    assert cli("test", *model, photo, "--json", "--classes", "1, dog").out == by_name
    both = cli("test", *model, photo, "--classes", "cat", "--classes", "dog").out
    assert both == cli("test", *model, photo).out
    assert "Did you mean cat?" in cli("test", *model, photo, "--classes", "cats", status=2).err


def test_a_model_given_the_wrong_way_is_told_the_right_one(cli, model, photo):
    assert "write $(darkpy fetch yolo-fastest)" in cli("test", "yolo-fastest", photo, status=2).err
    assert "Give the cfg first" in cli("test", *model[::-1], photo, status=2).err
    with pytest.raises(darkpy.DarkpyError, match=re.escape('*darkpy.fetch("resnet18")')):
        darkpy.load("resnet18")
    with pytest.raises(darkpy.DarkpyError, match="Unpack the pair"):
        darkpy.load(model)


def test_saved_labels_make_a_dataset_with_their_images(cli, model, net, pixels):
    for name in ("monday/1", "tuesday/1"):
        put(f"new/images/{name}.png", Image.fromarray(pixels))
    cli("test", *model, "new/images", "--save-labels", "--json")
    os.rename("predictions/labels", "new/labels")
    dataset = open_source("new").read("all").require_sound()
    assert dataset.names == ["cat", "dog"]
    best = net.detect(pixels)[0]
    for sample in dataset.samples:
        np.testing.assert_allclose(sample.corners[0] * (80, 60, 80, 60), best.box, atol=0.02)
        assert sample.classes[0] == best.class_id
    assert len(dataset.samples) == 2


def test_saving_labels_replaces_none_unless_told_to(cli, model, photo):
    by_hand = "0 .5 .5 .1 .1\n"
    beside = put("a.txt", by_hand)
    cli("test", *model, photo, "--save-labels")
    corrected = put("predictions/labels/a.txt", by_hand)
    assert "are kept" in cli("test", *model, photo, "--save-labels").err
    assert corrected.read_text() == by_hand
    cli("test", *model, photo, "--save-labels", "--overwrite")
    assert corrected.read_text() != by_hand == beside.read_text()

    put("predictions/labels/classes.txt", "dog\ncat\n")
    assert "lists other classes" in cli("test", *model, photo, "--save-labels", status=2).err
    twin = put("a.jpg", photo.read_bytes())
    assert "both a.png and a.jpg" in cli("test", *model, photo, twin, "--save-labels", status=2).err


@pytest.mark.parametrize("class_list", ["pets/classes.txt", "pets/labels/classes.txt"])
@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_saving_labels_does_not_rename_the_classes_of_those_that_stay(cli, model, photo, class_list, options):
    put("pets/images/b.png", photo.read_bytes())
    put("pets/labels/b.txt", "0 .5 .5 .1 .1\n")
    put(class_list, "hamster\nrabbit\n")
    assert (
        "Choose another --out" in cli("test", *model, photo, "--save-labels", "--out", "pets", *options, status=2).err
    )
    assert darkpy.check("pets").classes == ["hamster", "rabbit"]


def test_check_returns_what_the_command_prints_and_raises_no_problem(cli):
    voc_folder("set", {"train": 4, "val": 2})
    cfg = write_cfg(TINY_YOLO)
    report = darkpy.check("set", cfg)
    assert report.splits["valid"]["images"] == 2
    record = json.loads(cli("check", "--data", "set", cfg, "--json").out)
    assert record == {key: getattr(report, key) for key in ("classes", "splits", "problems", "notices")}
    assert f"{report}\n" == cli("check", "--data", "set", cfg).out
    assert darkpy.check("nowhere").problems == ["nowhere: there is no such file or folder"]


def test_export_writes_what_the_command_writes_and_spares_the_networks_files(cli, model, net):
    cli("export", *model)
    assert net.export("mine.onnx").read_bytes() == Path("net.onnx").read_bytes()
    for path in model:
        with pytest.raises(darkpy.DarkpyError, match=re.escape(f"{path}: is one of")):
            net.export(path)
