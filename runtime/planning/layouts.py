"""The ways to serve a model on a cluster, ranked by their modelled speed under a steady load."""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.parallel_layout import Grid
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import MOST_RANKS, MOST_REPLICAS, EngineOptions
from hocket.runtime.planning.costs import Cluster, Costs
from hocket.runtime.planning.hardware import GIB
from hocket.runtime.planning.memory import ITEMSIZES, weight_bytes
from hocket.runtime.planning.planner import Plan, choose_dtype, make_plan
from hocket.runtime.planning.steady_state import SteadyState, Workload


class Fixed(NamedTuple):
    """The user's own choices of a grid's fields, and of the number of replicas."""

    parts: int | None = None
    lanes: int | None = None
    stages: int | None = None
    by_expert: bool | None = None
    replicas: int | None = None

    @property
    def smallest(self) -> Grid:
        return Grid(self.parts or 1, self.lanes or 1, self.stages or 1, bool(self.by_expert))


class Layout(NamedTuple):
    grid: Grid
    replicas: int
    requests: int  # that each lane runs at once
    max_num_seqs: int | None  # what holds it to that many, where the options allow more
    tokens_per_second: float  # of answers, from all replicas
    ms_per_token: float


def with_grid(options: EngineOptions, grid: Grid) -> EngineOptions:
    return dataclasses.replace(
        options,
        tensor_parallel_size=grid.parts,
        data_parallel_size=grid.lanes,
        pipeline_parallel_size=grid.stages,
        enable_expert_parallel=grid.by_expert,
    )


def plan_on(shape: ModelShape, options: EngineOptions, cluster: Cluster) -> Plan:
    return make_plan(shape, [cluster.gpu] * options.grid.ranks, options, cluster.in_one_node(options.grid.parts))


def rank_layouts(
    shape: ModelShape, options: EngineOptions, fixed: Fixed, cluster: Cluster, workload: Workload
) -> list[Layout]:
    """The fastest first. Raises if there is none, and says what it would take."""
    if not cluster.gpu.flops:
        raise ConfigError(f"No rates are known for {cluster.gpu.name}. To rank layouts, name a GPU with --gpu.")
    length, bound = workload.prompt_tokens + workload.answer_tokens, workload.max_ms_per_token or math.inf
    grids, quickest = list(_grids(shape, fixed, cluster)), math.inf
    # A tensor group that spans nodes waits on the network twice a layer, at a cost that we can only guess.
    for inside in (True, False):
        found, candidates = [], [grid for grid in grids if cluster.in_one_node(grid.parts) == inside]
        for grid, plan in _fitting(shape, options, candidates, cluster, length):
            speed = SteadyState(Costs(shape, grid, plan, cluster), grid, plan, workload)
            if requests := speed.most_requests(options.page_size, bound):
                replicas = fixed.replicas or min(cluster.gpus // grid.ranks, MOST_REPLICAS)
                capped = requests if requests < plan.rows else None
                rate = replicas * speed.tokens_per_second(requests)
                found.append(Layout(grid, replicas, requests, capped, rate, speed.ms_per_token(requests)))
            else:
                quickest = min(quickest, speed.ms_per_token(1))
        if found:
            return sorted(found, key=lambda layout: (-layout.tokens_per_second, layout.grid.ranks))
    if quickest < math.inf:
        raise ConfigError(f"--max-ms-per-token is {bound:g}, and the quickest layout takes {quickest:.4g} (modelled).")
    raise _too_few(shape, options, fixed, cluster, length)


def _grids(shape: ModelShape, fixed: Fixed, cluster: Cluster) -> Iterator[Grid]:
    """Tensor groups tile the nodes. A replica is as large as its number allows, or a power of two of groups."""
    gpus, node = cluster.gpus // (fixed.replicas or 1), cluster.gpus_per_node
    widths = [n for n in range(1, gpus + 1) if cluster.in_one_node(n) or n % node == 0 or n == gpus]
    for parts in [fixed.parts] if fixed.parts else widths:
        # Without experts, lanes have nothing to share, and replicas do not wait for each other.
        lanes = fixed.lanes or (None if shape.experts else 1)
        units = gpus // (parts * (lanes or 1) * (fixed.stages or 1))
        for size in sorted({units // n for n in range(1, units + 1)} | {2**n for n in range(units.bit_length())}):
            for across, down in ((n, size // n) for n in range(1, size + 1) if size % n == 0):
                if (lanes and across > 1) or (fixed.stages and down > 1):
                    continue
                differs = shape.experts and parts > 1 and (lanes or across) == 1 and fixed.by_expert is None
                for by_expert in (False, True) if differs else (bool(fixed.by_expert),):
                    yield Grid(parts, lanes or across, fixed.stages or down, by_expert)


def _weight_bytes(shape: ModelShape, options: EngineOptions, cluster: Cluster) -> int:
    return weight_bytes(shape, shard_model(shape, Grid())[0], ITEMSIZES[choose_dtype(shape, cluster.gpu, options)])


def _fitting(
    shape: ModelShape, options: EngineOptions, grids: Iterable[Grid], cluster: Cluster, length: int
) -> Iterator[tuple[Grid, Plan]]:
    fewest = _weight_bytes(shape, options, cluster) / (cluster.gpu.memory_bytes * options.gpu_memory_utilization)
    for grid in (grid for grid in grids if grid.ranks > fewest):
        with contextlib.suppress(ConfigError):
            if (plan := plan_on(shape, with_grid(options, grid), cluster)).max_model_len >= length:
                yield grid, plan


def _too_few(shape: ModelShape, options: EngineOptions, fixed: Fixed, cluster: Cluster, length: int) -> ConfigError:
    def fits(gpus: int) -> bool:
        larger = cluster._replace(gpus=gpus)
        return any(_fitting(shape, options, _grids(shape, fixed, larger), larger, length))

    shard_model(shape, fixed.smallest)  # raises if no number of GPUs would help
    gpu, weights = cluster.gpu, _weight_bytes(shape, options, cluster)
    plenty = min(MOST_RANKS, 8 * max(cluster.gpus, (fixed.replicas or 1) * math.ceil(weights / gpu.memory_bytes)))
    advice = f"Nor would it fit {plenty} with these flags."
    if fits(plenty):
        advice = f"The least that fits is --gpus {bisect.bisect_left(range(plenty), True, cluster.gpus, key=fits)}."
    smaller = "" if shape.quantization else "Try --quantization fp8, or more GPUs. "
    return ConfigError(
        f"{options.model} has {weights / GIB:.1f} GiB of weights, and with a request of {length} tokens does not fit "
        f"{cluster.gpus} x {gpu.name} ({gpu.memory_bytes / GIB:.1f} GiB each). {smaller}{advice}"
    )
