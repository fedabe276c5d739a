"""What a run reports after each step."""

from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from darkpy.progress import Update
from darkpy.training.trainer import StepResult


class Status(NamedTuple):
    result: StepResult
    last_step: int
    images_per_second: float
    seconds_left: float
    batch: int
    score: float | None = None  # on the validation images, if they were scored after this step


def reporting_to(update: Update) -> Callable[[Status], None]:
    """An `on_step` that moves a progress bar."""
    average = None
    last_score = ""

    def on_step(status: Status) -> None:
        nonlocal average, last_score
        result = status.result
        left = timedelta(seconds=round(status.seconds_left))
        average = result.loss if average is None else 0.9 * average + 0.1 * result.loss  # as Darknet smooths it
        if status.score is not None:
            last_score = f"  valid {status.score:.3f}"
        pace = f"{status.images_per_second:.1f} images/s  {left} left"
        update(result.step, status.last_step, f"loss {average:.4f}{last_score}  rate {result.rate:.2g}  {pace}")

    return on_step
