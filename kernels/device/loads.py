"""Reads from memory inside a kernel, for sizes that need not fill their blocks."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.constexpr_function
def block_of(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def load_rows(rows: tensor, live: tensor, SIZE: constexpr) -> tensor:
    """`rows` and `live` are columns. Zeros fill the block."""
    d = tl.arange(0, block_of(SIZE))[None, :]
    return tl.load(rows + d, live & (d < SIZE), 0)


@triton.jit
def load_within(pointers: tensor, k: tensor, K: constexpr, BK: constexpr, ONCE: constexpr = False) -> tensor:
    """Loads a slice of depth BK, with zeros where `k` passes K. What is read ONCE leaves the caches first."""
    EVICT: constexpr = "evict_first" if ONCE else ""
    if constexpr(K) % BK == 0:
        values = tl.load(pointers, eviction_policy=EVICT)
    else:
        values = tl.load(pointers, k < K, 0.0, eviction_policy=EVICT)
    return values


@triton.jit
def prefetch(rows: tensor, COUNT: constexpr) -> None:
    """Starts moving COUNT numbers from each of `rows` into L2. Both must be multiples of 16 bytes."""
    size = tl.full(rows.shape, COUNT * rows.dtype.element_ty.primitive_bitwidth // 8, tl.int32)
    # Triton gives an element to every thread, so with fewer rows than threads all but the first copy must sit out.
    tl.inline_asm_elementwise(
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.lt.u32 first, $0, $3;"
        " @first cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r,r", [rows, size, tl.full(rows.shape, rows.shape[0], tl.int32)], tl.int32, False, 1,
    )  # fmt: skip
