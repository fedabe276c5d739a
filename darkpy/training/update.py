"""Darknet's SGD and Adam: what they keep from step to step, and the change of weights."""

import numpy as np

from darkpy.backends.base import Backend
from darkpy.formats.recipe import Recipe
from darkpy.layers.base import Layer
from darkpy.layers.params import PACKED, ROUNDED
from darkpy.plan import Gradients

FIRST_SCALE, PATIENCE = 1024, 1000  # of fp16's loss scale, and the steps without overflow before it doubles


class Update:
    def __init__(self, ops: Backend, layers: list[Layer], recipe: Recipe, grads: Gradients, leads: bool) -> None:
        self.ops, self.layers, self.recipe = ops, layers, recipe
        self._scalars = ops.empty((3,))  # what changes from step to step: the rate, and Adam's two corrections
        self.scaling = ops.upload(np.array([FIRST_SCALE, 0, 0], np.float32)) if ops.precision == "fp16" else None
        # Where gradients add up on top of the momentum, the sum over ranks must hold that only once.
        self._keeps_momentum = leads or self.scaling is not None
        self._gradients = [gradient for arrays in grads.values() for gradient in arrays.values()]
        # For each array that learns, where gradients add up and then, for Adam, its two running means. SGD leaves
        # its momentum in the first. Scaled gradients stay apart from it until they are known to be finite.
        self.state = [
            (
                layers[index],
                name,
                [
                    gradient if self.scaling is None else ops.zeros(gradient.shape),
                    *(ops.zeros(gradient.shape) for _ in range(2 * bool(recipe.adam))),
                ],
            )
            for index, arrays in grads.items()
            for name, gradient in arrays.items()
        ]

    def drop_spare_momentum(self) -> None:
        for _, _, state in [] if self._keeps_momentum else self.state:
            self.ops.fill(0, state[0])

    def set_rate(self, rate: float, step: int) -> None:
        beta1, beta2, _ = self.recipe.adam or (0, 0, 0)
        self.ops.write(np.array([rate, 1 - beta1**step, 1 - beta2**step], np.float32), self._scalars)

    def __call__(self) -> None:
        """Only launches kernels. It leaves the weights rounded and packed, so that the passes need not."""
        ops, recipe, momentum = self.ops, self.recipe, self.recipe.momentum * self._keeps_momentum
        if self.scaling is not None:
            ops.unscale(self._gradients, self.scaling, PATIENCE, add_to=[state[0] for _, _, state in self.state])
        for layer, name, state in self.state:
            weights, rounded, rate = layer.params.tensors[name], layer.params.rounded_copy(name), layer.rate_scale
            if recipe.adam:  # Darknet's Adam decays biases and scales too
                ops.adam_update(weights, state, self._scalars, rate, recipe.adam, recipe.decay, recipe.batch, rounded)
            else:
                decay = recipe.decay * layer.params.specs[name].decays
                ops.sgd_update(weights, state[0], self._scalars, rate, momentum, decay, recipe.batch, rounded)
        for layer in dict.fromkeys(layer for layer, _, _ in self.state):
            layer.params.changed(ROUNDED)
            layer.prepare(ops)

    def mark_changed(self) -> None:
        """A replay changes weights and rolling statistics without the host's knowing."""
        for layer in self.layers:
            layer.params.changed(ROUNDED, PACKED)
