"""All that lies between the QKV product and attention: per-head norms, rotary positions and the cache write."""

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


class Rope(NamedTuple):
    """Of a head's first `size` channels, i turns with i + size / 2."""

    angles: Tensor  # [positions, size] float32: cosines, then sines
    norm: Norm | None = None  # weight [2, head size]: for queries, and for keys


@triton.jit
def _rope_and_store(
    qkv: tensor, angles: tensor, norm: tensor, frame: tensor, keys: tensor, values: tensor,
    key_scales: tensor, value_scales: tensor, KEYS: constexpr, VALUES: constexpr, SPAN: constexpr,
    rows: tensor, positions: tensor, table: tensor, table_stride: tensor, eps: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, D: constexpr, PAGE: constexpr, BH: constexpr, BD: constexpr,
    PAIRS: constexpr, STRIDE: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BH heads of one token, be they queries, keys or values.

    Where only some channels turn, queries and keys leave in the order of `turned`, which changes no score.
    """
    HALF: constexpr = D // 2
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.arange(0, BD)[None, :]
    row, position = tl.load(rows + token), tl.load(positions + token)
    live = (row >= 0) & (head < HEADS + 2 * KV_HEADS) & (d < HALF)
    page = tl.load(table + row * table_stride + position // PAGE, row >= 0, 0).to(tl.int64)
    cos = tl.load(angles + position * (2 * PAIRS) + d, d < PAIRS, 1)
    sin = tl.load(angles + position * (2 * PAIRS) + PAIRS + d, d < PAIRS, 0)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    first, second = d, d + HALF
    if PAIRS < HALF:
        first = d + tl.where(is_value | (d < PAIRS), 0, PAIRS)
        second = d + tl.where(is_value | (d >= PAIRS), HALF, PAIRS)
    is_key, kv_head = ~is_query & ~is_value, (head - HEADS) % KV_HEADS
    if frame is not None:
        means = frame + kv_head * D + d
        mirrors = frame + (KV_HEADS + tl.where(is_query, head // (HEADS // KV_HEADS), kv_head)) * D + d
        mean_a, mean_b = tl.load(means, is_key, 0), tl.load(means + HALF, is_key, 0)
        mirror_a, mirror_b = tl.load(mirrors), tl.load(mirrors + HALF)
    if norm is not None:
        gains = norm + tl.where(is_query, 0, D)
        gain_a = tl.load(gains + first, d < HALF, 0).to(tl.float32)
        gain_b = tl.load(gains + second, d < HALF, 0).to(tl.float32)
    await_inputs(PDL)

    source = qkv + token * STRIDE + head * D
    raw_a, raw_b = tl.load(source + first, live, 0), tl.load(source + second, live, 0)
    a, b = raw_a.to(tl.float32), raw_b.to(tl.float32)
    if norm is not None:
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / D + eps)
        a, b = a * inverse * gain_a, b * inverse * gain_b
    a, b = a * cos - b * sin, b * cos + a * sin

    slots, held = (page * KV_HEADS + kv_head) * PAGE + position % PAGE, (row >= 0) & (head < HEADS + 2 * KV_HEADS)
    if frame is not None:
        a, b = rotate(a - mean_a, b - mean_b, mirror_a, mirror_b)
    if PAIRS < HALF:
        tl.debug_barrier()  # Threads write where others have read.
    tl.store(source + d, a, live & is_query)
    tl.store(source + HALF + d, b, live & is_query)
    if (tl.program_id(1) + 1) * BH > HEADS:
        store_heads(a, b, keys, key_scales, slots, held & is_key, D, KEYS, SPAN, SM)
        a, b = raw_a.to(tl.float32), raw_b.to(tl.float32)
        store_heads(a, b, values, value_scales, slots, held & is_value, D, VALUES, SPAN, SM)


def rope_and_store(qkv: Tensor, rope: Rope, cache: Cache, tokens: Tokens) -> Tensor:
    """Caches the keys and values of `qkv` [tokens, (heads + 2 kv heads) * size]; returns [tokens, heads, size]."""
    _, kv_heads, page_size, size = cache.shape
    all_heads, block = qkv.shape[1] // size, 16
    heads, (gains, eps) = all_heads - 2 * kv_heads, rope.norm or (None, 0.0)
    _rope_and_store[len(qkv), triton.cdiv(all_heads, block)](
        qkv, rope.angles, gains, cache.frame, *cache.arguments(), *tokens, tokens.page_table.stride(0), eps,
        heads, kv_heads, size, page_size, block, triton.next_power_of_2(size // 2),
        rope.angles.shape[1] // 2, qkv.stride(0), device_info(qkv.device).capability,
        enable_fp_fusion=not cache.quantized, **dependent_launch(qkv.device),
    )  # fmt: skip
    return qkv.view(len(qkv), all_heads, size)[:, :heads]


def normalized_heads(qkv: Tensor, rope: Rope, cache: Cache) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values before they turn, each [tokens, heads, size] in float32."""
    _, kv_heads, _, size = cache.shape
    heads = qkv.view(len(qkv), -1, size).float()
    q, k, v = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
    if rope.norm:
        q, k = (rms_norm_torch(x, Norm(gain, rope.norm.eps)) for x, gain in zip((q, k), rope.norm.weight, strict=True))
    return q, k, v


def turned(x: Tensor, angles: Tensor) -> Tensor:
    (cos, sin), still = angles.chunk(2, -1), (x.shape[-1] - angles.shape[-1]) // 2
    a, b, rest_a, rest_b = x.split([cos.shape[-1]] * 2 + [still] * 2, -1)
    return torch.cat([a * cos - b * sin, rest_a, b * cos + a * sin, rest_b], -1)


def rope_and_store_torch(qkv: Tensor, rope: Rope, cache: Cache, tokens: Tokens) -> Tensor:
    (q, k, v), page_size = normalized_heads(qkv, rope, cache), cache.shape[2]
    q, k = (turned(x, rope.angles[tokens.positions, None]) for x in (q, k))
    if cache.frame is not None:
        mean, mirror = cache.frame
        q, k = rotate_torch(q, mirror.repeat_interleave(q.shape[1] // len(mirror), 0)), rotate_torch(k - mean, mirror)
    live = tokens.slots >= 0
    positions = tokens.positions[live]
    pages = tokens.page_table[tokens.slots[live], positions // page_size]
    for x, side in zip((k, v), cache.sides, strict=True):
        store_heads_torch(x[live], *side, pages, positions % page_size)
    return q.to(qkv.dtype)
