"""The speed that the GPUs' bandwidth and arithmetic allow, with even routing and with communication taken as free."""

import functools
import math
from collections.abc import Sequence

from hocket.runtime.model.cache_layout import CacheLayout
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.planning.hardware import Hardware, eight_bit_codes
from hocket.runtime.planning.memory import ITEMSIZES
from hocket.runtime.planning.work import RankWork, Work, busiest_dp_rank


class Limits:
    """The roofline of a deployment. Each stage is as slow as its slowest rank. An unknown rate counts as unlimited."""

    def __init__(
        self,
        shape: ModelShape,
        parallel: ParallelLayout,
        hardware: Hardware,
        dtype: str,
        activations: str = "auto",
        cache: CacheLayout | None = None,
        replicas: int = 1,
    ) -> None:
        self._shape = shape
        self._parallel = parallel
        self._replicas = replicas
        self._itemsize = ITEMSIZES[dtype]
        self._cache_itemsize = cache.number_bytes(shape.cached_sizes, self._itemsize) if cache else self._itemsize
        self._bandwidth = hardware.bandwidth or math.inf
        self._flops = hardware.flops or math.inf
        self._eight_bit = eight_bit_codes(hardware, activations)
        self._stage_shards = busiest_dp_rank(shape, parallel)
        self._stages = functools.cache(self._stages_for)

    def decode_seconds(self, contexts: Sequence[int]) -> float:
        """The time for one token of each request of these lengths. In a pipeline they split into steps in flight."""
        replicas, dp_ranks = self._busy(len(contexts))
        in_flight = min(self._parallel.pp_size, len(contexts) // (replicas * dp_ranks))
        fraction = 1 / (replicas * dp_ranks * in_flight)  # Of all requests, in one step of one dp rank.
        stage_seconds = [
            max(self._seconds(rank.decode(contexts, fraction)) for rank in stage) for stage in self._stages(dp_ranks)
        ]
        return max(sum(stage_seconds), in_flight * max(stage_seconds))

    def prefill_seconds(self, lengths: Sequence[int]) -> float:
        replicas, dp_ranks = self._busy(len(lengths))
        fraction = 1 / (replicas * dp_ranks)
        works = [rank.prefill(lengths, fraction) for stage in self._stages(dp_ranks) for rank in stage]
        return max(work.gemm_flops + work.attention_flops for work in works) / self._flops

    def answer_seconds(self, requests: Sequence[tuple[int, int]]) -> float:
        """The time for all decode steps of requests that start together. Each is (prompt tokens, answer tokens)."""
        steps = range(1, max(answer for _, answer in requests))
        return sum(
            self.decode_seconds([prompt + step for prompt, answer in requests if step < answer]) for step in steps
        )

    def _busy(self, requests: int) -> tuple[int, int]:
        """How many replicas so many requests spread over, and how many dp ranks in each."""
        replicas = min(self._replicas, requests)
        return replicas, min(self._parallel.dp_size, requests // replicas)

    def _stages_for(self, busy_dp_ranks: int) -> list[list[RankWork]]:
        return [
            [RankWork(self._shape, shard, busy_dp_ranks, self._itemsize, self._eight_bit) for shard in shards]
            for shards in self._stage_shards
        ]

    def _seconds(self, work: Work) -> float:
        gemms = max(work.weight_bytes / self._bandwidth, work.gemm_flops / self._flops)
        return gemms + (work.cache_numbers * self._cache_itemsize + work.state_bytes) / self._bandwidth
