"""All that `valid` does for a detector, in one pass over the images: scores, result files, errors and plots."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from darkpy.errors import DarkpyError, log
from darkpy.evaluation import outputs
from darkpy.evaluation.breakdown import ErrorBreakdown
from darkpy.evaluation.mistakes import DetectionSpool, find_mistakes
from darkpy.evaluation.plots import PlotPaths, draw_plots
from darkpy.evaluation.score import Findings, ImageFindings, Scores, has_truths, score_objects


class LabelsWithheld(DarkpyError):
    """Only a benchmark's own server can score this split."""


def evaluate(
    findings: Findings, metric: str, results: Path | None, plots: PlotPaths | None, errors: bool
) -> Scores | None:
    """None where there are no truths. The result files are written all the same."""
    observers: list[Callable[[ImageFindings], None]] = []
    scores = None
    with closing(DetectionSpool()) as spool:
        with ExitStack() as files:
            if results:
                writer = outputs.coco_results if metric == "coco" else outputs.voc_results
                observers.append(files.enter_context(writer(findings, results)))
            if breakdown := ErrorBreakdown(findings) if errors else None:
                observers.append(breakdown.add)
            if plots:
                observers.append(spool.add)
            if has_truths(findings.dataset):
                scores = score_objects(findings, metric, observers)
            else:
                for image in findings:
                    for observe in observers:
                        observe(image)
        if results:
            log.info(f"The result files are in {results}.")
        if scores and breakdown:
            scores.errors = breakdown.shares()
        if scores and plots:
            kept = replace(findings, detections=spool.above(scores.best_threshold))
            draw_plots(scores, find_mistakes(kept, metric, scores.best_threshold), plots)
            log.info(f"Drew {plots.precision}, {plots.confusion} and {plots.worst}.")
    return scores
