"""The pre-trained network that a new detector starts from."""

from dataclasses import replace
from itertools import takewhile

from darkpy.backends.cpu import CpuDevice
from darkpy.errors import DarkpyError
from darkpy.formats.files import PathLike
from darkpy.formats.names import assumed_names, fit_names, names_beside
from darkpy.graph.architecture import Architecture
from darkpy.layers import KINDS
from darkpy.layers.anchored import Yolo
from darkpy.layers.base import Head, Layer
from darkpy.layers.convolutional import Convolutional
from darkpy.runtime.network import Network
from darkpy.runtime.weights_file import WeightsFile
from darkpy.training.checks import channel_mismatch

# A backbone ends before the first of these, which pool the whole image or tie the network to one input size.
AFTER_BACKBONE = (Head, KINDS["avgpool"], KINDS["connected"], KINDS["local"])


class Start:
    def __init__(self, cfg: PathLike, weights: PathLike) -> None:
        self.architecture = Architecture(cfg)
        if problem := channel_mismatch(self.architecture):
            raise DarkpyError(problem)
        self.weights = weights
        file = WeightsFile(weights, self.architecture, partial=True)
        self.header = replace(file.header, seen=0)
        self.layers = Network(self.architecture, CpuDevice(threads=1), file).layers[: file.layer_count]
        self.backbone = self._backbone()

    def _backbone(self) -> list[Layer]:
        everything = self.architecture.layers
        layers = list(takewhile(lambda layer: not isinstance(layer, AFTER_BACKBONE), everything))
        if layers and len(layers) < len(everything) and _predicts(layers[-1]):
            layers.pop()
        layers = layers[: len(self.layers)]
        if not any(layer.params for layer in layers):
            raise DarkpyError(f"{self.architecture.path}: has no convolutional layers to put a head on")
        # A feature pyramid may lead back to finer features before the first head.
        coarsest = min(reversed(layers), key=lambda layer: layer.output_shape.width)
        return layers[: coarsest.index + 1]

    @property
    def yolo_heads(self) -> list[Yolo]:
        """Those that can be fitted to new classes: none, unless the weights hold the whole detector."""
        heads = [head for head in self.architecture.detectors if isinstance(head, Yolo)]
        is_whole = len(self.layers) == len(self.architecture.layers)
        return heads if is_whole and all(_predicts(self.layers[head.index - 1]) for head in heads) else []

    def class_names(self) -> list[str]:
        classes = self.architecture.classes
        beside = names_beside(self.weights)
        return fit_names(beside, classes) if beside.is_file() else assumed_names(classes)

    def stride(self, layer: Layer) -> int:
        """The input's pixels for each of the layer's."""
        return round(self.architecture.input_shape.width / layer.output_shape.width)

    def features(self, stride: int) -> Layer | None:
        """The backbone's last layer that computes a feature map of this stride."""
        found = [layer for layer in self.backbone if self.stride(layer) == stride and layer.section.kind != "route"]
        return found[-1] if found else None


def _predicts(layer: Layer) -> bool:
    """Whether it is the convolution that gives a head its scores, and so belongs to the old classes."""
    if not isinstance(layer, Convolutional) or layer.batch_normalize:
        return False
    return layer.conv.groups == 1 and layer.section.text("activation") in ("linear", "logistic")
