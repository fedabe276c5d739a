"""Holds each algorithm for a product to im2col and cuBLAS, and times it. choices.py runs this as a program."""

import math
import pickle
import sys
from collections.abc import Iterable

from darkpy.backends.cuda import CudaBackend
from darkpy.backends.cuda.algorithms import Choice
from darkpy.backends.cuda.choices import BASE
from darkpy.backends.records import Finish, Product, Tensor
from darkpy.backends.structs import Activation
from darkpy.backends.timing import seconds_on_device

# Of the worst element, against the largest. im2col and cuBLAS round twice where our kernels round once.
TOLERANCES = {"fp32": 1e-4, "tf32": 4e-3, "fp16": 4e-3, "bf16": 2e-2}


class Trial:
    """One product, on random data."""

    def __init__(self, ops: CudaBackend, product: Product) -> None:
        self.ops, self.product = ops, product
        role, (w, filters, groups), batch = product
        side = 2 if role == "pooled" else 1
        shapes = [
            (batch, w.height, w.width, w.channels),
            (groups, filters // groups, w.cells // groups),
            (batch, w.out_height // side, w.out_width // side, filters),
        ]
        self.x, self.w, self.y = (ops.empty(shape, ops.real) for shape in shapes)
        gain, shift = ops.empty((filters,)), ops.empty((filters,))
        self.finish = None if role == "raw" else Finish(gain, shift, Activation.leaky)
        self.out = ops.empty(shapes[1]) if role == "weight gradient" else self.x if role == "input gradient" else self.y
        for seed, tensor in enumerate((self.x, self.w, self.y, gain, shift)):
            ops.launch("fill_random", tensor.size, seed, tensor)
        self.want = ops.empty(self.out.shape, self.out.dtype)
        ops.copy(self._result(None), self.want)

    def _compute(self) -> None:
        ops, (role, conv, _) = self.ops, self.product
        if role == "weight gradient":
            ops.convolve_weight_gradient(self.x, self.y, conv, self.out)
        elif role == "input gradient":
            ops.convolve_input_gradient(self.y, self.w, conv, self.out)
        else:
            ops.convolve(self.x, self.w, conv, self.out, self.finish, role == "pooled")

    def _result(self, choice: Choice | None) -> Tensor:
        self.ops.choices.force(self.product, choice)
        self.ops.fill(1 if self.product.role == "weight gradient" else math.nan, self.out)
        self._compute()
        return self.out

    def error(self, choice: Choice | None) -> float:
        worst = self.ops.empty((min(4096, -(-self.out.size // 1024)), 2))
        self.ops.launch_teams("find_worst", worst.shape[0], self._result(choice), self.want, self.out.size, worst)
        difference, size = self.ops.download(worst).max(axis=0).tolist()
        return float(difference / size)

    def seconds(self, choice: Choice | None) -> float | None:
        """None if the answer is wrong."""
        right = self.error(choice) <= TOLERANCES[self.ops.precision]
        return seconds_on_device(self.ops, self._compute) if right else None


def run_trials(ops: CudaBackend, products: Iterable[Product]) -> None:
    for product in products:
        times = ops.choices.times(product)
        named = {BASE: None} | {str(choice): choice for choice in ops.choices.candidates(product)}
        if missing := [name for name in named if name not in times]:
            trial = Trial(ops, product)
            ops.wait()
            for name in missing:
                ops.choices.note(product, times | {name: None})
                times[name] = trial.seconds(named[name])
            ops.choices.note(product, times)
            del trial


if __name__ == "__main__":
    from darkpy.backends.cuda.runtime import CupyRuntime

    run_trials(CudaBackend(CupyRuntime(int(sys.argv[1])), sys.argv[2]), pickle.load(sys.stdin.buffer))
