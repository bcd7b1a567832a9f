"""The weights that a rank holds: how many numbers they are, and how many bytes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec.structs import replace

from hocket.runtime.model.mixers import whole_mixer
from hocket.runtime.model.quantization.layer_schemes import LayerSchemes, MlpSchemes, model_schemes
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.runtime.model.shape import EncoderShape, ExpertsShape, ModelShape, PoolerShape
from hocket.runtime.model.sharding import Shard

Role = Literal["dense", "experts", "embedding", "head", "plain"]  # plain: norms, biases and routers


class HeldWeight(NamedTuple):
    """A rank's slices of one matrix, in all the layers that hold it alike."""

    role: Role
    scheme: Scheme | None
    outputs: int
    inputs: int
    copies: int = 1
    itemsize: int | None = None  # unless the model's

    @property
    def numbers(self) -> int:
        return self.copies * self.outputs * self.inputs

    def bytes(self, itemsize: int) -> int:
        if self.scheme:
            return round(self.numbers * self.scheme.bits(self.inputs) / 8)
        return self.numbers * (self.itemsize or itemsize)


def _padded(held: HeldWeight, all_inputs: int) -> HeldWeight:
    """With act-order, a rank's heads have some of every group. Each piece is padded, by half a run on average."""
    if not (held.scheme and held.scheme.shuffled) or held.inputs == all_inputs:
        return held
    groups = -(-all_inputs // held.scheme.group)
    run = held.scheme.scattered_run(held.inputs, groups)
    inputs = max(groups * run, held.inputs + groups * run // 2)
    return held._replace(scheme=replace(held.scheme, group=run), inputs=inputs)


def _held_mlp(role: Role, mlp: MlpSchemes, inner: int, hidden: int, copies: int) -> Iterator[HeldWeight]:
    yield HeldWeight(role, mlp.gate, inner, hidden, copies)
    yield HeldWeight(role, mlp.up, inner, hidden, copies)
    yield HeldWeight(role, mlp.down, hidden, inner, copies)


def _held_experts(
    experts: ExpertsShape, layer: LayerSchemes, hidden: int, shard: Shard, layers: int
) -> Iterator[HeldWeight]:
    inner = len(shard.expert_inner)
    yield HeldWeight("plain", None, experts.count, hidden + experts.bias, layers)
    yield HeldWeight("plain", None, 1, experts.count * experts.sigmoid, layers, 4)
    yield HeldWeight("experts", None, len(shard.experts), (2 * inner + hidden) * experts.bias, layers)
    for mlp, numbers in layer.mlps:
        yield from _held_mlp("experts", mlp, inner, hidden, layers * len(numbers.intersection(shard.experts)))
    if experts.shared and layer.shared:
        yield HeldWeight("plain", None, experts.shared.gated, hidden, layers)
        yield from _held_mlp("dense", layer.shared, len(shard.shared_inner), hidden, layers)


def _numbers_of_pooler(shape: ModelShape, pooler: PoolerShape, shard: Shard) -> int:
    hidden, heads, inner = shape.hidden_size, len(shard.heads) * shape.head_dim, len(shard.inner)
    layer = hidden * (4 * heads + 2 * inner + 6) + 3 * heads + inner
    tables = shape.vocab_size + pooler.first_position + shape.max_positions + pooler.token_types + 2
    head = hidden * (hidden + 2) + 1 if pooler.head else 0
    return len(shard.layers) * layer + shard.first * tables * hidden + shard.last * head


def _held_with_encoder(shape: ModelShape, encoder: EncoderShape, shard: Shard) -> Iterator[HeldWeight]:
    """Each block has a norm."""
    attention, mlp = 4 * len(shard.heads) * shape.head_dim + 1, (2 + encoder.gated) * len(shard.inner) + 1
    encoding, decoding = encoder.layers * (attention + mlp) + 1, len(shard.layers) * (2 * attention + mlp)
    rows = shard.first * encoding + decoding + shard.last
    tables = shard.first or shard.last if shape.tied_head else shard.first + shard.last
    yield HeldWeight("dense", None, rows + tables * shard.vocabulary_slots, shape.hidden_size)
    yield HeldWeight("plain", None, len(shard.heads), 2 * encoder.max_distance + 1, 1 + shard.first, 4)


def held_weights(shape: ModelShape, shard: Shard) -> Iterator[HeldWeight]:
    if shape.pooler:
        return iter([HeldWeight("dense", None, 1, _numbers_of_pooler(shape, shape.pooler, shard))])
    return _held_with_encoder(shape, shape.encoder, shard) if shape.encoder else _held_decoder(shape, shard)


def _held_decoder(shape: ModelShape, shard: Shard) -> Iterator[HeldWeight]:
    schemes, hidden = model_schemes(shape), shape.hidden_size
    experts, norm_size = shape.experts, 4 if shape.norm_offset else None
    for layer, numbers in schemes.layers.items():
        if not (layers := len(numbers.intersection(shard.layers))):
            continue
        mixer, whole = shard.mixer(shape, layer.recurrent), whole_mixer(shape, layer.recurrent)
        for scheme, mine, stored in zip(layer.mixer, mixer.matrices, whole.matrices, strict=True):
            yield _padded(HeldWeight("dense", scheme, mine.outputs, mine.inputs, layers), stored.inputs)
        yield HeldWeight("plain", None, 1, mixer.small, layers)
        yield HeldWeight("plain", None, 1, mixer.wide, layers, 4)
        yield HeldWeight("plain", None, 4 if shape.norms_after else 2, hidden, layers, norm_size)
        if experts and layer.sparse:
            yield from _held_experts(experts, layer, hidden, shard, layers)
        else:
            yield HeldWeight("plain", None, 1, (2 * len(shard.inner) + hidden) * shape.mlp_bias, layers)
            yield from _held_mlp("dense", layer.mlps[0][0], len(shard.inner), hidden, layers)
    if shard.first and not (shard.last and schemes.shared):
        yield HeldWeight("embedding", schemes.embedding, shard.vocabulary_slots, hidden)
    if shard.last:
        yield HeldWeight("plain", None, 1, hidden, itemsize=norm_size)
        yield HeldWeight("head", schemes.head, shard.vocabulary_slots, hidden)
