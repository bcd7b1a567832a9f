"""How long a step could take on GPUs that still work. Past that, the step counts as hung."""

from collections.abc import Sequence

from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.memory import ITEMSIZES
from hocket.runtime.planning.work import RankWork, StepLoad, busiest_dp_rank

MARGIN = 20  # A step may take this many times as long as the card's rates allow.
# A card whose rates are unknown is taken for one of the slowest that the kernels run on.
UNKNOWN_FLOPS = 30e12
UNKNOWN_BANDWIDTH = 200e9
FLOAT32_SLOWDOWN = 16  # Products in float32 do not use the tensor cores.
SLOWEST_LINK = 100e6  # Bytes a second, as on gigabit Ethernet.
TRANSFERS_A_LAYER = 4  # Each of two all-reduces or all-to-alls moves the hidden state twice.


def slowest_step_seconds(
    shape: ModelShape,
    parallel: ParallelLayout,
    hardware: Hardware,
    dtype: str,
    starts: Sequence[int],
    counts: Sequence[int],
) -> float:
    """The bound for a dp rank whose requests compute `counts` tokens from the positions `starts`."""
    itemsize = ITEMSIZES[dtype]
    flops = (hardware.flops or UNKNOWN_FLOPS) / (FLOAT32_SLOWDOWN if dtype == "float32" else 1)
    bandwidth = hardware.bandwidth or UNKNOWN_BANDWIDTH
    tokens = sum(counts)
    contexts = [start + count for start, count in zip(starts, counts, strict=True)]
    longest = max(contexts, default=0)
    load = StepLoad(
        decode_tokens=len(counts),
        decode_context=longest,
        prefill_tokens=tokens - len(counts),
        prefill_context=longest,
    )
    computing = 0.0
    for shards in busiest_dp_rank(shape, parallel):
        work = RankWork(shape, shards[0], parallel.dp_size, itemsize, eight_bit=frozenset()).step(load)
        computing += (work.weight_bytes + work.cache_numbers * itemsize + work.state_bytes) / bandwidth
        computing += (work.gemm_flops + work.attention_flops) / flops
    if parallel.ranks_per_stage > 1:
        transfers = TRANSFERS_A_LAYER * shape.layers * parallel.dp_size
    else:
        transfers = parallel.pp_size - 1
    return MARGIN * computing + transfers * tokens * shape.hidden_size * itemsize / SLOWEST_LINK
