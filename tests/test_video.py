import json
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from datasets import TINY_YOLO, put
from helpers import assert_close, seeded_weights, write_cfg

import darkpy
from darkpy.formats.video import Frame, read_video, write_video


def clip(path, times, height=45, width=61):
    """A bright square moves to the right. The sides are odd on purpose."""
    with write_video(Path(path), Fraction(25)) as add:
        for i, seconds in enumerate(times):
            pixels = np.zeros((height, width, 3), np.uint8)
            pixels[10:30, i % 40 : i % 40 + 20] = 255
            add(Frame(pixels, seconds))
    return path


@pytest.fixture
def model():
    return write_cfg(TINY_YOLO), seeded_weights("net.cfg")


def frames_of(path):
    with read_video(Path(path)) as video:
        return list(video.frames)


def test_each_frame_gets_its_line_its_boxes_and_its_time(cli, model):
    times = np.cumsum([0] + [0.04, 0.1] * 10)
    result = cli("test", *model, clip("a: b.mp4", times), "--out", "out", "--json")
    records = [json.loads(line) for line in result.out.splitlines()]
    assert result.out == Path("out/a: b_detections.jsonl").read_text() and "21 frames at" in result.err
    assert [record["frame"] for record in records] == list(range(21))
    drawn, source = frames_of("out/a: b_detections.mp4"), frames_of("a: b.mp4")
    assert_close([[record["time"] for record in records], [frame.seconds for frame in drawn]], [times, times], 1e-4)
    want = darkpy.load(*model).detect(source[13].pixels)
    assert_close([d["score"] for d in records[13]["detections"]], [d.score for d in want], 1e-4)
    assert abs(drawn[13].pixels.astype(int) - source[13].pixels).mean() > 5


def test_a_phones_rotation_is_undone():
    data = bytearray(Path(clip("a.mp4", [0, 0.04])).read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()  # a quarter turn clockwise
    upright, plain = frames_of(put("phone.mp4", bytes(data)))[0].pixels, frames_of("a.mp4")[0].pixels
    np.testing.assert_array_equal(upright, np.rot90(plain, -1))


def test_memory_is_flat(cli, model):
    peaks = []
    for count in (60, 60, 400):  # the first run imports
        video = clip(f"{count}.mp4", np.arange(count) / 25, 240, 320)
        tracemalloc.start()
        cli("test", *model, video, "--thresh", 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 30 * 240 * 320 * 3


def test_a_bad_video_is_named_and_leaves_nothing(cli, model):
    assert "bad.mp4: cannot read the video" in cli("test", *model, put("bad.mp4", "no video"), status=2).err
    assert not list(Path("predictions").iterdir())
