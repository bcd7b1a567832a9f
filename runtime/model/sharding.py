"""Which part of each dimension a rank holds. Parts may be uneven, so any number of ranks works."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.grid import Grid
from hocket.runtime.model.layer_schemes import model_schemes
from hocket.runtime.model.shape import ModelShape

LEAST_GROUP = 32  # A cut inside a group makes smaller groups that repeat its scale, of at least this many inputs.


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
    first: bool  # whether it embeds
    last: bool  # whether it has the head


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


def _split_inner(shape: ModelShape, total: int, parts: int, sparse: bool) -> list[range]:
    """Whole groups and blocks of scales, where every rank can have some."""
    layers = (layer for layer in model_schemes(shape).layers if layer.sparse == sparse)
    schemes = [scheme for layer in layers for mlp, _ in layer.mlps for scheme in mlp if scheme]
    if not schemes:
        return split(total, parts, 64)
    whole = math.lcm(*(size for scheme in schemes if scheme.group for size in (scheme.group, scheme.span)))
    units = (math.lcm(64, whole), 64, LEAST_GROUP, whole)  # The last serves groups of fewer than 32.
    return split(total, parts, next((unit for unit in units if total >= unit * parts), 1))


def _broken_groups(shape: ModelShape, parts: int, by_expert: bool) -> Iterator[str]:
    """Describes each cut that a quantized matrix's scales cannot follow."""
    for layer in model_schemes(shape).layers:
        cuts = []
        if layer.out:
            cuts += [("attention", layer.out, q.start * shape.head_size) for q, _ in _split_heads(shape, parts)]
        downs = [mlp.down for mlp, _ in layer.mlps if mlp.down]
        if downs and not (layer.sparse and by_expert):
            name, total = (
                ("each expert", shape.experts.inner) if shape.experts and layer.sparse else ("the MLP", shape.inner)
            )
            inners = _split_inner(shape, total, parts, layer.sparse)
            cuts += [(name, down, cut.start) for down in downs for cut in inners]
        for name, scheme, column in cuts:
            if scheme.group and column % scheme.group and column % LEAST_GROUP:
                yield f"{name} at channel {column}, inside a group of {scheme.group} quantized weights"


def _check(shape: ModelShape, grid: Grid) -> None:
    experts, parts = shape.experts, grid.parts
    if grid.by_expert and not experts:
        raise ConfigError("This model has no experts. Drop --enable-expert-parallel.")
    limits = [
        (parts, shape.heads, "attention heads", "--tp"),
        (parts, min(shape.inner, experts.inner) if experts else shape.inner, "MLP channels", "--tp"),
        (grid.stages, shape.layers, "layers", "--pp"),
    ]
    if experts and (grid.by_expert or grid.lanes > 1):
        limits.append((parts * grid.lanes, experts.count, "experts", "--tp or --dp"))
    for ranks, limit, name, flags in limits:
        if ranks > limit:
            raise ConfigError(f"{ranks} ranks cannot share the model's {limit} {name}. Lower {flags}.")
    by_expert = grid.by_expert or grid.lanes > 1
    if broken := next(_broken_groups(shape, parts, by_expert), None):
        fewer = next(n for n in range(parts - 1, 0, -1) if not any(_broken_groups(shape, n, by_expert)))
        raise ConfigError(f"--tp {parts} would cut {broken}. Try --tp {fewer}.")


def shard_model(shape: ModelShape, grid: Grid) -> list[Shard]:
    """One for each rank."""
    _check(shape, grid)
    count, inner = (shape.experts.count, shape.experts.inner) if shape.experts else (0, 0)
    parts, by_expert = grid.parts, grid.by_expert or grid.lanes > 1
    slots = -(-shape.vocabulary // (16 * parts)) * 16 if parts > 1 else shape.vocabulary
    layers, heads = split(shape.layers, grid.stages), _split_heads(shape, parts)
    inners = _split_inner(shape, shape.inner, parts, sparse=False)
    routed = split(count, parts) if by_expert else [range(count)] * parts
    held = [split(len(experts), grid.lanes) for experts in routed]
    expert_inners = [range(inner)] * parts if by_expert else _split_inner(shape, inner, parts, sparse=True)
    return [
        Shard(
            layers=layers[stage],
            heads=heads[part][0],
            kv_heads=heads[part][1],
            inner=inners[part],
            vocabulary=range(shape.vocabulary)[part * slots : (part + 1) * slots],
            vocabulary_slots=slots,
            routed=routed[part],
            experts=routed[part][held[part][lane].start : held[part][lane].stop],
            expert_inner=expert_inners[part],
            first=stage == 0,
            last=stage == grid.stages - 1,
        )
        for stage, lane, part in map(grid.place, range(grid.ranks))
    ]
