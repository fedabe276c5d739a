"""Pictures as people save them -> upright bytes, [height, width, channels]."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from darkpy.errors import DarkpyError
from darkpy.formats.files import PathLike, files_in

Pixels = NDArray[np.uint8]
Encoded = bytes | bytearray | memoryview  # the content of an image file
ImageLike = PathLike | Encoded | Image.Image | Pixels

NOT_PHOTOS = {"BUFR", "CUR", "EPS", "GRIB", "HDF5", "ICNS", "ICO", "MPEG", "WMF"}  # among Pillow's formats
MAX_PIXELS = 150_000_000
MODES = {1: "L", 3: "RGB"}
DEEP_MODES = ("I", "F")  # how the names of Pillow's modes with more than 8 bits begin
DARKEST = 16  # of 255. A deep image with nothing brighter looks black
JPEG_END = b"\xff\xd9"
PNG_END = b"IEND\xaeB`\x82"
MAX_EXIF_BYTES = 1 << 16
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
DRAWN = "_detections"  # ends the stem of a picture that `darkpy test` drew

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS takes its place
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")  # about malformed EXIF


class ImageSize(NamedTuple):
    """Of the upright picture."""

    width: int
    height: int
    rotated: bool  # EXIF turns or mirrors it


@cache
def _suffixes() -> tuple[str, ...]:
    Image.preinit()  # first, so that opening a JPEG does not try the rare formats before it
    readable = Image.registered_extensions().items()
    known = [suffix for suffix, kind in readable if kind in Image.OPEN and kind not in NOT_PHOTOS]
    # Pillow opens MPO as JPEG. It needs a plugin for HEIC, and such photos are then refused by name, not overlooked.
    return (".jpg", ".png", ".mpo", ".heic", ".heif", *known)


def is_image(path: str) -> bool:
    return path.lower().endswith(_suffixes())


def is_own_output(path: PathLike) -> bool:
    """Whether this is a picture that darkpy leaves: drawn detections, or the chart of a run."""
    stem, _, suffix = os.path.basename(path).rpartition(".")
    if suffix == "jpg":
        return stem.endswith(DRAWN) or stem == "predictions"
    return suffix == "png" and stem.endswith("_log") and Path(path).with_suffix(".csv").exists()


def images_in(folder: Path) -> list[Path]:
    return [Path(path) for path in files_in(folder) if is_image(path)]


def _check_size(what: PathLike, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise DarkpyError(f"{what}: {width}x{height} is over the limit of {MAX_PIXELS:,} pixels")


def _title(source: PathLike | Encoded) -> PathLike:
    return "the bytes" if isinstance(source, Encoded) else source


def _content(source: PathLike | Encoded) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, Encoded) else open(source, "rb")


@contextmanager
def _opened(source: PathLike | Encoded) -> Iterator[Image.Image]:
    what = _title(source)
    try:
        # Given a path, Pillow maps raw files into memory, and then misreads a rotated TIFF.
        with _content(source) as file, Image.open(file) as image:
            _check_size(what, image.width, image.height)
            yield image
    except UnidentifiedImageError as error:
        raise DarkpyError(f"{what}: not an image") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DarkpyError(f"{what}: cannot read the image: {getattr(error, 'strerror', None) or error}") from error


def _orientation(image: Image.Image) -> int:
    """1, which is upright, where EXIF is absent or malformed."""
    try:
        # Image.getexif, not the PNG plugin's, which decodes the whole file first.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1
    return int(value) if value in UPRIGHT else 1


def _tail(image: Image.Image, count: int) -> bytes:
    """The last bytes of a JPEG or a PNG that is open. Those of other formats tell nothing."""
    if image.format not in ("JPEG", "MPO", "PNG"):
        return b""
    assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
    descriptor = image.fp.fileno()
    return os.pread(descriptor, count, max(0, os.fstat(descriptor).st_size - count))


def read_size(path: PathLike) -> ImageSize:
    """Also finds damage quickly: an 8-bit image that ends as a JPEG or a PNG should is not decoded."""
    with _opened(path) as image:
        tail = _tail(image, MAX_EXIF_BYTES if image.format == "PNG" else len(JPEG_END))
        if image.format == "PNG" and (b"eXIf" in tail or b"Raw profile type exif" in tail):
            image.load()  # EXIF may follow the pixels
        orientation = _orientation(image)
        sideways = orientation >= 5 and image.format != "TIFF"  # whose size is already upright
        width, height = image.size[::-1] if sideways else image.size
        if image.mode.startswith(DEEP_MODES) or not tail.endswith((JPEG_END, PNG_END)):
            read_image(path)
    return ImageSize(width, height, rotated=orientation != 1)


def read_image(source: ImageLike, channels: int = 3, bgr: bool = False) -> Pixels:
    """`bgr` says that an array is in OpenCV's order. The other kinds of image know their own."""
    if channels not in MODES:
        raise DarkpyError(f"images have 1 or 3 channels, but the network takes {channels}: use forward()")
    if isinstance(source, np.ndarray):
        if (
            source.dtype != np.uint8
            or source.shape[2:] not in [(), (1,), (3,), (4,)]
            or source.ndim < 2
            or not source.size
        ):
            raise DarkpyError(f"an image array is uint8 [height, width, 3], not {source.dtype} {list(source.shape)}")
        _check_size("the array", source.shape[1], source.shape[0])
        if bgr and source.shape[2:] in [(3,), (4,)]:
            source = _swap_red_and_blue(source)
        if source.shape[2:] == (channels,):
            return np.ascontiguousarray(source)
        source = Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    if isinstance(source, Image.Image):
        _check_size("the image", source.width, source.height)
        return _upright_pixels(source.copy(), channels, "the image")
    if not isinstance(source, str | os.PathLike | Encoded):
        raise DarkpyError(
            f"an image is a path, a file's bytes, a PIL image or a uint8 array, not {type(source).__name__}"
        )
    with _opened(source) as image:
        return _upright_pixels(_decoded(image, source), channels, _title(source))


def _swap_red_and_blue(pixels: Pixels) -> Pixels:
    """A plane at a time, which is several times as fast as copying a reversed view."""
    swapped = pixels.copy()
    swapped[..., 0] = pixels[..., 2]
    swapped[..., 2] = pixels[..., 0]
    return swapped


def read_reduced(path: PathLike, channels: int, factor: int) -> Pixels:
    """With sides shorter by a factor of 2, 4 or 8. A JPEG is never decoded at its full size."""
    with _opened(path) as image:
        longer = max(image.size)
        image.draft(None, (image.width // factor, image.height // factor))
        pixels = _upright_pixels(_decoded(image, path), channels, path)
    if max(pixels.shape) < longer:
        return pixels
    return read_image(Image.fromarray(pixels[..., 0] if channels == 1 else pixels).reduce(factor), channels)


def _decoded(image: Image.Image, source: PathLike | Encoded) -> Image.Image:
    """A JPEG may lack its end marker. Its pixels are all there if filler before an added marker changes none."""
    try:
        image.load()
    except OSError:
        if image.format != "JPEG":
            raise
        with _content(source) as file:
            content = file.read().removesuffix(JPEG_END[:1])
        image = Image.open(io.BytesIO(content + JPEG_END))
        if image.tobytes() != Image.open(io.BytesIO(content + bytes(range(0x55, 0xFF)) + JPEG_END)).tobytes():
            raise
    return image


def _upright_pixels(image: Image.Image, channels: int, what: PathLike) -> Pixels:
    if 0 in image.size:
        raise DarkpyError("the image is empty")
    if (orientation := _orientation(image)) in UPRIGHT:
        image = image.transpose(UPRIGHT[orientation])
    if image.mode.startswith(DEEP_MODES):
        image = _eight_bits(image, what)
    if image.has_transparency_data:
        image = _opaque(image.convert("RGBA"))
    if image.mode != MODES[channels]:
        image = image.convert(MODES[channels])
    return np.asarray(image).reshape(image.height, image.width, channels)


def _eight_bits(image: Image.Image, what: PathLike) -> Image.Image:
    """Deep grey, which convert() would clip instead of scale. It is never stretched to its own range."""
    values = np.nan_to_num(np.asarray(image))
    low = values.min()
    high = values.max()
    if image.mode == "F" and high < 2:  # 0 to 1, which resampling may overshoot
        scaled = np.rint(values.clip(0, 1) * 255)
    elif image.mode == "F" or (image.mode == "I" and high <= 255):
        scaled = np.rint(values)
    else:
        scaled = values >> 8
    top = scaled.max()
    is_dark = top < DARKEST and low != high and not (image.mode == "F" and 0 < high < 2)
    if is_dark or top > 255:
        raise DarkpyError(
            f"{what}: its values go from {low:g} to {high:g}, so it would come out {'black' if is_dark else 'white'}. "
            "Scale them to 8 or 16 bits, or to floats from 0 to 1."
        )
    return Image.fromarray(scaled.clip(0).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """Alpha is dropped, as in Darknet, unless the picture is in it alone: one ink on a clear sheet."""
    colours = image.convert("RGB")
    if colours.getcolors(maxcolors=1) is None:
        return colours
    is_dark = np.mean(np.asarray(colours.getpixel((0, 0)))) < 128
    sheet = Image.new("RGBA", image.size, "white" if is_dark else "black")
    return Image.alpha_composite(sheet, image)
