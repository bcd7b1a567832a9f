"""What the ranks of a step must agree on to choose the same CUDA graph for it.

NCCL wants every rank of a collective to have captured it in the same graph, or none of them. Over NVLink a mismatch
hangs. Ranks cannot decide for themselves: lanes have different requests, and tp ranks may have unequal shares of heads.
"""

from collections.abc import Sequence

from hocket.runtime.protocol.worker_messages import JointStep, StepPlan

# Shared attention pays only when it spares reading about this many tokens.
LEAST_SHARED_TOKENS = 4096


def joint_step(plans: Sequence[StepPlan], tile_tokens: int, shared_tokens: int) -> JointStep:
    """`shared_tokens` is the most tokens that shared attention could spare any lane from reading."""
    return JointStep(
        tokens=max(sum(plan.counts) for plan in plans),
        tiles=max(_prefill_tiles(plan, tile_tokens) for plan in plans),
        shares_pages=shared_tokens >= LEAST_SHARED_TOKENS,
    )


def _prefill_tiles(plan: StepPlan, tile_tokens: int) -> int:
    return sum(-(-count // tile_tokens) for count in plan.counts if count > 1)
