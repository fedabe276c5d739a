"""A cfg as layers with known shapes and sources. Nothing is allocated yet."""

import copy

from darkpy.errors import DarkpyError, suggestion
from darkpy.formats.cfg import Section, find_cfg, read_cfg
from darkpy.formats.files import PathLike
from darkpy.formats.training_config import UNIMPLEMENTED_GRADIENTS, read_training_config
from darkpy.layers import KINDS, Cost, Detection, Detector
from darkpy.layers.base import Head, Layer, Shape, SizeMismatch

MAX_VALUES = 1 << 30  # in one array of weights, or one image's values in one layer
UNIMPLEMENTED_SECTIONS = {
    "rnn", "gru", "lstm", "crnn", "conv_lstm", "batchnorm", "normalization", "lrn", "activation", "logistic",
    "deconvolutional", "deconv", "l2norm", "iseg", "local_avgpool", "Gaussian_yolo",
}  # fmt: skip
RESIZES = ("stretch", "letterbox")


class Architecture:
    def __init__(self, cfg: PathLike, resize: str | None = None) -> None:
        """`resize` overrides the cfg's way of fitting an image to a detector's input."""
        if resize not in (None, *RESIZES):
            raise DarkpyError(f"unknown resize {resize}. {suggestion(str(resize), RESIZES)}")
        self.path = find_cfg(cfg)
        self.net, *self._sections = read_cfg(self.path)
        self.input_shape = _input_shape(self.net)
        self.config = read_training_config(self.net, self.input_shape.width)
        self.letterbox = resize == "letterbox" if resize else self.net.flag("letter_box")
        self.net.ignore("letter_box")
        try:
            self._adopt(_build(self._sections, self.input_shape))
        except SizeMismatch as error:
            raise DarkpyError(f"{error}{self._size_that_fits()}") from None
        self._check_heads()
        for section in (self.net, *self._sections):
            section.report_unread()

    def _adopt(self, layers: list[Layer]) -> None:
        self.layers = layers
        last = layers[-1]
        self.detectors = [layer for layer in layers if isinstance(layer, Detector)]
        # The layers whose losses training lowers: all detectors, or else the last layer if it has one.
        self.heads: list[Head] = [x for x in layers if isinstance(x, Detector) or (x is last and isinstance(x, Head))]
        self.head = self.heads[-1] if self.heads else None  # the last speaks for all on what they share
        self.outputs: list[Layer] = [*self.heads] or [last]
        self.classes = self.head.classes if self.head else last.output_shape.channels

    def require_loss(self, for_a_run: bool = False) -> None:
        """Refuses, all at once, the keys that would make gradients wrong, or `for_a_run` anything else in training."""
        if not self.heads:
            raise self.layers[-1].section.error("has no loss. End the cfg in a head, such as [softmax].")
        in_net = self.net.training_problems()
        if self.config.augmentation.mosaic and not self.detectors:
            in_net = self.net.training_problems(mosaic=0, mixup=0)
        problems = {("net", key): error for key, error in in_net.items() if for_a_run or key in UNIMPLEMENTED_GRADIENTS}
        for layer in self.layers:
            for key, error in layer.section.training_problems().items():
                problems.setdefault((layer.section.kind, key), error)  # once, however many layers have it
        if problems:
            raise DarkpyError("\n".join(map(str, problems.values())))

    @property
    def weights_version(self) -> int:
        """It changes whenever any layer's arrays do."""
        return sum(layer.params.version for layer in self.layers)

    @property
    def first_learner(self) -> int:
        """The index of the first layer that training changes. The backward pass ends there."""
        frozen = max((layer.index for layer in self.layers if layer.stops_backward), default=-1)
        return next((layer.index for layer in self.layers[frozen + 1 :] if layer.params), len(self.layers))

    def last_frozen(self, step: int) -> int:
        """The index of the last layer that a stopbackward above 1 still holds in this step, or -1."""
        return max((layer.index for layer in self.layers if step <= layer.frozen_steps), default=-1)

    def resized(self, width: int, height: int) -> "Architecture":
        """The same network at another input size, sharing this one's arrays."""
        other = copy.copy(self)
        other.input_shape = Shape(height, width, self.input_shape.channels)
        other._adopt(_build(self._sections, other.input_shape))
        for layer, original in zip(other.layers, self.layers, strict=True):
            if layer.params.shapes != original.params.shapes:
                raise layer.section.error("ties the network to one input size, so random= cannot change it")
            layer.params = original.params
        return other

    def with_cost(self) -> "Architecture":
        """The same layers and then a [cost], which gives a network without a head somewhere for gradients to enter."""
        last = self.layers[-1]
        other = copy.copy(self)
        cost = Cost(Section("cost", self.path, last.section.line), last.index + 1, last.output_shape)
        other._adopt([*self.layers, cost])
        return other

    def _size_that_fits(self) -> str:
        height, width, channels = self.input_shape
        for step in (32, 64, 128):
            shape = Shape(max(1, round(height / step)) * step, max(1, round(width / step)) * step, channels)
            try:
                _build(self._sections, shape)
            except DarkpyError:
                continue
            return (
                f"\nAn input of {width}x{height} does not suit this network. "
                + f"Set width={shape.width} and height={shape.height}."
            )
        return ""

    def _check_heads(self) -> None:
        for layer in self.layers:
            if isinstance(layer, Detection | Cost) and (layer is not self.layers[-1] or len(self.heads) > 1):
                raise layer.section.error("must be the last section, and the only head")
            for source in (self.layers[i] for i in layer.sources if i >= 0):
                if isinstance(source, Detector):
                    raise layer.section.error(f"reads the head at {source.section.where()}. Put a [route] first.")
        last = self.head
        for head in self.heads:
            if last and (type(head), head.classes, head.truth_size) != (type(last), last.classes, last.truth_size):
                where = last.section.where("classes")
                raise head.section.error(f"must agree on kind, classes and max with the head at {where}", "classes")


def _input_shape(net: Section) -> Shape:
    height, width, channels = (net.int(key, 0, low=0) for key in ("height", "width", "channels"))
    shape = Shape(height, width, channels)
    inputs = net.int("inputs", 0, low=0)
    net.ignore("time_steps")  # only recurrent layers read it
    if not shape.size and not inputs:
        raise net.error("needs width, height and channels, in lower case")
    if max(shape.size, inputs) > MAX_VALUES:
        raise net.error(f"has an input of more than {MAX_VALUES:,} values, which is the limit")
    return shape if shape.size else Shape(1, 1, inputs)


def _build(sections: list[Section], input_shape: Shape) -> list[Layer]:
    layers: list[Layer] = []
    for index, section in enumerate(sections):
        if section.kind in UNIMPLEMENTED_SECTIONS and section.kind not in KINDS:
            raise section.error("is a Darknet layer that darkpy does not implement")
        if section.kind not in KINDS:
            raise section.error(f"is not a known layer. {suggestion(section.kind, KINDS)}")
        layer = KINDS[section.kind](section, index, layers[-1].output_shape if layers else input_shape)
        layer.connect(layers, input_shape)
        largest = max([layer.output_shape.size, *(spec.size for spec in layer.params.specs.values())])
        if largest > MAX_VALUES:
            raise section.error(f"needs an array of {largest:,} values; the limit is {MAX_VALUES:,}")
        layers.append(layer)
    return layers
