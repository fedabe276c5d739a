"""What `darkpy.load` returns: a network, with scoring, export and the debugger's tools as its methods."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from darkpy.api import validation
from darkpy.backends import open_device
from darkpy.data.sources import open_for
from darkpy.debug import gradients, hooks, profile
from darkpy.debug.stepper import Stepper, TraceInput
from darkpy.debug.table import Table
from darkpy.debug.trace import Trace
from darkpy.debug.truth import Truth
from darkpy.distributed.ranks import world
from darkpy.errors import DarkpyError, suggesting_keywords
from darkpy.evaluation.score import THRESHOLD, Accuracy, Scores, score_classes
from darkpy.formats.files import PathLike
from darkpy.formats.names import fit_names, names_beside
from darkpy.formats.overwriting import refuse_overwriting
from darkpy.graph.architecture import Architecture
from darkpy.pretrained.registry import refuse_model_name
from darkpy.progress import ipython_bar
from darkpy.runtime.finite import finite_watcher
from darkpy.runtime.input_size import Size, at_size
from darkpy.runtime.network import Network, conv_selector
from darkpy.runtime.onnx_export import export_onnx
from darkpy.runtime.weights_file import WeightsFile

Layers = Collection[int] | None  # by Darknet's indices; None for all


class Model(Network):
    _weights_path: PathLike | None = None
    _names_given = False  # by the user, and so not to be doubted

    @suggesting_keywords
    def valid(
        self,
        data: PathLike,
        split: str | None = None,
        *,
        metric: str | None = None,
        thresh: float = THRESHOLD,
        nms: float | None = None,
        results: PathLike | bool = False,
        plot: PathLike | None = None,
        errors: bool = False,
        on_progress: validation.OnProgress | None = None,
    ) -> Scores | Accuracy:
        """Scores a split as `darkpy valid` does. A detector gives Scores, and a classifier Accuracy.

        It writes nothing unless asked: `results` is a folder for the official result files, or True for the command's.
        `on_progress(done, total)` counts images. Under mpiexec, all ranks must make this call.
        """
        catalog = open_for(self.architecture, data)
        dataset = validation.read_split(self, catalog, split, self._weights_path, self._names_given)

        def progress(done: int) -> None:
            if on_progress:
                on_progress(done, len(dataset.samples))
            else:
                update(done, len(dataset.samples), "images")

        with ipython_bar() as update:
            if not self.is_detector:
                return score_classes(self, dataset, progress, world())
            return validation.score_detector(
                self,
                dataset,
                progress,
                metric=metric or dataset.metric,
                thresh=thresh,
                nms=nms,
                results=validation.results_folder(results, catalog),
                plot=plot,
                errors=errors,
            )

    def export(self, path: PathLike) -> Path:
        """Writes the network as ONNX, with decoded boxes, and returns the path."""
        refuse_overwriting(path, self.architecture.path, self._weights_path)
        export_onnx(self, path)
        return Path(path)

    def trace(
        self,
        x: TraceInput,
        truth: Truth | None = None,
        keep: Layers = None,
        *,
        training: bool = False,
        fused: bool = False,
    ) -> Trace:
        """Runs an image, a list of images or a batch as `forward` takes it, and keeps what each layer computes.

        `truth` adds the backward pass. For each image it is a label file, rows of (class, x, y, width, height) in
        fractions of the image, or a classifier's class id. An array in the head's own layout will do too.
        `training` computes what training does: batch statistics, dropout and random crops. `fused` traces the path
        that `forward` takes, in which some layers have no output of their own. No weight or statistic changes.
        """
        with self.lock:
            return Stepper(self, x, truth, training, fused).finish(keep)

    def stepper(self, x: TraceInput, truth: Truth | None = None, *, training: bool = False) -> Stepper:
        """A trace that goes only as far as it is told to, so that values can be changed on the way."""
        return Stepper(self, x, truth, training, fused=False)

    def forward_hook(self, hook: hooks.Hook, layers: Layers = None) -> AbstractContextManager[None]:
        """Within the `with`, calls hook(layer, output) after each layer. It may return a replacement."""
        return hooks.watching(self, hooks.hook_watcher(self, "forward", hook, layers))

    def backward_hook(self, hook: hooks.Hook, layers: Layers = None) -> AbstractContextManager[None]:
        """The same for the gradient of each layer's output, before that layer's backward pass uses it."""
        return hooks.watching(self, hooks.hook_watcher(self, "before backward", hook, layers))

    def stop_at_nan(self) -> AbstractContextManager[None]:
        """Within the `with`, the first NaN or infinity in either pass raises NotFinite, which names the layer."""
        return hooks.watching(self, finite_watcher(self.backend))

    def check_gradients(self, layers: Layers = None, seed: int = 0) -> gradients.GradientCheck:
        """Holds each layer's backward pass to finite differences of its forward pass."""
        with self.lock:
            return gradients.check_gradients(self, layers, seed)

    def profile(self, batch: int = 1, *, training: bool = False, repeats: int = 5) -> Table:
        """Each layer's time, with the FLOP/s and GB/s that it reaches."""
        with self.lock:
            return profile.profile(self, batch, training, repeats)


@suggesting_keywords
def load(
    cfg: PathLike,
    weights: PathLike | None = None,
    names: PathLike | Sequence[str] | None = None,
    device: str = "auto",
    precision: str = "fp32",
    *,
    threads: int | None = None,
    conv: str = "auto",
    bn_divisor: str | None = None,
    resize: str | None = None,
    size: Size | None = None,
    partial: bool = False,
    check_finite: bool = True,
    seed: int = 0,
) -> Model:
    """Builds the network of a Darknet cfg, with the weights of a file or else fresh ones drawn from `seed`.

    `names` is a file or a list. `bn_divisor` overrides the one that the file's era implies: "old" divides by
    sqrt(v) + 1e-6, "new" by sqrt(v + 1e-5). `resize` overrides the cfg's "stretch" or "letterbox". `partial`
    accepts a file that holds only the first layers. `conv="im2col"` computes every convolution by the plain
    algorithm, im2col + GEMM. Without `check_finite`, NaN and infinity pass in weights and outputs, for debugging.
    `size` replaces the cfg's input size: a side, (width, height) or "WxH".
    """
    if bn_divisor not in (None, "old", "new"):
        raise DarkpyError(f'bn_divisor is "old" or "new", not {bn_divisor!r}')
    refuse_model_name(cfg)
    architecture = Architecture(cfg, resize)
    if size is not None:
        architecture = at_size(architecture, size)
    names_given = names is not None
    file = None if weights is None else WeightsFile(weights, architecture, partial, check_finite)
    if names is None and weights is not None and names_beside(weights).is_file():
        names = names_beside(weights)
    fitted = None if names is None else fit_names(names, architecture.classes)
    backend = open_device(device, precision, threads)
    model = Model(architecture, backend, file, seed, conv_selector(backend, conv))
    model.checks_finite = check_finite
    model._weights_path = weights
    model._names_given = names_given
    if fitted:
        model.names = fitted
    if bn_divisor:
        model.use_divisor(old=bn_divisor == "old")
    return model
