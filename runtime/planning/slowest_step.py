"""How long a step could take on GPUs that still work. Past that, the step counts as hung."""

from collections.abc import Sequence

from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.memory import ITEMSIZES
from hocket.runtime.planning.work import RankWork, StepLoad, busiest_dp_rank

MARGIN = 20  # times the card's limit
# A card whose rates are unknown is taken for one of the slowest that the kernels run on.
UNKNOWN_FLOPS = 30e12
UNKNOWN_BANDWIDTH = 200e9
FLOAT32_SLOWDOWN = 16  # Its products do not use the tensor cores.
SLOWEST_LINK = 100e6  # bytes a second, as on gigabit Ethernet
TRANSFERS_A_LAYER = 4  # Each of two sums or exchanges moves the hidden state twice.


def slowest_step_seconds(
    shape: ModelShape,
    parallel: ParallelLayout,
    hardware: Hardware,
    dtype: str,
    starts: Sequence[int],
    counts: Sequence[int],
) -> float:
    """For a lane whose requests compute `counts` tokens from the positions `starts`."""
    itemsize = ITEMSIZES[dtype]
    flops = (hardware.flops or UNKNOWN_FLOPS) / (FLOAT32_SLOWDOWN if dtype == "float32" else 1)
    bandwidth = hardware.bandwidth or UNKNOWN_BANDWIDTH
    tokens = sum(counts)
    contexts = [start + count for start, count in zip(starts, counts, strict=True)]
    longest = max(contexts, default=0)
    load = StepLoad(decoding=len(counts), context=longest, reading=tokens - len(counts), position=longest)
    computing = 0.0
    for shards in busiest_dp_rank(shape, parallel):
        work = RankWork(shape, shards[0], parallel.dp_size, itemsize, frozenset()).step(load)
        computing += (work.weights + work.cache * itemsize + work.states) / bandwidth
        computing += (work.products + work.attention) / flops
    transfers = (
        TRANSFERS_A_LAYER * shape.layers * parallel.dp_size
        if parallel.ranks > parallel.pp_size
        else parallel.pp_size - 1
    )
    return MARGIN * computing + transfers * tokens * shape.hidden_size * itemsize / SLOWEST_LINK
