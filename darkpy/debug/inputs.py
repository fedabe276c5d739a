"""The ways in which a user can give the images of one pass."""

from typing import cast

from darkpy.backends.device import Floats
from darkpy.debug.truth import Truth, encode_truth
from darkpy.errors import DarkpyError
from darkpy.formats.images import ImageLike
from darkpy.graph.plan import Plan
from darkpy.ops.resize import Piece, sample_images
from darkpy.runtime.arrays import Array, ImageList
from darkpy.runtime.network import Network

TraceInput = ImageLike | ImageList | Array  # one image, several, or a batch as `forward` takes it


class Inputs:
    def __init__(self, network: Network, x: TraceInput) -> None:
        self._network = network
        self._array = cast(Array, x) if getattr(x, "ndim", 0) == 4 else None
        self._is_single = self._array is None and not isinstance(x, list | tuple)
        self._pieces: list[Piece] = []
        if self._array is None:
            images = x if isinstance(x, list | tuple) else [cast(ImageLike, x)]
            self._pieces = [network.fit(image) for image in images]
        self.count = len(self._pieces if self._array is None else self._array)
        if not self.count:
            raise DarkpyError("x needs at least one image")

    def write_to(self, plan: Plan) -> None:
        """Under the network's lock."""
        device = self._network.backend
        if self._array is None:
            sample_images(device, [[piece] for piece in self._pieces], plan.input)
        else:
            plan.set_input(self._network.borrow_input(self._array))

    def encode(self, truth: Truth) -> Floats:
        """In the head's layout, and moved to where each image lies in the input."""
        pieces: list[Piece | None] = [*self._pieces] or [None] * self.count
        return encode_truth(self._network, truth, pieces, self._is_single)
