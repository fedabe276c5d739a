"""A network with its weights on a device: the object that `darkpy.load` returns."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from darkpy import layers, views
from darkpy.architecture import Architecture
from darkpy.backends import open_backend
from darkpy.backends.base import Backend, Floats
from darkpy.backends.structs import View
from darkpy.errors import DarkpyError
from darkpy.formats.files import PathLike
from darkpy.formats.images import ImageLike, Pixels, read_image
from darkpy.formats.names import default_names, fit_names, names_beside
from darkpy.formats.weights import Header
from darkpy.layers.base import Shape
from darkpy.layers.weighted import Weighted
from darkpy.plan import Plan
from darkpy.results import Detection, Detections, Prediction
from darkpy.storage import WeightsFile, save_layers

KEPT_PLANS = 3  # the batch sizes last used

Images = list[Any] | tuple[Any, ...]


def load(
    cfg: PathLike,
    weights: PathLike | None = None,
    names: PathLike | Sequence[str] | None = None,
    device: str = "auto",
    precision: str = "fp32",
    *,
    threads: int | None = None,
    bn_divisor: str | None = None,
    seed: int = 0,
) -> "Network":
    """Builds the network of a Darknet cfg, with the weights of a file or else fresh ones drawn from `seed`.

    `names` is a file or a list. `bn_divisor` overrides the one that the file's era implies: "old" divides by
    sqrt(v) + 1e-6, "new" by sqrt(v + 1e-5).
    """
    if bn_divisor not in (None, "old", "new"):
        raise DarkpyError(f'bn_divisor is "old" or "new", not {bn_divisor!r}')
    architecture = Architecture(cfg)
    file = None if weights is None else WeightsFile(weights, architecture)
    if names is None and weights is not None and names_beside(weights).is_file():
        names = names_beside(weights)
    fitted = None if names is None else fit_names(names, architecture.classes)
    network = Network(architecture, open_backend(device, precision, threads), file, seed)
    if fitted:
        network.names = fitted
    if bn_divisor:
        network.use_divisor(old=bn_divisor == "old")
    return network


class Network:
    """Calls from several threads take turns."""

    def __init__(self, architecture: Architecture, ops: Backend, weights: WeightsFile | None = None, seed: int = 0):
        self.architecture, self.layers, self.ops = architecture, architecture.layers, ops
        self.header = weights.header if weights else Header()
        self.lock = threading.RLock()
        self._plans: dict[int, Plan] = {}
        for layer in self.layers:
            layer.params.allocate(ops)
        if weights:
            weights.load_into(self.layers)
        for layer in self.layers[weights.layer_count if weights else 0 :]:
            layer.params.initialise(np.random.default_rng([seed, layer.index]))
        self.use_divisor(old=not self.header.modern)

    def __repr__(self) -> str:
        return f"<Network {self.architecture.path}, {len(self.layers)} layers, on {self.device}>"

    @property
    def device(self) -> str:
        """The device and the precision, in words."""
        return self.ops.description

    @cached_property
    def names(self) -> list[str]:
        return default_names(self.architecture.classes)

    @property
    def is_detector(self) -> bool:
        return isinstance(self.architecture.head, layers.Detection)

    def use_divisor(self, old: bool) -> None:
        for layer in self.layers:
            if isinstance(layer, Weighted):
                layer.old_divisor = old
                layer.params.changed()

    def save(self, path: PathLike) -> None:
        """Writes Darknet weights, in the era of the file that was loaded unless they have been trained since."""
        with self.lock:
            save_layers(path, self.header, self.layers)

    def forward(self, x: Any) -> tuple[Any, ...]:
        """float32 [N, C, H, W] in 0..1, NumPy or CuPy -> a fresh array of the same kind for each head.

        A head gives [N, values], any other last layer [N, C, H, W], in Darknet's order.
        """
        height, width, channels = self.architecture.input_shape
        if not isinstance(x, np.ndarray) and type(x).__module__.split(".")[0] != "cupy":
            raise DarkpyError(f"forward takes a NumPy or CuPy array, not {type(x).__name__}")
        if x.shape[1:] != (channels, height, width) or x.dtype.kind != "f":
            wanted = f"float32 [N, {channels}, {height}, {width}]"
            raise DarkpyError(f"forward takes {wanted} in 0..1, not {x.dtype} {list(x.shape)}")
        ops, shape = self.ops, self.layers[-1].output_shape
        per_image = (shape.size,) if self.architecture.head else (shape.channels, shape.height, shape.width)
        with self.lock:
            source, out = ops.borrow(x.astype(np.float32, copy=False)), ops.empty((len(x), *per_image))
            for images, plan in self._turns(len(x)):
                plan.set_input(source[images])
                plan.forward()
                ops.transpose(plan.output, shape.pixels, shape.channels, out[images])
            return (ops.export(out, like=x),)

    @overload
    def detect(self, image: ImageLike, thresh: float | None = None, nms: float | None = None) -> Detections: ...
    @overload
    def detect(self, image: Images, thresh: float | None = None, nms: float | None = None) -> list[Detections]: ...

    def detect(self, image: ImageLike | Images, thresh: float | None = None, nms: float | None = None) -> Any:
        """The objects in a path, PIL image or uint8 RGB array [H, W, 3], best first. A list gives a list for each.

        A box is kept for each class whose score is above `thresh`, unless it overlaps a better box of that class
        with an IoU above `nms`. Both default to the head's: 0.2 and 0.4 for [detection].
        """
        head = self.architecture.head
        if not isinstance(head, layers.Detection):
            raise DarkpyError(f"{self.architecture.path} has no [detection] layer: use classify() or forward()")
        thresh, nms = head.threshold if thresh is None else thresh, head.max_iou if nms is None else nms
        if not (0 <= thresh <= 1 and 0 <= nms <= 1):
            raise DarkpyError(f"thresh and nms lie between 0 and 1, not at {thresh} and {nms}")

        def find(plan: Plan, pictures: list[Pixels]) -> list[Detections]:
            boxes, scores = head.decode(self.ops, plan.output)
            best = self.ops.download(scores).max(axis=(1, 2)).tolist()
            self.ops.suppress(boxes, scores, thresh, nms)
            return list(map(self._detections, self.ops.download(boxes), self.ops.download(scores), best, pictures))

        return self._look(image, views.stretched, find)

    @overload
    def classify(self, image: ImageLike, top: int = 5) -> list[Prediction]: ...
    @overload
    def classify(self, image: Images, top: int = 5) -> list[list[Prediction]]: ...

    def classify(self, image: ImageLike | Images, top: int = 5) -> Any:
        """The likeliest classes for the middle of an image. A list gives a list for each."""
        if self.is_detector or self.layers[-1].output_shape.pixels > 1:
            raise DarkpyError(f"{self.architecture.path} is not a classifier: use detect() or forward()")

        def rank(plan: Plan, _: list[Pixels]) -> list[list[Prediction]]:
            rows = self.ops.download(plan.output).reshape(plan.batch, -1)
            best = np.argsort(-rows, axis=1, kind="stable")[:, :top].tolist()
            return [
                [Prediction(i, self.names[i], float(row[i])) for i in ids] for row, ids in zip(rows, best, strict=True)
            ]

        return self._look(image, views.centred, rank)

    def _look(
        self,
        image: ImageLike | Images,
        view: Callable[[int, int, Shape], View],
        interpret: Callable[[Plan, list[Pixels]], list[Any]],
    ) -> Any:
        sources = image if isinstance(image, list | tuple) else [image]
        shape, results = self.architecture.input_shape, []
        with self.lock:
            for images, plan in self._turns(len(sources)):
                pictures = [read_image(source, shape.channels) for source in sources[images]]
                for i, pixels in enumerate(pictures):
                    self.ops.sample_image(pixels, view(pixels.shape[1], pixels.shape[0], shape), plan.input[i])
                plan.forward()
                results += interpret(plan, pictures)
        return results if sources is image else results[0]

    def _turns(self, count: int) -> Iterator[tuple[slice, Plan]]:
        """Any number of images, as runs that each fit one pass."""
        for first in range(0, count, self.ops.inference_batch):
            batch = min(self.ops.inference_batch, count - first)
            known = batch in self._plans
            self._plans[batch] = self._plans.pop(batch) if known else Plan(self.architecture, self.ops, batch)
            if len(self._plans) > KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            yield slice(first, first + batch), self._plans[batch]

    def _detections(self, boxes: Floats, scores: Floats, best: float, pixels: Pixels) -> Detections:
        height, width, _ = pixels.shape
        centres, halves = boxes[:, :2], abs(boxes[:, 2:]) / 2
        corners = (np.hstack([centres - halves, centres + halves]).clip(0, 1) * (width, height, width, height)).tolist()
        classes, places = np.nonzero(scores)
        found = zip(classes.tolist(), scores[classes, places].tolist(), places.tolist(), strict=True)
        detections = [Detection(c, self.names[c], score, tuple(corners[place])) for c, score, place in found]
        result = Detections(sorted(detections, key=lambda detection: -detection.score))
        result.best_score = best
        return result
