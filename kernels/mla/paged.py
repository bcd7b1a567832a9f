"""MLA decode for `hocket.ops`: over another engine's cache, with queries that are absorbed and have had RoPE."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.flash import Scoring, Sequences, flash_attention_torch
from hocket.kernels.attention.inner_loops import LOG2_E
from hocket.kernels.attention.merge import Result, merge_results, plan_splits
from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.kv_cache.layout import Cache
from hocket.kernels.mla.decode import latent_tile
from hocket.kernels.mla.inner_loop import attend_latents, latent_arguments


@triton.jit(
    do_not_specialize=["page_table", "slots", "context_lens", "table_rows", "table_stride", "max_keys", "split_stride"]
)
def _latent_paged(
    q_latent: tensor, q_rope: tensor,
    # The cache, from `latent_arguments`, and how many unused elements lie between its slots.
    latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr, PAGE_SIZE: constexpr,
    latent_blocks: tensor, LATENT_GAP: constexpr, ROPE_GAP: constexpr,
    # The contexts and the results.
    page_table: tensor, slots: tensor, context_lens: tensor, out: tensor, lse: tensor,
    # The strides and sizes. `split_stride` is for the results, and counts heads.
    latent_token_stride: tensor, latent_head_stride: tensor, rope_token_stride: tensor, rope_head_stride: tensor,
    table_rows: tensor, table_stride: tensor, max_keys: tensor, split_stride: tensor,
    scale: tensor, HEADS: constexpr, RANK: constexpr, ROPE: constexpr,
    # A block has BM heads and BN keys.
    BM: constexpr, BN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one split of one token's context, for BM heads."""
    HEAD_BLOCKS: constexpr = (HEADS + BM - 1) // BM
    token = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64)
    heads = tl.program_id(0) % HEAD_BLOCKS * BM + tl.arange(0, BM)
    head = heads[:, None]
    dims = tl.arange(0, block_of(RANK))[None, :]
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    await_inputs(PDL)

    slot = token if slots is None else tl.load(slots + token).to(tl.int64)
    context_len = tl.load(context_lens + token, (slot >= 0) & (slot < table_rows), 0).to(tl.int32)
    context_len = tl.minimum(context_len, max_keys)
    num_blocks = tl.maximum(tl.cdiv(context_len, BN), 0)
    kv_start = num_blocks * split // num_splits * BN
    kv_end = tl.minimum(num_blocks * (split + 1) // num_splits * BN, context_len)

    latent_rows = q_latent + token * latent_token_stride + head.to(tl.int64) * latent_head_stride
    latent_queries = load_rows(latent_rows, head < HEADS, RANK)
    rope_rows = q_rope + token * rope_token_stride + head.to(tl.int64) * rope_head_stride
    rope_queries = load_rows(rope_rows, head < HEADS, ROPE)
    mean, lse_base_2 = attend_latents(
        latent_queries, rope_queries,
        latents=latents, ropes=ropes, scales=scales, CODE=CODE, SPAN=SPAN, latent_blocks=latent_blocks,
        pages=page_table + slot * table_stride, kv_start=kv_start, kv_end=kv_end,
        scale=scale, RANK=RANK, ROPE=ROPE, PAGE_SIZE=PAGE_SIZE, BN=BN, SM=SM, LATENT_GAP=LATENT_GAP, ROPE_GAP=ROPE_GAP,
    )  # fmt: skip
    first_row = split.to(tl.int64) * split_stride + token * HEADS
    tl.store(out + (first_row + head) * RANK + dims, mean, (head < HEADS) & (dims < RANK))
    lse_pointers = lse + first_row + heads
    lse_base_e = tl.where(kv_start < kv_end, lse_base_2 * (1 / LOG2_E), float("-inf"))
    tl.store(lse_pointers, lse_base_e, heads < HEADS)


def slot_stride(cache: Tensor) -> int:
    """Returns the distance between the slots of a cache of [pages, page size, channels]."""
    page_size = cache.shape[1]
    return cache.stride(0) if page_size == 1 else cache.stride(1)


def latent_paged(
    q_latent: Tensor,
    q_rope: Tensor,
    latents: Tensor,
    ropes: Tensor,
    page_table: Tensor,
    slots: Tensor | None,
    context_lens: Tensor,
    scale: float,
    out: Result,
) -> None:
    """Writes each query's weighted mean of latents, and its log-sum-exp.

    The queries are [tokens, heads, channels]. The caches are [pages, page size, channels], with evenly spaced slots.
    """
    num_tokens, num_heads, rank = q_latent.shape
    _, page_size, rope_dim = ropes.shape
    gpu_info = device_info(q_latent.device)
    cache = Cache(keys=latents[:, None], values=ropes[:, None])
    max_keys = page_table.shape[1] * page_size
    tile = latent_tile(num_heads, cache, gpu_info)
    num_programs = num_tokens * triton.cdiv(num_heads, tile.m)

    # If programs fill the multiprocessors evenly, each reads faster alone and double-buffered than beside another.
    idle_multiprocessors = gpu_info.multiprocessors % num_programs
    runs_alone = tile.n == 64 and tile.m == 16 and idle_multiprocessors < gpu_info.multiprocessors / 10
    stages = tile.stages + 1 if runs_alone else tile.stages
    occupied = 2 * num_programs if runs_alone else num_programs  # A program that runs alone takes the room of two.
    num_splits, (partial_out, partial_lse) = plan_splits(out, occupied, max_keys)

    _latent_paged[num_programs, num_splits](
        q_latent=q_latent, latent_token_stride=q_latent.stride(0), latent_head_stride=q_latent.stride(1),
        q_rope=q_rope, rope_token_stride=q_rope.stride(0), rope_head_stride=q_rope.stride(1),
        **latent_arguments(cache, tile), LATENT_GAP=slot_stride(latents) - rank, ROPE_GAP=slot_stride(ropes) - rope_dim,
        page_table=page_table, table_rows=len(page_table), table_stride=page_table.stride(0),
        slots=slots, context_lens=context_lens, max_keys=max_keys,
        out=partial_out, lse=partial_lse, split_stride=num_tokens * num_heads,
        scale=scale * math.log2(math.e), HEADS=num_heads, RANK=rank, ROPE=rope_dim,
        BM=tile.m, BN=tile.n, SM=gpu_info.capability,
        num_warps=tile.warps, num_stages=stages, **dependent_launch(q_latent.device),
    )  # fmt: skip
    if num_splits > 1:
        merge_results(out, (partial_out, partial_lse))


def latent_paged_torch(
    q_latent: Tensor,
    q_rope: Tensor,
    latents: Tensor,
    ropes: Tensor,
    page_table: Tensor,
    slots: Tensor | None,
    context_lens: Tensor,
    scale: float,
    out: Result,
) -> None:
    if page_table.numel() < len(latents):  # Joining the caches copies them, so keep only the pages in use.
        used_pages, new_numbers = page_table.clamp(0, len(latents) - 1).unique(return_inverse=True)
        latents = latents[used_pages]
        ropes = ropes[used_pages]
        page_table = new_numbers.where(used_pages[new_numbers] == page_table, -1)
    queries = torch.cat([q_latent, q_rope], 2)[:, None]
    keys = torch.cat([latents, ropes], 2)[:, :, None]
    values = latents[:, :, None]
    sequences = Sequences(page_table=page_table, slots=slots, context_lens=context_lens)
    output, lse = out
    flash_attention_torch(queries, keys, values, sequences, Scoring(scale), (output[:, None], lse[:, None]))
