"""What a network finds in an image."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prediction:
    """A classifier's opinion of one class."""

    class_id: int
    name: str
    score: float


@dataclass(frozen=True)
class Detection(Prediction):
    """An object. `box` is x0, y0, x1, y1 in pixels of the upright image, clipped to it."""

    box: tuple[float, float, float, float]


class Detections(list[Detection]):
    """One image's objects, best first. `best_score` is the highest of any box, also when none passed the threshold."""

    best_score = 0.0
