"""How long a step takes. Computing is fitted to measurements on one GPU; communication has not been measured."""

import collections
import math
from typing import NamedTuple

from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.quantization.layer_schemes import model_schemes
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.memory import ITEMSIZES
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.planning.work import RankWork, StepLoad, busiest_dp_rank


class Achieved(NamedTuple):
    """Fitted to the H100's results in docs/results, by tests/runtime/planning/test_costs.py."""

    bandwidth: float  # This and the next are shares of the GPU's rates.
    flops: float
    layer_seconds: float  # whatever the layer's size, in a step of one token
    batch_layer_seconds: float  # in a longer step, whose kernels fuse less


FITTED = Achieved(0.95, 0.88, 12.4e-6, 22.8e-6)
ATTENTION_SHARE = 0.68  # of the FLOPs, as `hocket bench kernels` measured it for a long prompt
# Assumed: the share of a link's rate that a collective gets, and what one costs however short it is.
LINK_SHARE = 0.8
PEER_SECONDS, NCCL_SECONDS, NETWORK_SECONDS, HOST_SECONDS = 4e-6, 15e-6, 10e-6, 50e-6


class Cluster(NamedTuple):
    gpu: Hardware
    gpus: int = 1
    gpus_per_node: int = 8
    network_gbps: float = 400  # for each GPU

    def together(self, ranks: int) -> int:
        """The fewest of a group that share a node, when groups of that many ranks fill the nodes in order."""
        return ranks if self.gpus <= self.gpus_per_node else math.gcd(ranks, self.gpus_per_node)

    def in_one_node(self, ranks: int) -> bool:
        return self.together(ranks) == ranks

    def seconds(self, inside: float, outside: float) -> float:
        """For one GPU to send those bytes within its node, and then those to others."""
        return (inside / (self.gpu.link_bandwidth or math.inf) + outside * 8e-9 / self.network_gbps) / LINK_SHARE


class Costs:
    def __init__(
        self,
        shape: ModelShape,
        parallel: ParallelLayout,
        plan: EnginePlan,
        cluster: Cluster,
        achieved: Achieved = FITTED,
    ):
        self._shape, self._parallel, self._plan, self._cluster, self._achieved = (
            shape,
            parallel,
            plan,
            cluster,
            achieved,
        )
        self._itemsize, self._token_bytes = ITEMSIZES[plan.dtype], shape.hidden_size * ITEMSIZES[plan.dtype]
        self._cache_itemsize = plan.cache.number_bytes(shape.cached_sizes, self._itemsize)
        stages = busiest_dp_rank(shape, parallel)  # Ranks and stages that are alike are timed once.
        ranks = {_kind(shape, shard): shard for stage in stages for shard in stage}
        counts = collections.Counter(frozenset(_kind(shape, shard) for shard in stage) for stage in stages)
        works = {
            k: RankWork(shape, shard, parallel.dp_size, self._itemsize, plan.eight_bit) for k, shard in ranks.items()
        }
        self._stages = [([works[k] for k in kinds], n) for kinds, n in counts.items()]

    def step_seconds(self, load: StepLoad, turns: int = 1) -> float:
        """From one step's end to the next's, when `turns` of them follow each other through the stages."""
        stages = [(max(self._rank_seconds(rank, load) for rank in ranks), count) for ranks, count in self._stages]
        hop = self.hop_seconds(load.tokens) if self._parallel.pp_size > 1 else 0
        through = sum(seconds * count for seconds, count in stages) + (self._parallel.pp_size - 1) * hop
        return max(through / turns, max(stages)[0], hop)

    def all_reduce_seconds(self, tokens: float, halves: int = 1) -> float:
        """For each half of a step of that many tokens."""
        parts, size = self._parallel.tp_size, tokens / halves * self._token_bytes
        kernel = self._plan.kernel("all_reduce", tokens)
        if kernel == "one_shot_all_reduce":
            return PEER_SECONDS + self._cluster.seconds((parts - 1) * size, 0)
        return (2 * PEER_SECONDS if kernel == "two_shot_all_reduce" else NCCL_SECONDS) + 2 * self._gather_seconds(size)

    def exchange_seconds(self, tokens: float, halves: int = 1) -> float:
        """For each half: to the lanes that hold its tokens' experts, and back."""
        assert self._shape.experts
        parts, lanes, cluster = self._parallel.tp_size, self._parallel.dp_size, self._cluster
        padded = tokens <= self._plan.padded_tokens
        sent = 1 if padded else 1 - (1 - 1 / (parts * lanes)) ** self._shape.experts.top_k
        size = sent * tokens / halves * self._token_bytes
        near = max(1, cluster.together(parts * lanes) // parts)
        latency = NCCL_SECONDS + NETWORK_SECONDS * (near < lanes)
        sending = max(cluster.seconds((near - 1) * size, 0), cluster.seconds(0, (lanes - near) * size))
        return 2 * (latency + sending) + (0 if padded else latency + HOST_SECONDS)  # which waits for the counts

    def hop_seconds(self, tokens: float) -> float:
        """Each rank sends the whole state to its like in the next stage."""
        size = tokens * self._token_bytes
        if self._cluster.in_one_node(self._parallel.ranks):
            return NCCL_SECONDS + self._cluster.seconds(size, 0)
        return NCCL_SECONDS + NETWORK_SECONDS + self._cluster.seconds(0, size)

    def _gather_seconds(self, size: float) -> float:
        """Of equal pieces from all parts. Between nodes, a node's ranks share the sending."""
        near = self._cluster.together(self._parallel.tp_size)
        nodes = self._parallel.tp_size // near
        sending = self._cluster.seconds(size * (1 - 1 / near), size / near * (1 - 1 / nodes))
        return NETWORK_SECONDS * math.log2(nodes) + sending

    def _rank_seconds(self, rank: RankWork, load: StepLoad) -> float:
        gpu, achieved, plan = self._cluster.gpu, self._achieved, self._plan
        assert gpu.bandwidth and gpu.flops
        bandwidth, flops = gpu.bandwidth * achieved.bandwidth, gpu.flops
        reading = self._itemsize / bandwidth
        halves = 2 if plan.is_halved(load.tokens) else 1
        work = rank.step(load._replace(decoding=load.decoding / halves, reading=load.reading / halves))
        multiplying = halves * max(work.weights / bandwidth, work.products / (flops * achieved.flops))
        attending = halves * (
            (work.cache * self._cache_itemsize + work.states) / bandwidth + work.attention / (flops * ATTENTION_SHARE)
        )
        layer = achieved.layer_seconds if load.tokens <= 1 else achieved.batch_layer_seconds
        rest = rank.activations(load) * reading + halves * rank.layers * layer

        travel = gather = 0.0
        if self._parallel.tp_size > 1:
            travel += halves * 2 * rank.layers * self.all_reduce_seconds(load.tokens, halves)
            gather = rank.last * (NCCL_SECONDS + self._gather_seconds(4 * load.decoding * self._shape.vocab_size))
        if self._parallel.dp_size > 1 and rank.sparse_layers:
            travel += halves * rank.sparse_layers * self.exchange_seconds(load.tokens, halves)
        # Attention needs both halves, so of a layer's transfers only about half have a product to hide behind.
        hidden = min(travel / 2, multiplying) if halves > 1 else 0
        return multiplying + attending + rest + travel - hidden + gather


def _kind(shape: ModelShape, shard: Shard) -> tuple[object, ...]:
    """Equal for shards with equal work."""
    mixers = shard.heads, shard.kv_heads, shard.key_heads
    mlps = shard.inner, shard.experts, shard.expert_inner, shard.shared_inner
    layers = tuple(len(numbers.intersection(shard.layers)) for numbers in model_schemes(shape).layers.values())
    return shape.windows[shard.layers.start : shard.layers.stop], layers, shard.last, *map(len, mixers + mlps)
