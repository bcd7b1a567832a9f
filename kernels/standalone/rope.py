"""Rotary embeddings alone, in place. The engine's are fused into `kv_cache/rope.py` and `mla/projections.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.device.loads import block_of
from hocket.kernels.mla.layer import load_with_rope, turned_torch


@triton.jit
def _rotate_heads(
    x: tensor,
    token_stride: tensor,
    head_stride: tensor,
    block: tensor,
    angles: tensor,
    positions: tensor,
    num_tokens: tensor,
    max_positions: tensor,
    HEADS: constexpr,
    ROPE: constexpr,
    INTERLEAVED: constexpr,
    BM: constexpr,
) -> None:
    """Rotates the first ROPE channels of BM heads, which are counted across tokens."""
    m = block.to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    d = tl.arange(0, block_of(ROPE))[None, :]
    token = m // HEADS
    position = tl.load(positions + token, token < num_tokens, -1)
    heads = x + token * token_stride + m % HEADS * head_stride
    live = (position >= 0) & (position < max_positions)
    pairs = load_with_rope(heads, live, angles, position, ROPE, INTERLEAVED)
    if INTERLEAVED:
        tl.store(heads + d, pairs, live & (d < ROPE))
    else:
        i = tl.arange(0, block_of(ROPE) // 2)[None, :]
        first_half, second_half = tl.split(tl.reshape(pairs, (BM, i.shape[1], 2)))
        tl.store(heads + i, first_half, live & (i < ROPE // 2))
        tl.store(heads + ROPE // 2 + i, second_half, live & (i < ROPE // 2))


@triton.jit(do_not_specialize=["positions", "num_tokens", "max_positions", "q_blocks"])
def _turn(
    q: tensor,  # [tokens, HEADS, head_dim]
    k: tensor,  # [tokens, KV_HEADS, head_dim] or None
    angles: tensor,  # [max_positions, ROPE]
    positions: tensor,  # [tokens]
    q_token_stride: tensor,
    q_head_stride: tensor,
    k_token_stride: tensor,
    k_head_stride: tensor,
    num_tokens: tensor,
    max_positions: tensor,
    q_blocks: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    ROPE: constexpr,
    INTERLEAVED: constexpr,
    BM: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BM query heads or, after the first `q_blocks` programs, BM key heads."""
    block = tl.program_id(0)
    await_inputs(PDL)
    if block < q_blocks:
        _rotate_heads(
            q,
            q_token_stride,
            q_head_stride,
            block,
            angles,
            positions,
            num_tokens,
            max_positions,
            HEADS,
            ROPE,
            INTERLEAVED,
            BM,
        )
    elif k is not None:
        block -= q_blocks
        _rotate_heads(
            k,
            k_token_stride,
            k_head_stride,
            block,
            angles,
            positions,
            num_tokens,
            max_positions,
            KV_HEADS,
            ROPE,
            INTERLEAVED,
            BM,
        )


def turn(q: Tensor, k: Tensor | None, angles: Tensor, positions: Tensor, interleaved: bool) -> None:
    """Rotates `q` and `k` [tokens, heads, head_dim]. A token whose position has no angles stays as it is."""
    num_tokens, num_heads, _ = q.shape
    num_kv_heads = 0 if k is None else k.shape[1]
    max_positions, rotary_dim = angles.shape
    block = max(1, 2048 // block_of(rotary_dim))
    q_blocks = triton.cdiv(num_tokens * num_heads, block)
    k_blocks = triton.cdiv(num_tokens * num_kv_heads, block)
    _turn[(q_blocks + k_blocks,)](
        q=q,
        k=k,
        angles=angles,
        positions=positions,
        q_token_stride=q.stride(0),
        q_head_stride=q.stride(1),
        k_token_stride=0 if k is None else k.stride(0),
        k_head_stride=0 if k is None else k.stride(1),
        num_tokens=num_tokens,
        max_positions=max_positions,
        q_blocks=q_blocks,
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        ROPE=rotary_dim,
        INTERLEAVED=interleaved,
        BM=block,
        **dependent_launch(q.device),
    )


def turn_torch(q: Tensor, k: Tensor | None, angles: Tensor, positions: Tensor, interleaved: bool) -> None:
    max_positions, rotary_dim = angles.shape
    live = (positions >= 0) & (positions < max_positions)
    token_angles = angles[positions[live], None].float()
    for x in (q, k):
        if x is None:
            continue
        rotated = turned_torch(x[live, :, :rotary_dim], token_angles, interleaved)
        if not interleaved:
            rotated = torch.cat([rotated[..., 0::2], rotated[..., 1::2]], 2)
        x[live, :, :rotary_dim] = rotated
