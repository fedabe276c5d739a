"""A network with its weights on a device, and inference."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any, TypeVar, cast, overload

import numpy as np
from PIL import Image

from darkpy.backends.cpu import CpuDevice
from darkpy.backends.cuda import CudaDevice
from darkpy.backends.device import Device, Floats, Tensor
from darkpy.errors import DarkpyError, suggestion
from darkpy.formats.files import PathLike
from darkpy.formats.images import Encoded, ImageLike, Pixels, read_image
from darkpy.formats.names import default_names
from darkpy.formats.video import parse_source
from darkpy.formats.weights import Header
from darkpy.graph import footprint
from darkpy.graph.architecture import Architecture
from darkpy.graph.plan import Plan
from darkpy.graph.steps import Watcher
from darkpy.layers.params import PACKED, ROUNDED
from darkpy.layers.weighted import Weighted
from darkpy.ops.autotuner import Autotuner
from darkpy.ops.conv_selector import ConvSelector, CpuSelector
from darkpy.ops.nms import BROKEN_SCORE, NmsLimits, RawDetections
from darkpy.ops.resize import Piece
from darkpy.ops.transpose import transpose
from darkpy.runtime import preprocessing
from darkpy.runtime.arrays import Array, ImageList
from darkpy.runtime.finite import blame, is_finite
from darkpy.runtime.image_refs import RecentImages
from darkpy.runtime.pipeline import Pipeline
from darkpy.runtime.prefetch import prefetched
from darkpy.runtime.results import Detection, Detections, Prediction
from darkpy.runtime.video import VideoDetections
from darkpy.runtime.weights_file import WeightsFile, save_layers

ArrayT = TypeVar("ArrayT", bound=Array)
Result = TypeVar("Result")
Classes = str | int | Iterable[str | int]  # by name or by id

CONV_CHOICES = ("auto", "im2col")


def conv_selector(device: Device, conv: str) -> ConvSelector:
    if conv not in CONV_CHOICES:
        raise DarkpyError(f"unknown conv {conv}. {suggestion(conv, CONV_CHOICES)}")
    if conv == "im2col" and device.precision == "int16":
        raise DarkpyError("im2col + GEMM has no int16 version. Leave out one of the two.")
    if conv == "auto" and isinstance(device, CpuDevice):
        return CpuSelector(device)
    if conv == "auto" and isinstance(device, CudaDevice):
        return Autotuner(device)
    return ConvSelector()


def _new_pipeline(
    architecture: Architecture, device: Device, selector: ConvSelector, batch: int, fuse: bool
) -> Pipeline:
    return Pipeline(Plan(architecture, device, selector, batch, fuse))


class Network:
    """Calls from several threads take turns. It can be pickled, copied, and on the CPU used in a forked child."""

    checks_finite = True  # results that are NaN or infinite raise NotFinite

    def __init__(
        self,
        architecture: Architecture,
        device: Device,
        weights: WeightsFile | None = None,
        seed: int = 0,
        selector: ConvSelector | None = None,
    ):
        self.architecture = architecture
        self.layers = architecture.layers
        self.backend = device  # `device` gives it in words
        self.letterbox = architecture.letterbox  # or as it has since been trained
        self.header = weights.header if weights else Header()
        self.loaded_layers = weights.layer_count if weights else 0  # the others start fresh
        self._start(selector or conv_selector(device, "auto"))
        needed = footprint.weight_bytes(architecture) + footprint.transfer_bytes(architecture)
        free = device.free_memory()
        if needed > free:
            raise DarkpyError(
                f"{architecture.path}: its weights need {needed / 1e9:.1f} GB, but {device.description} has "
                f"{free / 1e9:.1f} GB free"
            )
        for layer in self.layers:
            layer.params.allocate(device)
        if weights:
            weights.load_into(self.layers)
        for layer in self.layers[self.loaded_layers :]:
            layer.params.initialise(np.random.default_rng([seed, layer.index]))
        self.use_divisor(old=not self.header.modern)
        device.release_cached_memory()

    def _start(self, selector: ConvSelector) -> None:
        """What belongs to this process, and is no part of a copy."""
        self.selector = selector
        self.lock = self.backend.lock
        self.watchers: list[Watcher] = []  # while there are any, layers run unfused and each is shown to them
        self._recent_images = RecentImages()
        self._pipeline = lru_cache(footprint.KEPT_PLANS)(
            partial(_new_pipeline, self.architecture, self.backend, selector)
        )

    def __getstate__(self) -> tuple[dict[str, Any], str]:
        local = ("selector", "lock", "watchers", "_recent_images", "_pipeline", "inference_batch")
        conv = "im2col" if type(self.selector) is ConvSelector else "auto"
        return {name: value for name, value in self.__dict__.items() if name not in local}, conv

    def __setstate__(self, state: tuple[dict[str, Any], str]) -> None:
        attributes, conv = state
        self.__dict__.update(attributes)
        self._start(conv_selector(self.backend, conv))

    def __repr__(self) -> str:
        return f"<network {self.architecture.path}, {len(self.layers)} layers, on {self.device}>"

    @property
    def device(self) -> str:
        """The device and the precision, in words."""
        return self.backend.description

    @cached_property
    def names(self) -> list[str]:
        return default_names(self.architecture.classes)

    @cached_property
    def inference_batch(self) -> int:
        """The images in one pass, by the memory that is free when it is first asked for. More take several passes."""
        room = footprint.usable_bytes(self.backend) - footprint.derived_weight_bytes(self.architecture, self.backend)
        return footprint.largest_inference_batch(self.architecture, self.backend, room)

    @property
    def is_detector(self) -> bool:
        return bool(self.architecture.detectors)

    @contextmanager
    def unchecked(self) -> Iterator[None]:
        """Within the `with`, results may be NaN or infinite."""
        before = self.checks_finite
        self.checks_finite = False
        try:
            yield
        finally:
            self.checks_finite = before

    def use_divisor(self, old: bool) -> None:
        for layer in self.layers:
            if isinstance(layer, Weighted) and layer.old_divisor != old:
                layer.old_divisor = old
                layer.params.changed(ROUNDED, PACKED)

    def save(self, path: PathLike) -> None:
        """Writes Darknet weights, in the era of the file that was loaded unless they have been trained since."""
        with self.lock:
            save_layers(path, self.header, self.layers)

    def borrow_input(self, x: Array) -> Tensor:
        wanted = self.architecture.input_shape.darknet
        if not isinstance(x, np.ndarray) and type(x).__module__.split(".")[0] != "cupy":
            raise DarkpyError(f"forward takes a NumPy or CuPy array, not {type(x).__name__}")
        if x.shape[1:] != wanted or x.dtype.kind != "f":
            channels, height, width = wanted
            raise DarkpyError(
                f"forward takes float32 [N, {channels}, {height}, {width}] in 0..1, not {x.dtype} {list(x.shape)}"
            )
        return self.backend.borrow(cast(Floats, x).astype(np.float32, copy=False))

    def fit(self, image: ImageLike, bgr: bool = False) -> Piece:
        """How the network sees an image: a detector all of it, a classifier its middle."""
        shape = self.architecture.input_shape
        pixels = read_image(image, shape.channels, bgr)
        if self.is_detector:
            return preprocessing.whole(pixels, shape, self.letterbox)
        return preprocessing.centred(pixels, shape)

    def forward(self, x: ArrayT) -> tuple[ArrayT, ...]:
        """float32 [N, C, H, W] in 0..1, NumPy or CuPy -> a fresh array of the same kind for each head.

        A head gives [N, values], any other last layer [N, C, H, W], in Darknet's order.
        """
        if isinstance(x, np.ndarray) and x.ndim == 4 and len(x) > self.inference_batch:
            # Only one pass's inputs and outputs are on the device at a time.
            runs = np.split(x, range(self.inference_batch, len(x), self.inference_batch))
            joined = tuple(np.concatenate(parts) for parts in zip(*map(self.forward, runs), strict=True))
            return cast(tuple[ArrayT, ...], joined)
        device = self.backend
        shapes = [layer.output_shape for layer in self.architecture.outputs]
        flat = bool(self.architecture.heads)
        with self.lock:
            source = self.borrow_input(x)
            outs = [device.empty((len(x), *((shape.size,) if flat else shape.darknet))) for shape in shapes]
            for images, pipeline in self._batches(len(x)):
                plan = pipeline.plan
                plan.set_input(source[images])
                plan.forward(self.watchers)
                for y, shape, out in zip(plan.outputs, shapes, outs, strict=True):
                    transpose(device, y, shape.pixels, shape.channels, out[images])
            results = tuple(device.export(out, like=x) for out in outs)
            # A NumPy array takes one pass. CuPy's stay on the device, where a look would cost a wait.
            if self.checks_finite and isinstance(x, np.ndarray) and not all(map(is_finite, results)):
                blame(plan, self.watchers)
            return results

    def limits(self, thresh: float | None, nms: float | None) -> NmsLimits:
        """The arguments of non-maximum suppression, with the head's defaults filled in."""
        if not self.is_detector:
            raise DarkpyError(f"{self.architecture.path} is not a detector: use classify() or forward()")
        head = self.architecture.detectors[-1]
        thresh = head.threshold if thresh is None else thresh
        nms = head.max_iou if nms is None else nms
        if not (0 <= thresh <= 1 and 0 <= nms <= 1):
            raise DarkpyError(f"thresh and nms lie between 0 and 1, not at {thresh} and {nms}")
        return NmsLimits(thresh, nms, head.distance_power)

    def class_ids(self, classes: Classes) -> list[int]:
        """Of classes given by name or by id."""
        ids = []
        for kind in classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]:
            if isinstance(kind, str):
                if kind not in self.names:
                    raise DarkpyError(f"{kind} is not one of the network's classes. {suggestion(kind, self.names)}")
                ids += [class_id for class_id, name in enumerate(self.names) if name == kind]
            elif np.ndim(kind) or kind not in range(self.architecture.classes):
                raise DarkpyError(f"the class is {kind}, but the range is 0 to {self.architecture.classes - 1}")
            else:
                ids.append(int(kind))
        return ids

    @overload
    def detect(  # type: ignore[overload-overlap]  # a str is a sequence too
        self,
        image: ImageLike,
        thresh: float | None = None,
        nms: float | None = None,
        *,
        classes: Classes | None = None,
        bgr: bool = False,
    ) -> Detections: ...
    @overload
    def detect(
        self,
        image: ImageList,
        thresh: float | None = None,
        nms: float | None = None,
        *,
        classes: Classes | None = None,
        bgr: bool = False,
    ) -> list[Detections]: ...

    def detect(
        self,
        image: ImageLike | ImageList,
        thresh: float | None = None,
        nms: float | None = None,
        *,
        classes: Classes | None = None,
        bgr: bool = False,
    ) -> Detections | list[Detections]:
        """The objects in an image, best first. A list of images gives a list for each.

        An image is a path, a file's bytes, a PIL image or a uint8 array [H, W, 3]: RGB, or with `bgr` as in OpenCV.
        `classes` keeps only those names or ids.

        A box is kept for each class whose score is above `thresh`, unless it overlaps a better box of that class
        with an IoU above `nms`. They default to 0.2 and 0.4 for [detection], and to 0.25 and 0.45 for later heads.
        """
        limits = self.limits(thresh, nms)
        wanted = None if classes is None else self.class_ids(classes)

        def find(pipeline: Pipeline, pieces: list[Piece], sources: Sequence[ImageLike]) -> list[Detections]:
            found = pipeline.run(pieces, limits, self.watchers)
            if self.checks_finite and any(raw.best_score > BROKEN_SCORE for raw in found):
                blame(pipeline.plan, self.watchers)
            results = [self._detections(raw, piece, wanted) for raw, piece in zip(found, pieces, strict=True)]
            for result, piece, source in zip(results, pieces, sources, strict=True):
                result.image_ref = self._recent_images.refer_to(source, math.prod(piece.pixels.shape), bgr)
            return results

        with self.lock:
            self._recent_images.release_oldest()
            return self._infer(image, find, bgr)

    def detect_video(
        self,
        source: PathLike | int,
        thresh: float | None = None,
        nms: float | None = None,
        *,
        classes: Classes | None = None,
    ) -> VideoDetections:
        """An iterator over the detections in each frame of a file, a stream's URL, or a camera by path or number.

        Frames are decoded as they are asked for, a batch ahead. Damage raises an error after the last that can be read.
        """
        self.limits(thresh, nms)
        wanted = None if classes is None else self.class_ids(classes)

        def detect(frames: list[Pixels]) -> list[Detections]:
            return self.detect(frames, thresh, nms, classes=wanted)

        return VideoDetections(parse_source(source), detect, self.inference_batch)

    @overload
    def classify(self, image: ImageLike, top: int = 5, *, bgr: bool = False) -> list[Prediction]: ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, image: ImageList, top: int = 5, *, bgr: bool = False) -> list[list[Prediction]]: ...

    def classify(
        self, image: ImageLike | ImageList, top: int = 5, *, bgr: bool = False
    ) -> list[Prediction] | list[list[Prediction]]:
        """The likeliest classes for the middle of an image. A list gives a list for each."""
        if self.is_detector or self.layers[-1].output_shape.pixels > 1:
            raise DarkpyError(f"{self.architecture.path} is not a classifier: use detect() or forward()")

        def rank(pipeline: Pipeline, pieces: list[Piece], _: Sequence[ImageLike]) -> list[list[Prediction]]:
            pipeline.run(pieces, limits=None, watchers=self.watchers)
            plan = pipeline.plan
            rows = self.backend.download(plan.outputs[0]).reshape(plan.batch, -1)
            if self.checks_finite and not is_finite(rows):
                blame(plan, self.watchers)
            best = np.argsort(-rows, axis=1, kind="stable")[:, :top].tolist()
            return [
                [Prediction(i, self.names[i], float(row[i])) for i in ids] for row, ids in zip(rows, best, strict=True)
            ]

        return self._infer(image, rank, bgr)

    def _infer(
        self,
        image: ImageLike | ImageList,
        infer: Callable[[Pipeline, list[Piece], Sequence[ImageLike]], list[Result]],
        bgr: bool,
    ) -> Result | list[Result]:
        sources: Sequence[ImageLike] = image if isinstance(image, list | tuple) else [cast(ImageLike, image)]
        results: list[Result] = []
        with self.lock, closing(self._fitted(sources, bgr)) as fitted:
            for batch, pipeline in self._batches(len(sources)):
                results += infer(pipeline, list(islice(fitted, pipeline.plan.batch)), sources[batch])
        return results if isinstance(image, list | tuple) else results[0]

    def _fitted(self, sources: Sequence[ImageLike], bgr: bool) -> Generator[Piece, None, None]:
        """Where it pays, threads decode and upload ahead. A PIL image is not safe for threads."""

        def staged(source: ImageLike) -> Piece:
            return self.fit(source, bgr).staged(self.backend)

        files = sum(isinstance(source, str | os.PathLike | Encoded) for source in sources)
        pays = files > 1 or len(sources) > self.inference_batch
        if pays and not any(isinstance(source, Image.Image) for source in sources):
            return prefetched(staged, sources, ahead=2 * self.inference_batch)
        return (self.fit(source, bgr) for source in sources)

    def _batches(self, count: int) -> Iterator[tuple[slice, Pipeline]]:
        """Any number of images, as runs that each fit one pass."""
        for first in range(0, count, self.inference_batch):
            batch = min(self.inference_batch, count - first)
            yield slice(first, first + batch), self._pipeline(batch, fuse=not self.watchers)

    def _detections(self, raw: RawDetections, piece: Piece, wanted: list[int] | None) -> Detections:
        height, width, _ = piece.pixels.shape
        shape = self.architecture.input_shape
        classes, boxes, scores, best = raw
        if wanted is not None:
            kept = np.isin(classes, wanted)
            classes, boxes, scores = classes[kept], boxes[kept], scores[kept]
        # Like correct_yolo_boxes, this takes a letterbox to be exactly centred, though its offset was rounded down.
        share = np.array([piece.patch.width / shape.width, piece.patch.height / shape.height])
        centres = (boxes[:, :2] - 0.5) / share + 0.5
        halves = abs(boxes[:, 2:]) / share / 2
        corners = np.hstack([centres - halves, centres + halves])
        corners = np.fmin(np.fmax(corners, 0), 1)  # unlike clip, this also makes NaN 0
        corners = corners * (width, height, width, height)
        found = zip(classes.tolist(), scores.tolist(), corners.tolist(), strict=True)
        result = Detections(Detection(c, self.names[c], score, tuple(box)) for c, score, box in found)
        result.sort(key=lambda detection: -detection.score)
        result.best_score = best
        return result
