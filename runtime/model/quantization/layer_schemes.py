"""The scheme of each of a model's matrices, asked for once and grouped by layers that are alike."""

import collections
import functools
from typing import NamedTuple

from hocket.runtime.model.mixers import whole_mixer
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.runtime.model.shape import ModelShape


class MlpSchemes(NamedTuple):
    gate: Scheme | None
    up: Scheme | None
    down: Scheme | None


class LayerSchemes(NamedTuple):
    """A matrix without a scheme is held in the model's dtype."""

    sparse: bool  # whether its MLPs are experts
    recurrent: bool
    mixer: tuple[Scheme | None, ...]  # in the order of its matrices
    mlps: tuple[tuple[MlpSchemes, frozenset[int]], ...]  # each with the experts that are held so
    shared: MlpSchemes | None = None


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
    prefix = f"model.layers.{layer}."
    recurrent = layer in shape.recurrent_layers
    mixing = tuple(
        None if m.unpacked else _scheme(shape, prefix + m.name) for m in whole_mixer(shape, recurrent).matrices
    )
    if not (shape.experts and layer in shape.experts.layers):
        return LayerSchemes(False, recurrent, mixing, ((_mlp_schemes(shape, prefix + "mlp"), frozenset({0})),))
    names, alike = shape.experts.spellings[0], collections.defaultdict(list)
    modules = [prefix + name.removesuffix(".weight") for name in (names.gate, names.up or names.gate, names.down)]
    for expert in range(shape.experts.count):
        gate, up, down = (_scheme(shape, module.format(expert)) for module in modules)
        alike[MlpSchemes(gate, up, down)].append(expert)
    shared = _mlp_schemes(shape, f"{prefix}mlp.{shape.experts.shared.name}") if shape.experts.shared else None
    return LayerSchemes(True, recurrent, mixing, tuple((mlp, frozenset(each)) for mlp, each in alike.items()), shared)


def _mlp_schemes(shape: ModelShape, module: str) -> MlpSchemes:
    return MlpSchemes(*(_scheme(shape, f"{module}.{name}_proj") for name in ("gate", "up", "down")))


def _scheme(shape: ModelShape, module: str) -> Scheme | None:
    return shape.quantization.scheme(module) if shape.quantization else None
