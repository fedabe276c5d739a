"""darkpy runs, trains and debugs YOLO from Darknet's files.

>>> net = darkpy.load("cfg/yolov1.cfg", "yolov1.weights")
>>> net.detect("dog.jpg")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from darkpy.errors import DarkpyError, NotFinite

if TYPE_CHECKING:
    from darkpy.api.check import CheckReport as CheckReport
    from darkpy.api.check import check as check
    from darkpy.api.fetch import fetch as fetch
    from darkpy.api.model import Model as Model
    from darkpy.api.model import load as load
    from darkpy.api.new import new as new
    from darkpy.api.trainer import Trainer as Trainer
    from darkpy.api.training import train as train
    from darkpy.debug.compare import compare as compare
    from darkpy.debug.trace import Trace as Trace
    from darkpy.evaluation.score import Accuracy as Accuracy
    from darkpy.evaluation.score import Scores as Scores
    from darkpy.layers.custom import CustomLayer as CustomLayer
    from darkpy.layers.custom import register as register
    from darkpy.runtime.results import Detection as Detection
    from darkpy.runtime.results import Detections as Detections
    from darkpy.runtime.results import Prediction as Prediction
    from darkpy.runtime.video import FrameDetections as FrameDetections

__version__ = "0.1.0"

_HOMES = {
    "check": "api.check",
    "CheckReport": "api.check",
    "Detections": "runtime.results",
    "FrameDetections": "runtime.video",
    "Scores": "evaluation.score",
    "Accuracy": "evaluation.score",
    "compare": "debug.compare",
    "Trace": "debug.trace",
    "CustomLayer": "layers.custom",
    "register": "layers.custom",
    "fetch": "api.fetch",
    "new": "api.new",
    "Model": "api.model",
    "load": "api.model",
    "Detection": "runtime.results",
    "Prediction": "runtime.results",
    "Trainer": "api.trainer",
    "train": "api.training",
}
__all__ = [
    "Accuracy",
    "CheckReport",
    "CustomLayer",
    "DarkpyError",
    "Detection",
    "Detections",
    "FrameDetections",
    "Model",
    "NotFinite",
    "Prediction",
    "Scores",
    "Trace",
    "Trainer",
    "check",
    "compare",
    "fetch",
    "load",
    "new",
    "register",
    "train",
]


if not TYPE_CHECKING:  # or a type checker would accept any mistyped name

    def __getattr__(name: str) -> object:
        # Imported on first use, so that `darkpy --help` does not wait for NumPy.
        if name not in _HOMES:
            raise AttributeError(f"module 'darkpy' has no attribute {name!r}")
        return getattr(import_module(f"darkpy.{_HOMES[name]}"), name)
