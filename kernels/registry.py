"""Every operation that a plan can name. Those of one role take the same arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hocket.kernels import activation, copying, embedding, norm, sampling
from hocket.kernels.attention import decode as decode_attention
from hocket.kernels.attention import flash as flash_attention
from hocket.kernels.attention import prefill as attention
from hocket.kernels.gated_delta import forward as delta_net
from hocket.kernels.gemm import linear, matmul
from hocket.kernels.kv_cache import rope
from hocket.kernels.kv_cache import store as cache_slots
from hocket.kernels.mla import forward as latent
from hocket.kernels.moe import dispatch, experts
from hocket.kernels.moe import gemv as expert_gemvs
from hocket.kernels.moe import grouped_gemm as expert_groups

KERNELS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel
    for kernel in (
        *(embedding.embed, embedding.embed_torch),
        *(norm.rms_norm, norm.rms_norm_torch, norm.layer_norm, norm.layer_norm_torch),
        *(linear.gemv, linear.skinny_gemm, linear.streamed_gemm, linear.cublas_gemm, linear.linear_torch),
        *(linear.eight_bit_gemm, linear.cublas_eight_bit_gemm, linear.eight_bit_gemm_torch),
        *(activation.gated, activation.gated_torch, activation.sigmoid_gated, activation.sigmoid_gated_torch),
        *(rope.rope_and_store, rope.rope_and_store_torch),
        *(attention.prefill_attention, attention.prefill_attention_torch),
        *(decode_attention.decode_attention, decode_attention.decode_attention_torch),
        *(flash_attention.varlen_attention, flash_attention.varlen_attention_torch),
        *(flash_attention.span_attention, flash_attention.span_attention_torch),
        *(cache_slots.store_tokens, cache_slots.store_tokens_torch),
        *(matmul.activated_linear, matmul.activated_linear_torch),
        *(latent.latent_attention, latent.latent_attention_torch),
        *(delta_net.delta_net, delta_net.delta_net_torch),
        *(expert_gemvs.experts_gemv, expert_groups.experts_grouped, experts.experts_torch),
        *(dispatch.dispatch, dispatch.dispatch_torch, dispatch.combine, dispatch.combine_torch),
        *(expert_groups.follow_grouped_routes, experts.follow_grouped_routes_torch),
        *(copying.copy_pages, copying.copy_pages_torch),
        *(sampling.sample, sampling.sample_torch),
    )
}
EIGHT_BIT_EXPERTS = {
    "eight_bit_experts": partial(expert_groups.experts_grouped, eight_bits=True),
    "eight_bit_experts_torch": partial(experts.experts_torch, eight_bits=True),
}
KERNELS |= EIGHT_BIT_EXPERTS | {
    "eight_bit_routes": partial(expert_groups.follow_grouped_routes, eight_bits=True),
    "eight_bit_routes_torch": partial(experts.follow_grouped_routes_torch, eight_bits=True),
}
