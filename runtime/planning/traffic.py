"""How steps of each size travel between ranks. These rules follow the cost model: we have not measured them."""

import itertools
import math

from hocket.runtime.model.shape import ModelShape
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.kernel_choice import KernelChoice
from hocket.runtime.planning.memory import EXPERT_TOKENS, GRAPH_TOKENS, ITEMSIZES

PEER_TOKENS = 256
ONE_SHOT_BYTES = 2**20  # that a rank sends to all its peers together
RIDGE_TOKENS = 256  # From about here on, multiplying a matrix takes longer than reading it.
SHORTEST_HALVED = 5  # The first half is a multiple of four tokens, which keeps its pointers aligned.


def exchanges(shape: ModelShape, options: EngineOptions) -> bool:
    return bool(shape.experts) and options.data_parallel_size > 1


def overlap_tokens(shape: ModelShape, options: EngineOptions) -> int | None:
    """The shortest step that runs as two halves. Each half reads the weights again, which costs nothing only if
    it has enough tokens for every matrix, also for every expert."""
    if options.overlap == "off" or shape.pooler or not (exchanges(shape, options) or options.tensor_parallel_size > 1):
        return None
    if options.overlap == "on":
        return SHORTEST_HALVED
    spread = shape.experts.count / (shape.experts.top_k * options.data_parallel_size) if shape.experts else 0
    return max(256 if exchanges(shape, options) else 1024, math.ceil(2 * RIDGE_TOKENS * spread))


def padded_tokens(options: EngineOptions, rows: int, graphs: bool) -> int:
    """The longest step whose tokens are exchanged in buffers for the worst case, with no word to the host."""
    return max(rows, min(GRAPH_TOKENS, EXPERT_TOKENS // options.data_parallel_size) if graphs else 0)


def peer_tokens(shape: ModelShape, options: EngineOptions, mapped: bool) -> int:
    if not mapped or shape.pooler or options.disable_custom_all_reduce or options.tensor_parallel_size == 1:
        return 0
    halved = overlap_tokens(shape, options)
    return min(PEER_TOKENS, halved - 1) if halved else PEER_TOKENS


def choose_all_reduce(shape: ModelShape, options: EngineOptions, dtype: str, by_peers: int) -> list[KernelChoice]:
    others, halved = options.tensor_parallel_size - 1, overlap_tokens(shape, options)
    one_shot = by_peers if others == 1 else ONE_SHOT_BYTES // (others * shape.hidden_size * ITEMSIZES[dtype])
    wanted = [
        KernelChoice("one_shot_all_reduce", "one push to every peer, fused with the norm", min(one_shot, by_peers)),
        KernelChoice("two_shot_all_reduce", "each rank sums some tokens for all, fused with the norm", by_peers),
        KernelChoice("all_reduce", "NCCL's or gloo's, which need no shared memory", halved and halved - 1),
        KernelChoice("overlapped_all_reduce", "on a second stream, while the step's other half computes"),
    ]
    limits = [0, *(math.inf if choice.most_tokens is None else choice.most_tokens for choice in wanted)]
    return [choice for choice, (below, most) in zip(wanted, itertools.pairwise(limits), strict=True) if below < most]
