"""The speed that a GPU's bandwidth and arithmetic allow, with even routing and with communication taken as free."""

from collections.abc import Sequence

from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.memory import ITEMSIZES, weight_count


class Limits:
    """For the slowest of the ranks. A rate that is not known counts as unlimited."""

    def __init__(self, shape: ModelShape, shards: Sequence[Shard], hardware: Hardware, dtype: str) -> None:
        self._shape, self._shards, self._itemsize = shape, shards, ITEMSIZES[dtype]
        self._bandwidth, self._flops = hardware.bandwidth or float("inf"), hardware.flops or float("inf")
        self._chosen = shape.experts.top_k / shape.experts.count if shape.experts else 1.0

    def decode_seconds(self, contexts: Sequence[int]) -> float:
        """One step for requests of these lengths."""
        shape, read = self._shape, 1 - (1 - self._chosen) ** len(contexts)
        seen = sum(contexts) * shape.windows.count(None)
        seen += sum(min(context, window) for window in shape.windows if window for context in contexts)
        return max(
            max(
                weight_count(shape, shard, read) * self._itemsize / self._bandwidth,
                2 * weight_count(shape, shard, self._chosen) * len(contexts) / self._flops,
            )
            + 2 * seen * len(shard.kv_heads) * shape.head_size * self._itemsize / self._bandwidth
            for shard in self._shards
        )

    def prefill_seconds(self, lengths: Sequence[int]) -> float:
        shape = self._shape
        pairs = sum(n * n - max(0, n - (window or n)) ** 2 for window in shape.windows for n in lengths) / 2
        return (
            max(
                2 * (weight_count(shape, shard, self._chosen) - shard.vocabulary_slots * shape.hidden) * sum(lengths)
                + 4 * pairs * len(shard.heads) * shape.head_size
                for shard in self._shards
            )
            / self._flops
        )

    def answer_seconds(self, requests: Sequence[tuple[int, int]]) -> float:
        """All the decode steps of requests of (prompt, answer) tokens that start together."""
        steps = range(1, max(answer for _, answer in requests))
        return sum(self.decode_seconds([prompt + i for prompt, answer in requests if i < answer]) for i in steps)
