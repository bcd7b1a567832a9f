"""Where a checkpoint keeps its text model, and what else it may hold."""

import re
from collections.abc import Iterable

from hocket.runtime.model.shape import ModelShape

# How larger models spell what a text model calls "model." and "lm_head".
_NESTED = {"model.language_model.": "model.", "language_model.model.": "model.", "language_model.lm_head": "lm_head"}
_ENCODER = re.compile(r"^(bert|roberta)\.")
_VISION = re.compile(r"(model\.)?(vision_tower|visual|multi_modal_projector)\.")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


def own_name(stored: str) -> str:
    """As a text model alone would have it."""
    stored = _ENCODER.sub("", stored).replace("LayerNorm.gamma", "LayerNorm.weight")
    stored = stored.replace("LayerNorm.beta", "LayerNorm.bias")
    return next((own + stored[len(start) :] for start, own in _NESTED.items() if stored.startswith(start)), stored)


def nested_names(own: str) -> list[str]:
    return [start + own[len(plain) :] for start, plain in _NESTED.items() if own.startswith(plain)]


def other_part(name: str, shape: ModelShape) -> str | None:
    """What a tensor belongs to, unless to the text model."""
    layer = _LAYER.match(name)
    if name.startswith("mtp.") or (layer and 0 <= int(layer[1]) - shape.layers < shape.draft_layers):
        return "draft layers"
    return "vision tower" if _VISION.match(name) else None


def other_parts(names: Iterable[str], shape: ModelShape) -> tuple[str, ...]:
    return tuple(sorted({part for name in names if (part := other_part(name, shape))}))
