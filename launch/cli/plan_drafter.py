"""The part of `hocket plan`'s report that describes speculative decoding."""

from typing import Any

import msgspec

from hocket.runtime.model.drafters.speculation import Speculation
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.planning.costs import Cluster
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.planning.speculation_costs import SpeculationCosts

ASSUMED_ACCEPTANCE = 0.7  # The chance that a draft is accepted, if those before it were.
_CONTEXT = 1024
_BATCH_SIZES = (1, 16, 64)


def describe_drafter(
    speculation: Speculation, shape: ModelShape, parallel: ParallelLayout, plan: EnginePlan, cluster: Cluster
) -> dict[str, Any]:
    """The sizes in bytes are those of the rank that holds the most."""
    assert plan.drafter
    spec = speculation.spec
    cache_tokens = plan.cache_tokens + plan.spare_tokens
    return {
        "method": spec.method,
        "layers": spec.shape.layers if spec.shape else 0,
        "num_speculative_tokens": speculation.max_drafts,
        "adaptive": speculation.adaptive,
        "verified_tokens": plan.drafter.verified_tokens,
        "memory_bytes": {
            "weights": max(rank.drafter_weights for rank in plan.memory),
            "cache": cache_tokens * max(rank.drafter_token for rank in plan.memory),
        },
        "kernels": msgspec.to_builtins(plan.drafter.kernels),
        "assumed_acceptance": ASSUMED_ACCEPTANCE,
        "speeds": _speeds(speculation, shape, parallel, plan, cluster) if cluster.gpu.flops else [],
    }


def _speeds(
    speculation: Speculation, shape: ModelShape, parallel: ParallelLayout, plan: EnginePlan, cluster: Cluster
) -> list[dict[str, float]]:
    """The speed of decoding for a few batch sizes, with the number of drafts that is best for each."""
    assert plan.drafter
    costs = SpeculationCosts(shape, parallel, plan, cluster.gpu, speculation, cluster)
    context = min(_CONTEXT, plan.max_model_len)
    rows = []
    for requests in sorted({min(size, plan.num_slots) for size in _BATCH_SIZES}):
        counts = [
            count
            for count in speculation.draft_counts
            if requests * speculation.request_tokens(count) <= plan.drafter.verified_tokens
        ]
        if speculation.adaptive or not counts:
            counts.append(0)
        speeds = {count: _tokens_a_step(count) / costs.step_seconds(requests, context, count) for count in counts}
        best = max(speeds, key=speeds.__getitem__)
        all_requests = parallel.dp_size * requests
        row = {
            "requests": all_requests,
            "context": context,
            "drafts": best,
            "tokens_per_second": all_requests * speeds[best],
            "tokens_per_second_without": all_requests / costs.plain_seconds(requests, context),
        }
        rows.append(row)
    return rows


def _tokens_a_step(num_drafts: int) -> float:
    """A request gains the target's own token, and each draft that is accepted with all before it."""
    return sum(ASSUMED_ACCEPTANCE**accepted for accepted in range(num_drafts + 1))
