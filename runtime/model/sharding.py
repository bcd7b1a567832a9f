"""Which part of each dimension a rank holds. Parts may be uneven, so any number of ranks works."""

import itertools
from dataclasses import dataclass

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.shape import ModelShape


@dataclass(frozen=True)
class Shard:
    heads: range
    kv_heads: range
    inner: range
    vocabulary: range
    vocabulary_slots: int  # the same on every rank, so that logits gather evenly; the last rank's may end in padding
    experts: range
    expert_inner: range


def split(total: int, parts: int, unit: int = 1) -> list[range]:
    """Consecutive ranges of nearly equal length, cut at multiples of `unit` where there are enough of those."""
    unit = unit if total >= unit * parts else 1
    each, extra = divmod(total // unit, parts)
    cuts = [(part * each + min(part, extra)) * unit for part in range(parts)]
    return [range(start, stop) for start, stop in itertools.pairwise([*cuts, total])]


def _split_heads(shape: ModelShape, ranks: int) -> list[tuple[range, range]]:
    """Whole KV heads with their queries; or, with more ranks than those, a copy of one and some of its queries."""
    group = shape.heads // shape.kv_heads
    if ranks <= shape.kv_heads:
        return [(range(kv.start * group, kv.stop * group), kv) for kv in split(shape.kv_heads, ranks)]
    return [
        (range(kv * group + queries.start, kv * group + queries.stop), range(kv, kv + 1))
        for kv, holders in enumerate(split(ranks, shape.kv_heads))
        for queries in split(group, len(holders))
    ]


def shard_model(shape: ModelShape, ranks: int, expert_parallel: bool) -> list[Shard]:
    if expert_parallel and not shape.experts:
        raise ConfigError("This model has no experts. Drop --enable-expert-parallel.")
    count, inner = (shape.experts.count, shape.experts.inner) if shape.experts else (0, 0)
    limits = {"attention heads": shape.heads, "MLP channels": min(shape.inner, inner or shape.inner)}
    for name, limit in (limits | ({"experts": count} if expert_parallel else {})).items():
        if ranks > limit:
            raise ConfigError(f"{ranks} ranks cannot share the model's {limit} {name}. Lower --tp.")
    slots = -(-shape.vocabulary // (16 * ranks)) * 16 if ranks > 1 else shape.vocabulary
    inners = split(shape.inner, ranks, 64)
    experts = split(count, ranks) if expert_parallel else [range(count)] * ranks
    expert_inners = [range(inner)] * ranks if expert_parallel else split(inner, ranks, 64)
    return [
        Shard(
            heads=heads,
            kv_heads=kv_heads,
            inner=inners[rank],
            vocabulary=range(shape.vocabulary)[rank * slots : (rank + 1) * slots],
            vocabulary_slots=slots,
            experts=experts[rank],
            expert_inner=expert_inners[rank],
        )
        for rank, (heads, kv_heads) in enumerate(_split_heads(shape, ranks))
    ]
