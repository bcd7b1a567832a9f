"""A decoder-only model, which its layer specs describe in full. It runs in workers/models/decoder.py."""

import math
from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from hocket.runtime.model.held_weight import HeldWeight, WeightRole
from hocket.runtime.model.quantization.layer_schemes import LayerSchemes, model_schemes
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices
from hocket.runtime.model.specs.tensors import Matrix, SmallTensor, norm_gains


class DecoderKind(Struct, frozen=True, tag="decoder"):
    has_encoder: ClassVar[bool] = False
    has_kv_cache: ClassVar[bool] = True
    splits_vocabulary: ClassVar[bool] = True
    defers_all_reduce: ClassVar[bool] = True
    graphs_every_step: ClassVar[bool] = False
    is_causal: ClassVar[bool | None] = True
    embedding_module: ClassVar[str] = "model.embed_tokens"

    @property
    def task(self) -> str:
        return "generate"

    @property
    def usual_length(self) -> None:
        return None

    @property
    def decoder_start_ids(self) -> tuple[int, ...]:
        return ()

    def held_weights(self, shape: ModelShape, shard: Shard) -> Iterator[HeldWeight]:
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

    def kernels(self, shape: ModelShape, all_to_all: bool) -> KernelChoices:
        choices = generation_kernels()
        for layer in shape.distinct_layers:
            choices |= layer.attention.kernels()
            choices |= layer.feed_forward.kernels(all_to_all)
        return choices


def generation_kernels() -> KernelChoices:
    """The kernels that every generating model calls, whatever its layers are."""
    return {
        "embed": [KernelChoice("embed", "reads ids that are already on the device")],
        "norm": [KernelChoice("rms_norm", "adds the residual in the same pass")],
        "sample": [KernelChoice("sample", "filters and samples without sorting")],
    }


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


def _weight_and_bias(role: WeightRole, matrix: Matrix, scheme: Scheme | None, copies: int) -> Iterator[HeldWeight]:
    yield HeldWeight(role, scheme, outputs=matrix.outputs, inputs=matrix.inputs, copies=copies)
    if matrix.bias:
        bias_role: WeightRole = "experts" if role == "experts" else "plain"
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
