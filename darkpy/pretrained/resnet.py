"""A ResNet of timm or torchvision, as a Darknet cfg and weights."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from darkpy.formats.files import write_text
from darkpy.formats.weights import Header, write_weights

Tensors = Mapping[str, NDArray[np.float32]]

# PyTorch's networks take (x - MEAN) / DEVIATION, and Darknet's take x.
MEAN = np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1)
DEVIATION = np.array([0.229, 0.224, 0.225]).reshape(3, 1, 1)
EPSILON = 1e-5  # of batch norm, in PyTorch and in darkpy
FAINT_VARIANCE = 0.1
DEAD_VARIANCE = 1e-16  # such a channel varies by 3e-6 of its scale

NET = """[net]
batch=64
subdivisions=2
width=224
height=224
channels=3
momentum=0.9
decay=0.0001
max_crop=320

learning_rate=0.01
policy=poly
power=2
max_batches=10000
"""


class _Converter:
    """Writes each section together with its arrays, so that the cfg and the weights cannot disagree."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self.sections: list[str] = []
        self.arrays: list[NDArray[np.float32]] = []

    def section(self, kind: str, comment: str = "", **keys: object) -> None:
        lines = [f"# {comment}"] if comment else []
        lines += [f"[{kind}]", *(f"{key.rstrip('_')}={value}" for key, value in keys.items())]
        self.sections.append("\n".join(lines) + "\n")

    def convolution(self, name: str, batchnorm: str, stride: int, activation: str) -> None:
        weights = self._tensors[f"{name}.weight"].astype(np.float64)
        scales, biases, mean, variance = (
            self._tensors[f"{batchnorm}.{part}"].astype(np.float64)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        if not self.sections:
            # The constant goes into the rolling mean. A batch's own mean holds it too, so it cancels in training,
            # where in the bias it would be counted twice.
            weights /= DEVIATION
            mean += (weights * MEAN).sum(axis=(1, 2, 3))

        # Darknet's CPU divides by sqrt(v) + 1e-6, which is far from sqrt(v + EPSILON) in the channels that weight
        # decay has faded. Those get a variance of 1, and a scale that leaves their output as it was.
        faint = variance < FAINT_VARIANCE
        scales[faint] *= np.sqrt(variance * (1 + EPSILON) / (variance + EPSILON))[faint]
        growth = np.where(faint, variance**-0.5, 1)
        growth[variance < DEAD_VARIANCE] = 0
        weights *= growth.reshape(-1, 1, 1, 1)
        mean *= growth
        variance[faint] = 1

        filters, _, size, _ = weights.shape
        self.section(
            "convolutional",
            comment=name,
            batch_normalize=1,
            filters=filters,
            size=size,
            stride=stride,
            pad=1,
            activation=activation,
        )
        self.arrays += [array.astype(np.float32) for array in (biases, scales, mean, variance, weights)]

    def block(self, name: str, stride: int) -> None:
        """Two convolutions, or a bottleneck's three. The first 3x3 takes the stride."""
        is_bottleneck = f"{name}.conv3.weight" in self._tensors
        strides = [1, stride, 1] if is_bottleneck else [stride, 1]
        for number, own_stride in enumerate(strides, start=1):
            activation = "linear" if number == len(strides) else "relu"
            self.convolution(f"{name}.conv{number}", f"{name}.bn{number}", own_stride, activation)
        branch = len(self.sections) - 1
        addend = branch - len(strides)  # the block's input
        if f"{name}.downsample.0.weight" in self._tensors:
            self.section("route", layers=addend - len(self.sections))
            if stride > 1:
                # Darknet's 1x1 convolution skips im2col, and with it the stride (forward_convolutional_layer).
                self.section("maxpool", comment="every second row and column", size=1, stride=stride)
            self.convolution(f"{name}.downsample.0", f"{name}.downsample.1", stride=1, activation="linear")
            addend = branch
        self.section("shortcut", from_=addend - len(self.sections), activation="relu")

    def network(self) -> None:
        self.convolution("conv1", "bn1", stride=2, activation="relu")
        self.section("maxpool", size=3, stride=2)  # Darknet pads by size - 1 in all: PyTorch's 1 on each side
        for stage in range(1, 5):
            blocks = sum(name.startswith(f"layer{stage}.") and name.endswith("conv1.weight") for name in self._tensors)
            for number in range(blocks):
                self.block(f"layer{stage}.{number}", stride=2 if stage > 1 and number == 0 else 1)
        self.section("avgpool")
        biases = self._tensors["fc.bias"]
        self.section("convolutional", comment="fc", filters=len(biases), size=1, stride=1, activation="linear")
        self.arrays += [biases, self._tensors["fc.weight"]]
        self.section("softmax")


def convert_resnet(tensors: Tensors, credit: str, cfg: Path, weights: Path) -> None:
    """The answers are PyTorch's, but that the image is padded with black, and not with the mean colour."""
    converter = _Converter(tensors)
    converter.network()
    write_weights(weights, Header(), converter.arrays)
    heading = f"# {credit}\n# Converted by darkpy. The input's mean and deviation are folded into layer 0.\n"
    write_text(cfg, "\n".join([heading, NET, *converter.sections]))
