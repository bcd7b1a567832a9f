"""The inner loops of paged attention, which fold blocks of cached keys and values into an online softmax.

The softmax is in base 2. Its state is a tuple of three: `acc`, the weighted sum of values; `row_max`, each query's
highest score so far; and `row_sum`, the sum of its weights.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.device.loads import load_within
from hocket.kernels.kv_cache.dequantize import join_planes, load_planes, num_planes, operand_type, split_planes

# The first `row_max` is finite, so that a query that has seen no key yet subtracts it from itself without a NaN.
NO_SCORE = constexpr(-1e30)
LOG2_E = constexpr(1.4426950408889634)


@triton.jit
def cache_slot_of(
    pages: tensor, position: tensor, kv_head: tensor, KV_HEADS: constexpr, PAGE_SIZE: constexpr
) -> tensor:
    """Returns where a position lies in a cache seen as [cache slots, head_dim]. `pages` is the request's page table."""
    page = tl.load(pages + position // PAGE_SIZE)
    return (page * KV_HEADS + kv_head) * PAGE_SIZE + position % PAGE_SIZE


@triton.jit
def query_and_head(rows: tensor, QUERIES: constexpr, HEADS: constexpr) -> tuple[tensor, tensor]:
    """Returns what each row stands for, where a request has QUERIES tokens with HEADS consecutive rows each."""
    if QUERIES == 1:
        query = tl.zeros_like(rows)
        head = rows
    else:
        query = rows // HEADS
        head = rows % HEADS
    return query, head


@triton.jit
def empty_state(BM: constexpr, BD: constexpr) -> tuple[tensor, tensor, tensor]:
    acc = tl.zeros((BM, BD), tl.float32)
    row_max = tl.full((BM,), NO_SCORE, tl.float32)
    row_sum = tl.zeros((BM,), tl.float32)
    return acc, row_max, row_sum


@triton.jit
def log_sum_exp(row_max: tensor, row_sum: tensor) -> tensor:
    """Returns the log-sum-exp of a softmax state, in base e. It is minus infinity for a query that saw no key."""
    saw_nothing = row_sum == 0
    lse_base_2 = row_max + tl.log2(tl.maximum(row_sum, 1e-30))
    return tl.where(saw_nothing, float("-inf"), lse_base_2 * (1 / LOG2_E))


@triton.jit
def add_sink(acc: tensor, row_max: tensor, row_sum: tensor, sink: tensor) -> tuple[tensor, tensor, tensor]:
    """Folds in an attention sink: one more score, in base e, whose value is zero."""
    sink *= LOG2_E
    new_max = tl.maximum(row_max, sink)
    rescale = tl.exp2(row_max - new_max)
    acc = acc * rescale[:, None]
    row_sum = row_sum * rescale + tl.exp2(sink - new_max)
    return acc, new_max, row_sum


@triton.jit
def fold_block(state: tl.tuple, scores: tensor, v: tensor, scale: tensor) -> tuple[tensor, tensor, tensor]:
    """Folds in a block of values. `scores` [queries, keys] are yet to be multiplied by `scale`, which is positive."""
    acc, row_max, row_sum = state
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    return acc, new_max, row_sum


@triton.jit
def _load_block(
    data: tensor, scales: tensor, first_slot: tensor, written: tensor,
    D: constexpr, BN: constexpr, BD: constexpr, CODE: constexpr, SPAN: constexpr, DTYPE: constexpr, SM: constexpr,
) -> tensor:  # fmt: skip
    """Loads [BN, BD] keys or values from consecutive cache slots. `written` masks the slots, or is None."""
    rows = tl.arange(0, BN)[:, None]
    dims = tl.arange(0, BD)[None, :]
    if CODE is not None:
        planes = load_planes(data, scales, first_slot.to(tl.int64) + rows, written, 1, D, CODE, SPAN, DTYPE, SM)
        block = join_planes(planes)
    else:
        pointers = data + (first_slot.to(tl.int64) * D + (rows * D + dims))
        if written is None:
            block = load_within(pointers, dims, D, BD)
        else:
            block = tl.load(pointers, written & (dims < D), 0)
    return block


@triton.jit
def _mask_scores(
    scores: tensor, key_positions: tensor, query_positions: tensor, context_len: tensor,
    WINDOW: constexpr, CAUSAL: constexpr,
) -> tensor:  # fmt: skip
    last_visible = query_positions if CAUSAL else context_len - 1
    visible = key_positions[None, :] <= last_visible
    if WINDOW is not None:
        visible &= key_positions[None, :] > query_positions - WINDOW
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def attend_blocks(
    q: tensor, state: tl.tuple,
    # The cache. With TMA, `keys` and `values` are tensor descriptors.
    keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr,
    # The blocks to read.
    kv_head: tensor, pages: tensor, first_block: tensor, end_block: tensor,
    # The mask. Without `query_positions` there is none. With `first_masked_block`, earlier blocks skip it.
    first_masked_block: tensor, query_positions: tensor,
    context_len: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, D: constexpr, PAGE_SIZE: constexpr, BN: constexpr,
    RAGGED: constexpr, TMA: constexpr, STAGES: constexpr, SM: constexpr, CAUSAL: constexpr = True,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Folds blocks of BN cached tokens into `state`, for the queries `q` [BM, BD].

    The blocks may reach past `context_len` only if they are RAGGED.
    """
    BD: constexpr = q.shape[1]
    # Looking up each page one iteration early leaves all of the pipeline's stages to the copies.
    LOOK_AHEAD: constexpr = TMA or KEYS is not None or VALUES is not None
    acc, row_max, row_sum = state
    offsets = tl.arange(0, BN)
    queries = q.to(operand_type(KEYS, q.dtype))
    if LOOK_AHEAD:
        first_position = tl.minimum(first_block * BN, (context_len - 1) // BN * BN)
        cache_slot = cache_slot_of(pages, first_position, kv_head, KV_HEADS, PAGE_SIZE)

    for block in tl.range(first_block, end_block, num_stages=STAGES):
        key_positions = block * BN + offsets
        if not LOOK_AHEAD:
            cache_slot = cache_slot_of(pages, block * BN, kv_head, KV_HEADS, PAGE_SIZE)
        if TMA:
            k = keys.load([cache_slot, 0])
            v = values.load([cache_slot, 0])
        else:
            written = key_positions[:, None] < context_len if RAGGED else None
            k = _load_block(keys, key_scales, cache_slot, written, D, BN, BD, KEYS, SPAN, q.dtype, SM)
            v = _load_block(values, value_scales, cache_slot, written, D, BN, BD, VALUES, SPAN, q.dtype, SM)
        if LOOK_AHEAD:
            next_block = tl.minimum(block + 1, end_block - 1)
            cache_slot = cache_slot_of(pages, next_block * BN, kv_head, KV_HEADS, PAGE_SIZE)

        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if query_positions is not None:
            if first_masked_block is None:  # noqa: SIM114 (this test is static, and the next is not)
                scores = _mask_scores(scores, key_positions, query_positions, context_len, WINDOW, CAUSAL)
            elif block >= first_masked_block:
                scores = _mask_scores(scores, key_positions, query_positions, context_len, WINDOW, CAUSAL)
        acc, row_max, row_sum = fold_block((acc, row_max, row_sum), scores, v, scale)
    return acc, row_max, row_sum


@triton.jit
def _sum_over_warps(x: tensor) -> tensor:
    """Sums the last of three axes in one pass through shared memory. `tl.sum` would outlast a short context."""
    if x.shape[2] == 1:
        total = tl.reshape(x, (x.shape[0], x.shape[1]))
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
        total = _sum_over_warps(even + odd)
    return total


@triton.jit
def attend_quantized(
    # The queries are BG rows from `first_row` on, as `query_and_head` counts them.
    q: tensor, q_stride: tensor, first_row: tensor, QUERIES: constexpr, CAUSAL: constexpr,
    # The cache.
    keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr,
    # The blocks to read.
    kv_head: tensor, pages: tensor, first_block: tensor, end_block: tensor,
    context_len: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, PAGE_SIZE: constexpr,
    BG: constexpr, BN: constexpr, WARPS: constexpr, SM: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Returns the softmax state over blocks of a quantized cache. `q` points at the first token's GROUP heads.

    Each warp takes blocks of its own, so none waits for another's scores: the first axis of every tensor is the warp.
    The cache is the left operand of both products, because a few queries waste least on the right.
    """
    DTYPE: constexpr = q.dtype.element_ty
    KEY_PLANES: constexpr = num_planes(KEYS)
    VALUE_PLANES: constexpr = num_planes(VALUES)
    warp = tl.arange(0, WARPS)[:, None, None]
    offsets = tl.arange(0, BN)
    rows = first_row + tl.arange(0, BG)[None, :, None]
    query, head = query_and_head(rows, QUERIES, GROUP)
    q_rows = q + query * q_stride + head * D
    # Adding `0 * warp` gives each warp a copy of the queries: [WARPS, BG, D].
    queries = tl.load(q_rows + tl.arange(0, D)[None, None, :] + 0 * warp, rows < QUERIES * GROUP, 0)
    query_planes = split_planes(queries.to(operand_type(KEYS, DTYPE)), KEY_PLANES)

    accs: tl.tuple = ()  # one for each plane of the values
    for _ in tl.static_range(VALUE_PLANES):
        zeros = tl.zeros((WARPS, D // VALUE_PLANES, BG), tl.float32)
        accs = accs + (zeros,)  # noqa: RUF005 (Triton cannot unpack)
    row_max = tl.full((WARPS, 1, BG), NO_SCORE, tl.float32)
    row_sum = tl.zeros((WARPS, BN, BG), tl.float32)  # It is summed over the keys only after the loop.
    query_ends = context_len  # Each query's position, plus one.
    if QUERIES > 1:
        query_ends += (first_row + tl.arange(0, BG)[None, None, :]) // GROUP - (QUERIES - 1)
    kv_end = tl.minimum(context_len, end_block * BN)
    last_block = tl.maximum(end_block - 1, 0)
    next_slot = cache_slot_of(pages, tl.minimum(first_block + warp, last_block) * BN, kv_head, KV_HEADS, PAGE_SIZE)

    for block in range(first_block, end_block, WARPS):
        down = offsets[None, :, None]  # Keys are loaded as [WARPS, BN, channels],
        across = offsets[None, None, :]  # and values as [WARPS, channels, BN].
        start = (block + warp) * BN
        cache_slot = next_slot.to(tl.int64)
        visible = start + down < kv_end
        k = load_planes(keys, key_scales, cache_slot + down, visible, 2, D, KEYS, SPAN, DTYPE, SM)
        value_slots = cache_slot + across
        v = load_planes(values, value_scales, value_slots, start + across < kv_end, 1, D, VALUES, SPAN, DTYPE, SM)
        next_block = tl.minimum(block + WARPS + warp, last_block)
        next_slot = cache_slot_of(pages, next_block * BN, kv_head, KV_HEADS, PAGE_SIZE)

        scores = tl.zeros(row_sum.shape, tl.float32)
        for plane in tl.static_range(KEY_PLANES):
            scores = tl.dot(k[plane], tl.trans(query_planes[plane], 0, 2, 1), scores, input_precision="ieee")
        if CAUSAL and QUERIES > 1:
            visible &= start + down < query_ends
        if WINDOW is not None:
            visible &= start + down >= query_ends - WINDOW
        scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True) * scale)
        weights = tl.exp2(scores * scale - new_max)
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + weights
        weights = weights.to(v[0].dtype)
        new_accs: tl.tuple = ()
        for plane in tl.static_range(VALUE_PLANES):
            plane_acc = tl.dot(v[plane], weights, accs[plane] * rescale, input_precision="ieee")
            new_accs = new_accs + (plane_acc,)  # noqa: RUF005
        accs = new_accs

    # Merge the states of the warps.
    overall_max = tl.max(row_max, 0)
    rescale = tl.exp2(row_max - overall_max[None, :, :])
    planes: tl.tuple = ()
    for plane in tl.static_range(VALUE_PLANES):
        planes = planes + (tl.trans(accs[plane] * rescale, 0, 2, 1),)  # noqa: RUF005
    acc = _sum_over_warps(tl.trans(join_planes(planes), 1, 2, 0))
    overall_max = tl.reshape(overall_max, (BG,))
    overall_sum = tl.sum(tl.sum(row_sum * rescale, 1), 0)
    return acc, overall_max, overall_sum
