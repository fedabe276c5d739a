import csv
import json
import signal
import subprocess
import sys
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from datasets import TINY_YOLO, put, voc_folder
from helpers import CFG, seeded_weights, write_cfg
from PIL import Image

import darkpy
from darkpy import DarkpyError
from darkpy.architecture import Architecture
from darkpy.backends.cpu import CpuBackend
from darkpy.data.scenes import scenes
from darkpy.data.sources import open_source
from darkpy.evaluation.score import find_objects, score_classes, score_objects
from darkpy.storage import cut_weights
from darkpy.training.checks import settle_recipe
from darkpy.training.schedule import learning_rate
from darkpy.training.trainer import Trainer


@pytest.fixture
def cfg():
    voc_folder("set", {"train": 12, "val": 5, "test": 2})
    return write_cfg(TINY_YOLO)


def logged(path="backup/net_log.csv"):
    with open(path) as file:
        return [
            {key: value for key, value in row.items() if key != "images_per_second"} for row in csv.DictReader(file)
        ]


def test_a_run_leaves_its_checkpoints_names_log_chart_and_events(cfg, device):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    final = darkpy.train(cfg, data="set", score_every=2, tensorboard=True, device=device)
    assert final == Path("backup/net_final.weights")
    for which in ("last", "best", "final"):
        assert darkpy.load(cfg, f"backup/net_{which}.weights").names == ["blue triangle", "green square", "red disc"]
    assert bytes(darkpy.load(cfg, final).header) == np.int32([0, 2, 0, 48, 0]).tobytes()
    rows = logged()
    assert [row["step"] for row in rows] == list("123456") and [bool(row["valid_ap50"]) for row in rows] == [
        False,
        True,
    ] * 3
    terms = [float(rows[0][term]) for term in ("centre", "size", "object", "no_object", "class")]
    assert min(terms) > 0 and sum(terms) == pytest.approx(float(rows[0]["loss"]), rel=1e-4)
    best = score_objects(
        find_objects(darkpy.load(cfg, "backup/net_best.weights"), open_source("set").read("val")), "voc12"
    )
    assert best.map == pytest.approx(max(float(row["valid_ap50"] or 0) for row in rows), abs=1e-4)
    assert Image.open("backup/net_log.png").width > 500
    assert len(EventAccumulator("backup/net_log_tensorboard").Reload().Tensors("loss")) == 6


def test_test_images_never_choose_the_best(cfg):
    for split in ("train", "test"):
        put(f"{split}.txt", "\n".join(map(str, Path("set/JPEGImages").glob(f"*{split}*"))))
    darkpy.train(cfg, data=put("my.data", "train=train.txt\nvalid=test.txt\nbackup=kept"))
    assert logged("kept/net_log.csv")[-1]["valid_ap50"] and not Path("kept/net_best.weights").exists()


@pytest.mark.parametrize("number, status", [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_stopped_run_resumes_to_the_same_bytes(cfg, number, status):
    whole = darkpy.train(
        cfg, data="set", backup="whole", max_batches=150, seed=3, score_every=75, device="cpu", threads=1
    )
    command = [sys.executable, "-m", "darkpy", "train", cfg, "--data", "set", "--device", "cpu", "--score-every", "75"]
    first = [*command, "--max-batches", "150", "--seed", "3", *["--save-every", "20"] * (number == signal.SIGKILL)]
    process = subprocess.Popen(
        first, stderr=subprocess.DEVNULL, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while process.poll() is None and not (Path("backup/net_log.csv").exists() and len(logged()) > 25):
        time.sleep(0.002)
    process.send_signal(number)
    assert process.wait() == status and not Path("backup/net_final.weights").exists()
    if number != signal.SIGKILL:
        assert darkpy.load(cfg, "backup/net_last.weights").header.seen == 8 * len(logged())
    subprocess.run([*command, "--resume"], check=True, capture_output=True)
    for which in ("final", "best"):
        assert Path(f"backup/net_{which}.weights").read_bytes() == whole.with_name(f"net_{which}.weights").read_bytes()
    assert logged() == logged("whole/net_log.csv")


def test_an_earlier_run_is_continued_or_replaced_only_when_asked(cfg):
    with pytest.raises(DarkpyError, match=r"no backup/net_last.state to resume from"):
        darkpy.train(cfg, data="set", resume=True)
    first = darkpy.train(cfg, data="set").read_bytes()
    for options, message in [
        ({}, "is from an earlier run"),
        ({"resume": True}, "this run is over, at step 6 of 6(.|\n)*start the schedule again"),
        ({"resume": True, "subdivisions": 4}, "keeps its own subdivisions, which is 2"),
    ]:
        with pytest.raises(DarkpyError, match=message):
            darkpy.train(cfg, data="set", **options)
    assert darkpy.load(cfg, darkpy.train(cfg, data="set", resume=True, max_batches=8)).header.seen == 64
    assert darkpy.train(cfg, data="set", overwrite=True).read_bytes() == first
    assert darkpy.train(cfg, data="set", overwrite=True, seed=1).read_bytes() != first


def test_seen_advances_the_schedule_only_on_resume(cfg):
    weights = seeded_weights(cfg, "0.1")  # it has seen 64 images, or 8 steps
    assert darkpy.load(cfg, darkpy.train(cfg, weights, data="set", backup="a")).header.seen == 48
    with pytest.raises(DarkpyError, match="this run is over, at step 8 of 6"):
        darkpy.train(cfg, weights, data="set", resume=True)
    darkpy.train(cfg, weights, data="set", resume=True, max_batches=10)
    assert [row["step"] for row in logged()] == ["9", "10"]


def test_a_state_that_does_not_fit_is_refused(cfg):
    darkpy.train(cfg, data="set")
    options = {"data": "set", "resume": True, "max_batches": 9}
    with pytest.raises(DarkpyError, match="has changed at array 0/"):
        darkpy.train(write_cfg(TINY_YOLO.replace("filters=16", "filters=8", 1)), **options)
    with zipfile.ZipFile("backup/net_last.state", "w") as archive:
        archive.writestr("run.json", json.dumps({"version": 2}))
    with pytest.raises(DarkpyError, match="format version 2"):
        darkpy.train(cfg, **options)
    put("backup/net_last.state", "rubbish")
    with pytest.raises(DarkpyError, match="is damaged"):
        darkpy.train(cfg, **options)


def test_a_version_1_state_still_resumes():
    """Written here by the documented format, not by darkpy. With no gradient, momentum alone moves the bias."""
    cfg = write_cfg("[net] width=1 height=1 channels=3 learning_rate=.5 decay=0 [conn] output=1 [cost] scale=0")
    run = {"version": 1, "step": 4, "seed": 0, "batch": 2, "subdivisions": 1, "max_batches": 5, "clip": True}
    put("backup/net_last.state", "")
    with zipfile.ZipFile("backup/net_last.state", "w") as archive:
        archive.writestr("run.json", json.dumps(run | {"split": "", "data_digest": "", "best_score": None}))
        for key, values in {
            "biases": [3],
            "weights": [[1, 2, 3]],
            "biases/momentum": [4],
            "weights/momentum": [[0, 0, 8]],
        }.items():
            with archive.open(f"0/{key}.npy", "w") as member:
                np.save(member, np.float32(values))
    params = darkpy.load(cfg, darkpy.train(cfg, data=scenes(2, 1, 8, 0), resume=True)).layers[0].params
    assert params["biases"].tolist() == [2] and params["weights"].tolist() == [[1, 2, 1]]


def test_divergence_names_the_layer_and_keeps_the_last_good_checkpoint(cfg):
    write_cfg(TINY_YOLO.replace("max_batches=6", "max_batches=20 policy=steps steps=5 scales=1e38"))
    with pytest.raises(
        DarkpyError,
        match=r"in step 6(.|\n)*first layer to go bad is 0, \[convolutional\] at net.cfg:14(.|\n)*holds step 4",
    ):
        darkpy.train(cfg, data="set", save_every=2)
    assert (
        darkpy.load(cfg, "backup/net_last.weights").header.seen == 32 and not Path("backup/net_final.weights").exists()
    )


def test_an_image_that_goes_missing_costs_no_work(cfg):
    voc_folder("large", {"train": 120})

    def remove(status):
        for path in Path("large/JPEGImages").iterdir():
            path.unlink()

    with pytest.raises(DarkpyError, match="cannot read the image"):
        darkpy.train(cfg, data="large", on_step=remove)
    assert darkpy.load(cfg, "backup/net_last.weights").header.seen == 8 * len(logged()) > 0


@pytest.mark.parametrize(
    "edit, options, message",
    [
        (("batch=8 subdivisions=2", "batch=1"), {}, "Pass --batch 64"),
        (("max_batches=6", ""), {}, "does not say how long"),
        (("hue=.1", "mixup=1"), {}, "mixup=1, which darkpy does not implement"),
        (
            ("output=72 activation=linear [detection] classes=3", "output=63 [detection] classes=2"),
            {},
            "has 3 classes, but net.cfg has 2.\nSet classes=3 .* output=72",
        ),
        (("", ""), {"backup": "net.cfg/inside"}, "cannot write to this folder"),
        (("", ""), {"subdivisions": 9}, "more than the batch"),
    ],
)
def test_mistakes_are_found_before_step_1(cfg, edit, options, message):
    with pytest.raises(DarkpyError, match=message):
        darkpy.train(write_cfg(TINY_YOLO.replace(*edit)), data="set", on_step=pytest.fail, **options)


def test_too_little_memory_names_the_subdivisions_that_fit(monkeypatch):
    monkeypatch.setattr(CpuBackend, "free_memory", lambda self: 4_000_000_000)
    with pytest.raises(DarkpyError, match=r"64 images a pass need about .* Pass --subdivisions 8"):
        darkpy.train(CFG / "yolov1.cfg", data=scenes(1, 20, 8, 0), subdivisions=1, device="cpu")


@pytest.mark.parametrize("batch, subdivisions", [(4, 1), (16, 2), (20, 4), (11, 1), (128, 16)])
def test_a_new_batch_keeps_passes_near_the_cfgs_size(batch, subdivisions):
    assert settle_recipe(Architecture(CFG / "yolov1.cfg"), batch, None, None).subdivisions == subdivisions


def test_frozen_layers_keep_their_weights_and_cost_no_backward_work(cfg):
    write_cfg(TINY_YOLO.replace("[max]", "[max] stopbackward=1"))
    before = darkpy.load(cfg, seeded_weights(cfg))
    after = darkpy.load(cfg, darkpy.train(cfg, "net.weights", data="set"))
    assert [
        np.array_equal(before.layers[i].params["weights"], after.layers[i].params["weights"]) for i in (0, 2, 4)
    ] == [True, False, False]
    steps = Trainer(before).plan.backward_steps
    assert [step.layer.index for step in steps] == [5, 4, 3, 2] and steps[-1].buffers.dx is None


def test_the_papers_schedule():
    recipe = Architecture(CFG / "yolov1-paper.cfg").recipe
    assert (recipe.batch, recipe.momentum, recipe.decay) == (64, 0.9, 0.0005)
    rates = np.array([learning_rate(recipe.schedule, step) for step in range(1, recipe.schedule.max_batches + 1)])
    epochs = 64 / 16_551
    assert rates[0] == 1e-3 and (np.diff(rates[:600]) >= 0).all()
    assert [round(np.isclose(rates, rate).nonzero()[0][-1] * epochs) for rate in (1e-2, 1e-3, 1e-4)] == [75, 105, 135]


def test_the_policies_that_debian_cannot_judge():
    base = replace(Architecture(write_cfg("[net] inputs=1 learning_rate=1 [cost]")).recipe.schedule, max_batches=100)
    sgdr = replace(base, policy="sgdr", sgdr_cycle=10, learning_rate_min=0.2)
    assert [learning_rate(sgdr, step) for step in (5, 10, 20, 30, 50)] == pytest.approx([0.6, 0.2, 0.6, 0.2, 0.6])
    assert learning_rate(replace(base, policy="sigmoid", step=50, gamma=0.1), 40) == pytest.approx(1 / (1 + np.exp(-1)))
    drawn = [learning_rate(replace(base, policy="random"), step) for step in range(1, 1000)]
    assert (
        np.mean(drawn) == pytest.approx(1 / 5, abs=0.03)
        and learning_rate(replace(base, policy="random"), 1) == drawn[0]
    )


def test_the_papers_recipe_in_miniature(device):
    """Pre-train a classifier, cut it, and train a detector on top at twice the size, the backbone frozen."""
    conv = "[conv] batch_normalize=1 size=3 pad=1 activation=leaky filters="
    net = "[net] batch=16 channels=3 policy=poly power=1 burn_in=20"
    backbone = f"{conv}16 stride=2 {conv}32 [max] size=2 stride=2 {conv}32"
    classifier = write_cfg(
        f"{net} width=32 height=32 max_crop=40 learning_rate=.05 max_batches=200 {backbone} "
        "[avg] [conn] output=3 activation=linear [soft]",
        "classifier.cfg",
    )
    detector = write_cfg(
        f"""{net} width=64 height=64 learning_rate=.01 max_batches=800 {backbone} stopbackward=1 [max] size=2 stride=2
        {conv}64 [max] size=2 stride=2 {conv}32 [conn] output=128 activation=linear
        [detection] classes=3 coords=4 side=4 num=1 sqrt=1 rescore=1 coord_scale=5 noobject_scale=.5"""
    )
    single = scenes(300, 3, 48, seed=0, most_objects=1)
    for i, sample in enumerate(single.samples):
        put(
            f"shapes/{'val' if i < 60 else 'train'}/{single.names[sample.classes[0]]}/{i}.png",
            Image.fromarray(sample.pixels()),
        )
    pretrained = darkpy.train(classifier, data="shapes", device=device)
    accuracy = score_classes(darkpy.load(classifier, pretrained), open_source("shapes", True).read("val"))
    assert accuracy.top1 > 0.9 and accuracy.top5 == 1

    cut_weights(classifier, pretrained, "backbone.weights", 4)
    final = darkpy.train(detector, "backbone.weights", data=scenes(1500, 3, 64, seed=1), device=device)
    unseen = scenes(100, 3, 64, seed=2)
    trained, untrained = (
        score_objects(find_objects(darkpy.load(detector, w), unseen), "voc12").map for w in (final, None)
    )
    print(f"AP50 {trained:.3f}, untrained {untrained:.3f}")
    assert untrained < 0.05 and trained > 0.5
