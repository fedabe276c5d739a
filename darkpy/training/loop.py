"""The training loop: steps, scores, checkpoints, and a clean stop."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, islice
from pathlib import Path

from darkpy.backends.cpu.limits import available_cores, available_memory
from darkpy.backends.cuda import CudaDevice
from darkpy.backends.precision import Precision
from darkpy.data.loader import CACHE_BYTES, Example, Loader
from darkpy.distributed.ranks import Stopped, world
from darkpy.errors import DarkpyError, log
from darkpy.evaluation.score import PROTOCOLS, find_objects, score_classes, score_objects
from darkpy.formats.files import PathLike
from darkpy.runtime.network import Network
from darkpy.runtime.signals import deferred_signals
from darkpy.training import demo
from darkpy.training.history import History
from darkpy.training.options import Options
from darkpy.training.run import Outcome, Run
from darkpy.training.saver import Saver
from darkpy.training.status import Status
from darkpy.training.trainer import Diverged, StepResult

SAVE_SECONDS = 120  # between checkpoints, or longer if saving would take over 2% of the time
MOST_WORKERS = 16
WORKERS_FROM = 2000  # examples in a run; a shorter one is over before they pay for their start


def train_with_report(
    cfg: PathLike | Network, weights: PathLike | None, options: Options, on_step: Callable[[Status], None] | None
) -> Outcome:
    """For the commands, which print the report last."""
    if options.precision == Precision.INT16:  # before the data is read
        Precision.INT16.require_training()
    with world().together():
        if demo.is_wanted(options):
            return demo.demonstrate(cfg, weights, options, on_step)
        return Outcome(Loop(Run(cfg, weights, options), on_step).run())


def steps_between_scores(max_batches: int) -> int:
    return max(100, max_batches // 20)


class Loop:
    def __init__(self, run: Run, on_step: Callable[[Status], None] | None) -> None:
        self.setup = run
        self.on_step = on_step
        self.trainer = run.trainer
        self.network = run.trainer.network
        self.files = run.files
        self.state = run.state
        self.ranks = run.ranks
        self.max_batches = run.architecture.config.schedule.max_batches
        self.last_step = min(self.max_batches, run.options.stop_at or self.max_batches)
        self.saved_step = self.state.step if run.continues else None
        self.save_at = time.monotonic() + SAVE_SECONDS
        self._wrote_weights = False  # since the last checkpoint, which therefore does not know of them
        # Only the leader has these.
        self.history: History | None = None
        self.saver: Saver | None = None

    def run(self) -> Path:
        where = self.network.device if self.ranks.size == 1 else f"{self.ranks.size} ranks like {self.network.device}"
        log.info(f"Training on {where}: {self.state.batch} images a step, {self.trainer.config.mini_batch} a pass.")
        with ExitStack() as stack:
            self.ranks.gather(None)  # all have read the files that the leader may now move
            if self.ranks.leads:
                self._open_files(stack)
            examples = stack.enter_context(closing(self._examples()))
            stack.enter_context(self._advising())
            stack.enter_context(self.network.selector.paused())
            stack.enter_context(self.network.unchecked())  # early validations may overflow, and then score low
            signals = stack.enter_context(deferred_signals())
            self._steps(examples, signals)
            return self._end(signals)

    def _open_files(self, stack: ExitStack) -> None:
        run = self.setup
        stack.enter_context(self.files.claimed())
        self.saver = Saver(run)
        history = History(
            self.files,
            terms=run.architecture.heads[-1].loss_terms,
            score_name="valid_ap50" if self.network.is_detector else "valid_top1",
            steps_done=self.state.step,
            tensorboard=run.options.tensorboard,
        )
        self.history = stack.enter_context(closing(history))

    def _examples(self) -> Generator[Example, None, None]:
        run = self.setup
        cache = min(CACHE_BYTES, available_memory() // 4 // self.ranks.sharing_cores)
        loader = Loader(run.dataset, run.architecture, self.state.seed, cache, self.network.backend.stage)
        numbers = chain.from_iterable(map(self.trainer.share, range(self.state.step, self.last_step)))
        share = len(self.trainer.share(0))
        # The CPU is slower than the loader's threads, and needs every core itself. A GPU outruns what the GIL allows.
        on_gpu = isinstance(self.network.backend, CudaDevice)
        if on_gpu and share * (self.last_step - self.state.step) >= WORKERS_FROM:
            workers = min(MOST_WORKERS, available_cores() // self.ranks.sharing_cores - 1)
            return loader.stream(numbers, ahead=256, workers=max(0, workers))
        return loader.stream(numbers, ahead=min(2 * share, 128))

    def _steps(self, examples: Iterator[Example], signals: list[int]) -> None:
        state = self.state
        keep_every = self.setup.options.keep_every
        started = time.monotonic()
        first = state.step
        while state.step < self.last_step:
            before = time.monotonic()
            result = self._step(examples)
            now = time.monotonic()
            state.step = result.step
            speed = state.batch / (now - before)
            seconds_left = (self.last_step - state.step) * (now - started) / (state.step - first)

            score = self._score() if self._scoring_due() else None
            if self.history:
                self.history.add(result, speed, score)
            if keep_every and state.step % keep_every == 0:
                self._save_weights(str(state.step))
            self._report(Status(result, self.last_step, speed, seconds_left, state.batch, score), signals)
            if state.step == self.last_step:
                return

            stop = self._agreed_signal(signals)
            if stop:
                self._save_and_say_so()
                self.ranks.gather(None)  # a launcher may end the job as soon as one rank has left
                raise Stopped(stop)
            if self._saving_due():
                self._save()

    def _step(self, examples: Iterator[Example]) -> StepResult:
        batch = []
        trouble = None
        try:
            batch = list(islice(examples, len(self.trainer.share(0))))
        except DarkpyError as error:  # an image is damaged in a way that only decoding shows, or has gone
            trouble = error
        trouble = next(filter(None, self.ranks.gather(trouble)), None)  # of any rank
        if trouble:
            if self.state.step:
                self._save()
            self.ranks.gather(None)
            raise trouble
        return self.trainer.step_on(iter(batch))

    def _report(self, status: Status, signals: list[int]) -> None:
        """A callback that fails costs no work. Nor does a reader of our output that a signal ended before us."""
        try:
            if self.on_step:
                self.on_step(status)
        except BaseException as error:
            if not (signals and isinstance(error, OSError)):
                self._save_and_say_so()
                raise

    def _agreed_signal(self, signals: list[int]) -> int:
        """One that any rank has had, or 0."""
        return max(self.ranks.gather(signals[0] if signals else 0))

    def _end(self, signals: list[int]) -> Path:
        is_complete = self.state.step == self.max_batches
        if is_complete:
            self._save()
            self._save_weights("final")
        else:
            self._save_and_say_so()
        weights = self.files.weights("final" if is_complete else "last")
        stop = self._agreed_signal(signals)  # which also makes sure that the file is there when any rank returns
        if stop:
            log.info(f"The last step was done before the signal came. The weights are in {weights}.")
            self.ranks.gather(None)
            raise Stopped(stop)
        return weights

    def _scoring_due(self) -> bool:
        every = self.setup.options.score_every or steps_between_scores(self.max_batches)
        is_due = self.state.step == self.max_batches or self.state.step % every == 0
        return self.setup.validation is not None and is_due

    def _saving_due(self) -> bool:
        if self._wrote_weights:  # or a resumed run could replace the best by a worse one
            return True
        every = self.setup.options.save_every
        return self.state.step % every == 0 if every else time.monotonic() > self.save_at

    def _score(self) -> float:
        dataset = self.setup.validation
        state = self.state
        assert dataset is not None
        if self.network.is_detector:
            score = score_objects(find_objects(self.network, dataset, ranks=self.ranks), dataset.metric).map
            words = f"mAP {score:.4f} ({PROTOCOLS[dataset.metric]})"
        else:
            accuracy = score_classes(self.network, dataset, ranks=self.ranks)
            score = accuracy.top1
            words = f"top-1 {accuracy.top1:.4f}, top-5 {accuracy.top5:.4f}"
        if state.best_score is None or score > state.best_score:
            state.best_score = score
            self._save_weights("best")
            words += ", the best so far"
        log.info(f"Step {state.step}: validation {words}")
        return score

    def _save_weights(self, which: str) -> None:
        if self.saver:
            self.saver.save_weights(which)
        self._wrote_weights = True

    def _save(self) -> None:
        started = time.monotonic()
        if self.history:
            self.history.flush()
        if self.saver:
            self.saver.save_checkpoint()
        self.saved_step = self.state.step
        self._wrote_weights = False
        if self.history:
            self.history.draw()
        self.save_at = time.monotonic() + max(SAVE_SECONDS, 50 * (time.monotonic() - started))

    def _save_and_say_so(self) -> None:
        self._save()
        log.info(f"Stopped after step {self.state.step}, which is saved. To go on, {self.setup.to_go_on()}.")

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """Adds to an error what is left of the run, and what to do."""
        try:
            yield
        except Diverged as error:
            cure = "Lower learning_rate, or add burn_in"
            if not self.saved_step:
                raise Diverged(f"{error}\nNothing was saved. {cure}.") from None
            kept = f"{self.files.weights('last')} holds step {self.saved_step}"
            caveat = "If the loss was already huge at that step, start a new run instead."
            raise Diverged(f"{error}\n{kept}. {cure}. Then, to go on, {self.setup.to_go_on()}.\n{caveat}") from None
        except DarkpyError as error:
            if self.saved_step:
                error.args = (
                    f"{error}\nStep {self.saved_step} is saved. Mend this and, to go on, {self.setup.to_go_on()}.",
                )
            raise
