"""The weights that a rank holds: how many numbers they are, and how many bytes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from hocket.runtime.model.layer_schemes import model_schemes
from hocket.runtime.model.schemes import Scheme
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard


class Held(NamedTuple):
    """A rank's slices of one matrix, in all the layers that hold it alike."""

    role: Literal["dense", "experts", "embedding", "head", "plain"]  # plain: norms, biases and routers
    scheme: Scheme | None
    outputs: int
    inputs: int
    copies: int = 1

    @property
    def numbers(self) -> int:
        return self.copies * self.outputs * self.inputs

    def bytes(self, itemsize: int) -> int:
        return round(self.numbers * self.scheme.bits(self.inputs) / 8) if self.scheme else self.numbers * itemsize


def held_weights(shape: ModelShape, shard: Shard) -> Iterator[Held]:
    schemes, hidden = model_schemes(shape), shape.hidden
    queries, keys = len(shard.heads) * shape.head_size, len(shard.kv_heads) * shape.head_size
    plain = (2 + shape.out_bias) * hidden + (queries + 2 * keys) * shape.qkv_bias + 2 * shape.head_size * shape.qk_norm
    for layer, numbers in schemes.layers.items():
        if not (layers := len(numbers.intersection(shard.layers))):
            continue
        for scheme, outputs in (layer.q, queries), (layer.k, keys), (layer.v, keys):
            yield Held("dense", scheme, outputs, hidden, layers)
        yield Held("dense", layer.out, hidden, queries, layers)
        role: Literal["dense", "experts"]
        if shape.experts and layer.sparse:
            role, inner, copies = "experts", len(shard.expert_inner), layers * len(shard.experts)
            yield Held("plain", None, 1, plain + shape.experts.count * hidden, layers)
        else:
            role, inner, copies = "dense", len(shard.inner), layers
            yield Held("plain", None, 1, plain + (2 * inner + hidden) * shape.mlp_bias, layers)
        yield Held(role, layer.gate, inner, hidden, copies)
        yield Held(role, layer.up, inner, hidden, copies)
        yield Held(role, layer.down, hidden, inner, copies)
    if shard.first and not (shard.last and schemes.shared):
        yield Held("embedding", schemes.embedding, shard.vocabulary_slots, hidden)
    if shard.last:
        yield Held("plain", None, 1, hidden)
        yield Held("head", schemes.head, shard.vocabulary_slots, hidden)
