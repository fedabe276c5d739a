"""A cfg as a chain of layers with known shapes. Nothing is allocated yet."""

from dataclasses import replace

from darkpy.errors import suggestion
from darkpy.formats.cfg import Section, find_cfg, read_cfg
from darkpy.formats.files import PathLike
from darkpy.formats.recipe import read_recipe
from darkpy.layers import KINDS, Connected, Cost, Detection
from darkpy.layers.base import Head, Layer, Shape

MAX_VALUES = 1 << 30  # in one array of weights, or one image's values in one layer
UNIMPLEMENTED_SECTIONS = (
    *("route", "shortcut", "upsample", "reorg", "reorg3d", "region", "yolo", "scale_channels", "sam"),
    *(
        "rnn",
        "gru",
        "lstm",
        "crnn",
        "batchnorm",
        "normalization",
        "lrn",
        "activation",
        "deconvolutional",
        "deconv",
    ),
    *("logistic", "l2norm", "iseg", "local_avgpool", "Gaussian_yolo"),
)


class Architecture:
    def __init__(self, cfg: PathLike) -> None:
        self.path = find_cfg(cfg)
        self.net, *sections = read_cfg(self.path)
        self.input_shape = _input_shape(self.net)
        self.recipe = read_recipe(self.net, self.input_shape.width)
        self.layers: list[Layer] = []
        for index, section in enumerate(sections):
            self.layers.append(_build(section, index, self.layers[-1].output_shape if index else self.input_shape))
        self._check_ends()
        for section in (self.net, *sections):
            section.report_unread()

    @property
    def head(self) -> Head | None:
        return self.layers[-1] if isinstance(self.layers[-1], Head) else None

    @property
    def classes(self) -> int:
        return self.head.classes if self.head else self.layers[-1].output_shape.channels

    @property
    def first_learner(self) -> int:
        """The index of the first layer that training changes. The backward pass ends there."""
        frozen = max((layer.index for layer in self.layers if layer.stops_backward), default=-1)
        return next((layer.index for layer in self.layers[frozen + 1 :] if layer.params), len(self.layers))

    def _check_ends(self) -> None:
        for layer in self.layers[:-1]:
            if isinstance(layer, Detection | Cost):
                raise layer.section.error("must be the last section")
        weighted = [layer for layer in self.layers if layer.params]
        if isinstance(self.head, Detection):
            self.head.check_input(weighted[-1].section if weighted else self.net)
            if weighted and isinstance(weighted[-1], Connected):
                # At full size the first predictions are wild, and the steps that tame them undo pre-training.
                specs = weighted[-1].params.specs
                specs["weights"] = replace(specs["weights"], spread=specs["weights"].spread / 20)


def _input_shape(net: Section) -> Shape:
    shape = Shape(*(net.int(key, 0, low=0) for key in ("height", "width", "channels")))
    inputs = net.int("inputs", 0, low=0)
    net.refuse(time_steps=1, letter_box=0)
    if not shape.size and not inputs:
        raise net.error("needs width, height and channels")
    if max(shape.size, inputs) > MAX_VALUES:
        raise net.error(f"has an input of more than {MAX_VALUES:,} values, which is the limit")
    return shape if shape.size else Shape(1, 1, inputs)


def _build(section: Section, index: int, input_shape: Shape) -> Layer:
    if section.kind in UNIMPLEMENTED_SECTIONS:
        raise section.error("is a Darknet layer that darkpy does not implement")
    if section.kind not in KINDS:
        raise section.error(f"is not a known layer. {suggestion(section.kind, KINDS)}")
    layer = KINDS[section.kind](section, index, input_shape)
    largest = max([layer.output_shape.size, *(spec.size for spec in layer.params.specs.values())])
    if largest > MAX_VALUES:
        raise section.error(f"needs an array of {largest:,} values; the limit is {MAX_VALUES:,}")
    return layer
