"""Which part of each dimension a rank holds. Parts may be uneven, so any number of ranks works."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.mixers import Mixer, mixer
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.quantization.layer_schemes import MlpSchemes, model_schemes
from hocket.runtime.model.shape import ModelShape

LEAST_GROUP = 32  # A cut inside a group makes smaller groups that repeat its scale, of at least this many inputs.
_MLP, _EXPERT, _SHARED = "the MLP", "each expert", "the shared expert"


@dataclass(frozen=True)
class Shard:
    layers: range
    heads: range
    kv_heads: range
    inner: range
    vocabulary: range
    vocabulary_slots: int  # the same on every rank, so that logits gather evenly; the last rank's may end in padding
    routed: range  # the experts that it sends tokens to: its own, and those of the same part in other lanes
    experts: range
    expert_inner: range
    shared_inner: range
    key_heads: range  # of a delta net
    first: bool  # whether it embeds
    last: bool  # whether it has the head

    def mixer(self, shape: ModelShape, recurrent: bool) -> Mixer:
        return mixer(shape, recurrent, len(self.heads), len(self.kv_heads), len(self.key_heads))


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


def _split_inner(shape: ModelShape, parts: int, kind: str) -> list[range]:
    """Whole groups and blocks of scales, where every rank can have some."""
    total = _inners(shape)[kind]
    schemes = [scheme for mlp in _mlps(shape, kind) for scheme in mlp if scheme]
    if not schemes:
        return split(total, parts, 64)
    whole = math.lcm(*(size for scheme in schemes if scheme.group for size in (scheme.group, scheme.span)))
    units = (math.lcm(64, whole), 64, LEAST_GROUP, whole)  # The last serves groups of fewer than 32.
    return split(total, parts, next((unit for unit in units if total >= unit * parts), 1))


def _inners(shape: ModelShape) -> dict[str, int]:
    experts = shape.experts
    shared = experts.shared.intermediate_size if experts and experts.shared else 0
    return {_MLP: shape.intermediate_size, _EXPERT: experts.intermediate_size if experts else 0, _SHARED: shared}


def _mlps(shape: ModelShape, kind: str) -> list[MlpSchemes]:
    layers = model_schemes(shape).layers
    if kind == _SHARED:
        return [layer.shared for layer in layers if layer.shared]
    return [mlp for layer in layers if layer.sparse == (kind == _EXPERT) for mlp, _ in layer.mlps]


def _broken_groups(shape: ModelShape, parts: int, by_expert: bool) -> Iterator[str]:
    """Describes each cut that a quantized matrix's scales cannot follow."""
    cuts = []
    for layer in model_schemes(shape).layers:
        columns = [queries.start * shape.value_size for queries, _ in _split_heads(shape, parts)]
        if (delta := shape.delta) and layer.recurrent:
            columns = [heads.start * delta.group * delta.value_size for heads in split(delta.key_heads, parts)]
        cuts += [("attention", layer.mixer[-1], column) for column in columns]
    for kind in (_MLP, _SHARED) if by_expert else (_MLP, _SHARED, _EXPERT):
        inners = _split_inner(shape, parts, kind)
        cuts += [(kind, mlp.down, cut.start) for mlp in _mlps(shape, kind) for cut in inners]
    for name, scheme, column in cuts:
        if scheme and scheme.group and column % scheme.group and column % LEAST_GROUP:
            yield f"{name} at channel {column}, inside a group of {scheme.group} quantized weights"


def _check(shape: ModelShape, parallel: ParallelLayout) -> None:
    experts, parts = shape.experts, parallel.tp_size
    if parallel.by_expert and not experts:
        raise ConfigError("This model has no experts. Drop --enable-expert-parallel.")
    limits = [
        (parts, shape.heads, "attention heads", "--tp"),
        (parts, min(filter(None, _inners(shape).values())), "MLP channels", "--tp"),
        (parallel.pp_size, shape.layers, "layers", "--pp"),
    ]
    if shape.delta:
        limits.append((parts, shape.delta.key_heads, "key heads of linear attention", "--tp"))
    if experts and (parallel.by_expert or parallel.dp_size > 1):
        limits.append((parts * parallel.dp_size, experts.count, "experts", "--tp or --dp"))
    for ranks, limit, name, flags in limits:
        if ranks > limit:
            raise ConfigError(f"{ranks} ranks cannot share the model's {limit} {name}. Lower {flags}.")
    by_expert = parallel.by_expert or parallel.dp_size > 1
    if broken := next(_broken_groups(shape, parts, by_expert), None):
        fewer = next(n for n in range(parts - 1, 0, -1) if not any(_broken_groups(shape, n, by_expert)))
        raise ConfigError(f"--tp {parts} would cut {broken}. Try --tp {fewer}.")


def shard_model(shape: ModelShape, parallel: ParallelLayout) -> list[Shard]:
    """One for each rank."""
    _check(shape, parallel)
    count, inner = (shape.experts.count, shape.experts.intermediate_size) if shape.experts else (0, 0)
    parts, by_expert, words = parallel.tp_size, parallel.by_expert or parallel.dp_size > 1, range(shape.vocab_size)
    slots = -(-shape.vocab_size // (16 * parts)) * 16 if parts > 1 else shape.vocab_size
    layers, heads = split(shape.layers, parallel.pp_size), _split_heads(shape, parts)
    inners, shared_inners = _split_inner(shape, parts, _MLP), _split_inner(shape, parts, _SHARED)
    key_heads = split(shape.delta.key_heads if shape.delta else 0, parts)
    routed = split(count, parts) if by_expert else [range(count)] * parts
    held = [split(len(experts), parallel.dp_size) for experts in routed]
    expert_inners = [range(inner)] * parts if by_expert else _split_inner(shape, parts, _EXPERT)
    return [
        Shard(
            layers=layers[stage],
            heads=heads[part][0],
            kv_heads=heads[part][1],
            inner=inners[part],
            vocabulary=words if shape.pooler else words[part * slots : (part + 1) * slots],
            vocabulary_slots=slots,
            routed=routed[part],
            experts=routed[part][held[part][lane].start : held[part][lane].stop],
            expert_inner=expert_inners[part],
            shared_inner=shared_inners[part],
            key_heads=key_heads[part],
            first=stage == 0,
            last=stage == parallel.pp_size - 1,
        )
        for stage, lane, part in map(parallel.coords, range(parallel.ranks))
    ]
