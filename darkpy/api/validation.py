"""`net.valid`: reading the split, and sharing the work among ranks."""

import os
from collections.abc import Callable
from pathlib import Path

from darkpy.data.catalog import Catalog
from darkpy.data.dataset import Dataset
from darkpy.distributed.ranks import world
from darkpy.errors import DarkpyError, log, require
from darkpy.evaluation import score
from darkpy.evaluation.classes import require_known_order, take_names
from darkpy.evaluation.plots import PlotPaths, plot_paths
from darkpy.evaluation.validation import LabelsWithheld, evaluate
from darkpy.formats.files import PathLike, make_folder
from darkpy.formats.overwriting import refuse_overwriting
from darkpy.runtime.network import Network

OnProgress = Callable[[int, int], None]  # told how many images are done, and their total


def read_split(
    network: Network, catalog: Catalog, split: str | None, weights: PathLike | None, names_given: bool
) -> Dataset:
    dataset = catalog.read_scored(split, network.architecture.classes)
    if not names_given:
        if catalog.data_file and catalog.data_file.names:
            take_names(network, weights, catalog)
        if weights:
            require_known_order(network, weights, dataset)
    log.info(f"Scoring {len(dataset.samples)} images of {dataset.title}, on {network.device}.")
    return dataset


def results_folder(results: PathLike | bool, catalog: Catalog) -> Path | None:
    if results is True:
        return (catalog.data_file and catalog.data_file.results) or Path("results")
    return Path(results) if results else None


def score_detector(
    network: Network,
    dataset: Dataset,
    progress: score.Progress,
    *,
    metric: str,
    thresh: float,
    nms: float | None,
    results: Path | None,
    plot: PathLike | None,
    errors: bool,
) -> score.Scores:
    """Whatever can be refused is, before the network runs."""
    score.check_metric(metric)
    network.limits(thresh, nms)
    if plot and not isinstance(plot, str | os.PathLike):
        raise DarkpyError('plot is the path of a picture, such as "scores.png"')
    plots = _prepare_plots(Path(plot), dataset) if plot else None
    if results:
        make_folder(results)
    elif not score.has_truths(dataset):
        raise _unscorable(dataset)

    ranks = world()
    findings = score.find_objects(network, dataset, progress, thresh=thresh, nms=nms, ranks=ranks)
    scores = None
    if ranks.leads:
        scores = evaluate(findings, metric, results, plots, errors)
    else:
        for _ in findings:  # the leader gathers what this rank finds
            pass
    scores = ranks.gather(scores)[0]
    if scores is None:
        raise _unscorable(dataset)
    return scores


def _prepare_plots(plot: Path, dataset: Dataset) -> PlotPaths:
    require("matplotlib", "--plot")
    paths = plot_paths(plot)
    for path in paths:
        refuse_overwriting(path, *(sample.path for sample in dataset.samples))
    make_folder(plot.parent)
    return paths


def _unscorable(dataset: Dataset) -> DarkpyError:
    if dataset.labels_withheld:
        return LabelsWithheld("This split's labels are not public, so only its evaluation server can score them.")
    return score.nothing_to_score(dataset)
