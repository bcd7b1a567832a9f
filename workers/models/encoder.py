"""A model that only encodes, as BERT does: every token sees its whole text, and a norm follows each block's sum."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.comm.process_group import Group
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.workers.layers.parameters import column_parallel, row_parallel, scaled
from hocket.workers.loading.weights import TensorSlice, Weights
from hocket.workers.step import Kernels


class Texts(NamedTuple):
    """End to end, and then any padding. All int32."""

    ids: Tensor
    positions: Tensor
    types: Tensor
    bounds: Tensor  # [texts + 1], which may end in repeats


def _whole(weights: Weights, name: str, *shape: int) -> Tensor:
    return weights.tensor(shape, TensorSlice(name, shape))


def _with_bias(weights: Weights, name: str, *shape: int) -> tuple[Tensor, Tensor]:
    return _whole(weights, f"{name}.weight", *shape), _whole(weights, f"{name}.bias", shape[0])


class Layer:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, prefix: str) -> None:
        self.shape, width, heads = shape, shape.heads * shape.head_dim, scaled(shard.heads, shape.head_dim)
        qkv = ((f"{prefix}attention.self.{name}", width, heads) for name in ("query", "key", "value"))
        self.qkv = column_parallel(weights, shape, True, *qkv)
        self.out = row_parallel(weights, shape, True, prefix + "attention.output.dense", width, heads)
        self.up = column_parallel(
            weights, shape, True, (prefix + "intermediate.dense", shape.intermediate_size, shard.inner)
        )
        self.down = row_parallel(weights, shape, True, prefix + "output.dense", shape.intermediate_size, shard.inner)
        self.norms = [
            (*_with_bias(weights, f"{prefix}{block}output.LayerNorm", shape.hidden_size), shape.norm_eps)
            for block in ("attention.", "")
        ]

    def __call__(self, x: Tensor, bounds: Tensor, kernels: Kernels, parts: Group) -> Tensor:
        q, k, v = kernels.dense(x, self.qkv).view(len(x), 3, -1, self.shape.head_dim).unbind(1)
        attended = kernels.varlen_attention(q, k, v, bounds, self.shape.attention_scale).flatten(1)
        x = kernels.layer_norm(parts.all_reduce(kernels.dense(attended, self.out)), *self.norms[0], x)
        middle = kernels.activated_linear(x, *self.up[:2], self.shape.gate)
        return kernels.layer_norm(parts.all_reduce(kernels.dense(middle, self.down)), *self.norms[1], x)


class Encoder:
    """The layers of one pipeline stage. Every part holds all of the embeddings and of the head."""

    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, positions: int) -> None:
        assert shape.pooler
        self.shape, self.shard, self.device, self.dtype = shape, shard, weights.device, weights.dtype
        self.pooler, hidden = shape.pooler, shape.hidden_size
        if shard.first:
            places = self.pooler.first_position + shape.max_positions
            sizes = dict(word=shape.vocab_size, position=places, token_type=self.pooler.token_types)
            self.tables = [_whole(weights, f"embeddings.{k}_embeddings.weight", n, hidden) for k, n in sizes.items()]
            self.norm = *_with_bias(weights, "embeddings.LayerNorm", hidden), shape.norm_eps
        self.layers = [Layer(weights, shape, shard, f"encoder.layer.{i}.") for i in shard.layers]
        if shard.last and (names := self.pooler.head):
            self.head = _with_bias(weights, names[0], hidden, hidden), _with_bias(weights, names[1], 1, hidden)

    def forward(self, texts: Texts, incoming: Tensor, kernels: Kernels, parts: Group) -> Tensor:
        """[tokens, hidden], from the stage before if there is one."""
        x = incoming
        if self.shard.first:
            words, places, types = map(F.embedding, texts[:3], self.tables)
            x = kernels.layer_norm(words.add_(types), *self.norm, places)
        for layer in self.layers:
            x = layer(x, texts.bounds, kernels, parts)
        return x

    def pool(self, states: Tensor, bounds: Tensor) -> Tensor:
        """A row in float32 for each text: its vector, or its one score."""
        if not self.pooler.head:
            states = states.float()
            vectors = torch.cat([_POOLS[mode](states, bounds) for mode in self.pooler.modes], 1)
            if self.pooler.normalize:
                vectors = F.normalize(vectors)
            return vectors[:, : self.shape.embedding_size].contiguous()
        dense, out = ([x.float() for x in layer] for layer in self.head)
        scores = F.linear(F.linear(states[bounds[:-1]].float(), *dense).tanh(), *out)
        return scores.sigmoid() if self.pooler.sigmoid else scores

    def expert_loads(self) -> dict[int, Tensor]:
        return {}


def _reduced(x: Tensor, bounds: Tensor, how: str = "sum") -> Tensor:
    return torch.segment_reduce(x, how, offsets=bounds, unsafe=True)  # A check would wait for the device.


def _weighted_by_position(x: Tensor, bounds: Tensor) -> Tensor:
    starts = bounds[:-1].repeat_interleave(bounds.diff(), output_size=len(x))
    weights = (torch.arange(1, len(x) + 1, device=x.device) - starts).float()[:, None]
    return _reduced(x * weights, bounds) / _reduced(weights, bounds)


_POOLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, bounds: x[bounds[:-1]],
    "lasttoken": lambda x, bounds: x[bounds[1:] - 1],
    "max": lambda x, bounds: _reduced(x, bounds, "max"),
    "mean": lambda x, bounds: _reduced(x, bounds, "mean"),
    "mean_sqrt_len_tokens": lambda x, bounds: _reduced(x, bounds) / bounds.diff()[:, None].sqrt(),
    "weightedmean": _weighted_by_position,
}
