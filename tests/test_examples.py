"""The examples of the README and the manual, run as they are written.

Those of the debugger and the Trainer run with their own tests.
"""

import re
import shlex
import shutil
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from conftest import missing
from datasets import put, voc_folder
from PIL import Image

import darkpy
from darkpy.formats.video import Frame, write_video

ROOT = Path(__file__).parents[1]
DOG = np.array([122, 222, 365, 517])  # in dog.jpg, which is 768 x 576


def examples(page, language, heading=""):
    """All of a page's, or those from a heading to the next."""
    text = (ROOT / page).read_text()
    if heading:
        text = re.split(r"(?m)^##+ ", text.split(f"# {heading}\n")[1])[0]
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)
    assert found
    return found


def run_python(blocks, **names):
    for block in blocks:
        exec(block, names)
    return names


@pytest.fixture
def shell(cli):
    """Runs blocks of darkpy commands, with $(...), and gives what each line printed."""

    def run_line(line):
        line = re.sub(r"\$\((.*?)\)", lambda inner: run_line(inner[1]), line)
        program, *arguments = shlex.split(line, comments=True)
        assert program == "darkpy"
        return cli(*arguments).out

    return lambda blocks: [run_line(line) for block in blocks for line in block.splitlines()]


@pytest.fixture(autouse=True)
def users_files(data, tmp_path, monkeypatch):
    """Those that the examples name. The model is in the cache, and nothing may be downloaded."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("pooch.HTTPDownloader", lambda **_: pytest.fail("an example tried to download"))
    shutil.copytree(data / "yolo-fastest-1.1", "cache/darkpy/models")

    photo = Image.open(shutil.copy(data / "tiny-darknet/dog.jpg", "dog.jpg"))
    put("photos/images/dog.jpg", Path("dog.jpg").read_bytes())
    put("photos/labels/dog.txt", "16 0.317 0.641 0.316 0.512\n")
    shutil.copy(data / "yolo-fastest-1.1/coco.names", "photos/classes.txt")

    large = Image.new("RGB", (2080, 1600), "grey")
    large.paste(photo, (960, 960))
    large.save("large.jpg")
    with write_video(Path("clip.mp4"), Fraction(25)) as add:
        for i in range(6):
            add(Frame(np.roll(np.asarray(photo.reduce(2)), 2 * i, axis=1), i / 25))


@pytest.fixture
def net():
    return darkpy.load(*darkpy.fetch("yolo-fastest"))


def is_near(box, want):
    return abs(box - want).max() < 50


def test_detection_and_results():
    names = run_python([examples("docs/api.md", "python")[0], *examples("docs/api.md", "python", "Results")])
    assert {found.name for found in names["found"]} == {"dog", "bicycle"}
    assert Image.open("found.jpg").size == (768, 576)


def test_video(net):
    frame = run_python(examples("docs/api.md", "python", "Video"), net=net)["frame"]
    assert (frame.number, frame[0].name) == (5, "dog")


def test_tiles_find_the_dog_in_the_large_photos_pixels(net):
    merged = run_python(examples("docs/api.md", "python", "Tiles and tracking")[:1], net=net)["merged"]
    assert any(is_near(box, DOG + 960) for box in merged[merged["class_name"] == "dog"].xyxy)


def test_the_tracked_dog_keeps_its_id(net):
    if not find_spec("trackers"):
        missing("the trackers package: pip install --no-deps trackers")
    seen = []
    blocks = examples("docs/api.md", "python", "Tiles and tracking")[1:]
    run_python(blocks, net=net, print=lambda _, ids, boxes: seen.append(zip(ids, boxes, strict=True)))
    dogs = [next(number for number, box in frame if is_near(2 * box, DOG)) for frame in seen]
    assert dogs[2:] == [dogs[2]] * 4
    assert dogs[2] >= 0


def test_checking_and_scoring(net):
    cfg, _ = darkpy.fetch("yolo-fastest")
    names = run_python(examples("docs/api.md", "python", "Checking data and scoring"), darkpy=darkpy, net=net, cfg=cfg)
    assert names["scores"].f1 == 1
    assert [found.name for found in names["found"]].count("dog") == 1


def test_the_commands(shell):
    shell(examples("docs/usage.md", "sh", "`darkpy test`"))
    assert {line.split()[0] for line in Path("predictions/labels/dog.txt").read_text().splitlines()} == {"1", "16"}
    [printed] = shell(examples("docs/usage.md", "sh", "Choosing a threshold"))
    assert "mAP 1.0000" in printed
    assert Path("scores_worst.png").exists()


def test_a_published_model(shell):
    assert "dog: " in shell(examples("docs/models.md", "sh"))[0]
    assert run_python(examples("docs/models.md", "python"), darkpy=darkpy)["net"].is_detector


def test_the_readme_draws_boxes_on_a_photo(shell):
    shutil.copy("dog.jpg", "photo.jpg")
    assert "dog: " in shell(examples("README.md", "sh", "Boxes on your photo"))[0]
    run_python(examples("README.md", "python"))
    np.testing.assert_array_equal(Image.open("boxes.jpg").size, Image.open("predictions/photo_detections.jpg").size)


def test_the_readme_goes_from_a_folder_to_a_score(shell):
    """Only made quick: the smallest start, a small input and the shortest run."""
    voc_folder("pets", {"train": 40})
    [block] = examples("README.md", "sh", "A detector for your data")
    new, _, scored = shell([block.replace("--minutes 5", "--minutes 0.01 --from yolo-fastest --size 64")])
    assert new == f"{block.splitlines()[1]}\n".replace("pets/", "pets")
    assert re.search(r"mAP [01]\.\d+", scored)
