"""Attention over cached keys and values."""

from torch import Tensor

from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.rope import Rope
from hocket.kernels.norm import Norm
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.workers.layers.parameters import Rows, column_parallel, load_norm, row_parallel, scaled
from hocket.workers.layers.residual import Residual
from hocket.workers.loading.weights import TensorSlice, Weights
from hocket.workers.step import ForwardContext


class Attention:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, layer: int, angles: Tensor) -> None:
        prefix, size, gated = f"model.layers.{layer}.self_attn.", shape.head_dim, shape.gated_attention
        q: list[Rows] = [(prefix + "q_proj", shape.heads * size, scaled(shard.heads, size))]
        kv = [(f"{prefix}{name}_proj", shape.kv_heads * size, scaled(shard.kv_heads, size)) for name in "kv"]
        gates: list[Rows] = []
        if gated:  # Each query is followed by its gate.
            blocks = range(2 * shard.heads.start, 2 * shard.heads.stop)
            both = [(prefix + "q_proj", 2 * shape.heads * size, range(i * size, (i + 1) * size)) for i in blocks]
            q, gates = [*both[::2]], [*both[1::2]]
        self.qkv = column_parallel(weights, shape, shape.qkv_bias, *q, *kv, *gates)
        self.out = row_parallel(
            weights, shape, shape.out_bias, prefix + "o_proj", shape.heads * size, scaled(shard.heads, size)
        )
        norm = load_norm(weights, shape, prefix + "q_norm", prefix + "k_norm", size=size) if shape.qk_norm else None
        sinks = TensorSlice(prefix + "sinks", (shape.heads,), (shard.heads,))
        self.sinks = weights.tensor((len(shard.heads),), sinks, float32=True) if shape.sinks else None
        self.rope, self.scale, self.window = Rope(angles, norm), shape.attention_scale, shape.windows[layer]
        self.gates = len(gates) * size

    def __call__(self, x: Residual, norm: Norm, step: ForwardContext, cache: Cache, tokens: Tokens) -> Tensor:
        qkv, kernels = x.project(norm, self.qkv), step.kernels
        q = kernels.rope(qkv[:, : -self.gates] if self.gates else qkv, self.rope, cache, tokens)
        attended = q.new_empty(q.shape)
        for attend in (kernels.prefill_attention, kernels.decode_attention):
            attend(q, cache, tokens, step.work, self.scale, self.window, attended, self.sinks)
        return kernels.sigmoid_gate(attended.flatten(1), qkv[:, -self.gates :]) if self.gates else attended.flatten(1)
