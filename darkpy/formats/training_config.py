"""The training options of [net]."""

from dataclasses import dataclass

from darkpy.formats.cfg import Section

POLICIES = ("constant", "steps", "step", "exp", "poly", "sigmoid", "random", "sgdr")
# Keys that darkpy does not implement, and so refuses in training. The first kind would also change a trace's gradients.
UNIMPLEMENTED_GRADIENTS = (
    "adversarial_lr",
    "attention",
    "contrastive",
    "badlabels_rejection_percentage",
    "num_sigmas_reject_badlabels",
    "equidistant_point",
)
UNIMPLEMENTED = (
    *UNIMPLEMENTED_GRADIENTS,
    "cutmix",
    "blur",
    "gaussian_noise",
    "center",
    "clip",
    "track",
    "dynamic_minibatch",
    "weights_reject_freq",
)
MIXUP_AS_MOSAIC = 3  # the value of mixup= that means mosaic=1


@dataclass(frozen=True)
class Schedule:
    learning_rate: float
    policy: str
    max_batches: int
    burn_in: int
    power: float
    steps: tuple[int, ...]
    scales: tuple[float, ...]
    step: int
    scale: float
    gamma: float
    learning_rate_min: float
    sgdr_cycle: int
    sgdr_mult: int


@dataclass(frozen=True)
class Augmentation:
    flip: bool
    mosaic: bool
    mixup: bool
    hue: float
    saturation: float
    exposure: float
    # A classifier's: the shorter side is scaled to between min_crop and max_crop, then stretched and turned.
    min_crop: int
    max_crop: int
    aspect: float
    angle: float


@dataclass(frozen=True)
class TrainingConfig:
    batch: int
    subdivisions: int
    momentum: float
    decay: float
    adam: tuple[float, float, float] | None  # beta 1, beta 2 and epsilon; None for SGD
    schedule: Schedule
    augmentation: Augmentation
    ema_alpha: float = 0  # the decay of the weights' moving average; 0 for none
    label_smoothing: float = 0  # a classifier's; each [yolo] has its own
    hold_out: float = 0  # darkpy's own: the share of the training images that validates, if no split does

    @property
    def mini_batch(self) -> int:
        """The images of one pass. Batch norm's statistics span only these."""
        return self.batch // self.subdivisions


def read_training_config(net: Section, width: int) -> TrainingConfig:
    """The defaults are those of parse_net_options."""
    net.refuse_in_training(**dict.fromkeys(UNIMPLEMENTED, 0))
    net.ignore("mosaic_bound", "random", "seen", "notruth")
    schedule = Schedule(
        learning_rate=net.float("learning_rate", 0.001),
        policy=net.choice("policy", "constant", POLICIES),
        max_batches=net.int("max_batches", 0, low=0),
        burn_in=net.int("burn_in", 0, low=0),
        power=net.float("power", 4),
        steps=tuple(net.ints("steps")),
        scales=tuple(net.floats("scales")),
        step=net.int("step", 1),
        scale=net.float("scale", 1),
        gamma=net.float("gamma", 1, low=-1e6),
        learning_rate_min=net.float("learning_rate_min", 1e-5),
        sgdr_cycle=net.int("sgdr_cycle", 0),
        sgdr_mult=net.int("sgdr_mult", 2),
    )
    if schedule.policy == "steps" and not 0 < len(schedule.steps) <= len(schedule.scales):
        counts = f"{len(schedule.steps)} steps and {len(schedule.scales)} scales"
        error = net.error(f"has policy=steps, which needs steps= and a scale for each. It has {counts}.", "policy")
        net.training_errors.setdefault("policy", error)
    mixup = net.int("mixup", 0, low=0)
    if mixup not in (0, 1, MIXUP_AS_MOSAIC):  # the others mean CutMix
        net.refuse_in_training(mixup=0)
    mosaic = net.flag("mosaic") or mixup == MIXUP_AS_MOSAIC
    augmentation = Augmentation(
        flip=net.flag("flip", True),
        mosaic=mosaic,
        mixup=mixup == 1 and not mosaic,  # as in Darknet, mosaic wins
        hue=net.float("hue", 0),
        saturation=net.float("saturation", 1, low=0.01),
        exposure=net.float("exposure", 1, low=0.01),
        min_crop=round(net.float("min_ratio", net.int("min_crop", width) / width, 0.01, 100) * width),
        max_crop=round(net.float("max_ratio", net.int("max_crop", 2 * width) / width, 0.01, 100) * width),
        aspect=net.float("aspect", 1, low=0.01),
        angle=net.float("angle", 0),
    )
    beta1 = net.float("B1", 0.9, high=0.9999)
    beta2 = net.float("B2", 0.999, high=0.999999)
    epsilon = net.float("eps", 1e-7, low=1e-30)
    return TrainingConfig(
        batch=net.int("batch", 1),
        subdivisions=net.int("subdivisions", 1),
        momentum=net.float("momentum", 0.9, high=1),
        decay=net.float("decay", 0.0001),
        adam=(beta1, beta2, epsilon) if net.flag("adam") else None,
        schedule=schedule,
        augmentation=augmentation,
        ema_alpha=net.float("ema_alpha", 0, high=1),
        label_smoothing=net.float("label_smooth_eps", 0, high=1),
        hold_out=net.float("hold_out", 0, high=0.5),
    )
