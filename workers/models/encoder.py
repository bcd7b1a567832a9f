"""A model that only encodes, as BERT does. Every token sees its whole text, and a norm follows each residual add."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.comm.process_group import Group
from hocket.runtime.model.kinds.pooling import PoolingKind
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard, channels_of
from hocket.runtime.model.specs.tensors import SmallTensor, column_parallel, row_parallel
from hocket.workers.kernel_table import Kernels
from hocket.workers.layers.parameters import ParameterLoader
from hocket.workers.loading.weights import Weights
from hocket.workers.models.protocol import Model


class Texts(NamedTuple):
    """A step's texts end to end, and then any padding. All tensors are int32."""

    ids: Tensor
    positions: Tensor
    types: Tensor  # Which text of a pair each token belongs to.
    bounds: Tensor  # [texts + 1]: where each text starts, and where the last ends. The last value may be repeated.


class LayerNorm:
    def __init__(self, load: ParameterLoader, name: str) -> None:
        size = (load.shape.hidden_size,)
        self.weight = load.tensor(SmallTensor(f"{name}.weight", size))
        self.bias = load.tensor(SmallTensor(f"{name}.bias", size))
        self.eps = load.shape.norm_eps

    def __call__(self, x: Tensor, residual: Tensor, kernels: Kernels) -> Tensor:
        """Normalizes `x + residual`."""
        return kernels.layer_norm(x, self.weight, self.bias, self.eps, residual)


class HeadLayer:
    """One of the two small linear layers that turn a reranker's first token into a score."""

    def __init__(self, load: ParameterLoader, name: str, outputs: int) -> None:
        self.weight = load.tensor(SmallTensor(f"{name}.weight", (outputs, load.shape.hidden_size)))
        self.bias = load.tensor(SmallTensor(f"{name}.bias", (outputs,)))

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.float(), self.bias.float())


class EncoderLayer:
    def __init__(self, load: ParameterLoader, shard: Shard) -> None:
        shape = load.shape
        self.head_dim = shape.head_dim
        self.scale = self.head_dim**-0.5
        self.activation = shape.gate
        hidden = shape.hidden_size
        channels = shape.heads * self.head_dim
        own_channels = channels_of(shard.heads, self.head_dim)
        qkv = [
            column_parallel(f"attention.self.{name}", channels, hidden, own_channels, bias=True)
            for name in ("query", "key", "value")
        ]
        out = row_parallel("attention.output.dense", hidden, channels, own_channels, bias=True)
        up = column_parallel("intermediate.dense", shape.intermediate_size, hidden, shard.inner, bias=True)
        down = row_parallel("output.dense", hidden, shape.intermediate_size, shard.inner, bias=True)

        self.qkv_proj = load.unquantized(*qkv)
        self.out_proj = load.row_parallel(out)
        up_proj = load.unquantized(up)
        assert isinstance(up_proj.weight, Tensor)
        self.up_weight = up_proj.weight
        self.up_bias = up_proj.bias
        self.down_proj = load.row_parallel(down)
        self.attention_norm = LayerNorm(load, "attention.output.LayerNorm")
        self.mlp_norm = LayerNorm(load, "output.LayerNorm")

    def __call__(self, x: Tensor, bounds: Tensor, kernels: Kernels, tp_group: Group) -> Tensor:
        q, k, v = kernels.dense(x, self.qkv_proj).view(len(x), 3, -1, self.head_dim).unbind(1)
        attended = kernels.varlen_attention(q, k, v, bounds, self.scale).flatten(1)
        attention_result = tp_group.all_reduce(kernels.dense(attended, self.out_proj))
        x = self.attention_norm(attention_result, x, kernels)

        intermediate = kernels.activated_linear(x, self.up_weight, self.up_bias, self.activation)
        mlp_result = tp_group.all_reduce(kernels.dense(intermediate, self.down_proj))
        return self.mlp_norm(mlp_result, x, kernels)


class Encoder(Model):
    """The layers of one pipeline stage. Every tp rank holds all of the embeddings and of the head."""

    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, positions: int) -> None:
        assert isinstance(shape.kind, PoolingKind)
        self.shape = shape
        self.shard = shard
        self.device = weights.device
        self.dtype = weights.dtype
        self.pooler = shape.kind
        load = ParameterLoader(weights, shape)

        def embedding_table(name: str, rows: int) -> Tensor:
            return load.tensor(SmallTensor(f"embeddings.{name}.weight", (rows, shape.hidden_size)))

        if shard.first:
            stored_positions = self.pooler.first_position + shape.max_positions
            self.word_embeddings = embedding_table("word_embeddings", shape.vocab_size)
            self.position_embeddings = embedding_table("position_embeddings", stored_positions)
            self.type_embeddings = embedding_table("token_type_embeddings", self.pooler.token_types)
            self.embedding_norm = LayerNorm(load, "embeddings.LayerNorm")
        self.layers = [EncoderLayer(load.within(f"encoder.layer.{layer}."), shard) for layer in shard.layers]
        if shard.last and self.pooler.head:
            dense_name, score_name = self.pooler.head
            self.head_dense = HeadLayer(load, dense_name, outputs=shape.hidden_size)
            self.head_score = HeadLayer(load, score_name, outputs=1)

    def forward(self, texts: Texts, incoming: Tensor, kernels: Kernels, tp_group: Group) -> Tensor:
        """The hidden states after this stage: [tokens, hidden]. `incoming` has those from the stage before."""
        x = incoming
        if self.shard.first:
            words = F.embedding(texts.ids, self.word_embeddings)
            positions = F.embedding(texts.positions, self.position_embeddings)
            types = F.embedding(texts.types, self.type_embeddings)
            x = self.embedding_norm(words.add_(types), positions, kernels)
        for layer in self.layers:
            x = layer(x, texts.bounds, kernels, tp_group)
        return x

    def pool(self, states: Tensor, bounds: Tensor) -> Tensor:
        """A row in float32 for each text, with its vector or with its one score."""
        if self.pooler.head:
            first_tokens = states[bounds[:-1]].float()
            scores = self.head_score(self.head_dense(first_tokens).tanh())
            return scores.sigmoid() if self.pooler.sigmoid else scores
        states = states.float()
        vectors = torch.cat([_POOLING_MODES[mode](states, bounds) for mode in self.pooler.modes], 1)
        if self.pooler.normalize:
            vectors = F.normalize(vectors)
        return vectors[:, : self.pooler.embedding_size(self.shape.hidden_size)].contiguous()

    def expert_loads(self) -> dict[int, Tensor]:
        return {}


def _reduce_texts(x: Tensor, bounds: Tensor, reduction: str = "sum") -> Tensor:
    return torch.segment_reduce(x, reduction, offsets=bounds, unsafe=True)  # A check would wait for the GPU.


def _mean_weighted_by_position(x: Tensor, bounds: Tensor) -> Tensor:
    text_starts = bounds[:-1].repeat_interleave(bounds.diff(), output_size=len(x))
    weights = (torch.arange(1, len(x) + 1, device=x.device) - text_starts).float()[:, None]
    return _reduce_texts(x * weights, bounds) / _reduce_texts(weights, bounds)


_POOLING_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, bounds: x[bounds[:-1]],
    "lasttoken": lambda x, bounds: x[bounds[1:] - 1],
    "max": lambda x, bounds: _reduce_texts(x, bounds, "max"),
    "mean": lambda x, bounds: _reduce_texts(x, bounds, "mean"),
    "mean_sqrt_len_tokens": lambda x, bounds: _reduce_texts(x, bounds) / bounds.diff()[:, None].sqrt(),
    "weightedmean": _mean_weighted_by_position,
}
