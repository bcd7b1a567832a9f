"""Writes keys and values, unchanged, into a paged cache of any strides: [pages, page size, kv heads, head_dim]."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.kv_cache.layout import Cache, Tokens, channel_offsets, channel_run


@triton.jit
def _store_in_pages(
    x: tensor, page_heads: tensor, offsets: tensor, token_stride: tensor, mask: tensor,
    D: constexpr, PAGE_SIZE: constexpr, RUN: constexpr,
) -> None:  # fmt: skip
    """Stores each row of `x` at its offset in a page. `page_heads` point at that page's first token, for its head."""
    dims = tl.arange(0, block_of(D))[None, :]
    rows = page_heads + offsets * (token_stride if RUN is None else RUN)
    tl.store(rows + channel_offsets(dims, PAGE_SIZE, RUN), x, mask & (dims < D))


@triton.jit(do_not_specialize=["targets", "request_slots", "page_table", "table_stride", "num_tokens", "num_pages"])
def _store_slots(
    # The new keys and values, and their caches.
    k: tensor, v: tensor, keys: tensor, values: tensor,
    # Each token's target is a cache slot or, with a page table, a position in its request.
    targets: tensor, request_slots: tensor, page_table: tensor,
    # The strides.
    k_token_stride: tensor, k_head_stride: tensor, v_token_stride: tensor, v_head_stride: tensor,
    keys_page_stride: tensor, keys_token_stride: tensor, keys_head_stride: tensor,
    values_page_stride: tensor, values_token_stride: tensor, values_head_stride: tensor, table_stride: tensor,
    # The sizes. DV is the values' head_dim.
    num_tokens: tensor, num_pages: tensor,
    HEADS: constexpr, D: constexpr, DV: constexpr, PAGE_SIZE: constexpr, K_RUN: constexpr, V_RUN: constexpr,
    BM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM heads, counted through one token after another."""
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    token = rows // HEADS
    head = rows % HEADS
    await_inputs(PDL)

    is_token = token < num_tokens
    key = load_rows(k + token * k_token_stride + head * k_head_stride, is_token, D)
    value = load_rows(v + token * v_token_stride + head * v_head_stride, is_token, DV)
    target = tl.load(targets + token, is_token, -1).to(tl.int64)
    page = target // PAGE_SIZE
    offsets = target % PAGE_SIZE
    if page_table is not None:
        slot = tl.load(request_slots + token, is_token, -1).to(tl.int64)
        page = tl.load(page_table + slot * table_stride + page, slot >= 0, -1).to(tl.int64)

    in_cache = (target >= 0) & (page >= 0) & (page < num_pages)
    key_heads = keys + page * keys_page_stride + head * keys_head_stride
    _store_in_pages(key, key_heads, offsets, keys_token_stride, in_cache, D, PAGE_SIZE, K_RUN)
    value_heads = values + page * values_page_stride + head * values_head_stride
    _store_in_pages(value, value_heads, offsets, values_token_stride, in_cache, DV, PAGE_SIZE, V_RUN)


def store_slots(
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    targets: Tensor,
    request_slots: Tensor | None = None,
    page_table: Tensor | None = None,
) -> None:
    """Writes `k` and `v` [tokens, kv heads, head_dim] into the caches. A target outside them is skipped.

    A target is a cache slot, `page * page size + offset`. With a page table, it is a position in the token's request.
    """
    num_tokens, num_heads, head_dim = k.shape
    value_dim = v.shape[2]
    block_heads = max(1, 2048 // block_of(max(head_dim, value_dim)))
    _store_slots[(triton.cdiv(num_tokens * num_heads, block_heads),)](
        k=k, k_token_stride=k.stride(0), k_head_stride=k.stride(1),
        v=v, v_token_stride=v.stride(0), v_head_stride=v.stride(1),
        keys=keys, keys_page_stride=keys.stride(0), keys_token_stride=keys.stride(1), keys_head_stride=keys.stride(2),
        values=values, values_page_stride=values.stride(0), values_token_stride=values.stride(1),
        values_head_stride=values.stride(2),
        targets=targets, request_slots=request_slots,
        page_table=page_table, table_stride=0 if page_table is None else page_table.stride(0),
        num_tokens=num_tokens, num_pages=len(keys), HEADS=num_heads, D=head_dim, DV=value_dim, PAGE_SIZE=keys.shape[1],
        K_RUN=channel_run(keys), V_RUN=channel_run(values), BM=block_heads, **dependent_launch(k.device),
    )  # fmt: skip


def store_slots_torch(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, targets: Tensor) -> None:
    page_size = keys.shape[1]
    in_cache = (targets >= 0) & (targets < len(keys) * page_size)
    pages = targets[in_cache] // page_size
    offsets = targets[in_cache] % page_size
    keys[pages, offsets] = k[in_cache].unflatten(2, keys.shape[3:])
    values[pages, offsets] = v[in_cache].unflatten(2, values.shape[3:])


def store_tokens(k: Tensor, v: Tensor, cache: Cache, tokens: Tokens) -> None:
    """Writes the keys and values of a step's tokens into the engine's own cache."""
    keys = cache.keys.transpose(1, 2)
    values = cache.values.transpose(1, 2)
    store_slots(k, v, keys, values, tokens.positions, request_slots=tokens.slots, page_table=tokens.page_table)


def store_tokens_torch(k: Tensor, v: Tensor, cache: Cache, tokens: Tokens) -> None:
    page_size = cache.shape[2]
    is_token = tokens.slots >= 0
    positions = tokens.positions[is_token]
    pages = tokens.page_table[tokens.slots[is_token], positions // page_size]
    cache_slots = pages * page_size + positions % page_size
    store_slots_torch(k[is_token], v[is_token], cache.keys.transpose(1, 2), cache.values.transpose(1, 2), cache_slots)
