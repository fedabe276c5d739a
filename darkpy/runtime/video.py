"""Detection in a video, frame by frame. A thread decodes while the network runs."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from itertools import count, islice, takewhile
from typing import Self

from darkpy.formats.images import Pixels
from darkpy.formats.video import BadVideo, Frame, Video, VideoSource, is_live, read_video
from darkpy.runtime.image_refs import ImageRef
from darkpy.runtime.prefetch import prefetched
from darkpy.runtime.results import Detections

Detect = Callable[[list[Pixels]], list[Detections]]


class FrameDetections(Detections):
    """One frame's objects. `number` counts from 0, `time` is in seconds since the first, and `pixels` is RGB."""

    def __init__(self, found: Detections, frame: Frame, number: int) -> None:
        super().__init__(found)
        self.best_score = found.best_score
        self.image_ref = ImageRef(frame.pixels)
        self.number = number
        self.time = frame.seconds
        self.pixels = frame.pixels
        self.pixel_aspect = frame.pixel_aspect

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickled reference drops its image, but a frame brings its pixels along."""
        self.__dict__.update(state)
        self.image_ref = ImageRef(self.pixels)


class VideoDetections:
    """An iterator over an open video. It closes at its end, in a `with`, or when it is dropped.

    `rate` is in frames a second. `length` is their number, which may be an estimate, or None where it is not known.
    """

    def __init__(self, source: VideoSource, detect: Detect, batch: int) -> None:
        self._opened = ExitStack()
        video = self._opened.enter_context(read_video(source))
        self.rate = video.rate
        self.length = video.length
        # A live frame does not wait for others to fill a batch.
        self._frames = _detect_frames(video, self._opened, detect, batch=1 if is_live(source) else batch)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FrameDetections:
        return next(self._frames)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._frames.close()
        self._opened.close()


def _detect_frames(
    video: Video, opened: ExitStack, detect: Detect, batch: int
) -> Generator[FrameDetections, None, None]:
    done = 0
    with opened, closing(prefetched(lambda _: next(video.frames, None), count(), batch, threads=1)) as decoded:
        frames = filter(None, takewhile(bool, decoded))
        while some := list(islice(frames, batch)):
            for frame, found in zip(some, detect([frame.pixels for frame in some]), strict=True):
                yield FrameDetections(found, frame, number=done)
                done += 1
    if not done:
        raise BadVideo(f"{video.source}: gave no frames")
    if video.damage:
        raise BadVideo(f"{video.source}: {video.damage}. The {done} frames that could be read are done.")
