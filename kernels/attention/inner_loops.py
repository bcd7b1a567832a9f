"""Attention's inner loops, which fold cached keys and values into a running softmax in base 2.

Its state is the weighted values, the highest score, and the sum of the weights.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.device.loads import load_within
from hocket.kernels.kv_cache.dequantize import in_planes, interleaved, load_planes, operand_type, planes_of

# Finite, so that a query that has seen no key yet subtracts it from itself without a NaN.
NO_SCORE = constexpr(-1e30)
LOG2_E = constexpr(1.4426950408889634)


@triton.jit
def slot_of(pages: tensor, first: tensor, kv_head: tensor, KV_HEADS: constexpr, PAGE: constexpr) -> tensor:
    """Where the keys from position `first` on lie, in a cache seen as [slots, head size]."""
    return (tl.load(pages + first // PAGE) * KV_HEADS + kv_head) * PAGE + first % PAGE


@triton.jit
def no_state(BM: constexpr, BD: constexpr) -> tuple[tensor, tensor, tensor]:
    return tl.zeros((BM, BD), tl.float32), tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BM,), tl.float32)


@triton.jit
def with_sink(total: tensor, top: tensor, mass: tensor, sink: tensor) -> tuple[tensor, tensor, tensor]:
    """Folds in one more score, in base e, whose value is zero."""
    sink *= LOG2_E
    new_top = tl.maximum(top, sink)
    decay = tl.exp2(top - new_top)
    return total * decay[:, None], new_top, mass * decay + tl.exp2(sink - new_top)


@triton.jit
def fold(state: tl.tuple, scores: tensor, v: tensor, scale: tensor) -> tuple[tensor, tensor, tensor]:
    """Folds in a block of values, whose `scores` are yet to be multiplied by a positive `scale`."""
    total, top, mass = state
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
    return total, new_top, mass * decay + tl.sum(weights, 1)


@triton.jit
def _load_block(
    data: tensor, scales: tensor, slot: tensor, written: tensor, D: constexpr, BN: constexpr, BD: constexpr,
    CODE: constexpr, SPAN: constexpr, DTYPE: constexpr, SM: constexpr,
) -> tensor:  # fmt: skip
    n, d = tl.arange(0, BN)[:, None], tl.arange(0, BD)[None, :]
    if CODE is not None:
        block = interleaved(load_planes(data, scales, slot.to(tl.int64) + n, written, 1, D, CODE, SPAN, DTYPE, SM))
    elif written is None:
        block = load_within(data + (slot.to(tl.int64) * D + (n * D + d)), d, D, BD)
    else:
        block = tl.load(data + (slot.to(tl.int64) * D + (n * D + d)), written & (d < D), 0)
    return block


@triton.jit
def attend(
    q: tensor, state: tl.tuple, keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr, kv_head: tensor, pages: tensor,
    begin: tensor, end: tensor, masked_from: tensor, positions: tensor, length: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, D: constexpr, PAGE: constexpr, BN: constexpr,
    RAGGED: constexpr, TMA: constexpr, STAGES: constexpr, SM: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Blocks `begin` to `end`. Only RAGGED ones may reach past `length`. With TMA, the cache comes as descriptors."""
    BD: constexpr = q.shape[1]
    EARLY: constexpr = TMA or KEYS is not None or VALUES is not None
    total, top, mass = state
    n, queries = tl.arange(0, BN), q.to(operand_type(KEYS, q.dtype))
    if EARLY:  # Looking up each page a turn early leaves all of the pipeline's stages to the copies.
        slot = slot_of(pages, tl.minimum(begin * BN, (length - 1) // BN * BN), kv_head, KV_HEADS, PAGE)
    for block in tl.range(begin, end, num_stages=STAGES):
        seen = block * BN + n
        if not EARLY:
            slot = slot_of(pages, block * BN, kv_head, KV_HEADS, PAGE)
        if TMA:
            k, v = keys.load([slot, 0]), values.load([slot, 0])
        else:
            written = seen[:, None] < length if RAGGED else None
            k = _load_block(keys, key_scales, slot, written, D, BN, BD, KEYS, SPAN, q.dtype, SM)
            v = _load_block(values, value_scales, slot, written, D, BN, BD, VALUES, SPAN, q.dtype, SM)
        if EARLY:
            slot = slot_of(pages, tl.minimum(block + 1, end - 1) * BN, kv_head, KV_HEADS, PAGE)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if positions is None:
            pass
        elif masked_from is None:  # noqa: SIM114
            scores = _visible(scores, seen, positions, WINDOW)
        elif block >= masked_from:
            scores = _visible(scores, seen, positions, WINDOW)
        total, top, mass = fold((total, top, mass), scores, v, scale)
    return total, top, mass


@triton.jit
def _visible(scores: tensor, seen: tensor, positions: tensor, WINDOW: constexpr) -> tensor:
    visible = seen[None, :] <= positions
    if WINDOW is not None:
        visible &= seen[None, :] > positions - WINDOW
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _sum_last(x: tensor) -> tensor:
    """Over warps, in one pass through shared memory. `tl.sum` would take longer than a short context does."""
    if x.shape[2] == 1:
        total = tl.reshape(x, (x.shape[0], x.shape[1]))
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
        total = _sum_last(even + odd)
    return total


@triton.jit
def attend_planes(
    q: tensor, keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr, kv_head: tensor, pages: tensor,
    begin: tensor, end: tensor, length: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, PAGE: constexpr,
    BG: constexpr, BN: constexpr, WARPS: constexpr, SM: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """The state for the GROUP queries at `q`, of one token, over blocks `begin` to `end` of a quantized cache.

    Each warp takes blocks of its own, so none waits for another's scores. The cache is the left operand of both
    products, because a few queries waste least on the right.
    """
    DTYPE: constexpr = q.dtype.element_ty
    KP: constexpr = planes_of(KEYS)
    VP: constexpr = planes_of(VALUES)
    warp, n, g = tl.arange(0, WARPS)[:, None, None], tl.arange(0, BN), tl.arange(0, BG)[None, :, None]
    whole = tl.load(q + g * D + tl.arange(0, D)[None, None, :] + 0 * warp, g < GROUP, 0)
    queries = in_planes(whole.to(operand_type(KEYS, DTYPE)), KP)
    totals: tl.tuple = ()
    for _ in tl.static_range(VP):
        totals = totals + (tl.zeros((WARPS, D // VP, BG), tl.float32),)  # noqa: RUF005 (Triton cannot unpack)
    top, mass = tl.full((WARPS, 1, BG), NO_SCORE, tl.float32), tl.zeros((WARPS, BN, BG), tl.float32)
    stop, last = tl.minimum(length, end * BN), tl.maximum(end - 1, 0)
    slot = slot_of(pages, tl.minimum(begin + warp, last) * BN, kv_head, KV_HEADS, PAGE)
    for block in range(begin, end, WARPS):
        down, across, first = n[None, :, None], n[None, None, :], (block + warp) * BN
        slots, visible = slot.to(tl.int64), first + down < stop
        k = load_planes(keys, key_scales, slots + down, visible, 2, D, KEYS, SPAN, DTYPE, SM)
        v = load_planes(values, value_scales, slots + across, first + across < stop, 1, D, VALUES, SPAN, DTYPE, SM)
        slot = slot_of(pages, tl.minimum(block + WARPS + warp, last) * BN, kv_head, KV_HEADS, PAGE)
        scores = tl.zeros(mass.shape, tl.float32)
        for j in tl.static_range(KP):
            scores = tl.dot(k[j], tl.trans(queries[j], 0, 2, 1), scores, input_precision="ieee")
        if WINDOW is not None:
            visible &= first + down >= length - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True) * scale)
        weights, decay = tl.exp2(scores * scale - new_top), tl.exp2(top - new_top)
        top, mass, weights = new_top, mass * decay + weights, weights.to(v[0].dtype)
        sums: tl.tuple = ()
        for j in tl.static_range(VP):
            sums = sums + (tl.dot(v[j], weights, totals[j] * decay, input_precision="ieee"),)  # noqa: RUF005
        totals = sums
    highest = tl.max(top, 0)
    decay = tl.exp2(top - highest[None, :, :])
    planes: tl.tuple = ()
    for j in tl.static_range(VP):
        planes = planes + (tl.trans(totals[j] * decay, 0, 2, 1),)  # noqa: RUF005
    total = _sum_last(tl.trans(interleaved(planes), 1, 2, 0))
    return total, tl.reshape(highest, (BG,)), tl.sum(tl.sum(mass * decay, 1), 0)
