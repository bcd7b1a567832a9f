"""Rotary positions alone, in place. The engine's are part of `kv_cache/rope.py` and `mla/projections.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.device.loads import block_of
from hocket.kernels.mla.layer import load_turned, turned_torch


@triton.jit
def _turn_heads(
    x: tensor, token_stride: tensor, head_stride: tensor, block: tensor, angles: tensor, positions: tensor,
    count: tensor, known: tensor, HEADS: constexpr, ROPE: constexpr, INTERLEAVED: constexpr, BM: constexpr,
) -> None:  # fmt: skip
    m, d = block.to(tl.int64) * BM + tl.arange(0, BM)[:, None], tl.arange(0, block_of(ROPE))[None, :]
    token = m // HEADS
    position, heads = tl.load(positions + token, token < count, -1), x + token * token_stride + m % HEADS * head_stride
    live = (position >= 0) & (position < known)
    pairs = load_turned(heads, live, angles, position, ROPE, INTERLEAVED)
    if INTERLEAVED:
        tl.store(heads + d, pairs, live & (d < ROPE))
    else:
        i = tl.arange(0, block_of(ROPE) // 2)[None, :]
        a, b = tl.split(tl.reshape(pairs, (BM, i.shape[1], 2)))
        tl.store(heads + i, a, live & (i < ROPE // 2))
        tl.store(heads + ROPE // 2 + i, b, live & (i < ROPE // 2))


@triton.jit(do_not_specialize=["positions", "count", "known", "q_blocks"])
def _turn(
    q: tensor, k: tensor, angles: tensor, positions: tensor, q_token: tensor, q_head: tensor, k_token: tensor,
    k_head: tensor, count: tensor, known: tensor, q_blocks: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, ROPE: constexpr, INTERLEAVED: constexpr, BM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM heads of queries, or after all those, of keys."""
    block = tl.program_id(0)
    await_inputs(PDL)
    if block < q_blocks:
        _turn_heads(q, q_token, q_head, block, angles, positions, count, known, HEADS, ROPE, INTERLEAVED, BM)
    elif k is not None:
        block -= q_blocks
        _turn_heads(k, k_token, k_head, block, angles, positions, count, known, KV_HEADS, ROPE, INTERLEAVED, BM)


def turn(q: Tensor, k: Tensor | None, angles: Tensor, positions: Tensor, interleaved: bool) -> None:
    """`q` and `k` are [tokens, heads, size]. A token whose position has no angles stays as it is."""
    (count, heads, _), kv_heads, rope = q.shape, 0 if k is None else k.shape[1], angles.shape[1]
    block = max(1, 2048 // block_of(rope))
    q_blocks = triton.cdiv(count * heads, block)
    _turn[(q_blocks + triton.cdiv(count * kv_heads, block),)](
        q, k, angles, positions, *q.stride()[:2], *((0, 0) if k is None else k.stride()[:2]), count, len(angles),
        q_blocks, heads, kv_heads, rope, interleaved, block, **dependent_launch(q.device),
    )  # fmt: skip


def turn_torch(q: Tensor, k: Tensor | None, angles: Tensor, positions: Tensor, interleaved: bool) -> None:
    live, rope = (positions >= 0) & (positions < len(angles)), angles.shape[1]
    for x in (q,) if k is None else (q, k):
        pairs = turned_torch(x[live, :, :rope], angles[positions[live], None].float(), interleaved)
        x[live, :, :rope] = pairs if interleaved else torch.cat([pairs[..., 0::2], pairs[..., 1::2]], 2)
