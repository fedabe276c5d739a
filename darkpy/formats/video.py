"""Video files, cameras and streams, through PyAV."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darkpy.errors import DarkpyError, require, suggestion
from darkpy.formats.files import PathLike, replacing
from darkpy.formats.images import Pixels

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".ts", ".mts", ".ogv"}
SCHEMES = ("http", "https", "rtmp", "rtmps", "rtsp", "rtsps", "tcp", "udp")
STREAM_TIMEOUT = 15  # seconds without data
TICK = Fraction(1, 90_000)  # of a second, in what we write
DURATION_SLACK = 0.25  # seconds; a whole file's header and packets may differ by this and a frame
MOST_READ_ERRORS = 100  # in a row; a camera that is unplugged gives them without end


class Frame(NamedTuple):
    pixels: Pixels  # upright RGB
    seconds: float  # since the first
    pixel_aspect: Fraction = Fraction(1)  # a pixel's width over its height, as it is shown


class BadVideo(DarkpyError):
    """A video cannot be read, or not all of it. Others may still be."""


@dataclass(frozen=True)
class Stream:
    """A video on the network. It prints without the password and the query of its URL, which may be secret."""

    url: str = field(repr=False)

    def __str__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.url)

    @property
    def stem(self) -> str:
        return re.sub(r"[^\w-]", "_", Path(str(self)).stem)[:100]


VideoSource = Path | Stream


def parse_source(given: PathLike | int) -> Path | Stream:
    """A URL is a stream, a number is a camera, and anything else a path."""
    if isinstance(given, int):
        return Path(f"/dev/video{given}")
    if not isinstance(given, str | os.PathLike):
        raise DarkpyError(f"a video is a path, a URL or a camera's number, not {type(given).__name__}")
    if isinstance(given, str) and (url := re.match(r"(\w+)://", given)):
        if url[1] not in SCHEMES:
            raise DarkpyError(f"{Stream(given)}: unknown kind of stream. {suggestion(url[1], SCHEMES)}")
        return Stream(given)
    return Path(given)


def is_camera(source: VideoSource) -> bool:
    return str(source).startswith("/dev/video")


def is_live(source: VideoSource) -> bool:
    return isinstance(source, Stream) or is_camera(source)


def is_video(source: VideoSource) -> bool:
    return isinstance(source, Stream) or source.suffix.lower() in SUFFIXES or is_camera(source)


@contextmanager
def _explained(source: VideoSource, action: str, kind: type[DarkpyError] = DarkpyError) -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        reason = f"no answer for {STREAM_TIMEOUT} seconds" if isinstance(error, av.ExitError) else error.strerror
        raise kind(f"{source}: cannot {action} the video: {reason}") from None  # FFmpeg's error has the whole URL


class Video:
    """`frames` goes on past damage. Once it has ended, `damage` says what was wrong, if anything."""

    def __init__(self, source: VideoSource, container: Any) -> None:
        self.source = source
        self._container = container
        self._stream = container.streams.video[0]
        self.rate = Fraction(self._stream.average_rate or self._stream.guessed_rate or 25)
        # Matroska and MPEG-TS give a duration but no count, and a live source gives neither.
        self.length: int | None = self._stream.frames or round(self._stated_seconds * self.rate) or None
        self.frames = self._frames()
        self._bad_places = 0
        self._cut = ""

    @property
    def _stated_seconds(self) -> float:
        import av

        if self._container.format.name == "avi":  # whose duration FFmpeg shortens to suit the file's size
            return float(self._stream.frames * self._stream.time_base)
        return float((self._container.duration or 0) / av.time_base)

    @property
    def damage(self) -> str:
        found = [self._cut] if self._cut else []
        if self._bad_places:
            found.append(
                "has damage in 1 place" if self._bad_places == 1 else f"has damage in {self._bad_places} places"
            )
        return ", and ".join(found)

    def _packets(self) -> Iterator[Any]:
        """Of all streams. It ends with an empty one, which drains the decoder."""
        import av

        has_no_length = isinstance(self.source, Stream) and (self._container.size or 0) <= 0
        failures = 0
        while failures < MOST_READ_ERRORS:
            try:
                for packet in self._container.demux():
                    failures = 0
                    yield packet
                return
            except av.ExitError:
                self._cut = f"sent nothing for {STREAM_TIMEOUT} seconds"
                break
            except av.FFmpegError as error:
                if has_no_length and error.errno == errno.EIO:  # how FFmpeg says that the server has hung up
                    break
                self._bad_places += 0 if failures else 1
                failures += 1
        last = av.Packet()
        last.stream = self._stream
        last.time_base = self._stream.time_base
        yield last

    def _decoded(self) -> Iterator[Any]:
        import av

        end = 0.0  # of the latest packet of any stream, in seconds
        for packet in self._packets():
            time = packet.dts if packet.pts is None else packet.pts
            if time is not None:
                end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != self._stream.index:
                continue
            try:
                frames = packet.decode()
            except av.FFmpegError:
                self._bad_places += 1
                continue
            if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
                self._bad_places += 1
            yield from frames

        # A file that is cut between packets gives no error. Only its header shows that more should follow.
        stated = self._stated_seconds
        if end < stated - DURATION_SLACK - 1 / self.rate:
            self._cut = f"is cut short, at {end:.1f} of its {stated:.1f} seconds"

    def _frames(self) -> Iterator[Frame]:
        aspect = Fraction(self._stream.sample_aspect_ratio or 1)
        start = None
        for number, frame in enumerate(self._decoded()):
            seconds = float(number / self.rate) if frame.time is None else frame.time
            if start is None:
                start = seconds
            stored = Frame(frame.to_ndarray(format="rgb24"), seconds - start, aspect)
            matrix = frame.side_data.get("DISPLAYMATRIX")
            yield stored if matrix is None else _as_shown(stored, bytes(matrix))


def _as_shown(frame: Frame, display_matrix: bytes) -> Frame:
    """Applies quarter turns and mirroring. The matrix shows the pixel (x, y) at (a x + c y, b x + d y)."""
    (a, b, _), (c, d, _), _ = np.frombuffer(display_matrix, np.int32).reshape(3, 3).tolist()
    pixels = frame.pixels
    aspect = frame.pixel_aspect
    across, down = a, d
    if abs(b) > abs(a):
        pixels = pixels.transpose(1, 0, 2)
        aspect = 1 / aspect
        across, down = c, b
    if across < 0:
        pixels = pixels[:, ::-1]
    if down < 0:
        pixels = pixels[::-1]
    return Frame(np.ascontiguousarray(pixels), frame.seconds, aspect)


@contextmanager
def read_video(source: VideoSource) -> Iterator[Video]:
    require("av", "Video")
    import av

    with _explained(source, "read", BadVideo):
        if isinstance(source, Stream):
            container = av.open(source.url, timeout=STREAM_TIMEOUT)
        else:
            # An absolute path, so that a name with a colon is not taken for a protocol.
            container = av.open(str(source.absolute()), format="v4l2" if is_camera(source) else None)
    with container:
        if not container.streams.video:
            raise BadVideo(f"{source}: holds no video")
        yield Video(source, container)


@contextmanager
def write_video(path: Path, rate: Fraction) -> Iterator[Callable[[Frame], None]]:
    """Gives a function that adds a frame to an H.264 file. Frames keep their times and the shape of their pixels."""
    import av

    with replacing(path) as file, _explained(path, "write"), av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate.limit_denominator(1001), {"preset": "veryfast"})
        last = -1  # the time of the latest frame, in ticks

        def add(frame: Frame) -> None:
            nonlocal last
            height, width, _ = frame.pixels.shape
            even = np.pad(frame.pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")  # as H.264's colours need
            if last < 0:
                codec = stream.codec_context
                codec.height, codec.width, _ = even.shape
                codec.sample_aspect_ratio = frame.pixel_aspect
                codec.time_base = TICK
            picture = av.VideoFrame.from_ndarray(even, "rgb24")
            last = max(last + 1, round(frame.seconds / TICK))
            picture.pts = last
            picture.time_base = TICK
            container.mux(stream.encode(picture))

        yield add
        container.mux(stream.encode(None))
