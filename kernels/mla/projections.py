"""What comes before and after attention to latents: the cache write, and the products of decoding tokens with `up`.

Both products run from the first decoding token to the last. What they make of a prompt in between is never used.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.quantize import store_heads
from hocket.kernels.mla.layer import MLAWeights, load_turned


@triton.jit
def _decoding_span(splits: tensor, count: tensor) -> tuple[tensor, tensor]:
    i = tl.arange(0, 512)
    first, stop = tl.full(i.shape, 2**30, tl.int32), tl.zeros(i.shape, tl.int32)
    for start in range(0, count, 512):
        work, listed = splits + (start + i) * 8, start + i < count
        token, live = tl.load(work, listed, 0), tl.load(work + 4, listed, 0) > 0
        first, stop = tl.where(live, tl.minimum(first, token), first), tl.where(live, tl.maximum(stop, token + 1), stop)
    return tl.min(first), tl.max(stop)


@triton.jit
def _store(
    kv: tensor, norm: tensor, angles: tensor, fresh: tensor, latents: tensor, ropes: tensor, scales: tensor,
    CODE: constexpr, SPAN: constexpr, rows: tensor, positions: tensor, table: tensor, token: tensor, count: tensor,
    kv_stride: tensor, table_stride: tensor, eps: tensor,
    RANK: constexpr, ROPE: constexpr, INTERLEAVED: constexpr, PAGE: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    HALF: constexpr = RANK // 2
    d, r = tl.arange(0, block_of(HALF))[None, :], tl.arange(0, block_of(ROPE))[None, :]
    row, position = tl.load(rows + token, token < count, -1), tl.load(positions + token, token < count, 0)
    live, source, copy = row >= 0, kv + token * kv_stride, fresh + token * (RANK + ROPE)
    slots = tl.load(table + row * table_stride + position // PAGE, live, 0).to(tl.int64) * PAGE + position % PAGE
    gain_a, gain_b = tl.load(norm + d, d < HALF, 0), tl.load(norm + HALF + d, d < HALF, 0)
    await_inputs(PDL)
    a, b = load_rows(source, live, HALF).to(tl.float32), load_rows(source + HALF, live, HALF).to(tl.float32)
    turned = load_turned(source + RANK, live, angles, position, ROPE, INTERLEAVED)
    inverse = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / RANK + eps)
    a, b = a * inverse * gain_a, b * inverse * gain_b
    store_heads(a, b, latents, scales, slots, live, RANK, CODE, SPAN, SM)
    tl.store(ropes + slots * ROPE + r, turned, live & (r < ROPE))
    tl.store(copy + d, a, (token < count) & (d < HALF))
    tl.store(copy + HALF + d, b, (token < count) & (d < HALF))
    tl.store(copy + RANK + r, turned, (token < count) & (r < ROPE))


@triton.jit(do_not_specialize=["count", "split_count", "teams"])
def _store_and_absorb(
    q: tensor, kv: tensor, norm: tensor, angles: tensor, up: tensor, fresh: tensor, absorbed: tensor,
    latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr,
    rows: tensor, positions: tensor, table: tensor, splits: tensor, count: tensor, split_count: tensor, teams: tensor,
    q_stride: tensor, kv_stride: tensor, table_stride: tensor, eps: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr, INTERLEAVED: constexpr,
    PAGE: constexpr, BT: constexpr, BM: constexpr, BN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BN channels of one head's absorbed queries, for its team's blocks of BM tokens. Or, after all
    teams, the cache write of BT tokens."""
    SLICES: constexpr = (RANK + BN - 1) // BN
    program = tl.program_id(0)
    if program < teams * HEADS * SLICES:
        team, head = program // (HEADS * SLICES), (program // SLICES % HEADS).to(tl.int64)
        k, n = tl.arange(0, block_of(NOPE))[:, None], program % SLICES * BN + tl.arange(0, BN)[None, :]
        weights = tl.load(up + (head * (NOPE + VALUE) + k) * RANK + n, (k < NOPE) & (n < RANK), 0)
        first, stop = _decoding_span(splits, split_count)
        await_inputs(PDL)
        for start in range(first + team * BM, stop, teams * BM):
            token = (start + tl.arange(0, BM)[:, None]).to(tl.int64)
            row = tl.load(rows + token, token < stop, -1).to(tl.int64)
            queries = load_rows(q + token * q_stride + head * (NOPE + ROPE), token < stop, NOPE)
            product = tl.dot(queries, weights, input_precision="ieee")
            tl.store(absorbed + (row * HEADS + head) * RANK + n, product, (row >= 0) & (n < RANK))
    else:
        tokens = (program - teams * HEADS * SLICES).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
        _store(
            kv, norm, angles, fresh, latents, ropes, scales, CODE, SPAN, rows, positions, table, tokens, count,
            kv_stride, table_stride, eps, RANK, ROPE, INTERLEAVED, PAGE, SM, PDL,
        )  # fmt: skip


@triton.jit(do_not_specialize=["split_count"])
def _project_values(
    sums: tensor, up: tensor, rows: tensor, splits: tensor, split_count: tensor, out: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr,
    BM: constexpr, BN: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BN channels of one head's values, for its team's blocks of BM tokens."""
    n, head, m = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1).to(tl.int64), tl.arange(0, BM)[:, None]
    weights = load_rows(up + (head * (NOPE + VALUE) + NOPE + n[:, None]) * RANK, n[:, None] < VALUE, RANK)
    first, stop = _decoding_span(splits, split_count)
    first, step = first + tl.program_id(2) * BM, tl.num_programs(2) * BM
    row = tl.load(rows + first + m, first + m < stop, -1)
    await_inputs(PDL)
    for start in range(first, stop, step):
        latents = load_rows(sums + (row.to(tl.int64) * HEADS + head) * RANK, row >= 0, RANK)
        product = tl.dot(latents, tl.trans(weights), input_precision="ieee")
        results = out + ((start + m).to(tl.int64) * HEADS + head) * VALUE + n[None, :]
        tl.store(results, product, (row >= 0) & (n[None, :] < VALUE))
        row = tl.load(rows + start + step + m, start + step + m < stop, -1)


def _teams(tokens: Tokens, work: AttentionWork, heads: int, block: int) -> int:
    """Programs that hold the same weights and take turns at the tokens."""
    return min(triton.cdiv(min(len(tokens.slots), len(work.splits)), block), max(1, 64 // heads))


def store_and_absorb(
    q: Tensor, kv: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork
) -> tuple[Tensor, Tensor]:
    """Returns what it cached, [tokens, rank + rope size], and the absorbed queries, [rows, heads, rank]."""
    (heads, rank, *_), (latents, ropes, scales, _, code, _, span) = layer.sizes, cache.arguments()
    fresh, absorbed = kv.new_empty(kv.shape), q.new_empty(len(tokens.page_table), heads, rank)
    stored, m, n = 4, 32, min(block_of(rank), 256 // q.itemsize)
    teams = _teams(tokens, work, heads, m)
    _store_and_absorb[(teams * heads * triton.cdiv(rank, n) + triton.cdiv(len(q), stored),)](
        q, kv, layer.norm.weight, layer.angles, layer.up, fresh, absorbed, latents, ropes, scales, code, span,
        *tokens, work.splits, len(q), len(work.splits), teams, q.stride(0), kv.stride(0), tokens.page_table.stride(0),
        layer.norm.eps, *layer.sizes, layer.interleaved, cache.shape[2], stored, m, n, device_info(q.device).capability,
        num_stages=2, enable_fp_fusion=not cache.quantized, **dependent_launch(q.device),
    )  # fmt: skip
    return fresh, absorbed


def project_values(sums: Tensor, layer: MLAWeights, tokens: Tokens, work: AttentionWork, out: Tensor) -> None:
    """Writes `out` for the tokens of `work.splits`, from their weighted sums of latents, [rows, heads, rank]."""
    m = n = 64 // out.itemsize
    _project_values[triton.cdiv(layer.value_size, n), len(layer.up), _teams(tokens, work, len(layer.up), m)](
        sums, layer.up, tokens.slots, work.splits, len(work.splits), out, *layer.sizes, m, n,
        num_stages=1, **dependent_launch(out.device),
    )  # fmt: skip
