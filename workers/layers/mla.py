"""Multi-head latent attention. Every tp rank computes and caches the whole latent, and has some of the heads."""

from typing import Protocol

from torch import Tensor

from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import DeviceInfo
from hocket.kernels.gemm.linear import Linear, Stack
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.mla.forward import (
    MLAWeights,
    latent_attention,
    latent_attention_torch,
    latent_split_target,
    latent_tile_sizes,
)
from hocket.kernels.norm import Norm
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.mla import MLASpec
from hocket.workers.kernel_table import Role
from hocket.workers.layers.parameters import ParameterLoader
from hocket.workers.layers.protocols import RopeTables, WorkSizes, implements_attention
from hocket.workers.layers.residual import NormedState
from hocket.workers.step import ForwardContext

INNER_NORM_EPS = 1e-6  # The config's rms_norm_eps does not apply to the norms inside this block.


class LatentAttention(Protocol):
    def __call__(
        self, q: Tensor, kv: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork, /
    ) -> Tensor: ...


LATENT_ATTENTION = Role[LatentAttention]("latent_attention", latent_attention, latent_attention_torch)


@implements_attention
class MLAAttention:
    def __init__(self, spec: MLASpec, load: ParameterLoader, shard: Shard, ropes: RopeTables) -> None:
        *q_projs, kv_a_proj, kv_b_proj, o_proj = spec.matrices(shard)
        kv_a_norm, *q_a_norm = spec.small_tensors(shard)
        self.q_kv_proj = load.column_parallel(q_projs[0], kv_a_proj)
        self.cached_channels = spec.cached_channels
        self.q_b_proj: Linear | Stack | None = None
        self.q_a_norm: Norm | None = None
        if spec.q_lora_rank:
            self.q_b_proj = load.column_parallel(q_projs[1])
            self.q_a_norm = load.norm(*q_a_norm, eps=INNER_NORM_EPS)
        up = load.dequantized(kv_b_proj).reshape(len(shard.heads), spec.expanded_head_dim, spec.kv_lora_rank)
        self.weights = MLAWeights(
            norm=load.norm(kv_a_norm, eps=INNER_NORM_EPS),
            angles=ropes[spec.rope],
            up=up,
            value_size=spec.v_head_dim,
            scale=spec.scale,
            interleaved=spec.interleaved,
        )
        self.out_proj = load.row_parallel(o_proj)

    def __call__(self, hidden: NormedState, step: ForwardContext, cache: Cache, tokens: Tokens) -> Tensor:
        q, kv = hidden.project(self.q_kv_proj).tensor_split([-self.cached_channels], 1)
        if self.q_b_proj is not None and not step.work.is_empty:
            q = step.kernels.linear(q.contiguous(), self.q_b_proj, self.q_a_norm)
        kernel = step.kernels.for_role(LATENT_ATTENTION)
        return kernel(q, kv, self.weights, cache, tokens, step.work)

    @staticmethod
    def work_sizes(spec: MLASpec, shard: Shard, itemsize: int, device: DeviceInfo) -> WorkSizes:
        return WorkSizes(latent_split_target(len(shard.heads), device), latent_tile_sizes(itemsize))
