import os
from pathlib import Path

import numpy as np
import pytest
from helpers import CFG, HEADERS, SMALL_YOLO, network_on, seeded_weights, write_cfg

import darkpy
from darkpy import DarkpyError
from darkpy.formats.files import replacing
from darkpy.graph.architecture import Architecture
from darkpy.runtime.weights_file import PUBLISHED, WeightsFile, cut_weights


@pytest.fixture
def cfg():
    return write_cfg(SMALL_YOLO)


@pytest.mark.parametrize("era", HEADERS)
def test_load_then_save_gives_the_same_bytes(device, cfg, era):
    weights = seeded_weights(cfg, era)
    network_on(device, cfg, weights).save("again.weights")
    assert Path("again.weights").read_bytes() == weights.read_bytes()


def test_arrays_lie_in_darknets_order():
    cfg = write_cfg(
        "[net] width=2 height=1 channels=3 [conv] filters=2 batch_normalize=1 [conn] output=3 batch_normalize=1"
    )
    for era, matrix in [("0.1", np.arange(17, 29).reshape(3, 4)), ("2015", np.arange(17, 29).reshape(4, 3).T)]:
        Path("counting.weights").write_bytes(HEADERS[era] + np.arange(38, dtype="<f4").tobytes())
        conv, connected = (layer.params for layer in darkpy.load(cfg, "counting.weights").layers)
        assert [
            conv[name].ravel()[0] for name in ("biases", "scales", "rolling_mean", "rolling_variance", "weights")
        ] == [0, 2, 4, 6, 8]
        np.testing.assert_array_equal(connected["weights"], matrix)
        assert connected["scales"][0] == 29


@pytest.mark.parametrize(
    "era, divisor, gain",
    [("2015", None, 999), ("0.1", None, 999), ("0.2", None, 301.5), ("0.2", "old", 999), ("0.1", "new", 301.5)],
)
def test_the_divisor_follows_the_era(era, divisor, gain):
    cfg = write_cfg("[net] inputs=1 [conv] batch_normalize=1 activation=linear")
    Path("faint.weights").write_bytes(HEADERS[era] + np.float32([0, 1, 0, 1e-6, 1]).tobytes())
    net = darkpy.load(cfg, "faint.weights", bn_divisor=divisor)
    assert net.forward(np.ones((1, 1, 1, 1), np.float32))[0].item() == pytest.approx(gain, abs=0.05)


@pytest.mark.parametrize("era", HEADERS)
def test_partial_keeps_the_era_and_forgets_seen(cfg, era):
    whole = seeded_weights(cfg, era).read_bytes()
    cut_weights(cfg, "net.weights", "cut.weights", 3)
    start = len(HEADERS[era])
    assert (
        Path("cut.weights").read_bytes() == whole[:12] + bytes(start - 12) + whole[start : start + 4 * (16 * 27 + 64)]
    )
    assert WeightsFile("cut.weights", Architecture(cfg), partial=True).layer_count == 3
    with pytest.raises(DarkpyError, match="partial file, with layers 0 to 2 only"):
        darkpy.load(cfg, "cut.weights")
    with pytest.raises(DarkpyError, match="holds 3"):
        cut_weights(cfg, "cut.weights", "more.weights", 4)
    with pytest.raises(DarkpyError, match="that is the input"):
        cut_weights(cfg, "net.weights", "./net.weights", 3)


def test_partial_refuses_nan_in_the_layers_that_it_keeps(cfg):
    net = darkpy.load(cfg, seeded_weights(cfg))
    net.layers[3].params["biases"] = net.layers[3].params["biases"] * np.nan
    net.save("nan.weights")
    cut_weights(cfg, "nan.weights", "sound.weights", 3)
    with pytest.raises(darkpy.NotFinite, match="biases of layer 3"):
        cut_weights(cfg, "nan.weights", "cut.weights", 4)
    assert Path("sound.weights").exists() and not Path("cut.weights").exists()


def test_every_other_length_is_refused(cfg, rng):
    whole = seeded_weights(cfg).read_bytes()
    for length in [0, 11, 19, 20, len(whole) - 1, len(whole) + 4, *rng.integers(len(whole), size=30)]:
        Path("bad.weights").write_bytes((whole + bytes(4))[:length])
        with pytest.raises(DarkpyError, match=rf"bad.weights: has (only )?{length:,} bytes"):
            darkpy.load(cfg, "bad.weights")
    Path("bad.weights").write_bytes(whole[:-8])
    with pytest.raises(DarkpyError, match=rf"needs {len(whole):,}. They run out in layer 7, \[connected\] at net.cfg:"):
        darkpy.load(cfg, "bad.weights")


def test_a_web_page_is_recognised(cfg):
    Path("page.weights").write_text("<!DOCTYPE html><title>404</title>")
    with pytest.raises(DarkpyError, match="33 bytes are a web page"):
        darkpy.load(cfg, "page.weights")


def test_a_published_size_names_its_cfg():
    Path("yolov1.weights").write_bytes(HEADERS["0.1"])
    os.truncate("yolov1.weights", 777_018_888)
    with pytest.raises(DarkpyError, match=r"fits cfg/yolov1-2box\.cfg"):
        darkpy.load(CFG / "yolov1.cfg", "yolov1.weights")
    for payload, description in PUBLISHED.items():
        sizes = np.cumsum([4 * layer.params.size for layer in Architecture(description.split()[-1]).layers])
        assert payload == sizes[-1] if "fits" in description else payload in sizes


def test_a_failed_write_leaves_the_earlier_file():
    Path("kept").write_text("earlier")
    with pytest.raises(DarkpyError, match="kept: cannot write: No space"), replacing("kept") as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert os.listdir() == ["kept"] and Path("kept").read_text() == "earlier"


def test_the_published_weights_find_the_dog(device_name):
    """Point DARKPY_V1_WEIGHTS at a folder with any of the published files, and Darknet's dog.jpg."""
    if "DARKPY_V1_WEIGHTS" not in os.environ:
        pytest.skip("needs the published YOLOv1 weights in DARKPY_V1_WEIGHTS")
    folder = Path(os.environ["DARKPY_V1_WEIGHTS"])
    known = [
        (path, PUBLISHED.get(path.stat().st_size - header, ""))
        for path in folder.glob("*.weights")
        for header in (16, 20)
    ]
    detectors = [(path, description.split()[-1]) for path, description in known if "fits" in description]
    assert detectors, f"no file in {folder} has the size of a published detector"
    for path, cfg in detectors:
        found = darkpy.load(cfg, path, device=device_name).detect(folder / "dog.jpg", thresh=0.1)
        for name, x, y in [("dog", 220, 380), ("car", 580, 125)]:
            assert any(d.name == name and d.box[0] < x < d.box[2] and d.box[1] < y < d.box[3] for d in found), (
                path,
                found,
            )
