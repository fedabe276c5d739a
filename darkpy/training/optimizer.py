"""Darknet's SGD and Adam: what they keep from step to step, and the change of weights."""

import numpy as np

from darkpy.backends.device import Tensor
from darkpy.formats.training_config import TrainingConfig
from darkpy.graph.plan import Gradients
from darkpy.layers.base import Layer
from darkpy.layers.params import PACKED, ROUNDED
from darkpy.ops.elementwise import scale
from darkpy.ops.loss_scaling import unscale_gradients
from darkpy.ops.optimizer import adam_update, sgd_update
from darkpy.runtime.network import Network

INITIAL_LOSS_SCALE = 1024  # of fp16
GROWTH_INTERVAL = 1000  # the steps without overflow before the loss scale doubles


class Optimizer:
    def __init__(self, network: Network, config: TrainingConfig, grads: Gradients, leads: bool) -> None:
        device = network.backend
        self.device = device
        self.layers = network.layers
        self.selector = network.selector
        self.config = config
        self._scalars = device.empty((3,))  # what changes from step to step: the rate, and Adam's two corrections
        self.last_frozen = -1  # the layers up to this one have their gradients dropped
        self.scaling = None
        if device.precision == "fp16":
            self.scaling = device.upload(np.array([INITIAL_LOSS_SCALE, 0, 0], np.float32))
        # Where gradients add up on top of the momentum, the sum over ranks must hold that only once.
        self._keeps_momentum = leads or self.scaling is not None
        self._gradients = [gradient for arrays in grads.values() for gradient in arrays.values()]
        # For each array that learns, where gradients add up and then, for Adam, its two running means. SGD leaves
        # its momentum in the first. Scaled gradients stay apart from it until they are known to be finite.
        self.state: list[tuple[Layer, str, list[Tensor]]] = []
        for index, arrays in grads.items():
            for name, gradient in arrays.items():
                state = [gradient if self.scaling is None else device.zeros(gradient.shape)]
                if config.adam:
                    state += [device.zeros(gradient.shape), device.zeros(gradient.shape)]
                self.state.append((self.layers[index], name, state))

    def drop_spare_momentum(self) -> None:
        if not self._keeps_momentum:
            for _, _, state in self.state:
                self.device.fill(0, state[0])

    def set_config(self, config: TrainingConfig) -> None:
        """What it keeps are sums over a batch, which must weigh as much in a batch of another size."""
        ratio = config.batch / self.config.batch
        factors = [self.device.upload(np.array([factor], np.float32)) for factor in (ratio, ratio, ratio**2)]
        for _, _, state in self.state:
            for array, factor in zip(state, factors, strict=False):  # SGD has only the first
                scale(self.device, array, factor)
        self.config = config

    def set_rate(self, rate: float, step: int) -> None:
        beta1, beta2, _ = self.config.adam or (0, 0, 0)
        self.device.write(np.array([rate, 1 - beta1**step, 1 - beta2**step], np.float32), self._scalars)

    def update(self) -> None:
        """Only launches kernels. It leaves the weights rounded and packed, so that the passes need not."""
        device = self.device
        config = self.config
        momentum = config.momentum if self._keeps_momentum else 0.0
        if self.scaling is not None:
            unscale_gradients(
                device, self._gradients, self.scaling, GROWTH_INTERVAL, add_to=[state[0] for _, _, state in self.state]
            )
        for layer, name, state in self.state:
            if layer.index <= self.last_frozen:
                device.fill(0, state[0])
                continue
            weights = layer.params.tensors[name]
            rounded = layer.params.rounded_copy(name)
            if config.adam:  # Darknet's Adam decays biases and scales too
                gradient, mean, square = state
                beta1, beta2, epsilon = config.adam
                adam_update(
                    device,
                    weights,
                    gradient,
                    mean=mean,
                    square=square,
                    step=self._scalars,
                    rate_scale=layer.rate_scale,
                    beta1=beta1,
                    beta2=beta2,
                    epsilon=epsilon,
                    decay=config.decay,
                    batch=config.batch,
                    rounded=rounded,
                )
            else:
                decay = config.decay if layer.params.specs[name].decays else 0.0
                sgd_update(
                    device,
                    weights,
                    state[0],
                    rate=self._scalars,
                    rate_scale=layer.rate_scale,
                    momentum=momentum,
                    decay=decay,
                    batch=config.batch,
                    rounded=rounded,
                )
        for layer in dict.fromkeys(layer for layer, _, _ in self.state):
            layer.params.changed(ROUNDED)
            layer.prepare(device, self.selector)

    def mark_changed(self) -> None:
        """A replay changes weights and rolling statistics without the host's knowing."""
        for layer in self.layers:
            layer.params.changed(ROUNDED, PACKED)
