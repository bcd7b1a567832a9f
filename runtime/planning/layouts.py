"""The ways to serve a model on a cluster, ranked by their modelled speed under a steady load."""

import bisect
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.drafters.speculation import Speculation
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
    """The sizes that the user has chosen. The search may choose those that are None."""

    tp_size: int | None = None
    dp_size: int | None = None
    pp_size: int | None = None
    by_expert: bool | None = None
    replicas: int | None = None

    @property
    def smallest(self) -> ParallelLayout:
        return ParallelLayout(
            tp_size=self.tp_size or 1,
            dp_size=self.dp_size or 1,
            pp_size=self.pp_size or 1,
            by_expert=bool(self.by_expert),
        )


class Candidate(NamedTuple):
    parallel: ParallelLayout
    replicas: int
    requests: int  # How many each dp rank runs at once.
    max_num_seqs: int | None  # The value of --max-num-seqs that holds it to so many, if the options allow more.
    tokens_per_second: float  # Answer tokens, from all replicas together.
    ms_per_token: float


def with_parallel_layout(options: EngineOptions, parallel: ParallelLayout) -> EngineOptions:
    return dataclasses.replace(
        options,
        tensor_parallel_size=parallel.tp_size,
        data_parallel_size=parallel.dp_size,
        pipeline_parallel_size=parallel.pp_size,
        enable_expert_parallel=parallel.by_expert,
    )


def plan_on(
    shape: ModelShape, options: EngineOptions, cluster: Cluster, speculation: Speculation | None = None
) -> EnginePlan:
    hardware = [cluster.gpu] * options.parallel.ranks
    mapped = cluster.in_one_node(options.parallel.tp_size)
    return make_plan(shape, hardware, options, mapped=mapped, speculation=speculation)


def rank_layouts(
    shape: ModelShape,
    options: EngineOptions,
    fixed: Fixed,
    cluster: Cluster,
    workload: Workload,
    speculation: Speculation | None = None,
) -> list[Candidate]:
    """The layouts that fit, fastest first. If there is none, the error says what it would take.

    A drafter counts with its memory, and the speeds are those without drafts.
    """
    if not cluster.gpu.flops:
        raise ConfigError(f"No rates are known for {cluster.gpu.name}. To rank layouts, name a GPU with --gpu.")
    request_length = workload.prompt_tokens + workload.answer_tokens
    max_ms = workload.max_ms_per_token or math.inf
    all_layouts = list(_layouts(shape, fixed, cluster))
    quickest_ms = math.inf  # Among the layouts that are too slow.
    # A tp group that spans nodes waits on the network twice a layer, at a cost that we can only guess. So such layouts
    # are offered only if there is no other.
    for tp_in_one_node in (True, False):
        layouts = [parallel for parallel in all_layouts if cluster.in_one_node(parallel.tp_size) == tp_in_one_node]
        candidates = []
        for parallel, plan in _fitting(shape, options, layouts, cluster, request_length, speculation):
            speed = SteadyState(Costs(shape, parallel, plan, cluster), parallel, plan, workload)
            requests = speed.most_requests(options.page_size, max_ms)
            if not requests:
                quickest_ms = min(quickest_ms, speed.ms_per_token(1))
                continue
            replicas = fixed.replicas or min(cluster.gpus // parallel.ranks, MOST_REPLICAS)
            candidate = Candidate(
                parallel=parallel,
                replicas=replicas,
                requests=requests,
                max_num_seqs=requests if requests < plan.num_slots else None,
                tokens_per_second=replicas * speed.tokens_per_second(requests),
                ms_per_token=speed.ms_per_token(requests),
            )
            candidates.append(candidate)
        if candidates:
            return sorted(candidates, key=lambda candidate: (-candidate.tokens_per_second, candidate.parallel.ranks))
    if quickest_ms < math.inf:
        raise ConfigError(
            f"--max-ms-per-token is {max_ms:g}, and the quickest layout takes {quickest_ms:.4g} (modelled)."
        )
    raise _too_few_gpus(shape, options, fixed, cluster, request_length, speculation)


def _layouts(shape: ModelShape, fixed: Fixed, cluster: Cluster) -> Iterator[ParallelLayout]:
    """The layouts of one replica that are worth trying."""
    gpus = cluster.gpus // (fixed.replicas or 1)
    has_experts = shape.experts is not None
    if not has_experts and not fixed.dp_size:
        # Without experts, dp ranks have nothing to share. Replicas do the same, and do not wait for each other.
        fixed = fixed._replace(dp_size=1)
    for tp_size in [fixed.tp_size] if fixed.tp_size else _tp_sizes(gpus, cluster):
        for dp_size, pp_size in _dp_and_pp_sizes(gpus // tp_size, fixed):
            # With one tp rank, or with several dp ranks, --enable-expert-parallel changes nothing.
            try_both = fixed.by_expert is None and has_experts and tp_size > 1 and dp_size == 1
            for by_expert in (False, True) if try_both else (bool(fixed.by_expert),):
                yield ParallelLayout(tp_size=tp_size, dp_size=dp_size, pp_size=pp_size, by_expert=by_expert)


def _tp_sizes(gpus: int, cluster: Cluster) -> list[int]:
    """A tp group tiles a node, or takes whole nodes, or takes all of the GPUs."""
    sizes = range(1, gpus + 1)
    return [size for size in sizes if cluster.in_one_node(size) or size % cluster.gpus_per_node == 0 or size == gpus]


def _dp_and_pp_sizes(tp_groups: int, fixed: Fixed) -> Iterator[tuple[int, int]]:
    """A replica is as large as some number of replicas allows, or a power of two times its smallest size."""
    largest = tp_groups // ((fixed.dp_size or 1) * (fixed.pp_size or 1))
    even_splits = {largest // replicas for replicas in range(1, largest + 1)}
    powers_of_two = {2**exponent for exponent in range(largest.bit_length())}
    for size in sorted(even_splits | powers_of_two):
        for dp_factor in range(1, size + 1):
            pp_factor, remainder = divmod(size, dp_factor)
            changes_fixed_size = (fixed.dp_size and dp_factor > 1) or (fixed.pp_size and pp_factor > 1)
            if not remainder and not changes_fixed_size:
                yield fixed.dp_size or dp_factor, fixed.pp_size or pp_factor


def _model_bytes(shape: ModelShape, options: EngineOptions, cluster: Cluster) -> int:
    return weight_bytes(shape, shape.whole, ITEMSIZES[choose_dtype(shape, cluster.gpu, options)])


def _fitting(
    shape: ModelShape,
    options: EngineOptions,
    layouts: Iterable[ParallelLayout],
    cluster: Cluster,
    request_length: int,
    speculation: Speculation | None,
) -> Iterator[tuple[ParallelLayout, EnginePlan]]:
    """Those of the layouts that hold the model and a request of that length, each with its plan."""
    usable_bytes = cluster.gpu.memory_bytes * options.gpu_memory_utilization
    gpus_for_weights = _model_bytes(shape, options, cluster) / usable_bytes
    for parallel in layouts:
        if parallel.ranks <= gpus_for_weights:
            continue
        try:
            plan = plan_on(shape, with_parallel_layout(options, parallel), cluster, speculation)
        except ConfigError:
            continue
        if plan.max_model_len >= request_length:
            yield parallel, plan


def _too_few_gpus(
    shape: ModelShape,
    options: EngineOptions,
    fixed: Fixed,
    cluster: Cluster,
    request_length: int,
    speculation: Speculation | None,
) -> ConfigError:
    def fits(gpus: int) -> bool:
        larger = cluster._replace(gpus=gpus)
        return any(_fitting(shape, options, _layouts(shape, fixed, larger), larger, request_length, speculation))

    shard_model(shape, fixed.smallest)  # This raises its own error if no number of GPUs would help.
    gpu = cluster.gpu
    model_bytes = _model_bytes(shape, options, cluster)
    gpus_for_weights = (fixed.replicas or 1) * math.ceil(model_bytes / gpu.memory_bytes)
    plenty = min(MOST_RANKS, 8 * max(cluster.gpus, gpus_for_weights))
    advice = f"Nor would it fit {plenty} with these flags."
    if fits(plenty):
        fewest = bisect.bisect_left(range(plenty), True, lo=cluster.gpus, key=fits)
        advice = f"The least that fits is --gpus {fewest}."
    if not shape.quantization:
        advice = "Try --quantization fp8, or more GPUs. " + advice
    return ConfigError(
        f"{options.model} has {model_bytes / GIB:.1f} GiB of weights, and with a request of {request_length} tokens "
        f"does not fit {cluster.gpus} x {gpu.name} ({gpu.memory_bytes / GIB:.1f} GiB each). {advice}"
    )
