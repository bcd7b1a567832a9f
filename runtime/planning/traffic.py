"""How steps of each size travel between ranks. These rules follow the cost model: we have not measured them."""

import math

from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.protocols import KernelChoice
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.memory import EXPERT_TOKENS, GRAPH_TOKENS, ITEMSIZES

PEER_TOKENS = 256  # The longest step that is all-reduced through symmetric memory.
ONE_SHOT_BYTES = 2**20  # The most that a rank sends to all its peers together in a one-shot all-reduce.
RIDGE_TOKENS = 256  # From about this many tokens on, multiplying a matrix takes longer than reading it.
# The first micro-batch is a multiple of four tokens, which keeps the second's pointers aligned.
SHORTEST_OVERLAPPED = 5


def exchanges(shape: ModelShape, options: EngineOptions) -> bool:
    """Whether tokens travel between dp ranks to reach their experts."""
    return options.data_parallel_size > 1 and shape.experts is not None


def overlap_tokens(shape: ModelShape, options: EngineOptions) -> int | None:
    """The shortest step that runs as two micro-batches, or None if no step does.

    Each micro-batch reads the weights again. That is free only if it has enough tokens for every matrix and expert.
    """
    all_to_all = exchanges(shape, options)
    communicates = all_to_all or options.tensor_parallel_size > 1
    if options.overlap == "off" or not shape.kind.defers_all_reduce or not communicates:
        return None
    if options.overlap == "on":
        return SHORTEST_OVERLAPPED
    shortest = 256 if all_to_all else 1024
    if experts := shape.experts:
        tokens_per_route = experts.count / (experts.top_k * options.data_parallel_size)
        shortest = max(shortest, math.ceil(2 * RIDGE_TOKENS * tokens_per_route))
    return shortest


def padded_tokens(options: EngineOptions, slots: int, graphs: bool) -> int:
    """The longest step whose all-to-all uses buffers for the worst case, so that the host need not know the counts."""
    if not graphs:
        return slots
    return max(slots, min(GRAPH_TOKENS, EXPERT_TOKENS // options.data_parallel_size))


def peer_tokens(shape: ModelShape, options: EngineOptions, mapped: bool) -> int:
    """The longest step that is all-reduced through symmetric memory, for which the GPUs must be `mapped`."""
    can_fuse = mapped and shape.kind.defers_all_reduce and options.tensor_parallel_size > 1
    if not can_fuse or options.disable_custom_all_reduce:
        return 0
    shortest_overlapped = overlap_tokens(shape, options)
    return min(PEER_TOKENS, shortest_overlapped - 1) if shortest_overlapped else PEER_TOKENS


def choose_all_reduce(shape: ModelShape, options: EngineOptions, dtype: str, by_peers: int) -> list[KernelChoice]:
    """`by_peers` is the longest step that may use symmetric memory."""
    peers = options.tensor_parallel_size - 1
    one_shot_tokens = by_peers
    if peers > 1:
        one_shot_tokens = min(by_peers, ONE_SHOT_BYTES // (peers * shape.hidden_size * ITEMSIZES[dtype]))
    shortest_overlapped = overlap_tokens(shape, options)
    blocking_tokens = shortest_overlapped - 1 if shortest_overlapped else None

    choices = []
    if one_shot_tokens:
        reason = "one push to every peer, fused with the norm"
        choices.append(KernelChoice("one_shot_all_reduce", reason, most_tokens=one_shot_tokens))
    if by_peers > one_shot_tokens:
        reason = "each rank sums some tokens for all, fused with the norm"
        choices.append(KernelChoice("two_shot_all_reduce", reason, most_tokens=by_peers))
    if blocking_tokens is None or blocking_tokens > by_peers:
        reason = "NCCL's or gloo's, which need no shared memory"
        choices.append(KernelChoice("all_reduce", reason, most_tokens=blocking_tokens))
    if shortest_overlapped:
        reason = "on a second stream, while the step's other micro-batch computes"
        choices.append(KernelChoice("overlapped_all_reduce", reason))
    return choices
