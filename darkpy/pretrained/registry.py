"""The models that `darkpy fetch` knows. docs/models.md says where each size and checksum was seen."""

import os
from dataclasses import dataclass

from darkpy.errors import DarkpyError, suggestion
from darkpy.formats.files import PathLike

YOLO_LICENCE = "public domain"
HUB = "https://huggingface.co"
REDMON = "https://pjreddie.com/media/files"
DARKNET = "https://raw.githubusercontent.com/pjreddie/darknet/f6afaabcdf85f77e7aff2ec55c020c0e297c77f9"
FASTEST = (
    "https://raw.githubusercontent.com/dog-qiuqiu/Yolo-Fastest/96a2900d163196c396e73f3fdab04ca4dd9a2f70"
    "/ModelZoo/yolo-fastest-1.1_coco"
)


@dataclass(frozen=True)
class Download:
    url: str
    size: int
    sha256: str | None = None

    @property
    def name(self) -> str:
        """Of its file in the cache."""
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class HubFile:
    """A file on the Hugging Face Hub."""

    repository: str
    commit: str
    name: str
    size: int
    sha256: str

    @property
    def download(self) -> Download:
        return Download(f"{HUB}/{self.repository}/resolve/{self.commit}/{self.name}", self.size, self.sha256)


@dataclass(frozen=True)
class DarknetModel:
    """Files that are used as they are published."""

    description: str
    source: str
    cfg: Download | str  # or the name of one that comes with darkpy
    weights: Download
    names: Download | None = None
    licence: str = YOLO_LICENCE

    @property
    def size(self) -> int:
        return self.weights.size


@dataclass(frozen=True)
class TimmResNet:
    """A repository on the Hugging Face Hub, whose model.safetensors is converted."""

    description: str
    repository: str
    commit: str
    size: int
    sha256: str
    licence: str = "Apache-2.0"

    @property
    def source(self) -> str:
        return f"{HUB}/{self.repository}"

    @property
    def tensors(self) -> HubFile:
        return HubFile(self.repository, self.commit, "model.safetensors", self.size, self.sha256)


# Its id2label has ImageNet's classes in timm's order. timm's own repositories do not name them.
IMAGENET_LABELS = HubFile(
    repository="microsoft/resnet-50",
    commit="34c2154c194f829b11125337b98c8f5f9965ff19",
    name="config.json",
    size=69_556,
    sha256="a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e",
)

MODELS: dict[str, DarknetModel | TimmResNet] = {
    "resnet18": TimmResNet(
        description="ImageNet classifier",
        repository="timm/resnet18.a1_in1k",
        commit="491b427b45c94c7fb0e78b5474cc919aff584bbf",
        size=46_807_446,
        sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "resnet50": TimmResNet(
        description="ImageNet classifier",
        repository="timm/resnet50.a1_in1k",
        commit="767268603ca0cb0bfe326fa87277f19c419566ef",
        size=102_469_840,
        sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
    "yolo-fastest": DarknetModel(
        description="COCO detector",
        source="https://github.com/dog-qiuqiu/Yolo-Fastest",
        cfg=Download(
            f"{FASTEST}/yolo-fastest-1.1.cfg",
            size=9_685,
            sha256="f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70",
        ),
        weights=Download(
            f"{FASTEST}/yolo-fastest-1.1.weights",
            size=1_384_268,
            sha256="1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890",
        ),
    ),
    "yolov1": DarknetModel(
        description="VOC detector",
        source="https://pjreddie.com/darknet/yolov1/",
        cfg="yolov1.cfg",
        weights=Download(f"{REDMON}/yolov1.weights", size=789_312_988),
    ),
    "yolov1-tiny": DarknetModel(
        description="VOC detector",
        source="https://pjreddie.com/darknet/yolov1/",
        cfg="yolov1-tiny.cfg",
        weights=Download(f"{REDMON}/yolov1/tiny-yolov1.weights", size=108_399_816),
    ),
    "extraction": DarknetModel(
        description="YOLOv1's first layers",
        source="https://pjreddie.com/darknet/yolov1/",
        cfg="extraction.cfg",
        weights=Download(f"{REDMON}/extraction.conv.weights", size=89_721_616),
    ),
    "yolov2-tiny": DarknetModel(
        description="COCO detector",
        source="https://pjreddie.com/darknet/yolov2/",
        cfg="yolov2-tiny.cfg",
        weights=Download(
            f"{REDMON}/yolov2-tiny.weights",
            size=44_948_600,
            sha256="16f4e870f1aed83f0089cb69bfda6b53cb7b2a4a01721be56eaf5c899dfac45f",
        ),
    ),
    "yolov3-tiny": DarknetModel(
        description="COCO detector",
        source="https://pjreddie.com/darknet/yolo/",
        cfg="yolov3-tiny.cfg",
        weights=Download(
            f"{REDMON}/yolov3-tiny.weights",
            size=35_434_956,
            sha256="dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c",
        ),
    ),
    "yolov4-tiny": DarknetModel(
        description="COCO detector",
        source="https://github.com/AlexeyAB/darknet",
        cfg="yolov4-tiny.cfg",
        weights=Download(
            "https://github.com/AlexeyAB/darknet/releases/download/darknet_yolo_v4_pre/yolov4-tiny.weights",
            size=24_251_276,
            sha256="cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87",
        ),
    ),
    "tiny-darknet": DarknetModel(
        description="ImageNet classifier",
        source="https://pjreddie.com/darknet/tiny-darknet/",
        cfg=Download(
            f"{DARKNET}/cfg/tiny.cfg",
            size=1_751,
            sha256="54732dd230c45c22b5a6fe392274d1cbd9e6147bf6640fe76559d5f4bc3c41bf",
        ),
        weights=Download(f"{REDMON}/tiny.weights", size=4_185_968),
        names=Download(
            f"{DARKNET}/data/imagenet.shortnames.list",
            size=246_356,
            sha256="6ba751a14e6470ccaf740476ab79df657925d29d9f29311629eed20f7efb0ed5",
        ),
    ),
}


def model_named(name: str) -> DarknetModel | TimmResNet:
    if name not in MODELS:
        raise DarkpyError(f"there is no model named {name}. {suggestion(str(name), MODELS)}")
    return MODELS[name]


def refuse_model_name(cfg: PathLike) -> None:
    """Says how to run a model whose name was given in place of its files."""
    if str(cfg) in MODELS and not os.path.isfile(cfg):
        raise DarkpyError(
            f"{cfg} is the name of a published model, not a cfg. For its cfg and weights, "
            f'write $(darkpy fetch {cfg}) in a command, or *darkpy.fetch("{cfg}") in Python.'
        )


def require_fetched(weights: PathLike) -> None:
    """Says how to get a missing file that has the name of a published one."""
    if os.path.exists(weights):
        return
    for name, model in MODELS.items():
        published = model.weights.name if isinstance(model, DarknetModel) else f"{name}.weights"
        if os.path.basename(weights) == published:
            raise DarkpyError(
                f"{weights}: cannot read: No such file or directory. "
                f"`darkpy fetch {name}` downloads it ({model.size / 1e6:.0f} MB), and prints its path."
            )
