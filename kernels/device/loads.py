"""Reads from memory inside a kernel, for sizes that need not fill their blocks."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.constexpr_function
def block_of(size: int) -> int:
    """The smallest power of two that holds `size`, and at least the 16 that tensor cores need."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def load_rows(rows: tensor, live: tensor, SIZE: constexpr) -> tensor:
    """Loads SIZE numbers from each pointer in `rows` [M, 1] where `live` [M, 1] is set. Zeros fill the block."""
    columns = tl.arange(0, block_of(SIZE))[None, :]
    return tl.load(rows + columns, live & (columns < SIZE), 0)


@triton.jit
def load_within(pointers: tensor, k: tensor, K: constexpr, BK: constexpr, ONCE: constexpr = False) -> tensor:
    """Loads a slice of depth BK, with zeros where `k` reaches K. Data that is read only ONCE is evicted first."""
    EVICT: constexpr = "evict_first" if ONCE else ""
    if constexpr(K) % BK == 0:
        values = tl.load(pointers, eviction_policy=EVICT)
    else:
        values = tl.load(pointers, k < K, 0.0, eviction_policy=EVICT)
    return values


@triton.jit
def prefetch(rows: tensor, COUNT: constexpr) -> None:
    """Starts moving COUNT numbers from each pointer in `rows` into L2. Both must be multiples of 16 bytes."""
    num_bytes = tl.full(rows.shape, COUNT * rows.dtype.element_ty.primitive_bitwidth // 8, tl.int32)
    # Triton gives an element to every thread, so with fewer rows than threads all but the first copy must sit out.
    num_rows = tl.full(rows.shape, rows.shape[0], tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.lt.u32 first, $0, $3;"
        " @first cp.async.bulk.prefetch.L2.global [$1], $2; }",
        constraints="=&r,l,r,r",
        args=[rows, num_bytes, num_rows],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
