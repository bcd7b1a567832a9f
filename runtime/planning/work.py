"""How much one rank must read and compute in a step, assuming that tokens are routed evenly to the experts."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.quantization.schemes import Code
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.planning.hardware import is_eight_bit
from hocket.runtime.planning.memory import moe_layer_count, request_state_bytes


class Work(NamedTuple):
    weight_bytes: float
    gemm_flops: float  # An 8-bit operation counts as half of one.
    cache_numbers: float = 0  # What decoding reads from the KV cache.
    attention_flops: float = 0
    state_bytes: float = 0  # What recurrent layers read and write.


class StepLoad(NamedTuple):
    """A step of the dp rank with the most tokens. Each figure may be an average."""

    decode_tokens: float
    decode_context: float  # The tokens that each decoded token attends to.
    prefill_tokens: float = 0
    prefill_context: float = 0  # The tokens that each prompt token attends to.
    fill: float = 1  # The average dp rank's tokens, as a fraction of this one's.
    queries: int = 1  # The decode tokens of each request, which share one read of its cache and its state.

    @property
    def tokens(self) -> float:
        return self.decode_tokens + self.prefill_tokens


def busiest_dp_rank(shape: ModelShape, parallel: ParallelLayout) -> list[list[Shard]]:
    """For each pipeline stage, the shards of dp rank 0, which holds at least as many experts as any other."""
    shards = shard_model(shape, parallel)
    return [
        [shards[parallel.rank(pp_rank, 0, tp_rank)] for tp_rank in range(parallel.tp_size)]
        for pp_rank in range(parallel.pp_size)
    ]


class RankWork:
    """The work of one rank, when `busy_dp_ranks` dp ranks each bring as many tokens as its own."""

    def __init__(
        self, shape: ModelShape, shard: Shard, busy_dp_ranks: int, itemsize: int, eight_bit: frozenset[Code]
    ) -> None:
        self.layers = len(shard.layers)
        self.moe_layers = moe_layer_count(shape, shard)
        self.last = shard.last
        self._shape = shape
        self._shard = shard
        self._busy_dp_ranks = busy_dp_ranks
        experts = shape.experts
        self._expert_chance = experts.top_k / experts.count if experts else 1.0  # That a token goes to a given expert.

        sizes = collections.defaultdict[str, float](float)
        numbers = collections.defaultdict[str, float](float)
        for held in shape.kind.held_weights(shape, shard):
            sizes[held.role] += held.bytes(itemsize)
            numbers[held.role] += held.numbers / (2 if is_eight_bit(held.scheme, eight_bit) else 1)
        self._dense_bytes = sizes["dense"] + sizes["plain"] + sizes["head"]
        self._dense_numbers = numbers["dense"] + numbers["plain"] + numbers["head"]
        self._expert_bytes = sizes["experts"]
        self._expert_numbers = numbers["experts"]
        self._head_numbers = numbers["head"]
        self._state_bytes = 2 * request_state_bytes(shape, shard, itemsize)  # A state is read, and then written.

        paged_layers = shape.paged_layers(shard.layers).values()
        self._layers_by_window = collections.Counter(pages.window for pages in paged_layers)
        pages = shape.pages
        self._numbers_per_key = len(shard.kv_heads) * sum(pages.cached_sizes)
        self._prefill_flops_per_key = len(shard.heads) * pages.prefill_flops
        self._decode_flops_per_key = len(shard.heads) * pages.decode_flops
        self._attention_channels = (3 * len(shard.heads) + 4 * len(shard.kv_heads)) * pages.head_dim

    def decode(self, contexts: Sequence[float], copies: float = 1) -> Work:
        """One token for each of these context lengths, each `copies` times."""
        tokens = len(contexts) * copies
        keys = sum(map(self._keys_attended, contexts)) * copies
        return Work(
            weight_bytes=self._weight_bytes(tokens),
            gemm_flops=self._gemm_flops(tokens, prefill_tokens=0),
            cache_numbers=keys * self._numbers_per_key,
            state_bytes=tokens * self._state_bytes,
        )

    def prefill(self, lengths: Sequence[int], copies: float = 1) -> Work:
        """Whole prompts of these lengths, each `copies` times."""
        tokens = sum(lengths) * copies
        query_key_pairs = 0.0
        for window, layers in self._layers_by_window.items():
            for length in lengths:
                beyond_window = max(0, length - (window or length))
                query_key_pairs += layers * (length**2 - beyond_window**2) / 2
        return Work(
            weight_bytes=self._weight_bytes(tokens),
            gemm_flops=self._gemm_flops(tokens, prefill_tokens=tokens),
            attention_flops=query_key_pairs * copies * self._prefill_flops_per_key,
        )

    def step(self, load: StepLoad) -> Work:
        """All dp ranks are padded to the longest one's tokens, and padding goes to no expert."""
        decode_keys = load.decode_tokens * self._keys_attended(load.decode_context)
        prefill_keys = load.prefill_tokens * self._keys_attended(load.prefill_context)
        attention_flops = prefill_keys * self._prefill_flops_per_key + decode_keys * self._decode_flops_per_key
        state_bytes = load.decode_tokens / load.queries * self._state_bytes
        if load.queries > 1:
            # Reading the cache hides the arithmetic of one query, but not that of several.
            draft_keys = decode_keys * (1 - 1 / load.queries)
            attention_flops += 0 if self._decode_flops_per_key else draft_keys * self._prefill_flops_per_key
            state_bytes *= 3 / 2  # A state is read to verify drafts, and then read and written to commit them.
        return Work(
            weight_bytes=self._weight_bytes(load.tokens, load.fill),
            gemm_flops=self._gemm_flops(load.tokens, load.prefill_tokens, load.fill),
            cache_numbers=decode_keys / load.queries * self._numbers_per_key,
            attention_flops=attention_flops,
            state_bytes=state_bytes,
        )

    def activations(self, load: StepLoad) -> float:
        """The numbers that pass between a step's kernels. Each is written once and read once."""
        shard = self._shard
        hidden_size = self._shape.hidden_size
        attention = self.layers * (4 * hidden_size + self._attention_channels)
        dense_layers = self.layers - self.moe_layers
        mlps = 3 * (dense_layers * len(shard.inner) + self.moe_layers * len(shard.shared_inner))
        routes = self.moe_layers * len(shard.experts) * self._expert_chance * self._busy_dp_ranks * load.fill
        per_token = attention + mlps + routes * (2 * hidden_size + len(shard.expert_inner))
        logits = load.decode_tokens * self._shape.vocab_size if self.last else 0
        return 2 * (load.tokens * per_token + logits)

    def _keys_attended(self, context: float) -> float:
        """The keys that one token attends to, in all layers together."""
        return sum(layers * min(context, window or context) for window, layers in self._layers_by_window.items())

    def _weight_bytes(self, tokens: float, fill: float = 1) -> float:
        """An expert is read if any token goes to it."""
        experts_read: float = 1 - (1 - self._expert_chance) ** (tokens * self._busy_dp_ranks * fill)
        return self._dense_bytes + self._expert_bytes * experts_read

    def _gemm_flops(self, tokens: float, prefill_tokens: float, fill: float = 1) -> float:
        """Those of the tokens that belong to prompts do not pass the head."""
        per_token = self._dense_numbers + self._expert_numbers * self._expert_chance * self._busy_dp_ranks * fill
        return 2 * per_token * tokens - 2 * self._head_numbers * prefill_tokens
