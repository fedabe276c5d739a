"""`darkpy.train`."""

from collections.abc import Callable
from pathlib import Path

from darkpy.data.dataset import Dataset
from darkpy.errors import log, suggesting_keywords
from darkpy.formats.files import PathLike
from darkpy.progress import ipython_bar
from darkpy.runtime.network import Network
from darkpy.training.loop import train_with_report
from darkpy.training.options import Options
from darkpy.training.status import Status, reporting_to


@suggesting_keywords
def train(
    cfg: PathLike | Network,
    weights: PathLike | None = None,
    *,
    data: PathLike | Dataset | None = None,
    split: str | None = None,
    backup: PathLike | None = None,
    batch: int | None = None,
    subdivisions: int | None = None,
    max_batches: int | None = None,
    stop_at: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    clip: bool | None = None,
    save_every: int | None = None,
    keep_every: int | None = None,
    score_every: int | None = None,
    tensorboard: bool = False,
    resize: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    conv: str = "auto",
    on_step: Callable[[Status], None] | None = None,
) -> Path:
    """Trains as `darkpy train` does, and returns the path of the final weights, or with `stop_at` of the last.

    The keywords are the command's options. None takes the value from the resumed run, or else from the cfg or the
    data. `keep_every` leaves a numbered copy of the weights every so many steps, and `on_step` is called after each.
    A loaded network may stand for the cfg, and is then trained in place, on its own device.
    Without data, `max_batches` or `resume`, it gives the demonstration. Under mpiexec, all ranks must make this call.
    """
    options = Options(
        data=data,
        split=split,
        backup=backup,
        batch=batch,
        subdivisions=subdivisions,
        max_batches=max_batches,
        stop_at=stop_at,
        seed=seed,
        resume=resume,
        overwrite=overwrite,
        clip=clip,
        save_every=save_every,
        keep_every=keep_every,
        score_every=score_every,
        tensorboard=tensorboard,
        resize=resize,
        device=device,
        precision=precision,
        threads=threads,
        conv=conv,
    )
    with ipython_bar() as update:
        outcome = train_with_report(cfg, weights, options, on_step or reporting_to(update))
    if outcome.report:
        log.info(outcome.report)
    return outcome.weights
