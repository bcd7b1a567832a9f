"""Where a checkpoint keeps its text model, and what else it may hold."""

import re
from collections.abc import Iterable

from hocket.runtime.model.shape import ModelShape

# The prefixes that larger models have for what a text model alone calls "model." and "lm_head".
_NESTED = {"model.language_model.": "model.", "language_model.model.": "model.", "language_model.lm_head": "lm_head"}
_ENCODER_PREFIX = re.compile(r"^(bert|roberta)\.")
_VISION = re.compile(r"(model\.)?(vision_tower|visual|multi_modal_projector)\.")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


def own_name(stored: str) -> str:
    """The name that a stored tensor would have in a checkpoint of the text model alone."""
    name = _ENCODER_PREFIX.sub("", stored)
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    name = name.replace("LayerNorm.beta", "LayerNorm.bias")
    for nested_prefix, own_prefix in _NESTED.items():
        if name.startswith(nested_prefix):
            return own_prefix + name.removeprefix(nested_prefix)
    return name


def nested_names(name: str) -> list[str]:
    """The names that a text model's tensor or module may have within a larger model."""
    return [
        nested_prefix + name.removeprefix(own_prefix)
        for nested_prefix, own_prefix in _NESTED.items()
        if name.startswith(own_prefix)
    ]


def wanted_name(name: str, shape: ModelShape) -> str | None:
    """The name by which the layers of `shape` ask for a tensor, or None if the tensor belongs to something else."""
    if not shape.stored_prefixes:
        return None if other_part(name, shape) else name
    for stored_prefix, wanted_prefix in shape.stored_prefixes:
        if name.startswith(stored_prefix):
            return None if wanted_prefix is None else wanted_prefix + name.removeprefix(stored_prefix)
    return None


def stored_names(module: str, shape: ModelShape) -> list[str]:
    """The names by which a checkpoint's config may refer to a module of `shape`."""
    names = [] if shape.stored_prefixes else [module]
    dotted = f"{module}."
    for stored_prefix, wanted_prefix in shape.stored_prefixes:
        if wanted_prefix is not None and dotted.startswith(wanted_prefix):
            names.append((stored_prefix + dotted.removeprefix(wanted_prefix)).removesuffix("."))
    if shape.nested:
        names += [nested for name in names for nested in nested_names(name)]
    return names


def other_part(name: str, shape: ModelShape) -> str | None:
    """What a tensor belongs to, or None if it belongs to the text model."""
    layer = _LAYER.match(name)
    is_draft_layer = layer and shape.layers <= int(layer[1]) < shape.layers + shape.draft_layers
    if is_draft_layer or name.startswith("mtp."):
        return "draft layers"
    return "vision tower" if _VISION.match(name) else None


def other_parts(names: Iterable[str], shape: ModelShape) -> tuple[str, ...]:
    parts = {other_part(name, shape) for name in names}
    return tuple(sorted(part for part in parts if part))
