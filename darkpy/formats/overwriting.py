"""What an output may not replace."""

import os

from darkpy.errors import DarkpyError
from darkpy.formats.files import PathLike
from darkpy.formats.weights import is_weights


def refuse_overwriting(output: PathLike | None, *inputs: PathLike | None) -> None:
    """For an output that the user names. It may replace neither an input nor anyone's weights."""
    if output is None or not os.path.isfile(output):
        return
    if any(path and os.path.exists(path) and os.path.samefile(path, output) for path in inputs):
        raise DarkpyError(f"{output}: is one of this command's inputs. Choose another name for the output.")
    if is_weights(output):
        raise DarkpyError(f"{output}: holds weights, which would be lost. Choose another name for the output.")
