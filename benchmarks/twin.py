"""A darkpy network rebuilt in PyTorch with the same weights, written as a careful PyTorch user would: NHWC,
batch norm folded for inference, a vectorised loss and the fused optimiser."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from darkpy import layers
from darkpy.training.schedule import learning_rate

ACTIVATIONS = {"linear": nn.Identity, "relu": lambda: nn.ReLU(True), "leaky": lambda: nn.LeakyReLU(0.1, True)}


def parameter(values):
    return nn.Parameter(torch.tensor(values))


class Local(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.window = layer.window
        self.shape = layer.output_shape
        self.weight = parameter(layer.params["weights"].reshape(self.window.positions, self.shape.channels, -1))
        self.bias = parameter(layer.params["biases"])

    def forward(self, x):
        columns = F.unfold(x, self.window.size, padding=self.window.padding, stride=self.window.stride)
        y = torch.bmm(columns.permute(2, 0, 1).contiguous(), self.weight.transpose(1, 2))
        return y.permute(1, 2, 0).reshape(-1, *self.bias.shape) + self.bias


class UnbiasedNorm(nn.BatchNorm2d):
    """Darknet's variance divides by M - 1. This slow form only serves to check answers."""

    def forward(self, x):
        variance, mean = torch.var_mean(x, (0, 2, 3), keepdim=True)
        return (x - mean) * torch.rsqrt(variance + self.eps) * self.weight[:, None, None] + self.bias[:, None, None]


def convolution(layer, training, exact):
    w = layer.conv.window
    params = layer.params
    conv = nn.Conv2d(w.channels, layer.conv.filters, w.size, w.stride, w.padding, groups=layer.conv.groups)
    conv.weight = parameter(params["weights"])
    conv.bias = parameter(params["biases"])
    if not layer.batch_normalize:
        return [conv]
    norm = (UnbiasedNorm if exact else nn.BatchNorm2d)(layer.conv.filters)
    norm.weight = parameter(params["scales"])
    norm.bias = conv.bias
    conv.bias = None
    norm.running_mean = torch.tensor(params["rolling_mean"])
    norm.running_var = torch.tensor(params["rolling_variance"])
    return [conv, norm] if training else [nn.utils.fuse_conv_bn_eval(conv.eval(), norm.eval())]


class Combine(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Yolo(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.register_buffer(
            "is_size", (torch.arange(head.input_shape.channels) % (5 + head.classes) // 2 == 1)[:, None, None]
        )

    def forward(self, x):
        return torch.where(self.is_size, x, x.sigmoid()).flatten(1)


def module(layer, training, exact):
    match layer:
        case layers.Convolutional():
            found = convolution(layer, training, exact)
        case layers.Local():
            found = [Local(layer)]
        case layers.Connected():
            linear = nn.Linear(*layer.params["weights"].shape[::-1], device="meta")
            linear.weight = parameter(layer.params["weights"])
            linear.bias = parameter(layer.params["biases"])
            found = [nn.Flatten(), linear]
        case layers.MaxPool():
            return nn.MaxPool2d(layer.window.size, layer.window.stride, layer.window.padding)
        case layers.AvgPool():
            return nn.AdaptiveAvgPool2d(1)
        case layers.Dropout():
            return nn.Dropout(layer.probability) if training else nn.Identity()
        case layers.Crop():
            return Combine(lambda x: 2 * x - 1)
        case layers.Route():
            return Combine(lambda *xs: torch.cat(xs, 1) if len(xs) > 1 else xs[0])
        case layers.Shortcut():
            activation = ACTIVATIONS[layer.activation.name]()
            return Combine(lambda x, other: activation(x + other))
        case layers.Upsample():
            return nn.Upsample(scale_factor=layer.window.stride)
        case layers.Yolo() | layers.Softmax() if training:  # their losses take logits
            return nn.Identity()
        case layers.Yolo():
            return Yolo(layer)
        case layers.Softmax():
            return nn.Sequential(nn.Flatten(), nn.Softmax(1))
        case _:
            return nn.Flatten()
    return nn.Sequential(*found, ACTIVATIONS[layer.activation.name]())


class Twin(nn.Module):
    """Gives a list with each head's output. An output is let go after its last reader."""

    def __init__(self, network, training, exact):
        super().__init__()
        self.parts = nn.ModuleList(module(layer, training, exact) for layer in network.layers)
        self.sources = [layer.sources for layer in network.layers]
        self.last_readers = {source: layer.index for layer in network.layers for source in layer.sources}
        self.ends = [layer.index for layer in network.architecture.outputs]

    def forward(self, x):
        values = {-1: x}
        for index, part in enumerate(self.parts):
            values[index] = part(*(values[source] for source in self.sources[index]))
            for source in self.sources[index]:
                if self.last_readers[source] == index:
                    values.pop(source, None)
        return [values[end] for end in self.ends]


def build(network, device, training=False, exact=False):
    return Twin(network, training, exact).train(training).to(device, memory_format=torch.channels_last)


def graphed(model, x):
    """The model as one CUDA graph. Given x itself, it copies nothing."""
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            model(x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = model(x)

    def replay(given):
        if given is not x:
            x.copy_(given)
        graph.replay()
        return outputs

    return replay


def detect(model, images, network, thresh, device, dtype):
    """For a [detection] head: each image's boxes and scores, best first. The few candidates meet on the host."""
    head = network.layers[-1]
    size = network.architecture.input_shape[:2]
    side, num, classes = head.grid[:3]
    planes = [torch.from_numpy(np.array(image)).to(device).permute(2, 0, 1)[None] / 255 for image in images]
    x = torch.cat([F.interpolate(plane, size, mode="bilinear", align_corners=True) for plane in planes])
    torch.compiler.cudagraph_mark_step_begin()
    found = []
    for y in model(x.to(dtype, memory_format=torch.channels_last))[0].float().cpu().numpy():
        shares, confidences, boxes = np.split(y, np.cumsum([classes, num]) * side**2)
        scores = confidences.reshape(-1, num, 1) * shares.reshape(-1, 1, classes)
        cell, box, kind = np.nonzero(scores > thresh)
        scores = scores[cell, box, kind]
        boxes = boxes.reshape(-1, num, 4)[cell, box]
        centres = (boxes[:, :2] + np.c_[cell % side, cell // side]) / side
        sizes = boxes[:, 2:] ** 2
        near = centres - sizes / 2
        far = centres + sizes / 2
        areas = sizes.prod(1)
        shared = (np.minimum(far[:, None], far) - np.maximum(near[:, None], near)).clip(0).prod(2)
        clashes = (shared > head.max_iou * (areas[:, None] + areas - shared)) & (kind[:, None] == kind)
        kept = []
        for i in np.argsort(-scores):
            if not clashes[i, kept].any():
                kept.append(i)
        found.append((np.c_[near, far][kept], scores[kept]))
    return found


class ClipGradient(torch.autograd.Function):
    """What Darknet does to the gradient that enters [connected]."""

    @staticmethod
    def forward(context, y):
        return y.view_as(y)

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1 / len(gradient), 1 / len(gradient))


def detection_loss(y, truth, grid):
    """Half the paper's loss, per image. For sqrt=1 and rescore=1."""
    cells = grid.side**2
    classes, confidence, boxes = y.split([cells * grid.classes, cells * grid.num, cells * grid.num * 4], dim=1)
    classes = classes.reshape(-1, grid.classes)
    confidence = confidence.reshape(-1, grid.num)
    boxes = boxes.reshape(-1, grid.num, 4)
    truth = truth.reshape(-1, 5 + grid.classes)
    present = truth[:, :1]
    want = truth[:, None, -4:]
    with torch.no_grad():
        centre = boxes[..., :2] / grid.side
        size = boxes[..., 2:] ** 2
        true_centre = want[..., :2] / grid.side
        true_size = want[..., 2:]
        far = torch.minimum(centre + size / 2, true_centre + true_size / 2)
        near = torch.maximum(centre - size / 2, true_centre - true_size / 2)
        shared = (far - near).clamp(min=0).prod(2)
        iou = shared / (size.prod(2) + true_size.prod(2) - shared).clamp(min=1e-20)
        distance = ((centre - true_centre) ** 2 + (size - true_size) ** 2).sum(2)
        chosen = F.one_hot(torch.where(iou > 0, iou, -distance).argmax(1), grid.num) * present
    target = torch.cat([want[..., :2], want[..., 2:].sqrt()], dim=2)
    total = (
        grid.coord_scale * (chosen * ((boxes - target) ** 2).sum(2)).sum()
        + grid.object_scale * (chosen * (confidence - iou) ** 2).sum()
        + grid.noobject_scale * ((1 - chosen) * confidence**2).sum()
        + grid.class_scale * (present * (classes - truth[:, 1:-4]) ** 2).sum()
    )
    return total / 2 / len(y)


def empty_scene_loss(y, head):
    """The loss of [yolo] for images with no objects, per image. That spares PyTorch matching boxes to anchors."""
    return head.options.noobject_scale * F.softplus(y[:, 4 :: 5 + head.classes]).sum() / len(y)


def head_loss(y, truth, head):
    match head:
        case layers.Yolo():
            return empty_scene_loss(y, head)
        case layers.Softmax():
            return F.cross_entropy(y.flatten(1), truth)
        case _:
            return detection_loss(ClipGradient.apply(y), truth, head.grid)


def training_step(model, network, dtype=torch.float32, compiled=False):
    """A function of x and truth that takes one step of SGD and gives the loss. The weights stay in float32."""
    config = network.architecture.config
    heads = network.architecture.outputs
    groups = [
        {
            "params": [p for name, p in model.named_parameters() if name.endswith("weight") and p.ndim > 1],
            "weight_decay": config.decay,
        },
        {"params": [p for name, p in model.named_parameters() if name.endswith("bias") or p.ndim == 1]},
    ]
    optimiser = torch.optim.SGD(groups, 1, config.momentum, fused=True)

    rates = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda done: learning_rate(config.schedule, done + 1))

    def loss_of(x, truth):
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
            ys = model(x)
        return sum(head_loss(y.float(), truth, head) for y, head in zip(ys, heads, strict=True))

    forward = torch.compile(loss_of, mode="reduce-overhead") if compiled else loss_of

    def step(x, truth):
        torch.compiler.cudagraph_mark_step_begin()
        optimiser.zero_grad()
        loss = forward(x, truth)
        loss.backward()
        optimiser.step()
        rates.step()
        return loss.item()

    return step
