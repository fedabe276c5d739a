"""Inference and a training step, darkpy beside eager PyTorch, with the same weights, inputs and threads.

    python benchmarks/against_pytorch.py [--device cuda] [--precision tf32] [infer|train:CFG:BATCH ...]

Answers are checked before anything is timed. Inputs are already on the device.
"""

import argparse
import os
from dataclasses import replace

import numpy as np
import torch
import twin
from timing import check, provenance, race

import darkpy
from darkpy.data.scenes import scenes
from darkpy.layers import Dropout
from darkpy.training.trainer import Trainer

ROWS = {
    "cpu": [("infer", 1), ("infer", 8), ("train", 8)],
    "cuda": [("infer", 1), ("infer", 64), ("train", 64)],
}
RATE = 1e-4


def inputs(network, batch, device):
    height, width, channels = network.architecture.input_shape
    x = np.random.default_rng(0).random((batch, channels, height, width), np.float32)
    return x, torch.tensor(x, device=device).contiguous(memory_format=torch.channels_last)


def inference(network, batch, device, tolerance):
    model, (x, torch_x) = twin.build(network, device), inputs(network, batch, device)
    if device == "cuda":
        import cupy

        x = cupy.asarray(x)

    def theirs():
        with torch.inference_mode():
            y = model(torch_x)
        if device == "cuda":
            torch.cuda.synchronize()
        return y

    [y] = network.forward(x)
    error = check("the output", y.get() if device == "cuda" else y, theirs().cpu(), tolerance)
    return {"darkpy": lambda: network.forward(x), "PyTorch": theirs}, error


def training(network, batch, device, tolerance):
    architecture, ops, head = network.architecture, network.ops, network.layers[-1]
    schedule = replace(architecture.recipe.schedule, policy="constant", burn_in=0, learning_rate=RATE)
    architecture.recipe = replace(architecture.recipe, batch=batch, subdivisions=1, schedule=schedule)
    x, torch_x = inputs(network, batch, device)
    truth = np.stack([head.encode(s.corners, s.classes) for s in scenes(batch, head.classes, 8, 0).samples])
    x, torch_truth, trainer = ops.upload(x), torch.tensor(truth, device=device), Trainer(network)
    ops.write(truth, trainer.plan.training.truth)

    def ours():
        return trainer.step(lambda plan: plan.set_input(x)).loss

    # The second loss depends on every gradient and on the update. Dropout is off, as the masks would differ.
    dropouts = {layer: layer.probability for layer in network.layers if isinstance(layer, Dropout)}
    for layer in dropouts:
        layer.probability = 0
    exact = twin.training_step(twin.build(network, device, training=True, exact=True), network, schedule)
    error = check(
        "the loss of two steps", [ours(), ours()], [exact(torch_x, torch_truth) for _ in range(2)], 10 * tolerance
    )
    del exact
    for layer, probability in dropouts.items():
        layer.probability = probability
    step = twin.training_step(twin.build(network, device, training=True), network, schedule)
    return {"darkpy": ours, "PyTorch": lambda: step(torch_x, torch_truth)}, error


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="such as infer:cfg/yolov1.cfg:3")
    parser.add_argument("--device", choices=ROWS, default="cpu")
    parser.add_argument("--precision", choices=["fp32", "tf32"], default="fp32")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=6, help="of timing for each row, at least")
    args = parser.parse_args()
    rows = args.rows or [
        f"{work}:cfg/{name}.cfg:{n}" for name in ("yolov1", "yolov1-tiny") for work, n in ROWS[args.device]
    ]
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = args.precision == "tf32"

    for index, row in enumerate(rows):
        work, cfg, batch = row.split(":")
        network = darkpy.load(cfg, device=args.device, precision=args.precision, threads=args.threads)
        if index == 0:
            print(f"{network.device}; {provenance(torch)}\n")
            print("| Work | Network | Batch | darkpy, ms | PyTorch, ms | Ratio | Difference |\n" + "|---" * 7 + "|")
        prepare = {"infer": inference, "train": training}[work]
        contenders, error = prepare(network, int(batch), args.device, 1e-4 if args.precision == "fp32" else 1e-2)
        ours, theirs = race(contenders, args.seconds).values()
        name = os.path.basename(cfg)
        print(
            f"| {work} | {name} | {batch} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {error:.0e} |", flush=True
        )
        del network, contenders
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
