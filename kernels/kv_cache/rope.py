"""One kernel for all that lies between the QKV projection and attention: QK norm, RoPE and the cache write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.quantize import rotate, rotate_torch, store_heads, store_heads_torch
from hocket.kernels.norm import Norm, rms_norm_torch

_BLOCK_HEADS = 16


class Rope(NamedTuple):
    """RoPE in the NeoX style: among a head's first rotary_dim channels, i pairs with i + rotary_dim / 2."""

    angles: Tensor  # [positions, rotary_dim] float32: cosines, then sines
    norm: Norm | None = None  # The QK norm. Its weight is [2, head_dim]: for queries, and for keys.


@triton.jit
def _rope_and_store(
    qkv: tensor, angles: tensor, norm_weight: tensor, frame: tensor,
    # The cache, from `Cache.kernel_arguments`.
    keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr,
    # The step's tokens.
    slots: tensor, positions: tensor, page_table: tensor, table_stride: tensor,
    eps: tensor,
    # The sizes. PAIRS is rotary_dim / 2.
    HEADS: constexpr, KV_HEADS: constexpr, D: constexpr, PAGE_SIZE: constexpr, PAIRS: constexpr, QKV_STRIDE: constexpr,
    # A block has BH heads, and BD channels of each half of a head.
    BH: constexpr, BD: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BH heads of one token, which may be queries, keys or values. A head is held as two halves, a and b.

    With partial RoPE, queries and keys leave with their channels in the order of `turned`, which changes no score.
    """
    HALF: constexpr = D // 2
    ALL_HEADS: constexpr = HEADS + 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BH + tl.arange(0, BH)[:, None]
    dims = tl.arange(0, BD)[None, :]
    slot = tl.load(slots + token)
    position = tl.load(positions + token)
    is_head = (slot >= 0) & (head < ALL_HEADS)
    mask = is_head & (dims < HALF)
    page = tl.load(page_table + slot * table_stride + position // PAGE_SIZE, slot >= 0, 0).to(tl.int64)
    # The channels beyond the rotary ones get an angle of zero.
    cos = tl.load(angles + position * (2 * PAIRS) + dims, dims < PAIRS, 1)
    sin = tl.load(angles + position * (2 * PAIRS) + PAIRS + dims, dims < PAIRS, 0)

    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    dims_a = dims
    dims_b = dims + HALF
    if PAIRS < HALF:  # Each half of a query or key takes one side of the pairs, then half of the other channels.
        dims_a = dims + tl.where(is_value | (dims < PAIRS), 0, PAIRS)
        dims_b = dims + tl.where(is_value | (dims >= PAIRS), HALF, PAIRS)
    is_key = ~is_query & ~is_value
    kv_head = (head - HEADS) % KV_HEADS
    if frame is not None:
        means = frame + kv_head * D + dims
        frame_head = tl.where(is_query, head // (HEADS // KV_HEADS), kv_head)
        normals = frame + (KV_HEADS + frame_head) * D + dims
        mean_a = tl.load(means, is_key, 0)
        mean_b = tl.load(means + HALF, is_key, 0)
        normal_a = tl.load(normals)
        normal_b = tl.load(normals + HALF)
    if norm_weight is not None:
        weights = norm_weight + tl.where(is_query, 0, D)
        weight_a = tl.load(weights + dims_a, dims < HALF, 0).to(tl.float32)
        weight_b = tl.load(weights + dims_b, dims < HALF, 0).to(tl.float32)
    await_inputs(PDL)

    source = qkv + token * QKV_STRIDE + head * D
    raw_a = tl.load(source + dims_a, mask, 0)
    raw_b = tl.load(source + dims_b, mask, 0)
    a = raw_a.to(tl.float32)
    b = raw_b.to(tl.float32)
    if norm_weight is not None:
        inv_rms = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / D + eps)
        a = a * inv_rms * weight_a
        b = b * inv_rms * weight_b
    roped_a = a * cos - b * sin
    roped_b = b * cos + a * sin

    cache_slots = (page * KV_HEADS + kv_head) * PAGE_SIZE + position % PAGE_SIZE
    if frame is not None:
        roped_a, roped_b = rotate(roped_a - mean_a, roped_b - mean_b, normal_a, normal_b)
    if PAIRS < HALF:
        tl.debug_barrier()  # Threads are about to write where others have read.
    tl.store(source + dims, roped_a, mask & is_query)
    tl.store(source + HALF + dims, roped_b, mask & is_query)
    if (tl.program_id(1) + 1) * BH > HEADS:  # The block has keys or values.
        store_heads(roped_a, roped_b, keys, key_scales, cache_slots, is_head & is_key, D, KEYS, SPAN, SM)
        value_a = raw_a.to(tl.float32)
        value_b = raw_b.to(tl.float32)
        store_heads(value_a, value_b, values, value_scales, cache_slots, is_head & is_value, D, VALUES, SPAN, SM)


def rope_and_store(qkv: Tensor, rope: Rope, cache: Cache, tokens: Tokens) -> Tensor:
    """Caches the keys and values of `qkv` [tokens, (heads + 2 * kv heads) * head_dim].

    Returns the queries, [tokens, heads, head_dim], which are changed in place.
    """
    _, kv_heads, page_size, head_dim = cache.shape
    all_heads = qkv.shape[1] // head_dim
    num_heads = all_heads - 2 * kv_heads
    norm_weight, eps = rope.norm or (None, 0.0)
    _rope_and_store[len(qkv), triton.cdiv(all_heads, _BLOCK_HEADS)](
        qkv=qkv, angles=rope.angles, norm_weight=norm_weight, eps=eps, frame=cache.frame, **cache.kernel_arguments(),
        slots=tokens.slots, positions=tokens.positions,
        page_table=tokens.page_table, table_stride=tokens.page_table.stride(0),
        HEADS=num_heads, KV_HEADS=kv_heads, D=head_dim, PAGE_SIZE=page_size,
        PAIRS=rope.angles.shape[1] // 2, QKV_STRIDE=qkv.stride(0),
        BH=_BLOCK_HEADS, BD=triton.next_power_of_2(head_dim // 2), SM=device_info(qkv.device).capability,
        enable_fp_fusion=not cache.quantized, **dependent_launch(qkv.device),
    )  # fmt: skip
    return qkv.view(len(qkv), all_heads, head_dim)[:, :num_heads]


def normalized_heads(qkv: Tensor, rope: Rope, cache: Cache) -> tuple[Tensor, Tensor, Tensor]:
    """Returns queries, keys and values after the QK norm and before RoPE, each [tokens, heads, head_dim] float32."""
    _, kv_heads, _, head_dim = cache.shape
    heads = qkv.view(len(qkv), -1, head_dim).float()
    q = heads[:, : -2 * kv_heads]
    k = heads[:, -2 * kv_heads : -kv_heads]
    v = heads[:, -kv_heads:]
    if rope.norm:
        q_weight, k_weight = rope.norm.weight
        q = rms_norm_torch(q, Norm(q_weight, rope.norm.eps))
        k = rms_norm_torch(k, Norm(k_weight, rope.norm.eps))
    return q, k, v


def turned(x: Tensor, angles: Tensor) -> Tensor:
    """Applies RoPE in torch. Each half of the result has one side of the pairs, then half of the other channels."""
    cos, sin = angles.chunk(2, -1)
    num_pairs = cos.shape[-1]
    num_others = (x.shape[-1] - angles.shape[-1]) // 2
    a, b, others_a, others_b = x.split([num_pairs, num_pairs, num_others, num_others], -1)
    return torch.cat([a * cos - b * sin, others_a, b * cos + a * sin, others_b], -1)


def rope_and_store_torch(qkv: Tensor, rope: Rope, cache: Cache, tokens: Tokens) -> Tensor:
    q, k, v = normalized_heads(qkv, rope, cache)
    angles = rope.angles[tokens.positions, None]
    q = turned(q, angles)
    k = turned(k, angles)
    if cache.frame is not None:
        mean, normal = cache.frame
        group = q.shape[1] // len(normal)
        q = rotate_torch(q, normal.repeat_interleave(group, 0))
        k = rotate_torch(k - mean, normal)

    page_size = cache.shape[2]
    is_token = tokens.slots >= 0
    positions = tokens.positions[is_token]
    pages = tokens.page_table[tokens.slots[is_token], positions // page_size]
    offsets = positions % page_size
    store_heads_torch(k[is_token], cache.keys, cache.key_scales, pages, offsets)
    store_heads_torch(v[is_token], cache.values, cache.value_scales, pages, offsets)
    return q.to(qkv.dtype)
