"""The weights that a rank holds: how many numbers they are, and how many bytes."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec.structs import replace

from hocket.runtime.model.quantization.layer_schemes import LayerSchemes, model_schemes
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.runtime.model.shape import EncoderShape, ModelShape, PoolerShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.tensors import Matrix, SmallTensor, norm_gains

Role = Literal["dense", "experts", "embedding", "head", "plain"]  # "plain" is for norms, biases and routers.
_FLOAT32_BYTES = 4


class HeldWeight(NamedTuple):
    """A rank's slice of one matrix, in all the layers or experts that hold it alike."""

    role: Role
    scheme: Scheme | None
    outputs: int
    inputs: int
    copies: int = 1
    float32: bool = False

    @property
    def numbers(self) -> int:
        return self.copies * self.outputs * self.inputs

    def bytes(self, itemsize: int) -> int:
        """`itemsize` is that of the model's dtype."""
        if self.scheme:
            return round(self.numbers * self.scheme.bits(self.inputs) / 8)
        return self.numbers * (_FLOAT32_BYTES if self.float32 else itemsize)


def held_weights(shape: ModelShape, shard: Shard) -> Iterator[HeldWeight]:
    if shape.pooler:
        return _pooling_model_weights(shape, shape.pooler, shard)
    if shape.encoder:
        return _encoder_decoder_weights(shape, shape.encoder, shard)
    return _decoder_weights(shape, shard)


def _decoder_weights(shape: ModelShape, shard: Shard) -> Iterator[HeldWeight]:
    schemes = model_schemes(shape)
    for layer, layer_numbers in schemes.layers.items():
        if copies := len(layer_numbers.intersection(shard.layers)):
            yield from _layer_weights(shape, layer, shard, copies)
    counted_as_head = shard.last and schemes.head_is_embedding
    if shard.first and not counted_as_head:
        yield HeldWeight("embedding", schemes.embedding, outputs=shard.vocabulary_slots, inputs=shape.hidden_size)
    if shard.last:
        yield _small(shape, norm_gains("model.norm", shape.hidden_size), copies=1)
        yield HeldWeight("head", schemes.head, outputs=shard.vocabulary_slots, inputs=shape.hidden_size)


def _layer_weights(shape: ModelShape, layer: LayerSchemes, shard: Shard, copies: int) -> Iterator[HeldWeight]:
    attention, feed_forward = layer.spec.blocks
    for matrix, scheme in zip(attention.matrices(shard), layer.attention, strict=True):
        for held in _weight_and_bias("dense", matrix, scheme, copies):
            yield _padded_for_act_order(held, matrix.stored_inputs)
    for matrix, scheme in zip(feed_forward.matrices(shard), layer.feed_forward, strict=True):
        yield from _weight_and_bias("dense", matrix, scheme, copies)
    for group in layer.expert_groups:
        experts = len(group.experts.intersection(shard.experts))
        for matrix, scheme in zip(feed_forward.expert_matrices(shard), group.schemes, strict=True):
            yield from _weight_and_bias("experts", matrix, scheme, copies * experts)
    norms = [norm_gains(name, shape.hidden_size) for name in shape.layer_norms]
    for tensor in (*norms, *attention.small_tensors(shard), *feed_forward.small_tensors(shard)):
        yield _small(shape, tensor, copies)


def _weight_and_bias(role: Role, matrix: Matrix, scheme: Scheme | None, copies: int) -> Iterator[HeldWeight]:
    yield HeldWeight(role, scheme, outputs=matrix.outputs, inputs=matrix.inputs, copies=copies)
    if matrix.bias:
        bias_role: Role = "experts" if role == "experts" else "plain"
        yield HeldWeight(bias_role, None, outputs=matrix.outputs, inputs=1, copies=copies)


def _small(shape: ModelShape, tensor: SmallTensor, copies: int) -> HeldWeight:
    return HeldWeight("plain", None, outputs=1, inputs=tensor.numel, copies=copies, float32=shape.in_float32(tensor))


def _padded_for_act_order(held: HeldWeight, stored_inputs: int) -> HeldWeight:
    """With GPTQ's act-order, a rank's heads have some inputs of every group.

    Each of those pieces is padded to whole runs, which adds half a run on average. An MLP needs no padding, because
    its channels are dealt to the ranks group by group.
    """
    if not (held.scheme and held.scheme.shuffled) or held.inputs == stored_inputs:
        return held
    groups = math.ceil(stored_inputs / held.scheme.group)
    run = held.scheme.scattered_run(held.inputs, groups)
    padded_inputs = max(groups * run, held.inputs + groups * run // 2)
    return held._replace(scheme=replace(held.scheme, group=run), inputs=padded_inputs)


def _pooling_model_weights(shape: ModelShape, pooler: PoolerShape, shard: Shard) -> Iterator[HeldWeight]:
    hidden = shape.hidden_size
    head_channels = len(shard.heads) * shape.head_dim
    mlp_channels = len(shard.inner)
    layer_norm = 2 * hidden  # A gain and a bias.
    matrices = hidden * (4 * head_channels + 2 * mlp_channels)
    biases = 3 * head_channels + mlp_channels + 2 * hidden
    numbers = len(shard.layers) * (matrices + biases + 2 * layer_norm)
    if shard.first:
        embeddings = shape.vocab_size + pooler.first_position + shape.max_positions + pooler.token_types
        numbers += embeddings * hidden + layer_norm
    if shard.last and pooler.head:
        numbers += (hidden * hidden + hidden) + (hidden + 1)  # Two layers with biases, the second with one output.
    yield HeldWeight("dense", None, outputs=1, inputs=numbers)


def _encoder_decoder_weights(shape: ModelShape, encoder: EncoderShape, shard: Shard) -> Iterator[HeldWeight]:
    # Everything is counted in rows of `hidden_size` numbers. A norm is one row, and each block has one.
    attention = 4 * len(shard.heads) * shape.head_dim + 1
    mlp = (3 if encoder.gated else 2) * len(shard.inner) + 1
    rows = len(shard.layers) * (2 * attention + mlp)
    stacks = 1  # The decoder and the encoder each have a table of relative biases.
    if shard.first:
        rows += encoder.layers * (attention + mlp) + 1 + shard.vocabulary_slots
        stacks = 2
    if shard.last:
        rows += 1
        if not (shard.first and shape.tied_head):
            rows += shard.vocabulary_slots
    yield HeldWeight("dense", None, outputs=rows, inputs=shape.hidden_size)
    distances = 2 * encoder.max_distance + 1
    yield HeldWeight("plain", None, outputs=len(shard.heads), inputs=distances, copies=stacks, float32=True)
