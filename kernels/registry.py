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
        *(embedding.embed, embedding.embed_twin),
        *(norm.rms_norm, norm.rms_norm_twin, norm.layer_norm, norm.layer_norm_twin),
        *(linear.gemv, linear.skinny_gemm, linear.streamed_gemm, linear.cublas_gemm, linear.linear_twin),
        *(linear.eight_bit_gemm, linear.cublas_eight_bit_gemm, linear.eight_bit_gemm_twin),
        *(activation.gated, activation.gated_twin, activation.sigmoid_gated, activation.sigmoid_gated_twin),
        *(rope.rope_and_store, rope.rope_and_store_twin),
        *(attention.prefill_attention, attention.prefill_attention_twin),
        *(decode_attention.decode_attention, decode_attention.decode_attention_twin),
        *(flash_attention.packed_attention, flash_attention.packed_attention_twin),
        *(flash_attention.span_attention, flash_attention.span_attention_twin),
        *(cache_slots.store_tokens, cache_slots.store_tokens_twin),
        *(matmul.activated_linear, matmul.activated_linear_twin),
        *(latent.latent_attention, latent.latent_attention_twin),
        *(delta_net.delta_net, delta_net.delta_net_twin),
        *(expert_gemvs.experts_gemv, expert_groups.experts_grouped, experts.experts_twin),
        *(dispatch.dispatch, dispatch.dispatch_twin, dispatch.combine, dispatch.combine_twin),
        *(expert_groups.follow_grouped_routes, experts.follow_grouped_routes_twin),
        *(copying.copy_pages, copying.copy_pages_twin),
        *(sampling.sample, sampling.sample_twin),
    )
}
EIGHT_BIT_EXPERTS = {
    "eight_bit_experts": partial(expert_groups.experts_grouped, eight_bits=True),
    "eight_bit_experts_twin": partial(experts.experts_twin, eight_bits=True),
}
KERNELS |= EIGHT_BIT_EXPERTS | {
    "eight_bit_routes": partial(expert_groups.follow_grouped_routes, eight_bits=True),
    "eight_bit_routes_twin": partial(experts.follow_grouped_routes_twin, eight_bits=True),
}
