"""The training loop: steps, scores, checkpoints, and a clean stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from darkpy.backends.cpu import available_memory
from darkpy.data.loader import CACHE_BYTES, Example, Loader
from darkpy.errors import DarkpyError, log
from darkpy.evaluation.score import PROTOCOLS, find_objects, score_classes, score_objects
from darkpy.formats.files import PathLike
from darkpy.network import Network
from darkpy.training.checkpoints import save_state, save_weights
from darkpy.training.history import History
from darkpy.training.run import Options, Run
from darkpy.training.trainer import Diverged, StepResult

SAVE_SECONDS = 120  # between checkpoints, or longer if saving would take over 2% of the time


class Status(NamedTuple):
    result: StepResult
    last_step: int
    images_per_second: float
    seconds_left: float


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after its checkpoint was saved."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


def train(
    cfg: PathLike | Network,
    weights: PathLike | None = None,
    *,
    on_step: Callable[[Status], None] | None = None,
    **options: Any,
) -> Path:
    """Trains as `darkpy train` does, and returns the path of the final weights.

    `Options` lists the keywords. A loaded network may stand for the cfg, and is then trained in place.
    """
    return Loop(Run(cfg, weights, Options(**options)), on_step).run()


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted in the list instead of acted on. A second one acts at once."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def note(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(number, before[signal.Signals(number)])

    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Loop:
    def __init__(self, run: Run, on_step: Callable[[Status], None] | None) -> None:
        self.setup, self.on_step = run, on_step
        self.trainer, self.network, self.files, self.state = (
            run.trainer,
            run.trainer.network,
            run.files,
            run.state,
        )
        self.saved_step = self.state.step if run.options.resume and self.files.state.exists() else None
        self.max_batches = run.architecture.recipe.schedule.max_batches
        self.saved_best = self.state.best_score
        self.save_at = time.monotonic() + SAVE_SECONDS
        assert run.architecture.head is not None
        self.score_name = "valid_ap50" if self.network.is_detector else "valid_top1"
        terms = run.architecture.head.loss_terms
        self.history = History(self.files.log, terms, self.score_name, self.state.step, run.options.tensorboard)

    def run(self) -> Path:
        run, state = self.setup, self.state
        log.info(
            f"Training on {self.network.device}: {state.batch} images a step, "
            f"{state.batch // state.subdivisions} a pass."
        )
        cache = min(CACHE_BYTES, available_memory() // 4)
        loader = Loader(run.dataset, run.architecture, state.seed, cache, self.network.ops.stage)
        examples = loader.stream(state.step * state.batch, ahead=min(2 * state.batch, 128))
        with closing(self.history), closing(examples), self._advising(), _deferred_signals() as signals:
            started, first = time.monotonic(), state.step
            while state.step < self.max_batches:
                before = time.monotonic()
                result = self._step(examples)
                now = time.monotonic()
                state.step, pace = result.step, (now - started) / (result.step - first)
                last_step = self.max_batches
                if run.seconds:
                    last_step = min(last_step, state.step + max(0, int((started + run.seconds - now) / pace)))
                finished = state.step >= last_step
                speed = state.batch / (now - before)
                self.history.add(result, speed, self._score() if self._scoring_due(finished) else None)
                if self.on_step:
                    self.on_step(Status(result, last_step, speed, (last_step - state.step) * pace))
                if run.options.keep_every and state.step % run.options.keep_every == 0:
                    save_weights(self.network, self.files.weights(str(state.step)))
                if finished:
                    break
                if signals or self._saving_due():
                    self._save()
                if signals and self.saved_step == state.step:
                    log.info(f"Stopped after step {state.step}, which is saved. Add --resume to go on.")
                    raise Interrupted(signals[0])
            self._save()
            save_weights(self.network, self.files.weights("final"))
        return self.files.weights("final")

    def _step(self, examples: Iterator[Example]) -> StepResult:
        try:
            batch = list(islice(examples, self.state.batch))
        except DarkpyError:  # an image is damaged in a way that only decoding shows, or has gone
            if self.state.step:
                self._save()
                log.info(f"Step {self.state.step} is saved. Mend this, then add --resume.")
            raise
        return self.trainer.step_on(iter(batch))

    def _scoring_due(self, finished: bool) -> bool:
        every = self.setup.options.score_every or max(100, self.max_batches // 20)
        return self.setup.validation is not None and (finished or self.state.step % every == 0)

    def _saving_due(self) -> bool:
        if self.state.best_score != self.saved_best:  # or a resumed run could replace the best by a worse one
            return True
        every = self.setup.options.save_every
        return self.state.step % every == 0 if every else time.monotonic() > self.save_at

    def _score(self) -> float:
        dataset, state = self.setup.validation, self.state
        assert dataset is not None
        if self.network.is_detector:
            score = score_objects(find_objects(self.network, dataset), dataset.metric).map
            words = f"mAP {score:.4f} ({PROTOCOLS[dataset.metric]})"
        else:
            accuracy = score_classes(self.network, dataset)
            score, words = accuracy.top1, f"top-1 {accuracy.top1:.4f}, top-5 {accuracy.top5:.4f}"
        best = not dataset.is_test and (state.best_score is None or score > state.best_score)
        if best:
            state.best_score = score
            save_weights(self.network, self.files.weights("best"))
        log.info(f"Step {state.step}: validation {words}{', the best so far' * best}")
        return score

    def _save(self) -> None:
        started = time.monotonic()
        save_state(self.files.state, self.state, self.trainer)
        self.saved_step, self.saved_best = self.state.step, self.state.best_score
        save_weights(self.network, self.files.weights("last"))
        self.history.draw()
        self.save_at = time.monotonic() + max(SAVE_SECONDS, 50 * (time.monotonic() - started))

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """Adds to a divergence what is left of the run, and what to try."""
        try:
            yield
        except Diverged as error:
            last = self.files.weights("last")
            kept = f"{last} holds step {self.saved_step}" if self.saved_step else "Nothing was saved"
            raise Diverged(f"{error}\n{kept}. Lower learning_rate, or add burn_in.") from None
