"""The models that `darkpy fetch` knows. docs/models.md says where each size and checksum was seen."""

from dataclasses import dataclass

from darkpy.errors import DarkpyError, suggestion

YOLO_LICENCE = "public domain"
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
        return f"https://huggingface.co/{self.repository}"

    @property
    def tensors(self) -> Download:
        return Download(f"{self.source}/resolve/{self.commit}/model.safetensors", self.size, self.sha256)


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
}


def model_named(name: str) -> DarknetModel | TimmResNet:
    if name not in MODELS:
        raise DarkpyError(f"there is no model named {name}. {suggestion(str(name), MODELS)}")
    return MODELS[name]
