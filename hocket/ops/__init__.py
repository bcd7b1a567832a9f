"""Fused operators as plain functions on torch tensors: Triton on a GPU, and torch on the CPU.

They run on the current stream and never wait, so `torch.compile` and CUDA graphs can hold them. docs/kernels.md is the
reference.
"""

from hocket.ops._activations import add, bias_activation, gelu_and_mul, silu_and_mul
from hocket.ops._attention import (
    merge_attention,
    paged_attention,
    paged_latent_attention,
    scaled_dot_product_attention,
    varlen_attention,
)
from hocket.ops._caches import apply_rope, write_cache, write_latent_cache
from hocket.ops._copies import copy, copy_pages, fill, gather_pages, scatter_pages
from hocket.ops._experts import fused_moe, grouped_gemm, moe_combine, moe_permute, moe_route
from hocket.ops._logits import cross_entropy, linear_cross_entropy, sample, softmax
from hocket.ops._norms import group_norm, layer_norm, layer_norm_quantized, rms_norm, rms_norm_quantized
from hocket.ops._products import bmm, conv2d, gemv, int8_matmul, linear, matmul
from hocket.ops._quantized import dequantize_weight, quantized_linear
from hocket.ops._scaling import absmax, dequantize, quantize
from hocket.ops._transformers import register_with_transformers
from hocket.ops._weights import QuantizedWeight

__all__ = [
    "QuantizedWeight",
    "absmax",
    "add",
    "apply_rope",
    "bias_activation",
    "bmm",
    "conv2d",
    "copy",
    "copy_pages",
    "cross_entropy",
    "dequantize",
    "dequantize_weight",
    "fill",
    "fused_moe",
    "gather_pages",
    "gelu_and_mul",
    "gemv",
    "group_norm",
    "grouped_gemm",
    "int8_matmul",
    "layer_norm",
    "layer_norm_quantized",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "merge_attention",
    "moe_combine",
    "moe_permute",
    "moe_route",
    "paged_attention",
    "paged_latent_attention",
    "quantize",
    "quantized_linear",
    "register_with_transformers",
    "rms_norm",
    "rms_norm_quantized",
    "sample",
    "scaled_dot_product_attention",
    "scatter_pages",
    "silu_and_mul",
    "softmax",
    "varlen_attention",
    "write_cache",
    "write_latent_cache",
]
