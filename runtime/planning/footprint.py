"""The weights that a rank holds: how many numbers they are, and how many bytes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec.structs import replace

from hocket.runtime.model.layer_schemes import model_schemes
from hocket.runtime.model.schemes import Scheme
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import LEAST_GROUP, Shard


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


def _padded(held: Held, all_inputs: int) -> Held:
    """With act-order, a rank's heads have some of every group. Each piece is padded, by half a run on average."""
    if not (held.scheme and held.scheme.shuffled) or held.inputs == all_inputs:
        return held
    groups, run = -(-all_inputs // held.scheme.group), min(held.scheme.group, LEAST_GROUP)
    inputs = max(groups * run, held.inputs + groups * run // 2)
    return held._replace(scheme=replace(held.scheme, group=run), inputs=inputs)


def held_weights(shape: ModelShape, shard: Shard) -> Iterator[Held]:
    schemes, hidden = model_schemes(shape), shape.hidden
    queries, keys = len(shard.heads) * shape.head_size, len(shard.kv_heads) * shape.head_size
    plain = (2 + shape.out_bias) * hidden + (queries + 2 * keys) * shape.qkv_bias + 2 * shape.head_size * shape.qk_norm
    for layer, numbers in schemes.layers.items():
        if not (layers := len(numbers.intersection(shard.layers))):
            continue
        for scheme, outputs in (layer.q, queries), (layer.k, keys), (layer.v, keys):
            yield Held("dense", scheme, outputs, hidden, layers)
        yield _padded(Held("dense", layer.out, hidden, queries, layers), shape.heads * shape.head_size)
        role: Literal["dense", "experts"]
        if shape.experts and layer.sparse:
            role, inner, mine = "experts", len(shard.expert_inner), shard.experts
            yield Held("plain", None, 1, plain + shape.experts.count * hidden, layers)
        else:
            role, inner, mine = "dense", len(shard.inner), range(1)
            yield Held("plain", None, 1, plain + (2 * inner + hidden) * shape.mlp_bias, layers)
        for mlp, experts in layer.mlps:
            copies = layers * len(experts.intersection(mine))
            yield Held(role, mlp.gate, inner, hidden, copies)
            yield Held(role, mlp.up, inner, hidden, copies)
            yield Held(role, mlp.down, hidden, inner, copies)
    if shard.first and not (shard.last and schemes.shared):
        yield Held("embedding", schemes.embedding, shard.vocabulary_slots, hidden)
    if shard.last:
        yield Held("plain", None, 1, hidden)
        yield Held("head", schemes.head, shard.vocabulary_slots, hidden)
