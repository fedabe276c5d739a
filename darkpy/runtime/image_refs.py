"""How a result finds its image again, without making a list of results as large as all their images."""

import os
import weakref
from collections import deque
from typing import Self

import numpy as np
from PIL import Image

from darkpy.formats.images import Encoded, ImageLike, Pixels, read_image

KEPT_BYTES = 256 << 20
LEAST_BYTES = 64 << 10  # that an image counts for, which bounds their number too


class ImageRef:
    """An image as the caller gave it. It is never copied, and is decoded again when asked for."""

    def __init__(self, source: ImageLike, bgr: bool = False) -> None:
        self._source: ImageLike | None = os.path.abspath(source) if isinstance(source, str | os.PathLike) else source
        self._weak = weakref.ref(source) if isinstance(source, np.ndarray | Image.Image) else None
        self._bgr = bgr

    def release(self) -> None:
        """From now on, the image lasts only as long as the caller holds it."""
        self._source = None

    def pixels(self) -> Pixels | None:
        source = self._weak() if self._weak else self._source
        return None if source is None else read_image(source, bgr=self._bgr)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, object]:
        """Only a path goes to another process."""
        return {"_source": self._source if isinstance(self._source, str) else None, "_weak": None, "_bgr": False}


class RecentImages:
    """Lets results hold the images of a network's latest call, and KEPT_BYTES of earlier ones. Paths cost nothing."""

    def __init__(self) -> None:
        self._held: deque[tuple[weakref.ref[ImageRef], int]] = deque()
        self._bytes = 0

    def refer_to(self, source: ImageLike, decoded_bytes: int, bgr: bool) -> ImageRef:
        ref = ImageRef(source, bgr)
        if not isinstance(source, str | os.PathLike):
            size = max(LEAST_BYTES, len(source) if isinstance(source, Encoded) else decoded_bytes)
            self._held.append((weakref.ref(ref), size))
            self._bytes += size
        return ref

    def release_oldest(self) -> None:
        while self._bytes > KEPT_BYTES:
            weak, size = self._held.popleft()
            self._bytes -= size
            if ref := weak():
                ref.release()
