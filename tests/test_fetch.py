"""`darkpy fetch` against a local server. No test here contacts the published addresses."""

import hashlib
import os
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from helpers import SMALL_YOLO, seeded_weights, write_cfg

import darkpy
from darkpy.formats.files import packaged
from darkpy.graph.architecture import Architecture
from darkpy.pretrained.registry import MODELS, DarknetModel, Download


class Replies(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(404)

    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path not in self.server.files:
            return self.send_error(404)
        body = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", self.server.promised.get(self.path, len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/darkpy/models"


@pytest.fixture
def server(cache, monkeypatch):
    """It serves the model "small"."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    cfg = write_cfg(SMALL_YOLO)
    with HTTPServer(("127.0.0.1", 0), Replies) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {
            "/small.cfg": cfg.read_bytes(),
            "/small.weights": seeded_weights(cfg).read_bytes(),
            "/labels.list": b"cat\ndog\n",
        }
        server.promised = {}
        server.requests = []
        cfg, weights, names = (
            Download(server.url + path, len(body), hashlib.sha256(body).hexdigest())
            for path, body in server.files.items()
        )
        monkeypatch.setitem(MODELS, "small", DarknetModel("detector", server.url, cfg, weights, names))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_and_loads_with_its_names(server, cache, cli):
    printed = cli("fetch", "small")
    assert printed.out.split() == [str(cache / "small.cfg"), str(cache / "small.weights")]
    assert "100%" in printed.err
    cfg, weights = darkpy.fetch("small")
    assert sorted(server.requests) == sorted(server.files)
    assert weights.read_bytes() == server.files["/small.weights"]
    assert darkpy.load(cfg, weights, device="cpu").names == ["cat", "dog"]


@pytest.mark.parametrize(
    "fault, words",
    [
        ("cut", "more expected"),
        ("short", "the reply has 100 bytes, not"),
        ("wrong", "the reply has the wrong SHA-256"),
        ("page", "the reply is a web page"),
        ("absent", "404"),
    ],
)
def test_a_bad_reply_leaves_no_file_and_says_where_to_put_one(server, cache, cli, fault, words):
    good = server.files.pop("/small.weights")
    replies = {"cut": good[:100], "short": good[:100], "wrong": good[::-1], "page": b"<!DOCTYPE html><p>Sign in"}
    if fault in replies:
        server.files["/small.weights"] = replies[fault]
    if fault == "cut":
        server.promised["/small.weights"] = len(good)
    if fault == "short":  # as for the files whose checksum is not known
        MODELS["small"] = replace(MODELS["small"], weights=replace(MODELS["small"].weights, sha256=None))

    error = cli("fetch", "small", status=2).err.splitlines()[-1]
    assert error.startswith(f"error: cannot download {server.url}/small.weights: ")
    assert words in error
    assert os.listdir(cache) == ["small.cfg"]

    Path(error.split("save it as ")[1]).write_bytes(good)
    assert darkpy.fetch("small")[1].read_bytes() == good


def test_a_damaged_file_in_the_cache_is_reported_and_left(server):
    _, weights = darkpy.fetch("small")
    weights.write_bytes(b"12345")
    with pytest.raises(darkpy.DarkpyError, match=r"small\.weights: has 5 bytes, not .* Delete it"):
        darkpy.fetch("small")
    assert weights.read_bytes() == b"12345"


def test_a_failure_of_the_hub_says_where_to_put_the_file(server, cache, tmp_path):
    """In a process of its own, since the Hub's client reads its address on import."""
    local = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "darkpy", "fetch", "resnet18"]
    done = subprocess.run(command, env=os.environ | local, capture_output=True, text=True)
    assert done.returncode == 2
    [error] = done.stderr.splitlines()
    by_hand = Path(error.split("save it as ")[1])
    assert by_hand.parent == cache

    by_hand.write_bytes(b"12345")
    with pytest.raises(darkpy.DarkpyError, match="has 5 bytes, not 46,807,446"):
        darkpy.fetch("resnet18")


def test_the_list_and_a_mistyped_name(cache, cli):
    rows = cli("fetch").out.splitlines()[1:]
    assert [row.split()[0] for row in rows] == list(MODELS)
    assert all(model.licence in row and model.source in row for row, model in zip(rows, MODELS.values(), strict=True))
    assert (
        cli("fetch", "resnet-18", status=2).err == "error: there is no model named resnet-18. Did you mean resnet18?\n"
    )
    assert not cache.exists()


@pytest.mark.parametrize("command, rest", [("test", ["dog.jpg"]), ("train", ["--max-batches", 1]), ("train", [])])
def test_a_missing_published_file_says_how_to_fetch_it(cache, cli, command, rest):
    Path("dog.jpg").touch()
    printed = cli(command, "cfg/yolov1.cfg", "yolov1.weights", *rest, status=2)
    assert "`darkpy fetch yolov1` downloads it (789 MB)" in printed.err
    assert not cache.exists()


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if isinstance(getattr(model, "cfg", 0), str)])
def test_a_published_size_fits_our_cfg(name):
    model = MODELS[name]
    layers = Architecture(packaged("cfg") / model.cfg).layers[: 24 if name == "extraction" else None]
    assert model.size - 4 * sum(layer.params.size for layer in layers) in (16, 20)


def test_yolo_fastest_put_there_by_hand_is_accepted(data, cache):
    cache.mkdir(parents=True)
    files = [cache / "yolo-fastest-1.1.cfg", cache / "yolo-fastest-1.1.weights"]
    for file in files:
        file.write_bytes((data / "yolo-fastest-1.1" / file.name).read_bytes())
    assert list(darkpy.fetch("yolo-fastest")) == files
