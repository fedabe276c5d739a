"""Training examples as the network gets them, with the truth drawn in."""

import numpy as np
from PIL import Image

from darkpy.architecture import Architecture
from darkpy.backends.cpu import CpuBackend
from darkpy.data.dataset import Dataset
from darkpy.data.loader import Loader
from darkpy.drawing import contact_sheet, draw_detections
from darkpy.layers import Detector
from darkpy.results import Detection


def preview(dataset: Dataset, architecture: Architecture, count: int = 16) -> Image.Image:
    ops, shape, head = CpuBackend(), architecture.input_shape, architecture.head
    loader, size, pictures = Loader(dataset, architecture, seed=0), np.array([shape.width, shape.height]), []
    for number in range(count):
        pieces, truth = loader.example(number, shape)
        ops.compose([pieces], out := ops.empty((1, *shape)))
        # Read back from the truth, so that what is drawn is what is learnt.
        objects = head.objects(truth) if isinstance(head, Detector) else np.array([[0.5, 0.5, 1, 1, truth.argmax()]])
        corners = np.c_[(objects[:, :2] - objects[:, 2:4] / 2) * size, (objects[:, :2] + objects[:, 2:4] / 2) * size]
        boxes = [
            Detection(c, dataset.names[c] if dataset.names else str(c), 1, tuple(box))
            for c, box in zip(objects[:, 4].astype(int).tolist(), corners.tolist(), strict=True)
        ]
        pictures.append(draw_detections((ops.download(out)[0] * 255).round().astype(np.uint8), boxes, scores=False))
    return contact_sheet(pictures)
