"""The ways to serve a model on a cluster, ranked by their modelled speed under a steady load."""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import MOST_RANKS, MOST_REPLICAS, EngineOptions
from hocket.runtime.planning.costs import Cluster, Costs
from hocket.runtime.planning.hardware import GIB
from hocket.runtime.planning.memory import ITEMSIZES, weight_bytes
from hocket.runtime.planning.planner import EnginePlan, choose_dtype, make_plan
from hocket.runtime.planning.steady_state import SteadyState, Workload


class Fixed(NamedTuple):
    """The user's own choices of a grid's fields, and of the number of replicas."""

    tp_size: int | None = None
    dp_size: int | None = None
    pp_size: int | None = None
    by_expert: bool | None = None
    replicas: int | None = None

    @property
    def smallest(self) -> ParallelLayout:
        return ParallelLayout(self.tp_size or 1, self.dp_size or 1, self.pp_size or 1, bool(self.by_expert))


class Candidate(NamedTuple):
    parallel: ParallelLayout
    replicas: int
    requests: int  # that each lane runs at once
    max_num_seqs: int | None  # what holds it to that many, where the options allow more
    tokens_per_second: float  # of answers, from all replicas
    ms_per_token: float


def with_parallel_layout(options: EngineOptions, parallel: ParallelLayout) -> EngineOptions:
    return dataclasses.replace(
        options,
        tensor_parallel_size=parallel.tp_size,
        data_parallel_size=parallel.dp_size,
        pipeline_parallel_size=parallel.pp_size,
        enable_expert_parallel=parallel.by_expert,
    )


def plan_on(shape: ModelShape, options: EngineOptions, cluster: Cluster) -> EnginePlan:
    return make_plan(
        shape, [cluster.gpu] * options.parallel.ranks, options, cluster.in_one_node(options.parallel.tp_size)
    )


def rank_layouts(
    shape: ModelShape, options: EngineOptions, fixed: Fixed, cluster: Cluster, workload: Workload
) -> list[Candidate]:
    """The fastest first. Raises if there is none, and says what it would take."""
    if not cluster.gpu.flops:
        raise ConfigError(f"No rates are known for {cluster.gpu.name}. To rank layouts, name a GPU with --gpu.")
    length, bound = workload.prompt_tokens + workload.answer_tokens, workload.max_ms_per_token or math.inf
    grids, quickest = list(_grids(shape, fixed, cluster)), math.inf
    # A tensor group that spans nodes waits on the network twice a layer, at a cost that we can only guess.
    for inside in (True, False):
        found, candidates = [], [parallel for parallel in grids if cluster.in_one_node(parallel.tp_size) == inside]
        for parallel, plan in _fitting(shape, options, candidates, cluster, length):
            speed = SteadyState(Costs(shape, parallel, plan, cluster), parallel, plan, workload)
            if requests := speed.most_requests(options.page_size, bound):
                replicas = fixed.replicas or min(cluster.gpus // parallel.ranks, MOST_REPLICAS)
                capped = requests if requests < plan.rows else None
                rate = replicas * speed.tokens_per_second(requests)
                found.append(Candidate(parallel, replicas, requests, capped, rate, speed.ms_per_token(requests)))
            else:
                quickest = min(quickest, speed.ms_per_token(1))
        if found:
            return sorted(found, key=lambda layout: (-layout.tokens_per_second, layout.parallel.ranks))
    if quickest < math.inf:
        raise ConfigError(f"--max-ms-per-token is {bound:g}, and the quickest layout takes {quickest:.4g} (modelled).")
    raise _too_few(shape, options, fixed, cluster, length)


def _grids(shape: ModelShape, fixed: Fixed, cluster: Cluster) -> Iterator[ParallelLayout]:
    """Tensor groups tile the nodes. A replica is as large as its number allows, or a power of two of groups."""
    gpus, node = cluster.gpus // (fixed.replicas or 1), cluster.gpus_per_node
    widths = [n for n in range(1, gpus + 1) if cluster.in_one_node(n) or n % node == 0 or n == gpus]
    for parts in [fixed.tp_size] if fixed.tp_size else widths:
        # Without experts, lanes have nothing to share, and replicas do not wait for each other.
        lanes = fixed.dp_size or (None if shape.experts else 1)
        units = gpus // (parts * (lanes or 1) * (fixed.pp_size or 1))
        for size in sorted({units // n for n in range(1, units + 1)} | {2**n for n in range(units.bit_length())}):
            for across, down in ((n, size // n) for n in range(1, size + 1) if size % n == 0):
                if (lanes and across > 1) or (fixed.pp_size and down > 1):
                    continue
                differs = shape.experts and parts > 1 and (lanes or across) == 1 and fixed.by_expert is None
                for by_expert in (False, True) if differs else (bool(fixed.by_expert),):
                    yield ParallelLayout(parts, lanes or across, fixed.pp_size or down, by_expert)


def _weight_bytes(shape: ModelShape, options: EngineOptions, cluster: Cluster) -> int:
    return weight_bytes(
        shape, shard_model(shape, ParallelLayout())[0], ITEMSIZES[choose_dtype(shape, cluster.gpu, options)]
    )


def _fitting(
    shape: ModelShape, options: EngineOptions, grids: Iterable[ParallelLayout], cluster: Cluster, length: int
) -> Iterator[tuple[ParallelLayout, EnginePlan]]:
    fewest = _weight_bytes(shape, options, cluster) / (cluster.gpu.memory_bytes * options.gpu_memory_utilization)
    for parallel in (parallel for parallel in grids if parallel.ranks > fewest):
        with contextlib.suppress(ConfigError):
            if (plan := plan_on(shape, with_parallel_layout(options, parallel), cluster)).max_model_len >= length:
                yield parallel, plan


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
