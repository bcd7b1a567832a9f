"""The decoder that all families share. In a layer the tokens meet, and then each passes an MLP or experts."""

from typing import Any

from torch import Tensor

from hocket.comm.process_group import Group
from hocket.kernels.gemm.linear import Linear
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import Norm
from hocket.runtime.model.quantization.layer_schemes import model_schemes
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.workers.layers.attention import Attention
from hocket.workers.layers.gated_delta_net import GatedDeltaNet
from hocket.workers.layers.mla import MLAAttention
from hocket.workers.layers.moe import MoE
from hocket.workers.layers.parameters import load_mlp, load_norm, load_norms, load_table, rope_angles
from hocket.workers.layers.residual import Residual
from hocket.workers.loading.weights import Weights
from hocket.workers.step import ForwardContext, Kernels


class Mlp:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, prefix: str) -> None:
        self.gate_up, self.down = load_mlp(weights, shape, shape.intermediate_size, shard.inner, prefix + "mlp.")

    def __call__(self, x: Residual, norm: Norm, after: Norm | None) -> None:
        x.add_mlp(norm, self.gate_up, self.down, after)


class Layer:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, layer: int, angles: Tensor) -> None:
        prefix, sparse = f"model.layers.{layer}.", shape.experts and layer in shape.experts.layers
        (self.norm, self.after), self.mlp_norms = load_norms(weights, shape, prefix)
        self.mixer: Attention | MLAAttention | GatedDeltaNet
        if layer in shape.recurrent_layers:
            self.mixer = GatedDeltaNet(weights, shape, shard, layer)
        else:
            self.mixer = (MLAAttention if shape.latent else Attention)(weights, shape, shard, layer, angles)
        self.mlp = (MoE if sparse else Mlp)(weights, shape, shard, prefix)

    def __call__(self, x: Residual, step: ForwardContext, cache: Any, tokens: Tokens) -> None:
        """`cache` is of the mixer's kind."""
        x.add(self.mixer(x, self.norm, step, cache, tokens), self.mixer.out, self.after)
        self.mlp(x, *self.mlp_norms)


class Decoder:
    """The layers of one pipeline stage. The first stage has the embedding, and the last the final norm and the head."""

    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, positions: int) -> None:
        self.shape, self.shard, self.device, self.dtype = shape, shard, weights.device, weights.dtype

        shared, embedding = model_schemes(shape).shared, "model.embed_tokens"
        self.angles = {
            rope: rope_angles(rope, positions, self.device) for rope in set(map(shape.rope_of, shard.layers))
        }
        if shard.first or (shard.last and shared):
            self.embedding = load_table(weights, shape, shard, embedding, embedding)
        self.layers = [Layer(weights, shape, shard, i, self.angles[shape.rope_of(i)]) for i in shard.layers]
        if shard.last:
            self.norm = load_norm(weights, shape, "model.norm")
            stored = embedding if shape.tied_head else "lm_head"
            head = self.embedding if shared else load_table(weights, shape, shard, "lm_head", stored)
            self.head = Linear(head, scale=shape.logit_scale, float32=True)

    def forward(self, step: ForwardContext, incoming: Tensor) -> Tensor:
        """[tokens, hidden], from the stage before if there is one. The last stage's result is normalized."""
        x = self._embed(step) if self.shard.first else Residual(incoming.clone(), step)
        for layer, cache in zip(self.layers, step.caches, strict=True):
            layer(x, step, *cache)
        return x.normalized(self.norm) if self.shard.last else x.settled(layer.norm)

    def logits(self, hidden: Tensor, kernels: Kernels, parts: Group) -> Tensor:
        """[tokens, vocabulary] in float32, on every part."""
        return parts.gather_columns(kernels.logits(hidden, self.head))[:, : self.shape.vocab_size]

    def expert_loads(self) -> dict[int, Tensor]:
        """By layer: how many of this lane's tokens were routed to each expert."""
        mlps = zip(self.shard.layers, (layer.mlp for layer in self.layers), strict=True)
        mixtures = ((i, mlp) for i, mlp in mlps if isinstance(mlp, MoE))
        return {i: mlp.experts.load for i, mlp in mixtures if mlp.experts.load is not None}

    def _embed(self, step: ForwardContext) -> Residual:
        first, scale = self.shard.vocabulary.start, self.shape.embedding_scale
        embedded = step.kernels.embed(step.ids, step.tokens, self.embedding, first, scale)
        if step.groups.tp.size == 1:
            return Residual(embedded, step)
        x = Residual(embedded.new_zeros(embedded.shape), step)
        x.add_part(embedded)
        return x
