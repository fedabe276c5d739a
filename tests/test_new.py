"""`darkpy new`: from a dataset and a pre-trained network to a cfg that trains."""

import shlex
from pathlib import Path

import numpy as np
import oracle
import pytest
from datasets import picture, put, voc_folder
from helpers import assert_close, seeded_weights, write_cfg

import darkpy
from darkpy.graph.architecture import Architecture
from darkpy.recipes.timing import Costs

DOWN = "[conv] batch_normalize=1 filters=8 size=3 stride=2 pad=1 activation=leaky "
BACKBONE = "[net] width=64 height=64 channels=3 " + 5 * DOWN
CLASSIFIER = BACKBONE + "[conv] filters=10 size=1 activation=linear [avgpool] [softmax]"
YOLO = "[conv] filters=8 size=1 activation=linear [yolo] mask={} anchors=9,9,40,40 num=2 classes=3 "
DETECTOR = BACKBONE + YOLO.format(1) + "[route] layers=3 [conv] batch_normalize=1 filters=8 size=1 " + YOLO.format(0)
STARTS = {"classifier": (CLASSIFIER, "yolo"), "detector": (DETECTOR, "yolo"), "YOLOv1": (CLASSIFIER, "detection")}


def start_from(text):
    cfg = write_cfg(text, "start.cfg")
    return {"start": cfg, "weights": seeded_weights(cfg, path="start.weights", faint=False)}


def folder_of(root, box, count=8):
    """Photos of 100 x 50, each with that box as a line of a label file."""
    for i in range(count):
        put(f"{root}/images/{i}.png", picture(str(i)))
        put(f"{root}/labels/{i}.txt", box)
    return root


@pytest.fixture
def pets():
    return voc_folder("my pets", {"train": 14})


@pytest.fixture
def speed(monkeypatch):
    """Stands in for a device, on which a step takes so many seconds for each megapixel of its batch."""

    def set_speed(seconds, validation=0):
        def measure(cfg, *_):
            architecture = Architecture(cfg)
            megapixels = architecture.config.batch * architecture.input_shape.pixels / 1e6
            return Costs(step=seconds * megapixels, first_epoch=0, validation=validation)

        monkeypatch.setattr("darkpy.recipes.recipe.measure", measure)

    set_speed(0.1)
    return set_speed


@pytest.mark.parametrize("kind", STARTS)
def test_the_printed_command_trains_it_and_darknet_runs_the_result(cli, pets, darknet, rng, kind):
    text, head = STARTS[kind]
    start_from(text)
    options = ["--head", head, "--size", 64, "--minutes", 0.001, "--device", "cpu", "--threads", 1]
    made = cli("new", "pets", "--data", pets, "--from", "start.cfg", "--weights", "start.weights", *options)
    assert made.out == "darkpy train pets.cfg pets.conv.weights --data 'my pets' --device cpu --threads 1\n"
    assert "2 more are held out" in made.err
    assert "Even the shortest run" in made.err

    trained = cli(*shlex.split(made.out)[1:])
    assert "Data: 12 images" in trained.err
    assert "validation mAP" in trained.err
    assert "unknown key" not in trained.err
    oracle.check_every_layer(darknet, "pets.cfg", trained.out.strip(), rng.random((1, 3, 64, 64), np.float32))


def test_a_classifier_is_cut_before_the_layer_of_its_classes(pets, speed):
    start = start_from(CLASSIFIER)
    cfg, weights = darkpy.new("pets", pets, **start)
    kept = 4 * sum(layer.params.size for layer in Architecture(start["start"]).layers[:5])
    assert weights.read_bytes() == Path("start.weights").read_bytes()[: 20 + kept]
    assert Architecture(cfg).classes == 3


def test_yolov1s_head_goes_on_the_coarsest_features_with_seven_cells(pets, speed):
    pyramid = BACKBONE + "[upsample] [route] layers=-1,3 " + YOLO.format(0)
    cfg, _ = darkpy.new("pets", pets, head="detection", **start_from(pyramid))
    architecture = Architecture(cfg)
    assert (architecture.input_shape.width, architecture.head.rows) == (224, 7)


def test_a_crop_layer_shows_the_whole_input(pets, speed):
    cropping = CLASSIFIER.replace("channels=3", "channels=3 [crop] crop_width=64 crop_height=64 flip=1")
    cfg, _ = darkpy.new("pets", pets, size=96, **start_from(cropping))
    crop = Architecture(cfg).layers[0]
    assert crop.output_shape == crop.input_shape
    assert not crop.cropping.flip


def test_many_boxes_train_more_of_the_backbone_and_faster(speed):
    def trained(name, boxes):
        lines = [f"0 .5 .5 {0.2 + i / 1000} .5" for i in range(boxes)]
        cfg, _ = darkpy.new(name, folder_of(name, "\n".join(lines), count=20), **start_from(CLASSIFIER))
        return Architecture(cfg)

    few = trained("few", boxes=2)
    many = trained("many", boxes=150)
    assert many.first_learner < few.first_learner
    assert few.layers[4].rate_scale < many.layers[4].rate_scale < many.layers[5].rate_scale
    assert few.config.augmentation.mosaic
    assert not many.config.augmentation.mosaic


def test_a_detector_keeps_its_boxes_and_the_classes_that_it_knows(speed, rng):
    start = start_from(DETECTOR)
    put("start.names", "cat\naeroplane\ndog\n")
    put("pets/classes.txt", "Airplane\nfox\n")
    folder_of("pets", "0 .5 .5 .25 .2\n1 .5 .5 .5 .75")
    old = darkpy.load(*start.values(), device="cpu")
    new = darkpy.load(*darkpy.new("pets", "pets", size=64, **start), device="cpu")
    assert new.layers[-1].anchors == [16, 13, 32, 48]

    x = rng.random((1, 3, 64, 64), np.float32)
    for before, after, head in zip(old.forward(x), new.forward(x), (6, 10), strict=True):
        before = before.reshape(8, -1)
        after = after.reshape(7, -1)
        assert_close(after[[0, 1, 4, 5]], before[[0, 1, 4, 6]])
        [anchor] = new.layers[head].mask
        sizes = new.layers[head].sizes[anchor, :, None] * np.exp(after[2:4])
        assert_close(sizes, old.layers[head].sizes[anchor, :, None] * np.exp(before[2:4]))
        assert np.ptp(after[6]) == 0


@pytest.mark.parametrize("validation", [0, 4])
def test_the_steps_and_their_validations_fill_the_minutes(pets, speed, validation):
    speed(10, validation)
    cfg, _ = darkpy.new("pets", pets, size=64, minutes=4, **start_from(CLASSIFIER))
    steps = Architecture(cfg).config.schedule.max_batches
    assert 200 < steps * 10 * 8 * 64 * 64 / 1e6 + np.ceil(steps / 100) * validation < 230


def test_small_boxes_get_a_larger_input_if_there_is_time(speed):
    def shape(name, box):
        for i in range(4):
            put(f"{name}/images/{i}.png", picture(str(i)).resize((800, 400)))
            put(f"{name}/labels/{i}.txt", box)
        return Architecture(darkpy.new(name, name, **start_from(CLASSIFIER))[0]).input_shape

    large = shape("large", "0 .5 .5 .5 .5")
    small = shape("small", "0 .5 .5 .05 .05")
    speed(10)
    hurried = shape("hurried", "0 .5 .5 .05 .05")
    assert hurried.pixels < large.pixels < small.pixels / 2
    assert small.width / small.height == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("side, stride", [(0.1, 8), (0.5, 16)])
def test_small_boxes_get_a_finer_head(speed, side, stride):
    cfg, _ = darkpy.new("pets", folder_of("pets", f"0 .5 .5 {side} {side}"), size=128, **start_from(CLASSIFIER))
    assert Architecture(cfg).head.columns == 128 // stride


def test_a_name_is_fetched(pets, speed, monkeypatch):
    models = {"resnet18": tuple(start_from(CLASSIFIER).values())}
    monkeypatch.setattr("darkpy.api.new.fetch", models.pop)
    assert darkpy.new("out/pets", data=pets) == (Path("out/pets.cfg"), Path("out/pets.conv.weights"))
    assert not models


@pytest.mark.parametrize("existing", ["pets.cfg", "pets.conv.weights"])
def test_it_overwrites_nothing(pets, existing):
    put(existing, "mine")
    with pytest.raises(darkpy.DarkpyError, match=f"{existing}: already exists"):
        darkpy.new("pets", pets, **start_from(CLASSIFIER))
    assert [path.read_text() for path in Path().glob("pets.*")] == ["mine"]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"head": "region"}, "unknown head"),
        ({"size": 100}, "multiple of 32"),
        ({"size": 32}, "--size must be"),
        ({"size": 0}, "a size is a side"),
        ({"size": "96x64", "head": "detection"}, "grid is square"),
        ({"start": ("a.cfg", "a.weights")}, "start is a model's name"),
        ({"minutes": float("nan")}, "--minutes must be"),
        ({"name": "."}, "is no name"),
        ({"weights": None}, "Pass --weights"),
        ({"start": "resnet18"}, "Pass --from CFG"),
        ({"start": "resnet81", "weights": None}, "Did you mean resnet18"),
        ({"data": "empty"}, "has no boxes"),
        ({"data": "scored"}, "has no training split. List"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_file(change, message):
    folder_of("empty", "")
    folder_of("scored/valid", "0 .5 .5 .5 .5")
    arguments = {"name": "pets", "data": folder_of("photos", "0 .5 .5 .5 .5")} | start_from(CLASSIFIER) | change
    with pytest.raises(darkpy.DarkpyError, match=message) as error:
        darkpy.new(**arguments)
    assert "\n" not in str(error.value)
    assert not list(Path().glob("pets.*"))


def test_a_wide_input_and_a_run_that_forgets_its_starting_weights(cli, pets, speed):
    cfg, weights = darkpy.new("pets", pets, size="96x64", **start_from(CLASSIFIER))
    assert Architecture(cfg).input_shape == (64, 96, 3)
    options = ["--data", pets, "--max-batches", 1, "--device", "cpu", "--overwrite"]
    assert "name pets.conv.weights after the cfg" in cli("train", cfg, *options).err
    assert "random weights" not in cli("train", cfg, weights, *options).err
