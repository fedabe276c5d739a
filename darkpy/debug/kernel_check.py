"""Holds every CUDA kernel to the CPU: four small networks train and infer, and each launch is repeated there."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from darkpy.architecture import Architecture
from darkpy.backends.cpu import CpuBackend
from darkpy.backends.cuda import CudaBackend
from darkpy.data.loader import Loader
from darkpy.data.scenes import scenes
from darkpy.network import Network
from darkpy.training.trainer import Trainer

TOLERANCE = 1e-4
NET = "[net] batch=3 width=37 height=33 channels=3 hue=.1 saturation=1.2 max_batches=1"
NETWORKS = (
    """[crop] crop_width=35 crop_height=30 flip=1
    [convolutional] batch_normalize=1 filters=36 size=3 pad=1 activation=leaky [maxpool] size=3 stride=3
    [convolutional] filters=6 size=3 stride=2 groups=3 activation=elu [local] filters=5 size=2 activation=leaky
    [dropout] [connected] output=117 activation=linear [detection] classes=3 coords=4 side=3 num=2 softmax=1""",
    "[convolutional] filters=3 size=2 stride=3 [avgpool] [softmax]",
    "[conv] filters=4 [conv] filters=4 groups=4 size=3 stride=2 [shortcut] from=0 [conn] output=3 [cost]",
    """adam=1 [conv] filters=8 size=4 stride=4 [conv] filters=8 groups=8 size=3 pad=1 activation=mish
    [shortcut] from=0 activation=swish [avgpool] [scale_channels] from=2 [max] size=3 stride=3 [upsample]
    [reorg] stride=2 [route] layers=-1,5 [conv] filters=16 [yolo] classes=3 num=2 anchors=9,9,20,20 iou_loss=ciou""",
)
PRIMITIVES = ("launch", "launch_rows", "launch_sums", "gemm", "transpose", "im2col")


def check_kernels(ops: CudaBackend) -> dict[str, float]:
    """Each kernel's worst relative error, given the same inputs on both devices. `ops` is of no use afterwards."""
    checker = _Checker(ops)
    for name in PRIMITIVES:
        setattr(ops, name, checker.wrap(name))
    with tempfile.TemporaryDirectory() as folder:
        for layers in NETWORKS:
            cfg = Path(folder) / "check.cfg"
            cfg.write_text("\n".join(f"{NET} {layers}".split()))
            network = Network(Architecture(cfg), ops)
            dataset = scenes(3, 3, 50, seed=0, most_objects=1)
            with closing(Loader(dataset, network.architecture, 0).stream(0, ahead=0)) as examples:
                Trainer(network).step_on(examples)
            if network.is_detector:
                network.detect(dataset.samples[0].pixels(), thresh=0)
    return checker.errors


class _Checker:
    def __init__(self, ops: CudaBackend) -> None:
        self.ops, self.cpu = ops, CpuBackend()
        self.errors: dict[str, float] = {}
        self._inside = False

    def wrap(self, method: str) -> Callable[..., None]:
        original = getattr(self.ops, method)

        def checked(*arguments: Any, **keywords: Any) -> None:
            if self._inside:  # one primitive calling another
                return original(*arguments, **keywords)  # type: ignore[no-any-return]
            tensors = {id(a): a for a in (*arguments, *keywords.values()) if hasattr(a, "dtype")}
            before = {key: self.ops.download(tensor) for key, tensor in tensors.items()}
            twins = {key: values.copy() for key, values in before.items()}
            getattr(self.cpu, method)(
                *(twins.get(id(a), a) for a in arguments),
                **{k: twins.get(id(a), a) for k, a in keywords.items()},
            )
            self._inside = True
            original(*arguments, **keywords)
            self._inside = False
            name = arguments[0] if isinstance(arguments[0], str) else method
            for key, tensor in tensors.items():
                error = _relative_error(self.ops.download(tensor), twins[key], before[key])
                self.errors[name] = float(np.maximum(self.errors.get(name, 0), error))  # which keeps a NaN

        return checked


def _relative_error(got: Any, want: Any, before: Any) -> float:
    """Over the values that either device changed. The others may be anything, NaN included."""
    bits = f"u{before.itemsize}"
    changed = (got.view(bits) != before.view(bits)) | (want.view(bits) != before.view(bits))
    got, want = got[changed].astype(float), want[changed].astype(float)
    return float(np.linalg.norm(got - want) / (np.linalg.norm(want) + 1e-30))
