"""How long a step takes. Computing is fitted to measurements on one GPU. Communication has not been measured."""

import collections
import math
from typing import NamedTuple

from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.quantization.layer_schemes import model_schemes
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.memory import ITEMSIZES
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.planning.work import RankWork, StepLoad, busiest_dp_rank


class Achieved(NamedTuple):
    """What the engine gets out of a GPU. tests/runtime/planning/test_costs.py fits it to the H100's results."""

    bandwidth: float  # As a fraction of the GPU's.
    flops: float  # As a fraction of the GPU's.
    layer_seconds: float  # The fixed cost of a layer in a step of one token.
    batch_layer_seconds: float  # The same in a longer step, whose kernels fuse less.


FITTED = Achieved(bandwidth=0.95, flops=0.88, layer_seconds=12.4e-6, batch_layer_seconds=22.8e-6)
ATTENTION_EFFICIENCY = 0.68  # The fraction of the GPU's FLOPs that `hocket bench kernels` measured for a long prompt.

# The rest is assumed: the fraction of a link's rate that a collective gets, and the latency of each way to send.
LINK_EFFICIENCY = 0.8
PEER_SECONDS = 4e-6
NCCL_SECONDS = 15e-6
NETWORK_SECONDS = 10e-6
HOST_SECONDS = 50e-6


class Cluster(NamedTuple):
    gpu: Hardware
    gpus: int = 1
    gpus_per_node: int = 8
    network_gbps: float = 400  # For each GPU.

    def together(self, ranks: int) -> int:
        """The fewest ranks of a group that share a node, when groups of that size fill the nodes in order."""
        return ranks if self.gpus <= self.gpus_per_node else math.gcd(ranks, self.gpus_per_node)

    def in_one_node(self, ranks: int) -> bool:
        return self.together(ranks) == ranks

    def seconds(self, inside: float = 0, outside: float = 0) -> float:
        """The time for one GPU to send `inside` bytes within its node, and then `outside` bytes to other nodes."""
        link_seconds = inside / (self.gpu.link_bandwidth or math.inf)
        network_seconds = outside * 8e-9 / self.network_gbps
        return (link_seconds + network_seconds) / LINK_EFFICIENCY


class _Stage(NamedTuple):
    ranks: list[RankWork]  # One for each different amount of work among its tp ranks.
    copies: int  # The number of pipeline stages that are like it.


class Costs:
    """The time of one replica's steps."""

    def __init__(
        self,
        shape: ModelShape,
        parallel: ParallelLayout,
        plan: EnginePlan,
        cluster: Cluster,
        achieved: Achieved = FITTED,
    ) -> None:
        self._shape = shape
        self._experts = shape.experts
        self._parallel = parallel
        self._plan = plan
        self._cluster = cluster
        self._achieved = achieved
        self._itemsize = ITEMSIZES[plan.dtype]
        self._token_bytes = shape.hidden_size * self._itemsize
        self._cache_itemsize = plan.cache.number_bytes(shape.cached_sizes, self._itemsize)
        self._stages = self._distinct_stages()

    def step_seconds(self, load: StepLoad, in_flight: int = 1) -> float:
        """The time from one step's end to the next's, when `in_flight` steps follow each other through the stages."""
        stage_seconds = [max(self._rank_seconds(rank, load) for rank in stage.ranks) for stage in self._stages]
        hops = self._parallel.pp_size - 1
        hop_seconds = self.hop_seconds(load.tokens) if hops else 0
        computing = sum(seconds * stage.copies for seconds, stage in zip(stage_seconds, self._stages, strict=True))
        latency = computing + hops * hop_seconds
        return max(latency / in_flight, *stage_seconds, hop_seconds)

    def all_reduce_seconds(self, tokens: float, micro_batches: int = 1) -> float:
        """The time of one all-reduce, for each micro-batch of a step of that many tokens."""
        size = tokens / micro_batches * self._token_bytes
        kernel = self._plan.kernel("all_reduce", tokens)
        if kernel == "one_shot_all_reduce":
            return PEER_SECONDS + self._cluster.seconds(inside=(self._parallel.tp_size - 1) * size)
        latency = 2 * PEER_SECONDS if kernel == "two_shot_all_reduce" else NCCL_SECONDS
        return latency + 2 * self._all_gather_seconds(size)

    def exchange_seconds(self, tokens: float, micro_batches: int = 1) -> float:
        """The time for each micro-batch to reach the dp ranks that hold its tokens' experts, and to come back."""
        assert self._experts
        dp_size = self._parallel.dp_size
        stage_ranks = self._parallel.ranks_per_stage
        padded = tokens <= self._plan.padded_tokens
        fraction_sent = 1 if padded else 1 - (1 - 1 / stage_ranks) ** self._experts.top_k
        size = fraction_sent * tokens / micro_batches * self._token_bytes

        in_node = max(1, self._cluster.together(stage_ranks) // self._parallel.tp_size)
        latency = NCCL_SECONDS + NETWORK_SECONDS if in_node < dp_size else NCCL_SECONDS
        sending = max(
            self._cluster.seconds(inside=(in_node - 1) * size),
            self._cluster.seconds(outside=(dp_size - in_node) * size),
        )
        waiting_for_counts = 0 if padded else latency + HOST_SECONDS
        return 2 * (latency + sending) + waiting_for_counts

    def hop_seconds(self, tokens: float) -> float:
        """The time for each rank to send the whole hidden state to its counterpart in the next stage."""
        size = tokens * self._token_bytes
        if self._cluster.in_one_node(self._parallel.ranks):
            return NCCL_SECONDS + self._cluster.seconds(inside=size)
        return NCCL_SECONDS + NETWORK_SECONDS + self._cluster.seconds(outside=size)

    def _distinct_stages(self) -> list[_Stage]:
        """Ranks and stages with equal work are timed only once."""
        shards = {}
        stage_counts = collections.Counter[frozenset[object]]()
        for stage in busiest_dp_rank(self._shape, self._parallel):
            stage_shards = {_work_key(self._shape, shard): shard for shard in stage}
            stage_counts[frozenset(stage_shards)] += 1
            shards.update(stage_shards)
        works = {
            key: RankWork(self._shape, shard, self._parallel.dp_size, self._itemsize, self._plan.eight_bit)
            for key, shard in shards.items()
        }
        return [_Stage(ranks=[works[key] for key in keys], copies=count) for keys, count in stage_counts.items()]

    def _all_gather_seconds(self, size: float) -> float:
        """The time to gather `size` bytes in equal pieces from all tp ranks. A node's ranks share its network."""
        in_node = self._cluster.together(self._parallel.tp_size)
        nodes = self._parallel.tp_size // in_node
        sending = self._cluster.seconds(inside=size * (1 - 1 / in_node), outside=size / in_node * (1 - 1 / nodes))
        return NETWORK_SECONDS * math.log2(nodes) + sending

    def _rank_seconds(self, rank: RankWork, load: StepLoad) -> float:
        gpu = self._cluster.gpu
        achieved = self._achieved
        assert gpu.bandwidth and gpu.flops
        bandwidth = gpu.bandwidth * achieved.bandwidth
        micro_batches = 2 if self._plan.uses_micro_batches(load.tokens) else 1
        micro_batch = load._replace(
            decode_tokens=load.decode_tokens / micro_batches, prefill_tokens=load.prefill_tokens / micro_batches
        )
        work = rank.step(micro_batch)

        gemms = micro_batches * max(work.weight_bytes / bandwidth, work.gemm_flops / (gpu.flops * achieved.flops))
        cache_seconds = (work.cache_numbers * self._cache_itemsize + work.state_bytes) / bandwidth
        attention = micro_batches * (cache_seconds + work.attention_flops / (gpu.flops * ATTENTION_EFFICIENCY))
        layer_seconds = achieved.layer_seconds if load.tokens <= 1 else achieved.batch_layer_seconds
        activations = rank.activations(load) * (self._itemsize / bandwidth)
        overhead = activations + micro_batches * rank.layers * layer_seconds

        transfers = 0.0
        logits_gather = 0.0
        if self._parallel.tp_size > 1:
            transfers += micro_batches * 2 * rank.layers * self.all_reduce_seconds(load.tokens, micro_batches)
            if rank.last:
                logits_gather = NCCL_SECONDS + self._all_gather_seconds(4 * load.decode_tokens * self._shape.vocab_size)
        if self._parallel.dp_size > 1 and rank.moe_layers:
            transfers += micro_batches * rank.moe_layers * self.exchange_seconds(load.tokens, micro_batches)
        # Attention needs both micro-batches, so only about half of a layer's transfers have a GEMM to hide behind.
        overlapped = min(transfers / 2, gemms) if micro_batches > 1 else 0
        return gemms + attention + overhead + transfers - overlapped + logits_gather


def _work_key(shape: ModelShape, shard: Shard) -> object:
    """A value that is equal for shards with equal work."""
    layer_counts = tuple(len(layers.intersection(shard.layers)) for layers in model_schemes(shape).layers.values())
    heads = (shard.heads, shard.kv_heads, shard.key_heads)
    mlps = (shard.inner, shard.experts, shard.expert_inner, shard.shared_inner)
    return layer_counts, shard.last, *map(len, heads + mlps)
