"""Where fresh layers start. Darknet's choices cost accuracy, and no file depends on them."""

import numpy as np

from darkpy.data.dataset import Dataset
from darkpy.layers import Connected, Detection
from darkpy.layers.base import Layer
from darkpy.network import Network


def start_from_data(fresh: list[Layer], network: Network, dataset: Dataset) -> None:
    """A fresh YOLOv1 head first predicts the average object, with no confidence, instead of zeros.

    Each cell has its own outputs and learns a box only from objects centred in it, so cells near the border would
    otherwise stay at zero for thousands of steps.
    """
    head = network.architecture.head
    if not (isinstance(head, Detection) and fresh and isinstance(fresh[-1], Connected)):
        return
    corners = np.concatenate([sample.corners for sample in dataset.samples]).clip(0, 1)
    classes = np.concatenate([sample.classes for sample in dataset.samples])
    if not len(classes) or fresh[-1].activation.name != "linear":
        return
    cells, num = head.grid.side**2, head.grid.num
    size = ((corners[:, 2:] - corners[:, :2]) ** (0.5 if head.grid.sqrt else 1)).mean(axis=0)
    shares = np.bincount(classes, minlength=head.classes) / len(classes)
    boxes = np.tile([0.5, 0.5, *size], cells * num)
    fresh[-1].params["biases"] = np.concatenate([np.tile(shares, cells), np.zeros(cells * num), boxes])
