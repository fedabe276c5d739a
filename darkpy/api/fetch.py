"""`darkpy.fetch`."""

import json
import os
from pathlib import Path

from darkpy.errors import DarkpyError, log
from darkpy.formats.files import cache_folder, make_folder, packaged, read_text, write_text
from darkpy.formats.names import names_beside
from darkpy.pretrained.download import from_hub, from_web
from darkpy.pretrained.registry import IMAGENET_LABELS, TimmResNet, model_named
from darkpy.pretrained.resnet import convert_resnet


def fetch(name: str) -> tuple[Path, Path]:
    """The paths of a published model's cfg and weights. What the user's cache lacks is downloaded."""
    model = model_named(name)
    folder = cache_folder() / "models"
    if not os.path.isdir(folder):  # a cache that has the files may be read-only
        make_folder(folder)
    if isinstance(model, TimmResNet):
        cfg = folder / f"{name}.cfg"
        weights = folder / f"{name}.weights"
        if not (os.path.exists(cfg) and os.path.exists(weights)):
            from safetensors.numpy import load_file

            tensors = load_file(from_hub(model.tensors, by_hand=folder / f"{name}.safetensors"))
            _write_imagenet_names(weights)
            convert_resnet(tensors, f"From {model.source}, under {model.licence}.", cfg, weights)
        return cfg, weights
    cfg = packaged("cfg") / model.cfg if isinstance(model.cfg, str) else from_web(model.cfg, folder / model.cfg.name)
    weights = from_web(model.weights, folder / model.weights.name)
    if model.names:
        from_web(model.names, names_beside(weights))
    return cfg, weights


def _write_imagenet_names(weights: Path) -> None:
    """The first of each class's synonyms. The model works without them, so a failure is only a warning."""
    try:
        config = from_hub(IMAGENET_LABELS, by_hand=weights.with_name("imagenet-labels.json"))
    except DarkpyError as error:
        log.warning(f"The classes will have numbers, unless you delete {weights} and fetch it again: {error}")
        return
    labels = json.loads(read_text(config))["id2label"]
    names = [labels[str(class_id)].partition(",")[0] for class_id in range(len(labels))]
    write_text(names_beside(weights), "".join(f"{name}\n" for name in names))
