"""The scheme of each of a model's matrices, asked for once and grouped by layers that are alike."""

import collections
import functools
from typing import NamedTuple

from msgspec.structs import astuple

from hocket.runtime.model.schemes import Scheme
from hocket.runtime.model.shape import ModelShape


class LayerSchemes(NamedTuple):
    """A matrix without a scheme is held in the model's dtype."""

    sparse: bool  # whether the last three are of experts
    q: Scheme | None
    k: Scheme | None
    v: Scheme | None
    out: Scheme | None
    gate: Scheme | None
    up: Scheme | None
    down: Scheme | None


class ModelSchemes(NamedTuple):
    layers: dict[LayerSchemes, frozenset[int]]
    embedding: Scheme | None
    head: Scheme | None
    shared: bool  # whether those two are one tensor


@functools.lru_cache(maxsize=8)
def model_schemes(shape: ModelShape) -> ModelSchemes:
    alike = collections.defaultdict(list)
    for layer in range(shape.layers):
        alike[_layer_schemes(shape, layer)].append(layer)
    embedding, head = _scheme(shape, "model.embed_tokens"), _scheme(shape, "lm_head")
    # A tied head has no tensor in the checkpoint, but one that is quantized at load is a copy.
    shared = shape.tied_head and not (head and not head.reader)
    layers = {schemes: frozenset(numbers) for schemes, numbers in alike.items()}
    return ModelSchemes(layers, embedding, embedding if shared else head, shared)


def _layer_schemes(shape: ModelShape, layer: int) -> LayerSchemes:
    """A layer's experts are held as one bank, so the first stands for all."""
    mlp, sparse = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], False
    if shape.experts and layer in shape.experts.layers:
        _, gate, up, down = astuple(shape.experts.spellings[0])
        mlp, sparse = [name.format(0).removesuffix(".weight") for name in (gate, up or gate, down)], True
    modules = [*(f"self_attn.{name}_proj" for name in "qkvo"), *mlp]
    return LayerSchemes(sparse, *(_scheme(shape, f"model.layers.{layer}.{module}") for module in modules))


def _scheme(shape: ModelShape, module: str) -> Scheme | None:
    return shape.quantization.scheme(module) if shape.quantization else None
