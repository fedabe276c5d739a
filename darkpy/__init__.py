"""darkpy runs, trains and debugs YOLO from Darknet's files.

>>> net = darkpy.load("cfg/yolov1.cfg", "yolov1.weights")
>>> net.detect("dog.jpg")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from darkpy.errors import DarkpyError

if TYPE_CHECKING:
    from darkpy.network import Network, load
    from darkpy.results import Detection, Prediction
    from darkpy.training.loop import train

__version__ = "0.1.0"
__all__ = ["DarkpyError", "Detection", "Network", "Prediction", "load", "train"]

_HOMES = {
    "Network": "network",
    "load": "network",
    "Detection": "results",
    "Prediction": "results",
    "train": "training.loop",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `darkpy --help` does not wait for NumPy.
    if name not in _HOMES:
        raise AttributeError(f"module 'darkpy' has no attribute {name!r}")
    return getattr(import_module(f"darkpy.{_HOMES[name]}"), name)
