"""Which part of an image a network sees in inference."""

from darkpy.backends.structs import View
from darkpy.layers.base import Shape


def window_view(left: float, top: float, width: float, height: float, target: Shape) -> View:
    """A rectangle of the source, stretched over the input as Darknet's resize_image does.

    The corner pixels of both coincide, and there is no anti-aliasing. Pillow and OpenCV do otherwise.
    """
    across, down = (width - 1) / max(target.width - 1, 1), (height - 1) / max(target.height - 1, 1)
    return View(left, across, 0, top, 0, down)


def stretched(width: int, height: int, target: Shape) -> View:
    return window_view(0, 0, width, height, target)


def centred(width: int, height: int, target: Shape) -> View:
    """The image resized until it just covers the input (resize_min), and then its middle."""
    scale = max(target.width / width, target.height / height)
    covering = Shape(max(target.height, int(height * scale)), max(target.width, int(width * scale)), target.channels)
    view = stretched(width, height, covering)
    left, top = (covering.width - target.width) // 2, (covering.height - target.height) // 2
    return view._replace(left=left * view.xx, top=top * view.yy)
