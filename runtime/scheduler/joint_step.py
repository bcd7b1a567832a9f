"""What the ranks of a step must agree on, to choose the same CUDA graph for it.

NCCL wants every rank of a collective to have captured it in the same graph, or none of them. Over NVLink a mismatch
hangs. Ranks cannot decide for themselves: dp ranks have different requests, and tp ranks may have unequal numbers of
heads.
"""

import math
from collections.abc import Sequence

from hocket.runtime.protocol.worker_messages import JointStep, StepPlan

# Cascade attention pays only when it spares reading about this many tokens.
LEAST_SHARED_TOKENS = 4096


def joint_step(steps: Sequence[StepPlan], tile_tokens: int, num_shared_tokens: int) -> JointStep:
    """`num_shared_tokens` is the most tokens that cascade attention could spare any dp rank from reading."""
    return JointStep(
        tokens=max(sum(step.counts) for step in steps),
        tiles=max(_num_prefill_tiles(step, tile_tokens) for step in steps),
        shares_pages=num_shared_tokens >= LEAST_SHARED_TOKENS,
        samples=max(len(step.samples) for step in steps),
    )


def _num_prefill_tiles(step: StepPlan, tile_tokens: int) -> int:
    return sum(math.ceil(count / tile_tokens) for count in step.counts if count > 1)
