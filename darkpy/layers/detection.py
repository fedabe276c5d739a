import numpy as np
from numpy.typing import NDArray

from darkpy.backends.base import Backend, Floats, Tensor
from darkpy.backends.structs import Grid
from darkpy.formats.cfg import Section
from darkpy.layers.base import Buffers, Head, Shape

SMALLEST_BOX = 0.005  # of the image's side; Darknet trains on nothing smaller


class Detection(Head):
    """[detection]: YOLOv1's head. Each cell of a grid gives `num` boxes and one set of class scores.

    kernels/common/detection.h has the layout and the loss.
    """

    loss_terms = ("centre", "size", "object", "no_object", "class")
    threshold, max_iou = 0.2, 0.4  # those of `darknet yolo test`

    def __init__(self, section: Section, index: int, input_shape: Shape) -> None:
        super().__init__(section, index, input_shape)
        side, num, self.classes = section.int("side", 7), section.int("num", 1), section.int("classes", 1)
        if section.int("coords", 1) != 4:
            raise section.error("needs coords=4: a box is x, y, width and height", "coords")
        self.grid = Grid(
            side,
            num,
            self.classes,
            *(section.flag(key) for key in ("sqrt", "rescore", "forced", "random")),
            *(section.float(f"{term}_scale", 1) for term in ("coord", "object", "noobject", "class")),
        )
        self.softmax = section.flag("softmax")
        self.jitter = section.float("jitter", 0.2, high=0.49)
        section.ignore("max", "reorg")
        self.output_shape = Shape(1, 1, side * side * (5 * num + self.classes))
        self.truth_size = side * side * (5 + self.classes)
        self.loss_rows = side * side
        self.details = f"{side}x{side} cells, {num} boxes, {self.classes} classes"

    def check_input(self, source: Section) -> None:
        """`source` is the section that sets the size of this layer's input."""
        found, needed, (side, num, classes, *_) = self.input_shape.size, self.output_shape.size, self.grid
        if found == needed:
            return
        formula = f"  side*side * (num*(coords+1) + classes) = {side}*{side} * ({num}*5 + {classes})"
        if source.kind != "connected":
            raise source.error(f"gives {self.input_shape}, {found} values, but [detection] needs {needed}\n{formula}")
        fitting, rest = divmod(found - side * side * 5 * num, side * side)
        other_cure = f", or change classes to {fitting}" if fitting > 0 and not rest else ""
        raise source.error(
            f"has output={found}, but [detection] needs {needed}\n{formula}\nSet output={needed}{other_cure}.",
            "output",
        )

    def forward(self, ops: Backend, b: Buffers) -> None:
        ops.copy(b.x, b.y)
        if self.softmax:
            ops.detection_softmax(b.y, self.grid)

    def backward(self, ops: Backend, b: Buffers) -> None:
        assert b.training and b.dx is not None
        ops.detection_loss(b.y, b.training.truth, self.grid, b.training.clock, self.index, b.dx, b.training.loss)

    def decode(self, ops: Backend, y: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [N, count, 4] as centre and size in fractions of the image, and scores [N, classes, count]."""
        batch, count = y.shape[0], self.grid.side**2 * self.grid.num
        boxes, scores = (
            ops.workspace("boxes", batch, count, 4),
            ops.workspace("scores", batch, self.classes, count),
        )
        ops.detection_decode(y, self.grid, boxes, scores)
        return boxes, scores

    def encode(self, corners: Floats, classes: NDArray[np.int64]) -> Floats:
        """One image's truth [cells, 5 + classes], from corners in fractions of the image (fill_truth_region).

        A cell holds one object: the first whose centre lies in it.
        """
        side = self.grid.side
        truth = np.zeros((side, side, 5 + self.classes), np.float32)
        for (left, top, right, bottom), class_id in zip(corners.clip(0, 1).tolist(), classes, strict=True):
            if min(right - left, bottom - top) < SMALLEST_BOX:
                continue
            x, y = (left + right) / 2 * side, (top + bottom) / 2 * side
            cell = truth[int(y), int(x)]
            if not cell[0]:
                cell[0] = cell[1 + class_id] = 1
                cell[-4:] = x % 1, y % 1, right - left, bottom - top
        return truth.reshape(side * side, -1)
