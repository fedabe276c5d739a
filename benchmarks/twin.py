"""A darkpy network rebuilt in PyTorch with the same weights, written as a careful PyTorch user would: channels last,
batch norm folded for inference, a vectorised loss and the fused optimiser."""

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
        self.window, self.shape = layer.window, layer.output_shape
        self.weight = parameter(layer.params["weights"].reshape(self.window.positions, self.shape.channels, -1))
        self.bias = parameter(layer.params["biases"])

    def forward(self, x):
        columns = F.unfold(x, self.window.size, padding=self.window.margin, stride=self.window.stride)
        y = torch.bmm(columns.permute(2, 0, 1).contiguous(), self.weight.transpose(1, 2))
        return y.permute(1, 2, 0).reshape(-1, *self.bias.shape) + self.bias


class UnbiasedNorm(nn.BatchNorm2d):
    """Darknet's variance divides by M - 1. This slow form only serves to check answers."""

    def forward(self, x):
        variance, mean = torch.var_mean(x, (0, 2, 3), keepdim=True)
        return (x - mean) * torch.rsqrt(variance + self.eps) * self.weight[:, None, None] + self.bias[:, None, None]


class Crop(nn.Module):
    def forward(self, x):
        return 2 * x - 1


def convolution(layer, training, exact):
    w, params = layer.conv.window, layer.params
    conv = nn.Conv2d(w.channels, layer.conv.filters, w.size, w.stride, w.margin, groups=layer.conv.groups)
    conv.weight, conv.bias = parameter(params["weights"]), parameter(params["biases"])
    if not layer.batch_normalize:
        return [conv]
    norm = (UnbiasedNorm if exact else nn.BatchNorm2d)(layer.conv.filters)
    norm.weight, norm.bias, conv.bias = parameter(params["scales"]), conv.bias, None
    norm.running_mean, norm.running_var = (torch.tensor(params[f"rolling_{name}"]) for name in ("mean", "variance"))
    return [conv, norm] if training else [nn.utils.fuse_conv_bn_eval(conv.eval(), norm.eval())]


def modules(layer, training, exact):
    match layer:
        case layers.Convolutional():
            found = convolution(layer, training, exact)
        case layers.Local():
            found = [Local(layer)]
        case layers.Connected():
            linear = nn.Linear(*layer.params["weights"].shape[::-1], device="meta")
            linear.weight, linear.bias = parameter(layer.params["weights"]), parameter(layer.params["biases"])
            found = [nn.Flatten(), linear]
        case layers.MaxPool():
            return [nn.MaxPool2d(layer.window.size, layer.window.stride, layer.window.margin)]
        case layers.AvgPool():
            return [nn.AdaptiveAvgPool2d(1)]
        case layers.Dropout():
            return [nn.Dropout(layer.probability)] if training else []
        case layers.Crop():
            return [Crop()]
        case layers.Softmax():
            return [nn.Flatten(), nn.Softmax(1)]
        case _:
            return [nn.Flatten()]
    return [*found, ACTIVATIONS[layer.activation.name]()]


def build(network, device, training=False, exact=False):
    model = nn.Sequential(*(module for layer in network.layers for module in modules(layer, training, exact)))
    return model.train(training).to(device, memory_format=torch.channels_last)


def detection_loss(y, truth, grid):
    """Half the paper's loss, per image. For sqrt=1 and rescore=1."""
    cells = grid.side**2
    classes, confidence, boxes = y.split([cells * grid.classes, cells * grid.num, cells * grid.num * 4], dim=1)
    classes, confidence, boxes = (
        classes.reshape(-1, grid.classes),
        confidence.reshape(-1, grid.num),
        boxes.reshape(-1, grid.num, 4),
    )
    truth = truth.reshape(-1, 5 + grid.classes)
    present, want = truth[:, :1], truth[:, None, -4:]
    with torch.no_grad():
        centre, size, true_centre, true_size = (
            boxes[..., :2] / grid.side,
            boxes[..., 2:] ** 2,
            want[..., :2] / grid.side,
            want[..., 2:],
        )
        far, near = (
            torch.minimum(centre + size / 2, true_centre + true_size / 2),
            torch.maximum(centre - size / 2, true_centre - true_size / 2),
        )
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


def training_step(model, network, schedule):
    """A function of x and truth that takes one step of SGD and gives the loss."""
    recipe, grid = network.architecture.recipe, network.layers[-1].grid
    groups = [
        {
            "params": [p for name, p in model.named_parameters() if name.endswith("weight") and p.ndim > 1],
            "weight_decay": recipe.decay,
        },
        {"params": [p for name, p in model.named_parameters() if name.endswith("bias") or p.ndim == 1]},
    ]
    optimiser = torch.optim.SGD(groups, 1, recipe.momentum, fused=True)

    rates = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda done: learning_rate(schedule, done + 1))

    def step(x, truth):
        optimiser.zero_grad()
        y = model(x)
        y.register_hook(lambda gradient: gradient.clamp(-1 / len(x), 1 / len(x)))  # the clip before [connected]
        loss = detection_loss(y, truth, grid)
        loss.backward()
        optimiser.step()
        rates.step()
        return loss.item()

    return step
