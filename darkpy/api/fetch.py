"""`darkpy.fetch`."""

import os
from pathlib import Path

from darkpy.formats.files import cache_folder, make_folder, packaged
from darkpy.formats.names import names_beside
from darkpy.pretrained.download import from_hub, from_web
from darkpy.pretrained.registry import TimmResNet, model_named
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

            tensors = load_file(from_hub(model, by_hand=folder / f"{name}.safetensors"))
            convert_resnet(tensors, f"From {model.source}, under {model.licence}.", cfg, weights)
        return cfg, weights
    cfg = packaged("cfg") / model.cfg if isinstance(model.cfg, str) else from_web(model.cfg, folder / model.cfg.name)
    weights = from_web(model.weights, folder / model.weights.name)
    if model.names:
        from_web(model.names, names_beside(weights))
    return cfg, weights
