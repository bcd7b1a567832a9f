"""The pre-norm decoder: Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE and Granite-MoE."""

from torch import Tensor

from hocket.comm.group import Group
from hocket.kernels.linear import Linear
from hocket.kernels.norm import Norm
from hocket.kernels.paging import Cache, Tokens
from hocket.kernels.rope import Rope
from hocket.runtime.model.layer_schemes import model_schemes
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.workers.models.layers import (
    load_experts,
    load_mlp,
    load_norm,
    load_table,
    rope_angles,
    split_inputs,
    split_outputs,
)
from hocket.workers.models.residual import Residual
from hocket.workers.step import Kernels, Step
from hocket.workers.weights import Part, Weights


class Attention:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, layer: int, angles: Tensor) -> None:
        prefix, size = f"model.layers.{layer}.self_attn.", shape.head_size
        q = shape.heads * size, range(shard.heads.start * size, shard.heads.stop * size)
        kv = shape.kv_heads * size, range(shard.kv_heads.start * size, shard.kv_heads.stop * size)
        stacked = (prefix + "q_proj", *q), (prefix + "k_proj", *kv), (prefix + "v_proj", *kv)
        self.norm = load_norm(weights, shape, f"model.layers.{layer}.input_layernorm")
        self.qkv = split_outputs(weights, shape, shape.qkv_bias, *stacked)
        self.out = split_inputs(weights, shape, shape.out_bias, prefix + "o_proj", *q)
        gains = (Part(f"{prefix}{name}_norm.weight", (size,)) for name in "qk")
        self.rope = Rope(angles, Norm(weights.tensor((2, size), *gains), shape.norm_eps) if shape.qk_norm else None)
        self.scale, self.window = shape.attention_scale, shape.windows[layer]

    def __call__(self, x: Residual, step: Step, cache: Cache, tokens: Tokens) -> None:
        q = step.kernels.rope(x.project(self.norm, self.qkv), self.rope, cache, tokens)
        attended = q.new_empty(q.shape)
        for attend in (step.kernels.prefill_attention, step.kernels.decode_attention):
            attend(q, cache, tokens, step.work, self.scale, self.window, attended)
        x.add(attended.flatten(1), self.out)


class Mlp:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, layer: int) -> None:
        self.norm = load_norm(weights, shape, f"model.layers.{layer}.post_attention_layernorm")
        self.gate_up, self.down = load_mlp(weights, shape, shard.inner, f"model.layers.{layer}.mlp.")

    def __call__(self, x: Residual) -> None:
        x.add_mlp(self.norm, self.gate_up, self.down)


class Mixture:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, layer: int) -> None:
        assert shape.experts
        self.norm = load_norm(weights, shape, f"model.layers.{layer}.post_attention_layernorm")
        self.experts = load_experts(weights, shape, shape.experts, shard, f"model.layers.{layer}.")

    def __call__(self, x: Residual) -> None:
        x.add_experts(self.norm, self.experts)


class Decoder:
    """The layers of one pipeline stage. The first stage has the embedding, and the last the final norm and the head."""

    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, positions: int) -> None:
        self.shape, self.shard, self.device, self.dtype = shape, shard, weights.device, weights.dtype

        shared, embedding = model_schemes(shape).shared, "model.embed_tokens"
        angles, sparse = rope_angles(shape, positions, weights.device), shape.experts.layers if shape.experts else ()
        if shard.first or (shard.last and shared):
            self.embedding = load_table(weights, shape, shard, embedding, embedding)
        self.layers = [
            (Attention(weights, shape, shard, i, angles), (Mixture if i in sparse else Mlp)(weights, shape, shard, i))
            for i in shard.layers
        ]
        if shard.last:
            self.norm = load_norm(weights, shape, "model.norm")
            stored = embedding if shape.tied_head else "lm_head"
            head = self.embedding if shared else load_table(weights, shape, shard, "lm_head", stored)
            self.head = Linear(head, scale=shape.logit_scale, float32=True)

    def forward(self, step: Step, incoming: Tensor) -> Tensor:
        """[tokens, hidden], from the stage before if there is one. The last stage's result is normalized."""
        x = self._embed(step) if self.shard.first else Residual(incoming.clone(), step)
        for (attention, mlp), cache in zip(self.layers, step.caches, strict=True):
            attention(x, step, *cache)
            mlp(x)
        return x.normalized(self.norm) if self.shard.last else x.settled(mlp.norm)

    def logits(self, hidden: Tensor, kernels: Kernels, parts: Group) -> Tensor:
        """[tokens, vocabulary] in float32, on every part."""
        return parts.gather_columns(kernels.logits(hidden, self.head))[:, : self.shape.vocabulary]

    def expert_loads(self) -> dict[int, Tensor]:
        """By layer: how many of this lane's tokens were routed to each expert."""
        mixtures = (
            (i, mlp) for i, (_, mlp) in zip(self.shard.layers, self.layers, strict=True) if isinstance(mlp, Mixture)
        )
        return {i: mlp.experts.load for i, mlp in mixtures if mlp.experts.load is not None}

    def _embed(self, step: Step) -> Residual:
        first, scale = self.shard.vocabulary.start, self.shape.embedding_scale
        embedded = step.kernels.embed(step.ids, step.tokens, self.embedding, first, scale)
        if step.links.parts.size == 1:
            return Residual(embedded, step)
        x = Residual(embedded.new_zeros(embedded.shape), step)
        x.add_part(embedded)
        return x
