"""What a step asks of one rank's memory and arithmetic, with even routing."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.quantization.schemes import Code
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard, shard_model
from hocket.runtime.planning.footprint import held_weights
from hocket.runtime.planning.hardware import is_eight_bit
from hocket.runtime.planning.memory import request_state_bytes, sparse_layers


class Work(NamedTuple):
    weights: float  # bytes read
    products: float  # 16-bit operations on them, of which an 8-bit one is half
    cache: float  # numbers read by decoding
    attention: float  # operations of prefill, and of decoding over a latent cache
    states: float = 0  # bytes read and written by recurrent layers


class StepLoad(NamedTuple):
    """A step of the lane with the most tokens. Each figure may be an average."""

    decoding: float  # requests that compute one token
    context: float  # the tokens that each of those sees
    reading: float = 0  # tokens of prompts
    position: float = 0  # the tokens that each of those sees
    fill: float = 1  # the average lane's tokens, as a share of this one's

    @property
    def tokens(self) -> float:
        return self.decoding + self.reading


def busiest_dp_rank(shape: ModelShape, parallel: ParallelLayout) -> list[list[Shard]]:
    """By stage, the shards of the first lane, which holds at least as many experts as any other."""
    shards = shard_model(shape, parallel)
    return [shards[parallel.rank(stage, 0, 0) : parallel.rank(stage, 1, 0)] for stage in range(parallel.pp_size)]


class RankWork:
    """`lanes` is how many lanes bring as many tokens as this rank's own."""

    def __init__(self, shape: ModelShape, shard: Shard, lanes: int, itemsize: int, eight_bit: frozenset[Code]) -> None:
        self._shape, self._shard, self._lanes = shape, shard, lanes
        self._chosen = shape.experts.top_k / shape.experts.count if shape.experts else 1.0
        size, cost = collections.defaultdict[str, float](float), collections.defaultdict[str, float](float)
        for held in held_weights(shape, shard):
            size[held.role] += held.bytes(itemsize)
            cost[held.role] += held.numbers / (2 if is_eight_bit(held.scheme, eight_bit) else 1)
        self._dense_bytes, self._dense = (each["dense"] + each["plain"] + each["head"] for each in (size, cost))
        self._expert_bytes, self._experts, self._head = size["experts"], cost["experts"], cost["head"]
        self._windows = collections.Counter(shape.windows[i] for i in shard.layers if i not in shape.recurrent_layers)
        self._state_bytes = 2 * request_state_bytes(shape, shard, itemsize)
        self._cached = len(shard.kv_heads) * sum(shape.cached_sizes)  # This and the next two are for each key.
        self._attending = 2 * len(shard.heads) * (shape.head_dim + shape.value_size)
        self._absorbed = 2 * len(shard.heads) * (self._cached + shape.latent.rank) if shape.latent else 0
        self.layers, self.sparse_layers, self.last = len(shard.layers), sparse_layers(shape, shard), shard.last

    def decode(self, contexts: Sequence[float], copies: float = 1) -> Work:
        """One token for each of `contexts`, each `copies` times."""
        seen = sum(map(self._seen, contexts)) * copies
        weights, products = self._multiply(len(contexts) * copies)
        return Work(weights, products, seen * self._cached, 0, len(contexts) * copies * self._state_bytes)

    def prefill(self, lengths: Sequence[int], copies: float = 1) -> Work:
        windows, tokens = self._windows.items(), sum(lengths) * copies
        pairs = (
            sum(layers * (n * n - max(0, n - (window or n)) ** 2) for window, layers in windows for n in lengths) / 2
        )
        weights, products = self._multiply(tokens)
        return Work(weights, products - 2 * self._head * tokens, 0, pairs * copies * self._attending)

    def step(self, load: StepLoad) -> Work:
        """All lanes are padded to the widest, and padding goes to no expert."""
        seen, attended = self._seen(load.context), self._seen(load.position)
        weights, products = self._multiply(load.tokens, load.fill)
        cache, states = load.decoding * seen * self._cached, load.decoding * self._state_bytes
        attention = load.reading * attended * self._attending + load.decoding * seen * self._absorbed
        return Work(weights, products - 2 * self._head * load.reading, cache, attention, states)

    def activations(self, load: StepLoad) -> float:
        """Numbers that pass between a step's kernels, each written once and read once."""
        shape, shard = self._shape, self._shard
        attention = 4 * shape.hidden_size + (3 * len(shard.heads) + 4 * len(shard.kv_heads)) * shape.head_dim
        dense_layers = self.layers - self.sparse_layers
        mlps = 3 * (dense_layers * len(shard.inner) + self.sparse_layers * len(shard.shared_inner))
        routes = self.sparse_layers * len(shard.experts) * self._chosen * self._lanes * load.fill
        each = self.layers * attention + mlps + routes * (2 * shape.hidden_size + len(shard.expert_inner))
        return 2 * (load.tokens * each + self.last * load.decoding * shape.vocab_size)

    def _seen(self, context: float) -> float:
        """The keys that one token attends to, in all layers together."""
        return sum(layers * min(context, window or context) for window, layers in self._windows.items())

    def _multiply(self, tokens: float, fill: float = 1) -> tuple[float, float]:
        read = 1 - (1 - self._chosen) ** (tokens * self._lanes * fill)
        used = self._dense + self._experts * self._chosen * self._lanes * fill
        return self._dense_bytes + self._expert_bytes * read, 2 * used * tokens
