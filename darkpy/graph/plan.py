"""A network at one batch size, with its buffers: ready to run.

After its first pass a plan allocates nothing, and it never waits for the device.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from darkpy.backends.device import Device, Tensor
from darkpy.backends.replay import Replay
from darkpy.graph.architecture import Architecture
from darkpy.graph.chains import find_chains, run_chained
from darkpy.graph.fusion import FusedGraph
from darkpy.graph.memory_planner import allocate
from darkpy.graph.steps import Step, Watcher, run_backward, run_forward
from darkpy.layers.base import Buffers, Head, Training
from darkpy.ops.conv_selector import ConvSelector
from darkpy.ops.transpose import transpose

Gradients = dict[int, dict[str, Tensor]]  # by layer and array


class Plan:
    """The forward pass. Unless `fuse` is off, layers are fused and skipped. With `keep`, no output is overwritten."""

    training: Training | None = None

    def __init__(
        self,
        architecture: Architecture,
        device: Device,
        selector: ConvSelector,
        batch: int,
        fuse: bool = True,
        keep: bool = False,
    ):
        self.architecture = architecture
        self.device = device
        self.batch = batch
        self.fused = fuse
        self.graph = FusedGraph(architecture, device.dtype, fuse, training=self.training is not None)
        self.steps = self.graph.steps
        self.places = self.graph.places
        if fuse:  # before our buffers take the memory that the trials need
            selector.tune(self.graph.problems(batch))

        self.input = device.empty((batch, *architecture.input_shape), device.dtype)
        self.chains = find_chains(self.graph, selector, batch) if fuse and not keep else []
        lifetimes = self.graph.value_lifetimes(batch, [chain.places for chain in self.chains])
        outputs = allocate(device, lifetimes, apart=keep)
        self.values = [*outputs, self.input]  # by place, so that INPUT finds the input
        for step, y in zip(self.steps, outputs, strict=True):
            step.buffers = Buffers(
                [self.values[source] for source in step.reads], y, selector, training=self.training, pool=step.pools
            )
        self.outputs = [self.values[place] for place in self.graph.output_places]

        self.recordable = not any(layer.runs_on_host for layer in architecture.layers)
        self._replay = Replay(
            device, partial(run_chained, self.steps, self.chains, device), version=lambda: architecture.weights_version
        )

    def set_input(self, x: Tensor) -> None:
        """From [N, C, H, W]."""
        shape = self.architecture.input_shape
        transpose(self.device, x, shape.channels, shape.pixels, self.input)

    def forward(self, watchers: Sequence[Watcher] = ()) -> None:
        if watchers or self.training or not self.recordable:
            self.launch(watchers)
        else:
            self._replay()

    def launch(self, watchers: Sequence[Watcher] = ()) -> None:
        """The pass without a replay of its own. Watchers see every step, so they run one by one."""
        if watchers:
            run_forward(self.steps, self.device, watchers)
        else:
            run_chained(self.steps, self.chains, self.device)


class TrainingPlan(Plan):
    """A forward pass that keeps what a backward pass needs. `plan_backward` adds that pass."""

    training: Training

    def __init__(
        self, architecture: Architecture, device: Device, selector: ConvSelector, batch: int, fuse: bool = False
    ) -> None:
        head = architecture.head
        self.training = Training(
            clock=device.upload(np.zeros(2, np.int64)), truth=device.empty((batch, head.truth_size if head else 0))
        )
        super().__init__(architecture, device, selector, batch, fuse, keep=True)
        self.backward_steps: list[Step] = []
        self.losses: list[Tensor] = []

    def plan_backward(self, grads: Gradients, everything: bool = False) -> None:
        """Gradients add up in `grads`, which gets the arrays that it lacks.

        With `everything`, frozen layers and the input get gradients too, and none is overwritten.
        """
        device = self.device
        self.backward_steps = []
        self.losses = []
        device.precision.require_training()
        self.architecture.require_loss()
        wiring = self.graph.backward_wiring(self.batch, everything)
        tensors = allocate(device, wiring.needs, apart=everything)
        self.gradients = {place: tensors[need] for place, need in wiring.totals.items()}
        for place, parts in wiring.parts.items():
            step = self.steps[place]
            layer = step.layer
            b = step.buffers
            b.dy = self.gradients.get(place)
            b.dxs = [None if part is None else tensors[part] for part in parts]
            pairs = zip(b.dxs, map(self.gradients.get, step.reads), strict=True)
            step.merges = [
                (dx, total) for dx, total in pairs if dx is not None and total is not None and dx is not total
            ]
            if layer.params and layer.index not in grads:
                specs = layer.params.specs
                grads[layer.index] = {
                    name: device.zeros(specs[name].device_shape) for name in specs if specs[name].trained
                }
            b.grads = grads[layer.index] if layer.params else {}
            if isinstance(layer, Head) and layer in self.architecture.heads:
                b.loss = device.zeros((self.batch * layer.loss_rows, len(layer.loss_terms)))
                self.losses.append(b.loss)
            self.backward_steps.append(step)

    def backward(self, watchers: Sequence[Watcher] = ()) -> None:
        run_backward(self.backward_steps, self.device, watchers)

    def loss_terms(self) -> NDArray[np.float64]:
        """Summed over all images and heads since the losses were last cleared. Waits for the device."""
        return self.loss_terms_later()()

    def loss_terms_later(self) -> Callable[[], NDArray[np.float64]]:
        """Starts their download. The function that it gives waits for that, and for no later work."""
        downloads = [self.device.download_later(loss) for loss in self.losses]
        return lambda: np.concatenate([finish() for finish in downloads]).sum(axis=0, dtype=float)
