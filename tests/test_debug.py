"""The debugger. Traces are held to Darknet in test_oracle.py, and their gradients to float64 in test_layers.py."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import device_named, missing
from datasets import put, voc_object, voc_xml
from helpers import CFG, SMALL_V4, SMALL_YOLO, assert_close, network_on, seeded_weights, write_cfg
from PIL import Image

import darkpy
from darkpy import DarkpyError, Trace
from darkpy.data.scenes import scenes
from darkpy.debug.diagnose import diagnose
from darkpy.layers import KINDS, MaxPool

OBJECT = [(1, 0.5, 0.5, 0.3, 0.4)]
BOTH = pytest.mark.parametrize("text", [SMALL_YOLO, SMALL_V4], ids=["v1", "v4"])


@pytest.fixture
def picture():
    return scenes(1, 2, 40, seed=0).samples[0].pixels()


def seeded(device, text=SMALL_YOLO):
    cfg = write_cfg(text)
    return network_on(device, cfg, seeded_weights(cfg, faint=False))


@pytest.fixture
def net():
    return seeded(device_named("cpu"))


@pytest.fixture(autouse=True)
def forget_registered_sections():
    before = dict(KINDS)
    yield
    KINDS.clear()
    KINDS.update(before)


def edit(net, index, name, change):
    values = np.array(net.layers[index].params[name])
    change(values)
    net.layers[index].params[name] = values


@pytest.mark.parametrize("ending", ["[softmax] [cost]", "[cost]", "[dropout]"])
def test_a_fused_trace_has_a_last_layer_that_inference_skips(picture, ending):
    net = seeded(device_named("cpu"), f"[net] width=8 height=6 channels=3 [conv] filters=4 activation=leaky {ending}")
    got = net.trace(picture, fused=True)[-1]
    want = net.trace(picture)[-1]
    assert (got.index, got.kind, got.output.shape) == (want.index, want.kind, want.output.shape)
    assert_close(got.output, want.output)


@BOTH
def test_a_trace_gives_the_outputs_of_forward_and_changes_nothing(device, rng, text):
    net = seeded(device, text)
    x = rng.random((3, *net.architecture.input_shape.darknet), np.float32)
    traces = net.trace(x), net.trace(x, [OBJECT] * 3), net.trace(x, fused=True)
    for trace in traces:
        for got, want in zip(trace.outputs, net.forward(x), strict=True):
            assert got.shape == want.shape
            assert_close(got, want)
    assert darkpy.compare(traces[2], traces[0]).first is None and len(traces[2]) <= len(traces[0]) == len(net.layers)
    assert darkpy.compare(traces[1], seeded(device_named("cpu"), text).trace(x, [OBJECT] * 3)).first is None
    net.trace(x * np.nan, [OBJECT] * 3, training=True)
    net.profile(2, training=True, repeats=1)
    net.save("after.weights")
    assert Path("after.weights").read_bytes() == Path("net.weights").read_bytes()


def test_what_a_layer_shows(net, picture):
    trace = net.trace(picture, OBJECT, keep=[1, 2, -1])
    assert [layer.index for layer in trace] == [1, 2, 8] and trace[-1] is trace[8]
    z = trace[1].before_activation
    assert_close(trace[1].output, np.maximum(z, 0.1 * z))
    np.testing.assert_array_equal(trace[2].input, trace[1].output)
    assert trace[1].param_grads["weights"].shape == (16, 3, 3, 3) and trace[1].grad.shape == (1, 16, 16, 18)
    with pytest.raises(DarkpyError, match="layer 3 was not kept"):
        trace[3]
    with pytest.raises(ValueError, match="read-only"):
        trace[1].output[0] = 0


def test_printing(net, picture):
    trace = net.trace(picture, OBJECT)
    values = np.float32([0, 0, 1, 2, 3, -6, np.nan, np.inf, 0, 0]).view(type(trace[1].output))
    assert str(values) == "[10] from -6 to 3, mean 0, deviation 2.5, 40% zeros, 1 NaN, 1 infinite"
    assert type(values * 2) is np.ndarray and type(values[:3].max()) is np.float32
    assert re.search(r"2 +maxpool +\[1, 16, 8, 9\]", str(trace)) and "no_object" in str(trace)
    assert trace._repr_html_().count("<tr>") == 10 and "grad of scales" in str(trace[1])
    assert re.search(r"1 +convolutional( \+ maxpool)? +forward .*\d+\.\d\n", str(net.profile(repeats=1)))


def test_a_truth_can_be_rows_names_files_or_darknets_layout(net, picture):
    net.names = ["a", "b"]
    grid = np.zeros((3, 3, 7), np.float32)
    grid[1, 1] = 1, 0, 1, 0.5, 0.5, 0.3, 0.4
    files = put("a.txt", "1 .5 .5 .3 .4"), put("a.xml", voc_xml([voc_object("b", 15, 13, 27, 29)], 40, 40))
    losses = [
        net.trace(picture, truth).loss for truth in (OBJECT, np.array(OBJECT), [("b", *OBJECT[0][1:])], *files, grid)
    ]
    assert_close(losses, [losses[0]] * 6)
    assert net.trace([picture, picture], [OBJECT, []]).loss == pytest.approx(
        losses[0] + net.trace(picture, []).loss, rel=1e-5
    )
    for truth in [(2, 0.5, 0.5, 0.1, 0.1)], [(0, 20, 20, 5, 5)], [1, 2], 3:
        with pytest.raises(DarkpyError):
            net.trace(picture, truth)


@BOTH
def test_a_trace_survives_saving(picture, text):
    trace = seeded(device_named("cpu"), text).trace(picture, OBJECT)
    trace.save("trace.npz")
    again = Trace.load("trace.npz")
    assert str(again) == str(trace) and str(again.explain_cell(1, 1)) == str(trace.explain_cell(1, 1))
    assert darkpy.compare("trace.npz", trace, tolerance=0).first is None
    assert [list(layer.tensors()) for layer in again] == [list(layer.tensors()) for layer in trace]


def test_a_version_1_trace_still_opens_and_others_are_refused():
    about = {
        "version": 1,
        "layer_count": 2,
        "layers": [[1, "maxpool", "a.cfg:9"]],
        "loss_terms": {"squared_error": 2.5},
    }
    x = np.ones((1, 1, 2, 2), np.float32)
    arrays = {"input": x, "outputs/0": x, "1/input": x, "1/output": 3 * x, "1/grad of biases": x[0]}
    np.savez("old.npz", about=json.dumps(about), **arrays)
    trace = Trace.load("old.npz")
    assert (trace.loss, trace[1].output.max(), list(trace[1].param_grads)) == (2.5, 3, ["biases"])
    np.savez("new.npz", about=json.dumps({"version": 2}))
    np.savez("pickled.npz", about=np.array(about, object))
    for path, message in [
        ("new.npz", "format version 2"),
        ("pickled.npz", "not a darkpy trace"),
        (put("x.npz", "x"), "not a darkpy"),
    ]:
        with pytest.raises(DarkpyError, match=message):
            Trace.load(path)


def test_stepping_replacing_and_rewinding(device, picture):
    net = seeded(device)
    steps = net.stepper(picture, OBJECT)
    seen = steps.run_to(3)
    steps.replace(2, np.zeros((1, 16, 8, 9)))  # an earlier layer, so that 3 runs again
    assert seen.output.std(axis=(2, 3)).min() > 0 == steps.run_to(3).output.std(axis=(2, 3)).round(5).max()
    edit(net, 1, "weights", lambda w: w.__imul__(2))
    steps.rewind(1)
    assert darkpy.compare(steps.finish(), net.trace(picture, OBJECT), tolerance=0).first is None
    with pytest.raises(DarkpyError, match=r"shape \[1, 16, 8, 9\]"):
        steps.replace(2, np.zeros(5))


def test_hooks_see_and_replace_and_then_leave(device, rng):
    net, x, seen = seeded(device), rng.random((1, 3, 18, 20), np.float32), []
    [before] = net.forward(x)
    with net.forward_hook(lambda layer, y: seen.append(layer.index)), net.forward_hook(lambda _, y: y * 0, [6]):
        assert_close(net.forward(x)[0], net.layers[7].params["biases"])
    assert seen == list(range(9)) and not net.watchers
    np.testing.assert_array_equal(net.forward(x)[0], before)

    plain = net.trace(x, [OBJECT])
    for index in (4, 8):
        with net.backward_hook(lambda _, grad: 2 * grad, [index]):
            assert_close(net.trace(x, [OBJECT])[1].param_grads["weights"], 2 * plain[1].param_grads["weights"])


def test_hooks_work_during_training(device_name):
    net = darkpy.load(write_cfg(SMALL_YOLO.replace("decay=.005", "decay=0")), device=device_name)
    before = [net.layers[i].params["weights"] for i in (1, 4)]
    with net.backward_hook(lambda _, grad: 0 * grad, [3]):
        darkpy.train(net, data=scenes(8, 2, 40, 0))
    assert [np.array_equal(net.layers[i].params["weights"], w) for i, w in zip((1, 4), before, strict=True)] == [
        True,
        False,
    ]


def test_a_nan_weight_is_traced_to_its_layer(device, picture):
    net = seeded(device)
    healthy = net.trace(picture)
    edit(net, 3, "weights", lambda w: w.__setitem__((7, 2, 1, 1), np.nan))
    first = darkpy.compare(net.trace(picture), healthy).first
    assert (first.layer, first.channels) == (3, [7]) and np.isnan(first.error)
    with (
        pytest.raises(darkpy.NotFinite, match=r"layer 3, \[convolutional\] at net.cfg:\d+: .* 1 in its weights"),
        net.stop_at_nan(),
    ):
        net.detect(picture)
    [symptom] = diagnose(net, net.trace(picture))
    assert symptom.layer == 3 and "1 of its weights" in symptom.text


def test_a_nan_in_the_backward_pass_is_traced_to_its_layer(net, picture):
    with (
        net.stop_at_nan(),
        net.backward_hook(lambda _, grad: grad + np.inf, [5]),
        pytest.raises(darkpy.NotFinite) as stop,
    ):
        net.trace(picture, OBJECT)
    assert (stop.value.layer, stop.value.backward) == (5, True)


def test_a_transposed_matrix_is_traced_to_its_layer(device, picture):
    net = seeded(device)
    healthy, matrix = net.trace(picture), net.layers[7].params["weights"]
    net.layers[7].params["weights"] = matrix.T.reshape(matrix.shape)
    assert "The first to diverge is layer 7, [connected]" in str(darkpy.compare(net.trace(picture), healthy))


def test_a_zeroed_scale_is_traced_to_its_layer_and_channel(device, picture):
    net = seeded(device)
    healthy = net.trace(picture)
    assert diagnose(net, healthy, thresh=0) == []
    edit(net, 3, "scales", lambda scales: scales.__setitem__(9, 0))
    first = darkpy.compare(net.trace(picture), healthy).first
    assert (first.layer, first.channels, first.at[1]) == (3, [9], 9)
    assert diagnose(net, net.trace(picture), thresh=0) == [
        (3, "1 of 32 channels are dead, the same everywhere: 9. 1 have a batch norm scale of 0.")
    ]


@pytest.mark.parametrize(
    "index, name, factor, layer, words",
    [
        (4, "weights", 1e6, 4, "Values explode"),
        (5, "weights", 0, 5, "The output is constant"),
        (7, "weights", 0.01, 8, "Nothing is detected"),
    ],
)
def test_other_diagnoses(net, picture, index, name, factor, layer, words):
    edit(net, index, name, lambda values: values.__imul__(factor))
    assert any(symptom.layer == layer and words in symptom.text for symptom in diagnose(net, net.trace(picture), 0.9))


@pytest.mark.parametrize(
    "text",
    [
        SMALL_YOLO,
        SMALL_V4,
        "[net] width=5 height=4 channels=3 [conv] filters=14 [region] classes=2 num=2 softmax=1 rescore=1",
        "[net] width=5 height=4 channels=3 [conn] output=6 batch_normalize=1 [soft] temperature=2 [cost] scale=2",
    ],
    ids=["v1", "v4", "v2", "classifier"],
)
def test_our_layers_pass_the_gradient_check(device_name, text):
    check = seeded(device_named(device_name), text).check_gradients()
    assert not check.failed, check
    assert len(check.results) >= 4 and max(result.error for result in check.results) > 0


def test_the_gradient_check_copes_with_arrays_that_are_almost_zero(net):
    edit(net, 1, "biases", lambda biases: biases.__imul__(1e-9))
    assert not net.check_gradients([1]).failed


def test_the_gradient_check_notices_five_percent(net, monkeypatch):
    backward = MaxPool.backward

    def too_steep(self, device, b):
        backward(self, device, b)
        b.dx[...] *= 1.05

    monkeypatch.setattr(MaxPool, "backward", too_steep)
    assert [(result.layer, result.of) for result in net.check_gradients().failed] == [(2, "input")]


class Gain(darkpy.CustomLayer):
    """Scales each channel, and keeps the top row only."""

    def setup(self, section, shape):
        self.add_param("gains", (shape[0], 1, 1), start=section.float("gain", 1))
        return shape[0], 1, shape[2]

    def compute(self, x, params):
        return x[:, :, :1] * params["gains"]

    def gradients(self, x, dy, params):
        dx = np.zeros_like(x)
        dx[:, :, :1] = dy * params["gains"]
        return dx, {"gains": (dy * x[:, :, :1]).sum(axis=(0, 2, 3))[:, None, None]}


GAINED = "[net] batch=4 width=6 height=5 channels=3 learning_rate=.1 max_batches=3"
GAINED += " [conv] filters=2 [gain] gain=2 [avg] [soft]"


def test_a_users_section_loads_trains_saves_and_traces(device, picture):
    darkpy.register("gain")(Gain)
    net = network_on(device, write_cfg(GAINED))
    trace = net.trace(picture, 1)
    assert_close(trace[1].output, 2 * trace[0].output[:, :, :1])
    assert not net.check_gradients().failed
    gains = darkpy.load("net.cfg", darkpy.train(net, data=scenes(8, 2, 8, 0, most_objects=1))).layers[1].params["gains"]
    assert (gains != 2).all() and np.array_equal(gains, net.layers[1].params["gains"])


def test_a_users_wrong_backward_is_traced_to_its_layer(device):
    @darkpy.register("gain")
    class Averaging(Gain):
        def gradients(self, x, dy, params):
            dx, grads = super().gradients(x, dy, params)
            return dx, {"gains": grads["gains"] / len(x)}

    assert [(r.layer, r.of) for r in network_on(device, write_cfg(GAINED)).check_gradients().failed] == [(1, "gains")]
    with pytest.raises(DarkpyError, match="one of darkpy's own"):
        darkpy.register("maxpool")


@pytest.mark.gpu
def test_a_users_raw_kernel(rng):
    device_named("cuda")
    import cupy

    source = 'extern "C" __global__ void times(const float* a, const float* b, float* y) '
    source += "{ y[blockIdx.x] = a[blockIdx.x] * b[blockIdx.x]; }"
    kernel = cupy.RawKernel(source, "times")

    @darkpy.register("square")
    class Square(darkpy.CustomLayer):
        wants_cupy = True

        def compute(self, x, params):
            kernel((x.size,), (1,), (x, x, y := cupy.empty_like(x)))
            return y

        def gradients(self, x, dy, params):
            return 2 * x * dy, {}

    net, x = (
        darkpy.load(write_cfg("[net] width=3 height=2 channels=4 [square]"), device="cuda"),
        rng.random((2, 4, 2, 3), np.float32),
    )
    assert_close(net.forward(x)[0], x * x)
    assert not net.check_gradients().failed


def test_the_head_explains_itself(device):
    cfg = write_cfg(
        "[net] inputs=44 [detection] classes=1 coords=4 side=2 num=2 rescore=1 coord_scale=5 noobject_scale=.5"
    )
    confidences, boxes = np.zeros((4, 2)), np.zeros((4, 2, 4))
    confidences[1], boxes[1] = (0.8, 0.6), [(0.5, 0.5, 0.4, 0.4), (0.5, 0.5, 0.4, 0.2)]
    x = np.concatenate([np.full(4, 0.5), confidences, boxes], axis=None, dtype=np.float32).reshape(1, 44, 1, 1)
    trace = network_on(device, cfg).trace(x, [[(0, 0.75, 0.25, 0.3, 0.2)]])
    cell = trace.explain_cell(0, 1)
    assert cell.responsible == pytest.approx({1: 0.75})
    want = {"centre": 0, "size": 5 * 0.1**2, "object": 0.15**2, "no_object": 0.5 * 0.8**2, "class": 0.5**2}
    assert cell.terms == pytest.approx({name: value / 2 for name, value in want.items()}, abs=1e-6)
    assert trace.explain_box(0, 1, 0).kept and trace.explain_box(0, 1, 1).suppressed_by == (0, 0, 1, 0)
    assert trace.explain_box(0, 1, 1, nms=0.6).kept and "not above" in str(trace.explain_box(0, 1, 1, thresh=0.35))
    with pytest.raises(DarkpyError, match="2 rows and 2 columns"):
        trace.explain_cell(2, 0)


def test_explanations_of_several_heads_agree_with_detect(picture):
    net = seeded(device_named("cpu"), SMALL_V4)
    trace = net.trace(picture, OBJECT)
    stories = [
        trace.explain_box(*place[1:], head=place.head, class_id=c)
        for place in trace.candidates.places()
        for c in (0, 1)
    ]
    assert_close(sorted(story.score for story in stories if story.kept), sorted(d.score for d in net.detect(picture)))
    cells = [
        trace.explain_cell(row, column, head=head) for head, row, column, box in trace.candidates.places() if box == 0
    ]
    assert sum(sum(cell.terms.values()) for cell in cells) == pytest.approx(trace.loss)


def test_the_examples_in_the_docs_run(quickstart):
    page, names = Path(__file__).parents[1] / "docs/debugging.md", {}
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for example in examples:
        exec(example, names)
    assert len(examples) > 6 and names["iou"] > 0.5


@pytest.fixture
def open_page():
    if not shutil.which("chromium"):
        missing("Debian's chromium package")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, troubles = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or troubles.append(request.url))

        def go(path):
            page.goto(Path(path).absolute().as_uri())
            return page

        yield go
    assert not troubles


@BOTH
def test_the_page_explains_a_clicked_cell_and_shows_names_as_text(cli, open_page, picture, text):
    names = ["</script><b id=bold>x", "\"'&amp;{{ 1 }}"]
    cfg, image = write_cfg(text, "<i>.cfg"), put("<u id=under>.png", Image.fromarray(picture))
    put("net.names", "\n".join(names))
    out = cli(
        "inspect", cfg, seeded_weights(cfg), image, "--html", "page.html", "--truth", put("a.txt", "1 .5 .5 .3 .4")
    ).out
    assert "convolutional" in out and "loss" in out

    page = open_page("page.html")
    assert page.locator("#bold, #under, i").count() == 0 and "<u id=under>.png" in page.inner_text("body")
    if text == SMALL_V4:
        page.select_option("#head", index=1)
    frame = page.locator("#classes").bounding_box()
    page.click("#classes", position={"x": frame["width"] * 0.99, "y": frame["height"] * 0.01})
    cell = page.inner_text("#cell")
    assert (
        f"Cell (0, {7 if text == SMALL_V4 else 2})" in cell
        and "no_object" in cell
        and any(name in cell for name in names)
    )
    assert page.locator("#kept .truth text").all_text_contents() == [names[1]]
    drawn = page.evaluate("(() => { const b = document.querySelector('.truth rect').getBBox(); return b.width / W })()")
    height, width, _ = picture.shape
    assert drawn == pytest.approx(0.3 * (min(1, width / height) if text == SMALL_V4 else 1), abs=0.01)  # letterboxed
    page.click("tr[data-layer='3']")
    assert page.is_visible("#layer-3 .maps img") and page.locator("section:visible").count() == 1


def test_the_page_of_a_classifier(cli, open_page, data):
    files = [
        data / "tiny-darknet" / name for name in ("tiny.cfg", "tiny.weights", "dog.jpg", "imagenet.shortnames.list")
    ]
    assert "No NaN, dead layer" in cli("inspect", *files[:3], "--names", files[3], "--html", "page.html").out
    assert "malamute" in open_page("page.html").inner_text("body")


def test_the_page_of_yolov1_stays_under_10_mb(cli, rng):
    put("noise.png", Image.fromarray(rng.integers(256, size=(448, 448, 3), dtype=np.uint8)))
    weights = seeded_weights(CFG / "yolov1.cfg")
    cli("inspect", "cfg/yolov1.cfg", weights, "noise.png", "--html", "page.html")
    weights.unlink()
    assert 1e5 < Path("page.html").stat().st_size < 1e7
