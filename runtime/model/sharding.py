"""Decides which slice of each dimension each rank holds. Slices may be uneven, so any number of ranks works."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.quantization.layer_schemes import LayerSchemes, Schemes, model_schemes
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.tensors import Matrix

# A cut inside a group of quantized weights makes smaller groups that repeat its scale, of at least this many inputs.
LEAST_GROUP = 32
_CHANNEL_ALIGNMENT = 64
_VOCAB_ALIGNMENT = 16


class _Heads(NamedTuple):
    queries: range
    kv: range


def shard_model(shape: ModelShape, parallel: ParallelLayout) -> list[Shard]:
    """One shard for each rank. Raises if the model cannot be split in this way."""
    whole_experts = parallel.by_expert or parallel.dp_size > 1
    _check_rank_counts(shape, parallel, whole_experts)
    tp_shards = _tp_shards(shape, parallel.tp_size, whole_experts)
    _check_quantized_cuts(shape, tp_shards, whole_experts)
    stage_layers = split(shape.layers, parallel.pp_size)
    shards = []
    for rank in range(parallel.ranks):
        coords = parallel.coords(rank)
        tp_shard = tp_shards[coords.tp_rank]
        held = split(len(tp_shard.routed), parallel.dp_size)[coords.dp_rank]
        shard = dataclasses.replace(
            tp_shard,
            layers=stage_layers[coords.pp_rank],
            experts=tp_shard.routed[held.start : held.stop],
            first=coords.pp_rank == 0,
            last=coords.pp_rank == parallel.pp_size - 1,
        )
        shards.append(shard)
    return shards


def split(total: int, count: int, unit: int = 1) -> list[range]:
    """`count` consecutive ranges of nearly equal length, cut at multiples of `unit` if there are enough of those."""
    if total < unit * count:
        unit = 1
    units_each, units_left = divmod(total // unit, count)
    starts = [(i * units_each + min(i, units_left)) * unit for i in range(count)]
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, total])]


def _tp_shards(shape: ModelShape, tp_size: int, whole_experts: bool) -> list[Shard]:
    """The shard of each tp rank, before layers are split among stages and experts among dp ranks."""
    whole = shape.whole
    layers = model_schemes(shape).layers
    mlp_schemes = [layer.feed_forward for layer in layers if not layer.expert_groups]
    shared_schemes = [layer.feed_forward for layer in layers if layer.expert_groups]
    expert_schemes = [group.schemes for layer in layers for group in layer.expert_groups]

    heads = _split_heads(shape, tp_size)
    key_heads = split(len(whole.key_heads), tp_size)
    mlp_channels = _split_channels(len(whole.inner), tp_size, mlp_schemes)
    shared_channels = _split_channels(len(whole.shared_inner), tp_size, shared_schemes)
    if whole_experts:
        routed = split(len(whole.experts), tp_size)
        expert_channels = [whole.expert_inner] * tp_size
    else:
        routed = [whole.experts] * tp_size
        expert_channels = _split_channels(len(whole.expert_inner), tp_size, expert_schemes)

    vocab_rows = shape.vocab_size
    if tp_size > 1:
        vocab_rows = math.ceil(shape.vocab_size / (_VOCAB_ALIGNMENT * tp_size)) * _VOCAB_ALIGNMENT
    vocabularies = [whole.vocabulary[rank * vocab_rows : (rank + 1) * vocab_rows] for rank in range(tp_size)]
    if not shape.kind.splits_vocabulary:
        vocabularies = [whole.vocabulary] * tp_size

    return [
        dataclasses.replace(
            whole,
            heads=heads[rank].queries,
            kv_heads=heads[rank].kv,
            key_heads=key_heads[rank],
            inner=mlp_channels[rank],
            vocabulary=vocabularies[rank],
            vocabulary_slots=vocab_rows,
            routed=routed[rank],
            experts=routed[rank],
            expert_inner=expert_channels[rank],
            shared_inner=shared_channels[rank],
        )
        for rank in range(tp_size)
    ]


def _split_heads(shape: ModelShape, tp_size: int) -> list[_Heads]:
    """Each rank has whole KV heads with all their queries, or a copy of one KV head with some of its queries."""
    group_size = shape.heads // shape.kv_heads
    if tp_size <= shape.kv_heads:
        return [
            _Heads(queries=range(kv.start * group_size, kv.stop * group_size), kv=kv)
            for kv in split(shape.kv_heads, tp_size)
        ]
    heads = []
    for kv_head, ranks in enumerate(split(tp_size, shape.kv_heads)):
        first_query = kv_head * group_size
        for in_group in split(group_size, len(ranks)):
            queries = range(first_query + in_group.start, first_query + in_group.stop)
            heads.append(_Heads(queries=queries, kv=range(kv_head, kv_head + 1)))
    return heads


def _split_channels(channels: int, tp_size: int, mlps: list[Schemes]) -> list[range]:
    """Splits the intermediate channels of MLPs. Groups and blocks of scales stay whole if every rank can have some."""
    schemes = [scheme for mlp in mlps for scheme in mlp if scheme]
    if not schemes:
        return split(channels, tp_size, _CHANNEL_ALIGNMENT)
    block = math.lcm(*(size for scheme in schemes if scheme.group for size in (scheme.group, scheme.span)))
    # The last unit serves groups that are smaller than LEAST_GROUP.
    units = (math.lcm(_CHANNEL_ALIGNMENT, block), _CHANNEL_ALIGNMENT, LEAST_GROUP, block)
    unit = next((unit for unit in units if channels >= unit * tp_size), 1)
    return split(channels, tp_size, unit)


def _check_rank_counts(shape: ModelShape, parallel: ParallelLayout, whole_experts: bool) -> None:
    def check(ranks: int, limit: int, what: str, flags: str) -> None:
        if ranks > limit:
            raise ConfigError(f"{ranks} ranks cannot share the model's {limit} {what}. Lower {flags}.")

    whole = shape.whole
    if parallel.by_expert and not whole.experts:
        raise ConfigError("This model has no experts. Drop --enable-expert-parallel.")
    narrowest_mlp = min(len(mlp) for mlp in (whole.inner, whole.expert_inner, whole.shared_inner) if mlp)
    check(parallel.tp_size, len(whole.heads), "attention heads", "--tp")
    check(parallel.tp_size, narrowest_mlp, "MLP channels", "--tp")
    check(parallel.pp_size, len(whole.layers), "layers", "--pp")
    if whole.key_heads:
        check(parallel.tp_size, len(whole.key_heads), "key heads of linear attention", "--tp")
    if whole.experts and whole_experts:
        check(parallel.ranks_per_stage, len(whole.experts), "experts", "--tp or --dp")


def _check_quantized_cuts(shape: ModelShape, tp_shards: list[Shard], whole_experts: bool) -> None:
    bad_cut = _first_bad_cut(shape, tp_shards) if shape.quantization else None
    if not bad_cut:
        return
    tp_size = len(tp_shards)
    smaller_sizes = range(tp_size - 1, 0, -1)
    working = next(size for size in smaller_sizes if not _first_bad_cut(shape, _tp_shards(shape, size, whole_experts)))
    raise ConfigError(f"--tp {tp_size} would cut {bad_cut}. Try --tp {working}.")


def _first_bad_cut(shape: ModelShape, tp_shards: list[Shard]) -> str | None:
    """Describes a cut through a quantized matrix that its scales cannot follow, if there is one."""
    for layer in model_schemes(shape).layers:
        # Every shard has the same blocks, so this goes through one block on all ranks, and then through the next.
        for block_on_ranks in zip(*(_blocks(layer, shard) for shard in tp_shards), strict=True):
            for name, matrices, schemes in block_on_ranks:
                scheme = schemes[-1]
                column = matrices[-1].columns.start
                if scheme and scheme.group and column % scheme.group and column % LEAST_GROUP:
                    return f"{name} at channel {column}, inside a group of {scheme.group} quantized weights"
    return None


def _blocks(layer: LayerSchemes, shard: Shard) -> Iterator[tuple[str, list[Matrix], Schemes]]:
    """The name, the matrices and the schemes of each block that ends in a row-parallel matrix."""
    attention, feed_forward = layer.spec.blocks
    yield "attention", attention.matrices(shard), layer.attention
    if layer.feed_forward:
        name = "the shared expert" if layer.expert_groups else "the MLP"
        yield name, feed_forward.matrices(shard), layer.feed_forward
    for group in layer.expert_groups:
        yield "each expert", feed_forward.expert_matrices(shard), group.schemes
