"""The best threshold and the mistakes at it, against supervision's and a plain search."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
from datasets import TINY_YOLO, voc_folder
from helpers import seeded_weights, write_cfg
from PIL import Image
from supervision.metrics import F1Score, Precision, Recall
from test_evaluation import boxes, findings_of

import darkpy
from darkpy.data.scenes import scenes
from darkpy.evaluation import plots, ranking, validation
from darkpy.evaluation.mistakes import BACKGROUND, find_mistakes
from darkpy.evaluation.precision import Boxes
from darkpy.evaluation.score import Findings, score_objects, truth_of


@pytest.fixture
def findings(rng):
    """A detector that finds most objects, some as the wrong class, and a few that are not there. Scores tie often."""
    dataset = scenes(60, 3, 100_000, seed=0)  # so large that VOC's extra pixel decides nothing
    detections = []
    for truth in map(truth_of, dataset.samples):
        rows = []
        for corners, kind in zip(truth.corners, truth.classes, strict=True):
            if rng.random() < 0.75:
                rows.append((kind, *corners + rng.normal(0, 2500, 4), rng.beta(4, 2)))
            elif rng.random() < 0.7:
                rows.append(((kind + 1) % 3, *corners, rng.beta(3, 2)))
        rows += [(rng.integers(3), 0, 0, 900, 900, rng.beta(2, 4)) for _ in range(2)]
        found = boxes(*rows)
        found.scores = np.float32(np.ceil(found.scores * 20) / 20).astype(float)
        detections.append(found)
    return Findings(dataset, dataset.names, detections)


def above(findings, threshold):
    def keep(found):
        kept = found.scores > np.float32(threshold)
        return Boxes(found.corners[kept], found.classes[kept], found.scores[kept], None)

    return Findings(findings.dataset, findings.names, list(map(keep, findings.detections)))


def for_supervision(findings):
    found = [sv.Detections(i.found.corners, confidence=i.found.scores, class_id=i.found.classes) for i in findings]
    return found, [sv.Detections(image.truth.corners, class_id=image.truth.classes) for image in findings]


@pytest.mark.parametrize("metric", ["voc12", "coco"])
def test_each_class_at_the_best_threshold_is_as_in_supervision(findings, metric):
    scores = score_objects(findings, metric)
    pair = for_supervision(above(findings, scores.best_threshold))
    want = [
        Precision().update(*pair).compute().precision_per_class[:, 0],
        Recall().update(*pair).compute().recall_per_class[:, 0],
        F1Score().update(*pair).compute().f1_per_class[:, 0],
    ]
    got = np.transpose([(point.precision, point.recall, point.f1) for point in scores.by_class.values()])
    np.testing.assert_allclose(got, want, rtol=1e-6)
    np.testing.assert_allclose([scores.precision, scores.recall, scores.f1], np.mean(want, axis=1), rtol=1e-6)
    assert 0.3 < scores.f1 < 0.9


def test_no_threshold_has_a_better_mean_f1(findings):
    def mean_f1(threshold):
        return F1Score().update(*for_supervision(above(findings, threshold))).compute().f1_per_class[:, 0].mean()

    best = max(map(mean_f1, np.arange(19) / 20))  # the scores are twentieths
    assert score_objects(findings, "voc12").f1 == pytest.approx(best)


@pytest.mark.parametrize("false_score, lowest, want", [(0.2, 0.001, 0.499), (None, 0.6, 0.699)])
def test_of_equally_good_thresholds_the_middle_is_taken(false_score, lowest, want):
    false = [(0, 50, 50, 60, 60, false_score)] if false_score else []
    findings = findings_of(["dog"], [boxes((0, 0, 0, 9, 9, 0))], [boxes((0, 0, 0, 9, 9, 0.8), *false)])
    findings.threshold = lowest
    scores = score_objects(findings, "voc12")
    assert (scores.best_threshold, scores.f1) == (want, 1)


def test_the_confusion_matrix_is_as_in_supervision(findings):
    kept = above(findings, 0.4)
    mistakes = find_mistakes(kept, "voc12", 0.4)
    want = sv.ConfusionMatrix.from_detections(*for_supervision(kept), findings.names, conf_threshold=0).matrix
    classes = [0, 1, 2, BACKGROUND]
    np.testing.assert_array_equal([[mistakes.confusion[true, found] for found in classes] for true in classes], want)
    assert want[0, 1] and want[0, 3] and want[3, 0]


@pytest.mark.parametrize("metric", ["voc12", "coco"])
def test_the_worst_images_come_first_and_difficult_truths_are_no_mistake(metric):
    a, b = (0, 0, 9, 9), (20, 0, 29, 9)
    truths = [boxes((0, *a, 0), (0, *b, 1)), boxes((0, *a, 0)), boxes((0, *a, 0), (1, *b, 0)), boxes((1, *a, 1))]
    found = [boxes((0, *a, 0.9), (0, *b, 0.9)), boxes((0, *a, 0.8), (0, *a, 0.9)), boxes((1, *a, 0.9)), boxes()]
    mistakes = find_mistakes(findings_of(["dog", "cat"], truths, found), metric, 0.5)
    assert [(judged.image.sample.path.stem, judged.count) for judged in mistakes.worst] == [("2", 3), ("1", 1)]
    assert mistakes.confusion == {(0, 0): 2, (BACKGROUND, 0): 1, (0, 1): 1, (1, BACKGROUND): 1}


def test_plots_need_no_more_memory_for_more_detections(rng, monkeypatch):
    monkeypatch.setattr(ranking, "BLOCK", 1000)
    drawn = []
    monkeypatch.setattr(validation, "draw_plots", lambda scores, mistakes, paths: drawn.append(mistakes))

    def peak(images):
        corners = np.tile([50.0, 50, 60, 60], (1000, 1))
        detections = (Boxes(corners, np.arange(1000) % 2, rng.random(1000), None) for _ in range(images))
        findings = findings_of(["a", "b"], [boxes((0, 0, 0, 9, 9, 0))] * images, detections)
        tracemalloc.start()
        validation.evaluate(findings, "voc12", results=None, plots=validation.PlotPaths(*"abc"), errors=False)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(70) - peak(20) < 50 * 1000  # under a byte for each
    assert drawn[0].confusion[0, BACKGROUND] == 70


def test_a_class_with_one_true_positive_has_a_line_in_the_plot():
    found = Boxes(np.array([[0.0, 0, 9, 9]]), np.array([0]), np.array([0.9]), None)
    findings = findings_of(["a", "b"], [boxes((0, 0, 0, 9, 9, 0), (1, 20, 20, 29, 29, 0))], [found])
    scores = validation.evaluate(findings, "voc12", results=None, plots=None, errors=False)
    [axes] = plots._precision_curves(scores).axes
    assert axes.lines[0].get_xydata().tolist() == [[0, 1], [1, 1]]


def test_valid_gives_the_same_in_python_and_draws_three_pictures(cli):
    model = write_cfg(TINY_YOLO), seeded_weights("net.cfg")
    voc_folder("set", {"train": 2, "val": 3})
    names = ["$red disc^", "green square", "blue triangle"]
    for path in Path("set/Annotations").iterdir():
        path.write_text(path.read_text().replace("red disc", names[0]))
    Path("net.names").write_text("\n".join(names))
    before = set(Path().rglob("*"))
    scores = darkpy.load(*model).valid("set")
    with pytest.raises(darkpy.DarkpyError, match="plot is the path of a picture"):
        darkpy.load(*model).valid("set", plot=True)
    assert set(Path().rglob("*")) == before

    record = json.loads(cli("valid", *model, "--data", "set", "--json", "--plot", "plots/a.png").out)
    assert (record["map"], record["best_threshold"], record["f1"]) == (scores.map, scores.best_threshold, scores.f1)
    assert record["by_class"] == {name: vars(point) for name, point in scores.by_class.items()}
    for name in ("a", "a_confusion", "a_worst"):
        assert np.asarray(Image.open(f"plots/{name}.png")).std() > 10
    assert f"--thresh {scores.best_threshold:g}," in cli("valid", *model, "--data", "set").out
