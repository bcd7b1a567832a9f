"""Writes keys and values as they are into a paged cache of any strides, seen as [pages, page size, kv heads, size]."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.kv_cache.layout import Cache, Tokens, channels_of, run_of


@triton.jit
def _store_rows(
    x: tensor, heads: tensor, places: tensor, stride: tensor, live: tensor,
    D: constexpr, PAGE: constexpr, RUN: constexpr,
) -> None:  # fmt: skip
    d = tl.arange(0, block_of(D))[None, :]
    tl.store(heads + places * (stride if RUN is None else RUN) + channels_of(d, PAGE, RUN), x, live & (d < D))


@triton.jit(do_not_specialize=["slots", "rows", "table", "table_stride", "count", "page_count"])
def _store_slots(
    k: tensor, v: tensor, keys: tensor, values: tensor, slots: tensor, rows: tensor, table: tensor,
    k_token: tensor, k_head: tensor, v_token: tensor, v_head: tensor,
    keys_page: tensor, keys_place: tensor, keys_head: tensor, values_page: tensor, values_place: tensor,
    values_head: tensor, table_stride: tensor, count: tensor, page_count: tensor,
    HEADS: constexpr, D: constexpr, DV: constexpr, PAGE: constexpr, K_RUN: constexpr, V_RUN: constexpr,
    BM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM heads, of one token after another. With a `table`, the `slots` are positions in its `rows`."""
    m = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    token, head = m // HEADS, m % HEADS
    await_inputs(PDL)
    live = token < count
    key = load_rows(k + token * k_token + head * k_head, live, D)
    value = load_rows(v + token * v_token + head * v_head, live, DV)
    slot = tl.load(slots + token, live, -1).to(tl.int64)
    page, places = slot // PAGE, slot % PAGE
    if table is not None:
        row = tl.load(rows + token, live, -1).to(tl.int64)
        page = tl.load(table + row * table_stride + page, row >= 0, -1).to(tl.int64)
    live = (slot >= 0) & (page >= 0) & (page < page_count)
    _store_rows(key, keys + page * keys_page + head * keys_head, places, keys_place, live, D, PAGE, K_RUN)
    _store_rows(value, values + page * values_page + head * values_head, places, values_place, live, DV, PAGE, V_RUN)


def store_slots(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor,
    rows: Tensor | None = None, table: Tensor | None = None,
) -> None:  # fmt: skip
    """`k` and `v` are [tokens, kv heads, size]. A slot is `page * page size + place`, and one outside is skipped."""
    (count, heads, size), value_size = k.shape, v.shape[2]
    block = max(1, 2048 // block_of(max(size, value_size)))
    _store_slots[(triton.cdiv(count * heads, block),)](
        k, v, keys, values, slots, rows, table, *k.stride()[:2], *v.stride()[:2], *keys.stride()[:3],
        *values.stride()[:3], 0 if table is None else table.stride(0), count, len(keys),
        heads, size, value_size, keys.shape[1], run_of(keys), run_of(values), block, **dependent_launch(k.device),
    )  # fmt: skip


def store_slots_torch(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    page_size = keys.shape[1]
    live = (slots >= 0) & (slots < len(keys) * page_size)
    for x, cache in (k, keys), (v, values):
        cache[slots[live] // page_size, slots[live] % page_size] = x[live].unflatten(2, cache.shape[3:])


def store_tokens(k: Tensor, v: Tensor, cache: Cache, tokens: Tokens) -> None:
    keys, values = cache.keys.transpose(1, 2), cache.values.transpose(1, 2)
    store_slots(k, v, keys, values, tokens.positions, tokens.slots, tokens.page_table)


def store_tokens_torch(k: Tensor, v: Tensor, cache: Cache, tokens: Tokens) -> None:
    live, page_size = tokens.slots >= 0, cache.shape[2]
    positions = tokens.positions[live]
    slots = tokens.page_table[tokens.slots[live], positions // page_size] * page_size + positions % page_size
    store_slots_torch(k[live], v[live], cache.keys.transpose(1, 2), cache.values.transpose(1, 2), slots)
