"""The public API is typed, so that a user's editor and type checker can help."""

import inspect
import subprocess
import sys
import typing
from functools import cached_property
from pathlib import Path

import pytest
import supervision

import darkpy
from darkpy.debug.stepper import Stepper
from darkpy.debug.trace import LayerTrace

SCRIPT = """
from collections.abc import Mapping
from pathlib import Path
from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import darkpy

Floats = NDArray[np.float32]


@darkpy.register("double")
class Double(darkpy.CustomLayer):
    def compute(self, x: Floats, params: Mapping[str, Floats]) -> Floats:
        return x + x


def use(x: Floats, photos: list[Path]) -> None:
    net = darkpy.load("a.cfg", darkpy.train("a.cfg", data="pets"))
    assert_type(net.forward(x)[0], Floats)
    assert_type(net.detect("dog.jpg")[0], darkpy.Detection)
    assert_type(net.detect(photos)[0][0], darkpy.Detection)
    assert_type(net.detect(["dog.jpg", photos[0]])[0][0], darkpy.Detection)
    assert_type(net.classify(photos[0])[0], darkpy.Prediction)
    assert_type(net.trace("dog.jpg", truth=[("dog", 0.5, 0.5, 0.2, 0.2)]).loss, float | None)
    assert_type(net.stepper(x, truth=[3, 1]).finish(), darkpy.Trace)
    assert_type(net.detect(b"", classes=["dog"]).boxes, Floats)
    assert_type(next(net.detect_video(0)).time, float)
    assert_type(darkpy.check("pets").problems, list[str])
    net.detect(3)  # type: ignore[call-overload]
    darkpy.lode("a.cfg")  # type: ignore[attr-defined]
"""


def public_functions():
    for thing in [*(getattr(darkpy, name) for name in darkpy.__all__), Stepper, LayerTrace]:
        if not inspect.isclass(thing):
            yield thing
            continue
        for name, member in inspect.getmembers(thing):
            function = member.func if isinstance(member, cached_property) else getattr(member, "fget", member)
            is_ours = inspect.isfunction(function) and function.__module__.startswith("darkpy")
            if is_ours and (name == "__init__" or not name.startswith("_")):
                yield function


def holds_any(hint):
    """NumPy's own aliases have Any inside, for an array's shape."""
    if getattr(typing.get_origin(hint), "__module__", "").startswith("numpy"):
        return False
    parts = hint if isinstance(hint, list) else typing.get_args(hint)
    return hint is typing.Any or any(map(holds_any, parts))


def test_no_public_signature_has_any():
    functions = list(public_functions())
    assert len(functions) > 40
    untyped = [
        f"{function.__qualname__}: {name}"
        for function in functions
        for name, hint in typing.get_type_hints(function, localns={"supervision": supervision}).items()
        if holds_any(hint)
    ]
    assert untyped == []


def test_a_users_script_passes_strict_mypy(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", tmp_path / "script.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
