"""A decoder that also attends to an encoder's reading of the prompt, as T5's does. Both know only distances.

In each layer's pages, the prompt's places hold the keys and values of cross-attention, and those after them the
answer's own. So one table, and the usual growing and freeing, serve both.
"""

import math

import torch
from torch import Tensor

from hocket.kernels.gemm.linear import Linear
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.runtime.model.shape import EncoderShape, ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.workers.layers.parameters import column_parallel, load_norm, load_table, row_parallel, scaled
from hocket.workers.layers.residual import Residual
from hocket.workers.loading.weights import TensorSlice, Weights
from hocket.workers.models.decoder import Decoder
from hocket.workers.step import ForwardContext, Kernels


class Projections:
    """Of one attention. Each of `fused` names those that read the same input, such as "kv"."""

    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, block: str, name: str, *fused: str) -> None:
        width, mine = shape.heads * shape.head_dim, scaled(shard.heads, shape.head_dim)
        self.norm, self._heads = load_norm(weights, shape, f"{block}.layer_norm"), (len(shard.heads), shape.head_dim)
        self.inputs = [
            column_parallel(weights, shape, False, *((f"{block}.{name}.{letter}", width, mine) for letter in letters))
            for letters in fused
        ]
        self.out = row_parallel(weights, shape, False, f"{block}.{name}.o", width, mine)

    def heads(self, product: Tensor) -> tuple[Tensor, ...]:
        return product.view(len(product), -1, *self._heads).unbind(1)

    def read(self, x: Residual) -> tuple[Tensor, ...]:
        return self.heads(x.project(self.norm, self.inputs[0]))


class Mlp:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, block: str) -> None:
        assert shape.encoder
        self.norm, self._activation = load_norm(weights, shape, f"{block}.layer_norm"), shape.gate
        gate, names = (shape.gate, ("wi_0", "wi_1")) if shape.encoder.gated else (None, ("wi",))
        rows = ((f"{block}.DenseReluDense.{name}", shape.intermediate_size, shard.inner) for name in names)
        self.up = column_parallel(weights, shape, False, *rows, gate=gate)
        self.down = row_parallel(
            weights, shape, False, f"{block}.DenseReluDense.wo", shape.intermediate_size, shard.inner
        )

    def __call__(self, x: Residual, kernels: Kernels) -> None:
        if self.up.gate:
            return x.add_mlp(self.norm, self.up, self.down)
        x.add(kernels.activated_linear(x.normalized(self.norm), *self.up[:2], self._activation), self.down)


class EncoderLayer:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, prefix: str) -> None:
        self.own = Projections(weights, shape, shard, prefix + "0", "SelfAttention", "qkv")
        self.mlp = Mlp(weights, shape, shard, prefix + "1")

    def __call__(self, x: Residual, kernels: Kernels, bounds: Tensor, biases: Tensor) -> None:
        x.add(kernels.varlen_attention(*self.own.read(x), bounds, 1.0, biases).flatten(1), self.own.out)
        self.mlp(x, kernels)


class DecoderLayer:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, prefix: str) -> None:
        self.own = Projections(weights, shape, shard, prefix + "0", "SelfAttention", "qkv")
        self.cross = Projections(weights, shape, shard, prefix + "1", "EncDecAttention", "q", "kv")
        self.mlp = Mlp(weights, shape, shard, prefix + "2")

    def __call__(
        self, x: Residual, kernels: Kernels, cache: Cache, tokens: Tokens, edges: tuple[Tensor, ...], biases: Tensor
    ) -> None:
        """`edges` has each token's places in its pages: where the prompt starts and ends, and where the answer ends."""
        (q, k, v), pages = self.own.read(x), (cache.keys, cache.values, tokens.page_table, tokens.slots)
        kernels.store(k, v, cache, tokens)
        x.add(kernels.span_attention(q, *pages, *edges[1:], 1.0, biases).flatten(1), self.own.out)
        x.add(kernels.span_attention(*self.cross.read(x), *pages, *edges[:2], 1.0).flatten(1), self.cross.out)
        self.mlp(x, kernels)


class EncoderDecoder(Decoder):
    """The first stage has all of the encoder."""

    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, positions: int) -> None:
        assert shape.encoder
        self.shape, self.shard, self.device, self.dtype = shape, shard, weights.device, weights.dtype
        self.layers, tied = [], shape.tied_head or not weights.source.has_matrix("lm_head.weight")
        if shard.first or (shard.last and tied):
            self.embedding = load_table(weights, shape, shard, "shared", "shared")
        if shard.first:
            blocks = range(shape.encoder.layers)
            self._encoder = [EncoderLayer(weights, shape, shard, f"encoder.block.{i}.layer.") for i in blocks]
            self._encoder_biases = _load_biases(weights, shape.encoder, shape.heads, shard, "encoder")
            self._encoder_norm = load_norm(weights, shape, "encoder.final_layer_norm")
        self._decoder = [DecoderLayer(weights, shape, shard, f"decoder.block.{i}.layer.") for i in shard.layers]
        self._decoder_biases = _load_biases(weights, shape.encoder, shape.heads, shard, "decoder")
        if shard.last:
            self.norm = load_norm(weights, shape, "decoder.final_layer_norm")
            head = self.embedding if tied else load_table(weights, shape, shard, "lm_head", "lm_head")
            self.head = Linear(head, scale=shape.logit_scale, float32=True)

    def encode(self, step: ForwardContext, bounds: Tensor, incoming: Tensor) -> Tensor:
        """For a step of whole prompts: caches what this stage will attend to, and returns the encoder's states."""
        states, kernels = incoming, step.kernels
        if self.shard.first:
            x = self._embed(step)
            for block in self._encoder:
                block(x, kernels, bounds, self._encoder_biases)
            states = x.normalized(self._encoder_norm)
        for layer, cache in zip(self._decoder, step.caches, strict=True):
            kernels.store(*layer.cross.heads(kernels.dense(states, layer.cross.inputs[1])), *cache)
        return states

    def forward(self, step: ForwardContext, incoming: Tensor) -> Tensor:
        prompts = step.encoded[step.tokens.slots]
        edges = torch.zeros_like(prompts), prompts, step.tokens.positions + 1
        x = self._embed(step) if self.shard.first else Residual(incoming.clone(), step)
        for layer, (cache, tokens) in zip(self._decoder, step.caches, strict=True):
            assert isinstance(cache, Cache)
            layer(x, step.kernels, cache, tokens, edges, self._decoder_biases)
        return x.normalized(self.norm) if self.shard.last else x.settled(layer.own.norm)


def _load_biases(weights: Weights, encoder: EncoderShape, heads: int, shard: Shard, stack: str) -> Tensor:
    """[heads, 2 * reach + 1] in float32, for a key from `reach` before its query to `reach` after it.

    Near distances have a bucket each, and the others share theirs by their logarithm. The encoder has half of the
    buckets for each direction.
    """
    offsets, count = (
        torch.arange(-encoder.max_distance, encoder.max_distance + 1),
        encoder.buckets // (1 + (stack == "encoder")),
    )
    distances, near = offsets.abs(), count // 2
    far = near + ((distances.clamp(min=1) / near).log() / math.log(encoder.max_distance / near) * (count - near)).long()
    buckets = distances.where(distances < near, far.clamp(max=count - 1)) + count * (offsets > 0) * (stack == "encoder")
    name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    stored = weights.scratch(TensorSlice(name, (encoder.buckets, heads), (range(encoder.buckets), shard.heads)))
    return weights.keep(stored[buckets.to(stored.device)].T.float().contiguous())
