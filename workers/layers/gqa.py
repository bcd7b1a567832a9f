"""Grouped-query attention over cached keys and values."""

from typing import Protocol

from torch import Tensor

from hocket.kernels.attention.decode import decode_attention, decode_attention_torch
from hocket.kernels.attention.prefill import prefill_attention, prefill_attention_torch
from hocket.kernels.attention.work import AttentionWork, split_target, tile_sizes
from hocket.kernels.device.info import DeviceInfo
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.rope import Rope
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.gqa import GQASpec
from hocket.workers.kernel_table import Role
from hocket.workers.layers.parameters import ParameterLoader
from hocket.workers.layers.protocols import RopeTables, WorkSizes, implements_attention
from hocket.workers.layers.residual import AttentionInput
from hocket.workers.step import ForwardContext


class PagedAttention(Protocol):
    def __call__(
        self,
        q: Tensor,
        cache: Cache,
        tokens: Tokens,
        work: AttentionWork,
        scale: float,
        window: int | None,
        out: Tensor,
        sinks: Tensor | None = None,
        /,
    ) -> None: ...


PREFILL_ATTENTION = Role[PagedAttention]("prefill_attention", prefill_attention, prefill_attention_torch)
DECODE_ATTENTION = Role[PagedAttention]("decode_attention", decode_attention, decode_attention_torch)


@implements_attention
class GQAAttention:
    def __init__(self, spec: GQASpec, load: ParameterLoader, shard: Shard, ropes: RopeTables) -> None:
        q_proj, k_proj, v_proj, o_proj = spec.matrices(shard)
        if spec.gated:
            # q_proj lists the queries' rows and then the gates'. The RoPE kernel needs q, k and v side by side.
            heads = len(shard.heads)
            queries = q_proj._replace(rows=q_proj.rows[:heads])
            gates = q_proj._replace(rows=q_proj.rows[heads:])
            self.qkv_proj = load.column_parallel(queries, k_proj, v_proj, gates)
            self.gate_channels = gates.outputs
        else:
            self.qkv_proj = load.column_parallel(q_proj, k_proj, v_proj)
            self.gate_channels = 0
        self.out_proj = load.row_parallel(o_proj)
        head_norms = load.norm(*spec.head_norms()) if spec.qk_norm else None
        self.rope = Rope(ropes[spec.rope], head_norms)
        self.sinks = load.tensor(*spec.sink_scores(shard)) if spec.sinks else None
        self.scale = spec.scale
        self.window = spec.window

    def __call__(self, hidden: AttentionInput, step: ForwardContext, cache: Cache, tokens: Tokens) -> Tensor:
        kernels = step.kernels
        qkv = hidden.project(self.qkv_proj)
        gates = None
        if self.gate_channels:
            gates = qkv[:, -self.gate_channels :]
            qkv = qkv[:, : -self.gate_channels]
        q = kernels.rope(qkv, self.rope, cache, tokens)  # This also writes the keys and values to the cache.
        if step.work.is_empty:
            return q.new_empty(q.shape).flatten(1)
        # Each kernel fills in its own tokens: those of prompts, and those that decode.
        prefill = kernels.for_role(PREFILL_ATTENTION)
        decode = kernels.for_role(DECODE_ATTENTION)
        out = q.new_empty(q.shape)
        prefill(q, cache, tokens, step.work, self.scale, self.window, out, self.sinks)
        decode(q, cache, tokens, step.work, self.scale, self.window, out, self.sinks)
        out = out.flatten(1)
        return out if gates is None else kernels.sigmoid_gate(out, gates)

    @staticmethod
    def work_sizes(spec: GQASpec, shard: Shard, itemsize: int, device: DeviceInfo) -> WorkSizes:
        return WorkSizes(split_target(len(shard.kv_heads), device), tile_sizes(spec.head_dim, itemsize))
