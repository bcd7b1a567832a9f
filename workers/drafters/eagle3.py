"""Drafts with EAGLE-3, whose layers run once for each draft and then read their own result."""

from typing import NamedTuple

import torch
from torch import Tensor

from hocket.kernels.gemm.linear import Linear, Stack
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.norm import Norm
from hocket.runtime.model.drafters.eagle3 import Eagle3Spec
from hocket.workers.drafters.next_token import NextTokenInput
from hocket.workers.drafters.protocol import DraftBatch, DrafterParts
from hocket.workers.drafters.vocabulary import DraftHead, load_embedding
from hocket.workers.kernel_table import Kernels
from hocket.workers.layers.gqa import GQAAttention
from hocket.workers.layers.parameters import ParameterLoader, rope_angles
from hocket.workers.layers.residual import AttentionInput, Residual
from hocket.workers.models.decoder import DecoderLayer
from hocket.workers.step import ForwardContext


class _JoinedInput(NamedTuple):
    """What the first layer's attention reads in place of the residual stream. It is normalized already."""

    joined: Tensor
    kernels: Kernels

    def project(self, layer: Linear | Stack) -> Tensor:
        return self.kernels.linear(self.joined, layer, None)


class _FeatureMixer:
    """`fc`, after any norms of the features."""

    def __init__(self, spec: Eagle3Spec, load: ParameterLoader) -> None:
        weight = load.dequantized(spec.fc)
        norms = [load.norm(gains) for gains in spec.feature_norms]
        self._norm = norms[0] if norms else None
        if len(norms) > 1:
            # With their gains moved into `fc`, the norms are all alike, and one launch applies them.
            weight *= torch.cat([norm.weight for norm in norms])
            self._norm = Norm(torch.ones_like(norms[0].weight), norms[0].eps)
        self._fc = Linear(weight)

    def __call__(self, features: Tensor, kernels: Kernels) -> Tensor:
        if self._norm:
            rows = features.reshape(-1, len(self._norm.weight))
            features = kernels.norm(rows, self._norm).view(features.shape)
        return kernels.linear(features, self._fc, None)


class _CacheWriter:
    """Computes and caches only the keys and values of the last layer."""

    def __init__(self, attention: GQAAttention, query_channels: int) -> None:
        self._rope = attention.rope
        self._proj = qkv = attention.qkv_proj
        # A dense matrix can leave out the queries' rows without a copy. A quantized one computes the queries too.
        if isinstance(qkv, Linear) and isinstance(qkv.weight, Tensor):
            self._proj = Linear(qkv.weight[query_channels:], None if qkv.bias is None else qkv.bias[query_channels:])

    def __call__(self, hidden: AttentionInput, step: ForwardContext) -> None:
        step.kernels.rope(hidden.project(self._proj), self._rope, *_pages(step, -1))


class Eagle3Drafter:
    """A token's state is the result of `fc`, or for a draft that of the last layer."""

    def __init__(self, spec: Eagle3Spec, parts: DrafterParts) -> None:
        shape = spec.shape
        load = ParameterLoader(parts.weights, shape)
        ropes = {rope: rope_angles(rope, parts.positions, parts.weights.device) for rope in shape.ropes()}
        self.state_size = shape.hidden_size
        self._spec = spec
        self._mix_features = _FeatureMixer(spec, load)
        self._layers = [
            DecoderLayer(layer, load.within(f"model.layers.{number}."), parts.shard, ropes)
            for number, layer in enumerate(shape.layer_specs)
        ]
        self._first_attention = _attention_of(self._layers[0])
        self._write_last_cache = _CacheWriter(_attention_of(self._layers[-1]), len(parts.shard.heads) * shape.head_dim)
        self._input = NextTokenInput(
            embedding=load_embedding(spec.vocabulary, shape, parts),
            embedding_norm=self._layers[0].attention_norm,
            state_norm=load.norm(spec.hidden_norm),
        )
        self._norm = load.hidden_norm("model.norm")
        self._head = DraftHead(spec.vocabulary, shape, parts)

    def observe(self, step: ForwardContext, features: Tensor) -> Tensor:
        embedded = self._input.embed(step)
        states = self._mix_features(features, step.kernels)
        # Nothing reads the last layer's results, so it only writes its keys and values.
        *earlier, last = self._layers
        hidden: AttentionInput
        if earlier:
            hidden = self._run_layers(step, embedded, states.clone(), earlier).normed_by(last.attention_norm)
        else:
            hidden = _JoinedInput(self._input.join(embedded, states, step), step.kernels)
        self._write_last_cache(hidden, step)
        return states

    def propose(self, batch: DraftBatch, states: Tensor, num_drafts: int) -> None:
        for index in range(num_drafts):
            step = batch.context(offset=index - 1)
            residual = self._run_layers(step, self._input.embed(step), states, self._layers)
            hidden = residual.normalized(self._norm)  # This leaves the last layer's result in `states`.
            batch.sample(self._head.logits(hidden, step), index)
            if self._spec.norm_output:
                states = hidden

    def _run_layers(
        self, step: ForwardContext, embedded: Tensor, states: Tensor, layers: list[DecoderLayer]
    ) -> Residual:
        """`states` become the residual stream, and so are updated in place."""
        first, *others = layers
        joined = self._input.join(embedded, states, step, overwrite=self._spec.norm_before_residual)
        attended = self._first_attention(_JoinedInput(joined, step.kernels), step, *_pages(step, 0))
        residual = Residual(states, step)
        residual.add_projected(attended, first.attention.out_proj)
        first.mlp(residual.normed_by(first.mlp_norm), None)
        for layer, (cache, tokens) in zip(others, step.caches[1:], strict=False):
            layer(residual, step, cache, tokens)
        return residual


def _attention_of(layer: DecoderLayer) -> GQAAttention:
    assert isinstance(layer.attention, GQAAttention)
    return layer.attention


def _pages(step: ForwardContext, layer: int) -> tuple[Cache, Tokens]:
    cache, tokens = step.caches[layer]
    assert isinstance(cache, Cache)
    return cache, tokens
