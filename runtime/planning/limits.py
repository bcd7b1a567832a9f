"""The speed that the GPUs' bandwidth and arithmetic allow, with even routing and with communication taken as free."""

import functools
from collections.abc import Sequence

from hocket.runtime.model.cache_layout import CacheLayout
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.planning.hardware import Hardware, eight_bit_codes
from hocket.runtime.planning.memory import ITEMSIZES
from hocket.runtime.planning.work import RankWork, Work, busiest_dp_rank


class Limits:
    """Each stage is as slow as its slowest rank. A rate that is not known counts as unlimited."""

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
        self._shape, self._parallel, self._replicas, self._itemsize = shape, parallel, replicas, ITEMSIZES[dtype]
        self._bandwidth, self._flops = hardware.bandwidth or float("inf"), hardware.flops or float("inf")
        self._stages, self._eight_bit = busiest_dp_rank(shape, parallel), eight_bit_codes(hardware, activations)
        self._cache_itemsize = cache.number_bytes(shape.cached_sizes, self._itemsize) if cache else self._itemsize
        self._ranks = functools.cache(self._ranks_for)

    def decode_seconds(self, contexts: Sequence[int]) -> float:
        """A token for each request of these lengths. In a pipeline they take turns."""
        replicas, lanes = self._busy(len(contexts))
        turns = min(self._parallel.pp_size, len(contexts) // (replicas * lanes))
        stages = [
            max(self._seconds(rank.decode(contexts, 1 / (replicas * lanes * turns))) for rank in stage)
            for stage in self._ranks(lanes)
        ]
        return max(sum(stages), turns * max(stages))

    def prefill_seconds(self, lengths: Sequence[int]) -> float:
        replicas, lanes = self._busy(len(lengths))
        each = (rank.prefill(lengths, 1 / (replicas * lanes)) for stage in self._ranks(lanes) for rank in stage)
        return max(work.products + work.attention for work in each) / self._flops

    def answer_seconds(self, requests: Sequence[tuple[int, int]]) -> float:
        """All the decode steps of requests of (prompt, answer) tokens that start together."""
        steps = range(1, max(answer for _, answer in requests))
        return sum(self.decode_seconds([prompt + i for prompt, answer in requests if i < answer]) for i in steps)

    def _busy(self, requests: int) -> tuple[int, int]:
        """The replicas that so many requests spread over, and the lanes in each."""
        replicas = min(self._replicas, requests)
        return replicas, min(self._parallel.dp_size, requests // replicas)

    def _ranks_for(self, busy_lanes: int) -> list[list[RankWork]]:
        return [
            [RankWork(self._shape, shard, busy_lanes, self._itemsize, self._eight_bit) for shard in stage]
            for stage in self._stages
        ]

    def _seconds(self, work: Work) -> float:
        multiplying = max(work.weights / self._bandwidth, work.products / self._flops)
        return multiplying + (work.cache * self._cache_itemsize + work.states) / self._bandwidth
