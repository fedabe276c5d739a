"""Training examples as the network gets them, with the truth drawn in."""

import numpy as np
from PIL import Image

from darkpy import layers
from darkpy.architecture import Architecture
from darkpy.backends.cpu import CpuBackend
from darkpy.data.dataset import Dataset
from darkpy.data.loader import Loader
from darkpy.drawing import contact_sheet, draw_detections
from darkpy.results import Detection


def preview(dataset: Dataset, architecture: Architecture, count: int = 16) -> Image.Image:
    ops, shape, head = CpuBackend(), architecture.input_shape, architecture.head
    loader, size, pictures = Loader(dataset, architecture, seed=0), np.array([shape.width, shape.height]), []
    for pixels, view, truth in map(loader.example, range(count)):
        ops.sample_image(pixels, view, out := ops.empty(shape))
        labels = [(int(truth.argmax()), np.r_[0, 0, size - 1])]
        if isinstance(head, layers.Detection):  # read back from the grid, so that what is drawn is what is learnt
            labels, side = [], head.grid.side
            for cell in np.flatnonzero(truth[:, 0]):
                centre, half = (truth[cell, -4:-2] + (cell % side, cell // side)) / side, truth[cell, -2:] / 2
                labels.append((int(truth[cell, 1:-4].argmax()), np.r_[(centre - half) * size, (centre + half) * size]))
        boxes = [
            Detection(c, dataset.names[c] if dataset.names else str(c), 1, tuple(box.tolist())) for c, box in labels
        ]
        pictures.append(draw_detections((ops.download(out) * 255).round().astype(np.uint8), boxes, scores=False))
    return contact_sheet(pictures)
