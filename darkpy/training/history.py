"""A run's log: a CSV row for each step, a chart of it, and optionally TensorBoard events."""

import csv
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from darkpy.errors import require
from darkpy.formats.files import explained, read_lines, replacing, write_text
from darkpy.training.trainer import StepResult


class History:
    def __init__(self, path: Path, terms: tuple[str, ...], score_name: str, steps_done: int, tensorboard: bool) -> None:
        """Rows past `steps_done` are dropped, since a resumed run takes those steps again."""
        self.path, self.terms, self.score_name = path, terms, score_name
        self.columns = ["step", "loss", *terms, "rate", "images_per_second", score_name]
        self._events = None
        if tensorboard:
            require("tensorboard", "--tensorboard")
            from tensorboard.summary import Writer

            self._events = Writer(str(path.with_name(f"{path.stem}_tensorboard")))
        earlier = [line for _, line in read_lines(path)] if steps_done and path.exists() else []
        kept = [
            line
            for line in earlier
            if (step := line.partition(",")[0]).isdecimal() and "," in line and int(step) <= steps_done
        ]
        write_text(path, "\n".join([",".join(self.columns), *kept, ""]))

    def add(self, result: StepResult, speed: float, score: float | None) -> None:
        values = [result.loss, *result.terms.values(), result.rate, speed, score]
        with explained(self.path, "write"), open(self.path, "a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(
                [result.step, *("" if v is None else f"{v:.6g}" for v in values)]
            )
        if self._events:
            for name, value in zip(self.columns[1:], values, strict=True):
                if value is not None:
                    self._events.add_scalar(name, value, result.step)

    def close(self) -> None:
        if self._events:
            self._events.close()

    def draw(self) -> None:
        """Where the plot extra is installed."""
        if not find_spec("matplotlib"):
            return None
        from matplotlib.figure import Figure

        table = np.atleast_1d(np.genfromtxt(self.path, delimiter=",", names=True, invalid_raise=False))
        figure = Figure((9, 7), layout="constrained")
        losses, scores, rates = figure.subplots(3, sharex=True, height_ratios=(3, 1.5, 1))
        span = max(1, len(table) // 200)  # steps averaged into one point
        for name in ("loss", *self.terms) if len(self.terms) > 1 else ("loss",):
            x, y = (table[key][: len(table) // span * span].reshape(-1, span).mean(axis=1) for key in ("step", name))
            losses.plot(
                x,
                y,
                label=name.replace("_", " "),
                **({"color": "black"} if name == "loss" else {"linewidth": 1}),
            )
        scored = table[np.isfinite(table[self.score_name])]
        scores.plot(scored["step"], scored[self.score_name], "o-")
        rates.plot(table["step"], table["rate"])
        losses.set(yscale="log" if table["loss"].any() else "linear", ylabel="loss per image")
        losses.legend(ncols=3)
        scores.set(ylim=(0, 1), ylabel=self.score_name.replace("_", " "))
        rates.set(xlabel="step", ylabel="rate")
        with replacing(self.path.with_suffix(".png")) as file:
            figure.savefig(file, format="png")
