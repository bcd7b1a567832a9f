"""The scheme of each of a model's matrices. It is looked up once, and layers that are alike are grouped."""

import collections
import functools
from collections.abc import Iterable
from typing import NamedTuple

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import LayerSpec
from hocket.runtime.model.specs.tensors import Matrix

# A scheme for each matrix that a spec lists, in the same order. A matrix without one is held in the model's dtype.
Schemes = tuple[Scheme | None, ...]


class ExpertGroup(NamedTuple):
    """The experts of a layer that are quantized alike."""

    schemes: Schemes
    experts: frozenset[int]


class LayerSchemes(NamedTuple):
    spec: LayerSpec
    attention: Schemes
    feed_forward: Schemes  # For an MoE layer, these are the shared expert's.
    expert_groups: tuple[ExpertGroup, ...]


class ModelSchemes(NamedTuple):
    layers: dict[LayerSchemes, frozenset[int]]  # The numbers of the layers that are held in each way.
    embedding: Scheme | None
    head: Scheme | None
    head_is_embedding: bool  # Whether the two are one tensor in memory.


@functools.lru_cache(maxsize=8)
def model_schemes(shape: ModelShape) -> ModelSchemes:
    whole = shape.whole
    alike = collections.defaultdict(list)
    for layer in range(shape.layers):
        alike[_layer_schemes(shape, whole, layer)].append(layer)
    embedding = _scheme(shape, "model.embed_tokens")
    head = _scheme(shape, "lm_head")
    # A tied head has no tensor in the checkpoint. If it is quantized at load, it is a copy of the embedding.
    head_quantized_at_load = head is not None and not head.reader
    head_is_embedding = shape.tied_head and not head_quantized_at_load
    return ModelSchemes(
        layers={schemes: frozenset(layers) for schemes, layers in alike.items()},
        embedding=embedding,
        head=embedding if head_is_embedding else head,
        head_is_embedding=head_is_embedding,
    )


def _layer_schemes(shape: ModelShape, whole: Shard, layer: int) -> LayerSchemes:
    spec = shape.layer_specs[layer]

    def schemes_of(matrices: Iterable[Matrix], expert: int = 0) -> Schemes:
        return tuple(
            None if matrix.dequantized else _scheme(shape, f"model.layers.{layer}.{matrix.name.format(expert)}")
            for matrix in matrices
        )

    expert_matrices = spec.feed_forward.expert_matrices(whole)
    alike = collections.defaultdict(list)
    for expert in range(spec.feed_forward.num_experts):
        alike[schemes_of(expert_matrices, expert)].append(expert)
    return LayerSchemes(
        spec=spec,
        attention=schemes_of(spec.attention.matrices(whole)),
        feed_forward=schemes_of(spec.feed_forward.matrices(whole)),
        expert_groups=tuple(ExpertGroup(schemes, frozenset(experts)) for schemes, experts in alike.items()),
    )


def _scheme(shape: ModelShape, module: str) -> Scheme | None:
    return shape.quantization.scheme(module) if shape.quantization else None
