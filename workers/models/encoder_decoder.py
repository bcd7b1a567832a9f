"""An encoder-decoder model, as T5 is. The decoder also attends to the encoder's states of the prompt.

Neither has positions: a learned bias for each distance between two tokens is added to their score.

In each layer's pages, the prompt's positions hold the keys and values of cross-attention. The positions after them hold
those of the answer's self-attention. So one page table, which grows and is freed as usual, serves both.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hocket.comm.process_group import Group
from hocket.kernels.gemm.linear import Linear
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.runtime.model.kinds.encoder_decoder import EncoderDecoderKind
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard, channels_of
from hocket.runtime.model.specs.tensors import column_parallel, row_parallel
from hocket.workers.kernel_table import Kernels
from hocket.workers.layers.parameters import ParameterLoader
from hocket.workers.layers.residual import Residual
from hocket.workers.layers.vocabulary import Embedding, gathered_logits
from hocket.workers.loading.weights import TensorSlice, Weights
from hocket.workers.models.protocol import GenerativeModel
from hocket.workers.step import ForwardContext

SCALE = 1.0  # T5 does not scale its scores.


class Spans(NamedTuple):
    """For each of a step's tokens, the positions in its request's pages where the prompt and the answer lie."""

    prompt_start: Tensor
    prompt_end: Tensor  # This is also where the answer starts.
    answer_end: Tensor


class AttentionWeights:
    """The norm and the projections of one attention block. Each of `fused`, such as "kv", is loaded as one matrix."""

    def __init__(self, load: ParameterLoader, shard: Shard, module: str, *fused: str) -> None:
        shape = load.shape
        hidden = shape.hidden_size
        self._heads = len(shard.heads)
        self._head_dim = shape.head_dim
        channels = shape.heads * self._head_dim
        own_channels = channels_of(shard.heads, self._head_dim)
        self.norm = load.hidden_norm("layer_norm")
        self.in_projs: dict[str, Linear] = {}
        for letters in fused:
            matrices = [column_parallel(f"{module}.{letter}", channels, hidden, own_channels) for letter in letters]
            self.in_projs[letters] = load.unquantized(*matrices)
        self.out_proj = load.row_parallel(row_parallel(f"{module}.o", hidden, channels, own_channels))

    def project(self, residual: Residual, letters: str) -> tuple[Tensor, ...]:
        return self.split(residual.normed_by(self.norm).project(self.in_projs[letters]))

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        """A tensor of [tokens, heads, head_dim] for each matrix that was fused."""
        return projected.view(len(projected), -1, self._heads, self._head_dim).unbind(1)


class FeedForward:
    def __init__(self, load: ParameterLoader, shard: Shard, gated: bool) -> None:
        shape = load.shape
        hidden = shape.hidden_size
        size = shape.intermediate_size
        self._activation = shape.gate
        self._norm = load.hidden_norm("layer_norm")
        names = ("wi_0", "wi_1") if gated else ("wi",)
        ups = [column_parallel(f"DenseReluDense.{name}", size, hidden, shard.inner) for name in names]
        self._up_proj = load.unquantized(*ups, gate=shape.gate if gated else None)
        self._down_proj = load.row_parallel(row_parallel("DenseReluDense.wo", hidden, size, shard.inner))

    def __call__(self, residual: Residual, kernels: Kernels) -> None:
        if self._up_proj.gate:
            residual.add_mlp(self._norm, self._up_proj, self._down_proj)
            return
        weight = self._up_proj.weight
        assert isinstance(weight, Tensor)
        intermediate = kernels.activated_linear(residual.normalized(self._norm), weight, None, self._activation)
        residual.add_projected(intermediate, self._down_proj)


class EncoderLayer:
    def __init__(self, load: ParameterLoader, shard: Shard, gated: bool) -> None:
        self.self_attention = AttentionWeights(load.within("0."), shard, "SelfAttention", "qkv")
        self.mlp = FeedForward(load.within("1."), shard, gated)

    def __call__(self, residual: Residual, kernels: Kernels, bounds: Tensor, biases: Tensor) -> None:
        q, k, v = self.self_attention.project(residual, "qkv")
        attended = kernels.varlen_attention(q, k, v, bounds, SCALE, biases)
        residual.add_projected(attended.flatten(1), self.self_attention.out_proj)
        self.mlp(residual, kernels)


class DecoderLayer:
    def __init__(self, load: ParameterLoader, shard: Shard, gated: bool) -> None:
        self.self_attention = AttentionWeights(load.within("0."), shard, "SelfAttention", "qkv")
        self.cross_attention = AttentionWeights(load.within("1."), shard, "EncDecAttention", "q", "kv")
        self.mlp = FeedForward(load.within("2."), shard, gated)

    def cache_prompt(self, encoder_states: Tensor, kernels: Kernels, cache: Cache, tokens: Tokens) -> None:
        k, v = self.cross_attention.split(kernels.dense(encoder_states, self.cross_attention.in_projs["kv"]))
        kernels.store(k, v, cache, tokens)

    def __call__(
        self, residual: Residual, kernels: Kernels, cache: Cache, tokens: Tokens, spans: Spans, biases: Tensor
    ) -> None:
        pages = (cache.keys, cache.values, tokens.page_table, tokens.slots)
        q, k, v = self.self_attention.project(residual, "qkv")
        kernels.store(k, v, cache, tokens)
        attended = kernels.span_attention(q, *pages, spans.prompt_end, spans.answer_end, SCALE, biases)
        residual.add_projected(attended.flatten(1), self.self_attention.out_proj)

        (q,) = self.cross_attention.project(residual, "q")
        attended = kernels.span_attention(q, *pages, spans.prompt_start, spans.prompt_end, SCALE)
        residual.add_projected(attended.flatten(1), self.cross_attention.out_proj)

        self.mlp(residual, kernels)


class EncoderDecoder(GenerativeModel):
    """The decoder layers of one pipeline stage. The first stage also has all of the encoder."""

    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, positions: int) -> None:
        kind = shape.kind
        assert isinstance(kind, EncoderDecoderKind)
        self.shape = shape
        self.shard = shard
        self.device = weights.device
        self.dtype = weights.dtype
        self.angles = {}

        load = ParameterLoader(weights, shape)
        head_is_embedding = shape.tied_head or not weights.source.has_matrix("lm_head.weight")
        if shard.first or (shard.last and head_is_embedding):
            table = load.vocab_table(shard, "shared")
            self.embedding = Embedding(table, first_id=shard.vocabulary.start, scale=shape.embedding_scale)
        if shard.first:
            self._encoder_layers = [
                EncoderLayer(load.within(f"encoder.block.{layer}.layer."), shard, kind.gated)
                for layer in range(kind.encoder_layers)
            ]
            self._encoder_biases = _load_distance_biases(weights, kind, shape.heads, shard, "encoder")
            self._encoder_norm = load.hidden_norm("encoder.final_layer_norm")
        self._decoder_layers = [
            DecoderLayer(load.within(f"decoder.block.{layer}.layer."), shard, kind.gated) for layer in shard.layers
        ]
        self._decoder_biases = _load_distance_biases(weights, kind, shape.heads, shard, "decoder")
        if shard.last:
            self.norm = load.hidden_norm("decoder.final_layer_norm")
            head = self.embedding.weight if head_is_embedding else load.vocab_table(shard, "lm_head")
            self.head = Linear(head, scale=shape.logit_scale, float32=True)

    def encode(self, step: ForwardContext, bounds: Tensor, incoming: Tensor) -> Tensor:
        """Runs a step of whole prompts, and caches what this stage will attend to. Returns the encoder's states."""
        encoder_states = incoming
        if self.shard.first:
            residual = self.embedding(step)
            for encoder_layer in self._encoder_layers:
                encoder_layer(residual, step.kernels, bounds, self._encoder_biases)
            encoder_states = residual.normalized(self._encoder_norm)
        for layer, (cache, tokens) in zip(self._decoder_layers, step.caches, strict=True):
            assert isinstance(cache, Cache)
            layer.cache_prompt(encoder_states, step.kernels, cache, tokens)
        return encoder_states

    def forward(self, step: ForwardContext, incoming: Tensor) -> Tensor:
        prompt_lengths = step.num_encoder_tokens[step.tokens.slots]
        spans = Spans(
            prompt_start=torch.zeros_like(prompt_lengths),
            prompt_end=prompt_lengths,
            answer_end=step.tokens.positions + 1,
        )
        residual = self.embedding(step) if self.shard.first else Residual(incoming.clone(), step)
        for layer, (cache, tokens) in zip(self._decoder_layers, step.caches, strict=True):
            assert isinstance(cache, Cache)
            layer(residual, step.kernels, cache, tokens, spans, self._decoder_biases)
        if self.shard.last:
            return residual.normalized(self.norm)
        return residual.settled(self._decoder_layers[-1].self_attention.norm)

    def logits(self, hidden: Tensor, kernels: Kernels, tp_group: Group) -> Tensor:
        return gathered_logits(hidden, self.head, self.shape.vocab_size, kernels, tp_group)

    def expert_loads(self) -> dict[int, Tensor]:
        return {}


def _load_distance_biases(
    weights: Weights, kind: EncoderDecoderKind, heads: int, shard: Shard, stack: Literal["encoder", "decoder"]
) -> Tensor:
    """[heads, 2 * max_distance + 1] in float32, for keys from `max_distance` before their query to as far after it."""
    name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    stored = weights.scratch(TensorSlice(name, (kind.buckets, heads), (range(kind.buckets), shard.heads)))
    buckets = _distance_buckets(kind, bidirectional=stack == "encoder")
    return weights.keep(stored[buckets.to(stored.device)].T.float().contiguous())


def _distance_buckets(kind: EncoderDecoderKind, bidirectional: bool) -> Tensor:
    """The bucket of each offset from a query to a key.

    Near distances have a bucket each, and the others share theirs by their logarithm. Bidirectional attention has half
    of the buckets for each direction.
    """
    offsets = torch.arange(-kind.max_distance, kind.max_distance + 1)
    distances = offsets.abs()
    count = kind.buckets // 2 if bidirectional else kind.buckets
    exact = count // 2
    log_position = (distances.clamp(min=1) / exact).log() / math.log(kind.max_distance / exact)
    far_buckets = (exact + (log_position * (count - exact)).long()).clamp(max=count - 1)
    buckets = torch.where(distances < exact, distances, far_buckets)
    if bidirectional:
        buckets = torch.where(offsets > 0, buckets + count, buckets)
    return buckets
