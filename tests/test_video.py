import json
import pickle
import signal
import threading
import tracemalloc
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
import pytest
from datasets import TINY_YOLO, put
from helpers import assert_close, seeded_weights, write_cfg

import darkpy
from darkpy.formats import video as video_format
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


def with_matrix(a, b, c, d):
    data = bytearray(Path("a.mp4").read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = (np.array([a, b, 0, c, d]) << 16).astype(">i4").tobytes()
    return put("phone.mp4", bytes(data))


@pytest.mark.parametrize(
    "matrix, shown",
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda x: x.transpose(1, 0, 2)),
        ((0, -1, -1, 0), lambda x: np.rot90(x, 2).transpose(1, 0, 2)),
    ],
)
def test_a_phones_turn_and_mirror_are_applied(matrix, shown):
    [stored, _] = frames_of(clip("a.mp4", [0, 0.04]))
    np.testing.assert_array_equal(frames_of(with_matrix(*matrix))[0].pixels, shown(stored.pixels))


def encoded(path, codec="h264", frames=50, aspect=Fraction(1), sound_seconds=0):
    """Noise, two seconds of it, with a key frame in every ten."""
    rng = np.random.default_rng(0)
    options = {"movflags": "faststart"} if path.endswith(".mp4") else {}
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"g": "10"})
        stream.codec_context.width = 64
        stream.codec_context.height = 48
        stream.codec_context.sample_aspect_ratio = aspect
        if sound_seconds:
            sound = container.add_stream("mp2", 32000)
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 32000 * sound_seconds), np.int16), layout="mono")
            silence.sample_rate = 32000
            container.mux(sound.encode(silence))
        for _ in range(frames):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8)))
            )
        container.mux(stream.encode(None))
    return Path(path)


def kept_frames(stem):
    count = len(frames_of(f"predictions/{stem}_detections.mp4"))
    assert len(Path(f"predictions/{stem}_detections.jsonl").read_text().splitlines()) == count
    assert not list(Path("predictions").glob(".*"))
    return count


def test_pixels_that_are_not_square_stay_so(cli, model):
    cli("test", *model, encoded("wide.mp4", frames=2, aspect=Fraction(4, 3)))
    with av.open("predictions/wide_detections.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


@pytest.mark.parametrize(
    "name, codec", [("a.mp4", "h264"), ("a.mkv", "h264"), ("a.avi", "mpeg4"), ("a.ts", "h264"), ("a.flv", "flv")]
)
def test_a_whole_video_whose_sound_lasts_longer_is_not_called_damaged(name, codec):
    with read_video(encoded(name, codec, sound_seconds=0 if codec == "flv" else 4)) as video:
        assert len(list(video.frames)) == 50
        assert video.damage == ""


@pytest.mark.parametrize("name, codec", [("a.mp4", "h264"), ("a.mkv", "h264"), ("a.avi", "mpeg4")])
def test_a_cut_video_keeps_its_frames_is_reported_and_lets_the_next_run(cli, model, name, codec):
    content = encoded(name, codec).read_bytes()
    put(name, content[: len(content) * 2 // 3])
    said = cli("test", *model, name, clip("next.mp4", [0, 0.04]), "--thresh", 1, status=2).err
    assert f"error: {name}: is cut short" in said
    assert 15 < kept_frames("a") < 45
    assert kept_frames("next") == 2


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_the_frames_after_a_damaged_packet_are_done(cli, model, name):
    content = encoded(name).read_bytes()
    with av.open(name) as container:
        packet = bytes(list(container.demux())[24])
    put(name, content.replace(packet, b"\xff" * len(packet)))
    assert "has damage in" in cli("test", *model, name, "--thresh", 1, status=2).err
    assert 40 <= kept_frames("a") < 50


def test_a_lost_stretch_of_an_mkv_is_reported(cli, model):
    content = bytearray(encoded("a.mkv").read_bytes())
    third = len(content) // 3
    content[third : third + 6000] = bytes(6000)
    assert "has damage in" in cli("test", *model, put("a.mkv", bytes(content)), "--thresh", 1, status=2).err
    assert 20 < kept_frames("a") < 50


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_keeps_the_frames_that_are_done(cli, model, monkeypatch, number):
    detect = darkpy.Model.detect

    def interrupted(*arguments, **keywords):
        signal.raise_signal(number)
        return detect(*arguments, **keywords)

    monkeypatch.setattr(darkpy.Model, "detect", interrupted)
    before = signal.signal(number, signal.default_int_handler)  # a job in the background ignores some
    try:
        cli("test", *model, encoded("a.mp4"), "--device", "cpu", "--thresh", 1, status=128 + number)
    finally:
        signal.signal(number, before)
    assert 0 < kept_frames("a") < 50


def test_detect_video_is_lazy_and_lets_go_when_the_loop_is_left(model, monkeypatch):
    net = darkpy.load(*model)
    net.inference_batch = 4
    source = frames_of(encoded("a.mp4"))
    frames = list(net.detect_video("a.mp4", 0.1, classes=1))
    assert [frame.number for frame in frames] == list(range(50))
    assert frames[13].time == pytest.approx(13 / 25)
    np.testing.assert_array_equal(frames[13].pixels, source[13].pixels)
    assert_close(frames[13].boxes, net.detect(source[13].pixels, 0.1, classes=1).boxes)
    assert pickle.loads(pickle.dumps(frames[13])).draw() == frames[13].draw()
    assert frames[13][:1].number == 13

    decoded = []
    monkeypatch.setattr(video_format, "Frame", lambda *fields: decoded.append(fields) or Frame(*fields))
    threads = threading.active_count()
    for _ in net.detect_video("a.mp4"):
        break
    assert 4 <= len(decoded) <= 9
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    "source, message",
    [
        ("none.mp4", "none.mp4: cannot read"),
        (987, "/dev/video987: cannot read"),
        (1.5, "not float"),
        ("rtps://a", "rtsp"),
    ],
)
def test_detect_video_refuses_a_bad_source_at_once(model, source, message):
    with pytest.raises(darkpy.DarkpyError, match=message):
        darkpy.load(*model).detect_video(source)


@pytest.mark.parametrize("name", ["a.ts", "a.mkv"])
def test_a_video_without_a_frame_count_gets_one_from_its_duration(cli, model, name):
    assert "1/50 frames" in cli("test", *model, encoded(name), "--json").err


@pytest.fixture
def server(monkeypatch):
    """Sends 200 frames of MPEG-TS as a camera does, with no length. /stall.ts then goes silent."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    content = encoded("served.ts", frames=200).read_bytes()
    over = threading.Event()

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            if "missing" in self.path:
                return self.send_error(404)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)
            if "stall" in self.path:
                over.wait(30)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{running.server_port}"
        over.set()
        running.shutdown()


def test_a_stream_is_played_and_its_secrets_are_never_shown(cli, model, server):
    result = cli("test", *model, f"http://me:secret@{server}/door.ts?key=secret", "--out", "predictions", "--json")
    assert kept_frames("door") == 200
    assert json.loads(result.out.splitlines()[0])["image"] == f"http://{server}/door.ts"
    assert "\n1 frames" in result.err
    refusal = cli("test", *model, f"http://me:secret@{server}/missing", status=2).err
    assert "missing: cannot read the video: Server returned 404" in refusal
    assert "secret" not in result.out + result.err + refusal


def test_a_stream_that_goes_silent_ends_with_its_frames(model, server, monkeypatch):
    monkeypatch.setattr(video_format, "STREAM_TIMEOUT", 1)
    frames = []
    with pytest.raises(darkpy.DarkpyError, match="sent nothing for 1 seconds"):
        for frame in darkpy.load(*model).detect_video(f"http://{server}/stall.ts"):
            frames.append(frame)
    assert len(frames) >= 199  # the last may wait for the start of the next
