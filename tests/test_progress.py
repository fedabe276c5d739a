"""The Python API's progress, in a real Jupyter kernel, in IPython and in a script."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from helpers import write_cfg
from nbclient import NotebookClient
from PIL import Image

CFG = """
[net] batch=2 width=8 height=8 channels=3 max_batches=3
[conv] filters=6 activation=linear [yolo] classes=1 num=1 anchors=4,4
"""
TRAIN = 'import darkpy; weights = darkpy.train("net.cfg", data="set", device="cpu")'
VALID = 'scores = darkpy.load("net.cfg", weights, device="cpu").valid("set")'
TRAINED = r"3/3 loss [\d.]+  valid [\d.]+  rate 0.001  [\d.]+ images/s"
SCORED = "4/4 images"


@pytest.fixture(autouse=True)
def dataset(rng, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    write_cfg(CFG)
    for split in ("train", "valid"):
        folder = Path("set", split)
        folder.mkdir(parents=True)
        for number in range(4):
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(folder / f"{number}.png")
            (folder / f"{number}.txt").write_text("0 .5 .5 .4 .4\n")


def test_a_notebook_shows_it_in_each_cell(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")  # the kernel is `python`
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in (TRAIN, VALID)])
    NotebookClient(notebook, startup_timeout=300).execute()
    trained, scored = ("".join(output.text for output in cell.outputs) for cell in notebook.cells)
    assert "0/3" in trained and re.search(TRAINED, trained)
    assert SCORED in scored


def test_ipython_shows_it():
    command = [sys.executable, "-m", "IPython", "-c", f"{TRAIN}; {VALID}"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert re.search(TRAINED, shown) and SCORED in shown


def test_a_script_stays_silent(capsys):
    exec(f"{TRAIN}; {VALID}", {})
    assert capsys.readouterr() == ("", "")
