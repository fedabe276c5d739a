"""What a network finds in an image."""

import copy
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, SupportsIndex, cast, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from darkpy.errors import DarkpyError, require
from darkpy.formats.images import ImageLike, read_image
from darkpy.runtime.image_refs import ImageRef

if TYPE_CHECKING:
    import supervision

NOTEBOOK_SIZE = (1024, 1024)  # the most that a notebook is given to store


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
    image_ref: ImageRef | None = None

    @overload
    def __getitem__(self, index: SupportsIndex) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | NDArray[np.bool_]) -> Self: ...

    def __getitem__(self, index: SupportsIndex | slice | NDArray[np.bool_]) -> Detection | Self:
        """A slice, a mask or an array of indices gives results of the same image."""
        if isinstance(index, slice) or (isinstance(index, np.ndarray) and index.ndim):
            chosen = copy.copy(self)
            chosen[:] = [self[i] for i in np.arange(len(self))[index].tolist()]
            return chosen
        return super().__getitem__(cast(SupportsIndex, index))

    @property
    def boxes(self) -> NDArray[np.float32]:
        """[n, 4]: x0, y0, x1, y1 in pixels."""
        return np.array([found.box for found in self], np.float32).reshape(-1, 4)

    @property
    def scores(self) -> NDArray[np.float32]:
        return np.array([found.score for found in self], np.float32)

    @property
    def class_ids(self) -> NDArray[np.int64]:
        return np.array([found.class_id for found in self], np.int64)

    def draw(self, image: ImageLike | None = None, *, bgr: bool = False) -> Image.Image:
        """The boxes and their labels on a copy of the image that they were found in, or of `image`."""
        from darkpy.runtime.drawing import draw_detections  # which imports this module

        if image is not None:
            return draw_detections(read_image(image, bgr=bgr), self)
        pixels = self.image_ref.pixels() if self.image_ref else None
        if pixels is None:
            raise DarkpyError("these detections no longer hold their image. Pass it: draw(image)")
        return draw_detections(pixels, self)

    def to_supervision(self) -> "supervision.Detections":
        require("supervision", "to_supervision")
        import supervision

        names = np.array([found.name for found in self], str)
        return supervision.Detections(
            xyxy=self.boxes, confidence=self.scores, class_id=self.class_ids, data={"class_name": names}
        )

    def _repr_png_(self) -> bytes | None:
        try:
            picture = self.draw()
        except DarkpyError:  # the image is gone, so the notebook shows the list
            return None
        picture.thumbnail(NOTEBOOK_SIZE)
        encoded = io.BytesIO()
        picture.save(encoded, "PNG")
        return encoded.getvalue()


def as_record(items: Sequence[Prediction]) -> dict[str, object]:
    """One image's results as `darkpy test --json` prints them."""
    records = [
        {"class": item.class_id, "name": item.name, "score": round(item.score, 6)}
        | ({"box": [round(value, 2) for value in item.box]} if isinstance(item, Detection) else {})
        for item in items
    ]
    return {"detections" if isinstance(items, Detections) else "classes": records}
