"""The kinds of work in against_pytorch.py. Each gives darkpy's figure, then PyTorch's, and their unit; less is better.

Where both compute the same thing, the answers are checked before anything is timed.
"""

import io
import math
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import twin
import twin_data
from PIL import Image
from timing import calm, check, race

import darkpy
from darkpy.data.scenes import scenes
from darkpy.layers import Dropout, Softmax, Yolo
from darkpy.training.trainer import Trainer

RATE = 1e-4
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}  # two roundings apart, through 30 layers or more
TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass
class Setting:
    cfg: str
    batch: int
    precision: str
    device: str
    threads: int
    seconds: float
    compile: bool

    def load(self):
        torch.set_num_threads(self.threads)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.precision == "tf32"
        network = calm(darkpy.load(self.cfg, device=self.device, precision=self.precision, threads=self.threads))
        network.selector.seconds_left = math.inf  # PyTorch's own tuning has no limit either
        config = network.architecture.config
        schedule = replace(config.schedule, policy="constant", burn_in=0, learning_rate=RATE)
        network.architecture.config = replace(config, batch=self.batch, subdivisions=1, schedule=schedule)
        return network

    @property
    def dtype(self):
        return TYPES.get(self.precision, torch.float32)

    def inputs(self, network):
        x = np.random.default_rng(0).random((self.batch, *network.architecture.input_shape.darknet), np.float32)
        return x, torch.tensor(x, device=self.device).contiguous(memory_format=torch.channels_last)

    def truth(self, network):
        head = network.layers[-1]
        if isinstance(head, Yolo):  # see twin.empty_scene_loss
            return np.zeros((self.batch, head.truth_size), np.float32)
        if isinstance(head, Softmax):
            return np.eye(head.classes, dtype=np.float32)[np.arange(self.batch) % head.classes]
        return np.stack([head.encode(s.corners, s.classes) for s in scenes(self.batch, head.classes, 8, 0).samples])

    def wait(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def models(self, network, x):
        """PyTorch's ways to infer. It gets its input in the precision and layout that suit it."""
        model = twin.build(network, self.device).to(self.dtype).requires_grad_(False)
        x = x.to(self.dtype)
        ways = {"eager": model}
        if self.device == "cuda":
            ways["eager in a graph"] = twin.graphed(model, x)
        if self.compile:
            ways["compiled"] = torch.compile(model, mode="reduce-overhead")
        return ways, x

    def steps(self, network):
        """PyTorch's ways to train, each made when it is asked for."""
        if self.precision == "fp16":
            raise SystemExit("the twin trains in fp32, tf32 and bf16")
        for name in ("eager", "compiled") if self.compile else ("eager",):
            model = twin.build(network, self.device, training=True)
            yield name, twin.training_step(model, network, self.dtype, compiled=name == "compiled")


def infer(s):
    network = s.load()
    x, torch_x = s.inputs(network)
    ways, torch_x = s.models(network, torch_x)
    if s.device == "cuda":
        import cupy

        x = cupy.asarray(x)

    def theirs(model):
        torch.compiler.cudagraph_mark_step_begin()
        outputs = model(torch_x)
        s.wait()
        return outputs

    contenders = {"darkpy": lambda: network.forward(x)} | {name: lambda m=m: theirs(m) for name, m in ways.items()}
    for name in ways:
        for _ in range(3):  # each side records its graphs
            pairs = list(zip(network.forward(x), contenders[name](), strict=True))
        for got, want in pairs:
            check(name, got.get() if s.device == "cuda" else got, want.float().cpu(), TOLERANCES[s.precision])
    return race(contenders, s.seconds), "ms"


def _our_step(s, network):
    """With the input already on the device, in place, as PyTorch's is."""
    trainer = Trainer(network)
    trainer.plan.set_input(network.backend.upload(s.inputs(network)[0]))
    network.backend.write(s.truth(network), trainer.plan.training.truth)

    def step():
        loss = trainer.step(lambda plan: None).loss
        network.backend.wait()  # the loss comes back before the step ends
        return loss

    return step


def train(s):
    network = s.load()
    given = s.inputs(network)[1], torch.tensor(s.truth(network), device=s.device)

    # The second loss depends on every gradient and on the update. Dropout is off, as the masks would differ.
    dropouts = {layer: layer.probability for layer in network.layers if isinstance(layer, Dropout)}
    for layer in dropouts:
        layer.probability = 0
    exact = twin.training_step(twin.build(network, s.device, training=True, exact=True), network, s.dtype)
    ours = _our_step(s, network)
    check("two steps' loss", [ours(), ours()], [exact(*given) for _ in range(2)], max(1e-3, TOLERANCES[s.precision]))
    del exact, ours
    for layer, probability in dropouts.items():
        layer.probability = probability

    contenders = {"darkpy": _our_step(s, network)} | {n: lambda step=step: step(*given) for n, step in s.steps(network)}
    for step in [*contenders.values()] * 3:
        step()
    return race(contenders, s.seconds), "ms"


def _peak(s, who):
    network = replace(s, device="cpu", precision="fp32").load() if who != "darkpy" else s.load()
    if who == "darkpy":
        step = _our_step(s, network)
        given = ()
    else:
        torch.backends.cudnn.allow_tf32 = s.precision == "tf32"
        step = dict(s.steps(network))[who]
        given = (s.inputs(network)[1], torch.tensor(s.truth(network), device=s.device))
        del network
    for _ in range(3):
        step(*given)
    if s.device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if who == "darkpy":
        import cupy

        return cupy.get_default_memory_pool().total_bytes() / 1e9
    torch.cuda.reset_peak_memory_stats()  # cuDNN's own trials are over
    step(*given)
    return torch.cuda.max_memory_allocated() / 1e9


def memory(s):
    """On a GPU all that our pool holds, against what PyTorch has in use. On the CPU each process's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return {who: pool.submit(_peak, replace(s, compile=False), who).result() for who in ("darkpy", "eager")}, "GB"


def files(s):
    """Whole steps from JPEGs of VOC's size. No file is read twice, so nothing comes from a cache of decoded images."""
    network = s.load()
    warm, timed = (10, 40) if s.device == "cuda" else (2, 4)
    with tempfile.TemporaryDirectory() as folder:
        paths = twin_data.write_photos(Path(folder), (warm + timed) * s.batch, network.architecture.classes)
        stamps = {"darkpy": []}
        options = {"data": folder, "backup": f"{folder}/backup", "max_batches": warm + timed, "save_every": 1 << 30}
        darkpy.train(network, on_step=lambda _: stamps["darkpy"].append(time.perf_counter()), **options)
        for name, step in s.steps(network):
            stamps[name] = []
            for x, truth in twin_data.batches(paths, network.architecture, s.batch, s.device):
                step(x, truth)
                stamps[name].append(time.perf_counter())
    return {name: 1000 * (times[-1] - times[warm - 1]) / timed for name, times in stamps.items()}, "ms"


def detect(s):
    network = s.load()
    jpegs = [twin_data.jpeg(sample) for sample in twin_data.photo_scenes(s.batch, 1)]
    ways, _ = s.models(network, s.inputs(network)[1])

    def opened():
        return [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs]

    best = [found.best_score for found in network.detect(opened())]
    thresh = min(max(0.5 * min(best), 0), 1)  # fresh weights score low, and NMS should have work to do

    def theirs(model):
        return twin.detect(model, opened(), network, thresh, s.device, s.dtype)

    for name, model in [*ways.items()] * 3:
        check(name, best, [scores[0] for _, scores in theirs(model)], 4 * TOLERANCES[s.precision])
    contenders = {name: lambda model=model: theirs(model) for name, model in ways.items()}
    return race({"darkpy": lambda: network.detect(opened(), thresh)} | contenders, s.seconds), "ms"
