"""All that lies between the QKV product and attention: per-head norms, rotary positions and the cache write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.chip import await_inputs, dependent_launch
from hocket.kernels.norm import Norm, rms_norm_twin
from hocket.kernels.paging import Cache, Tokens


class Rope(NamedTuple):
    angles: Tensor  # [positions, head size] float32: cosines, then sines. Channel i turns with i + head size / 2
    norm: Norm | None = None  # weight [2, head size]: for queries, and for keys


@triton.jit
def _rope_and_store(
    qkv: tensor, angles: tensor, norm: tensor, keys: tensor, values: tensor, rows: tensor, positions: tensor,
    table: tensor, table_stride: tensor, eps: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, D: constexpr, PAGE: constexpr, BH: constexpr, BD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BH heads of one token, be they queries, keys or values."""
    HALF: constexpr = D // 2
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.arange(0, BD)[None, :]
    row, position = tl.load(rows + token), tl.load(positions + token)
    live = (row >= 0) & (head < HEADS + 2 * KV_HEADS) & (d < HALF)
    page = tl.load(table + row * table_stride + position // PAGE, row >= 0, 0).to(tl.int64)
    cos = tl.load(angles + position * D + d, d < HALF, 0)
    sin = tl.load(angles + position * D + HALF + d, d < HALF, 0)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    if norm is not None:
        gains = norm + tl.where(is_query, 0, D) + d
        gain_a, gain_b = tl.load(gains, d < HALF, 0).to(tl.float32), tl.load(gains + HALF, d < HALF, 0).to(tl.float32)
    await_inputs(PDL)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * D + d
    raw_a, raw_b = tl.load(source, live, 0), tl.load(source + HALF, live, 0)
    a, b = raw_a.to(tl.float32), raw_b.to(tl.float32)
    if norm is not None:
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / D + eps)
        a, b = a * inverse * gain_a, b * inverse * gain_b
    a, b = a * cos - b * sin, b * cos + a * sin

    slot = ((page * KV_HEADS + (head - HEADS) % KV_HEADS) * PAGE + position % PAGE) * D + d
    tl.store(source, a, live & is_query)
    tl.store(source + HALF, b, live & is_query)
    tl.store(keys + slot, a, live & ~is_query & ~is_value)
    tl.store(keys + slot + HALF, b, live & ~is_query & ~is_value)
    tl.store(values + slot, raw_a, live & is_value)
    tl.store(values + slot + HALF, raw_b, live & is_value)


def rope_and_store(qkv: Tensor, rope: Rope, cache: Cache, tokens: Tokens) -> Tensor:
    """Caches the keys and values of `qkv` [tokens, (heads + 2 kv heads) * size]; returns [tokens, heads, size]."""
    _, kv_heads, page_size, size = cache.keys.shape
    all_heads, block = qkv.shape[1] // size, 16
    heads, (gains, eps) = all_heads - 2 * kv_heads, rope.norm or (None, 0.0)
    _rope_and_store[len(qkv), triton.cdiv(all_heads, block)](
        qkv, rope.angles, gains, *cache, *tokens, tokens.page_table.stride(0), eps,
        heads, kv_heads, size, page_size, block, triton.next_power_of_2(size // 2), **dependent_launch(qkv.device),
    )  # fmt: skip
    return qkv.view(len(qkv), all_heads, size)[:, :heads]


def rope_and_store_twin(qkv: Tensor, rope: Rope, cache: Cache, tokens: Tokens) -> Tensor:
    _, kv_heads, page_size, size = cache.keys.shape
    heads = qkv.view(len(qkv), -1, size).float()
    q, k, v = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
    if rope.norm:
        q, k = (rms_norm_twin(x, Norm(gain, rope.norm.eps)) for x, gain in zip((q, k), rope.norm.weight, strict=True))
    cos, sin = rope.angles[tokens.positions, None].chunk(2, -1)

    def turn(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(qkv.dtype)

    live = tokens.rows >= 0
    positions = tokens.positions[live]
    pages = tokens.page_table[tokens.rows[live], positions // page_size]
    cache.keys[pages, :, positions % page_size] = turn(k)[live]
    cache.values[pages, :, positions % page_size] = v[live].to(qkv.dtype)
    return turn(q)
