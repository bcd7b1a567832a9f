"""Sums a few tokens over GPUs that map each other's memory, fused with the residual add and RMSNorm.

Each rank has a mailbox. `publish` writes a rank's part into its peers', and counts the arrival there; `finish` waits
for the count. In one shot every rank gets every part. In two, token t's parts go only to rank t % size, whose `relay`
sends their sum to all: a second hop for less traffic. Parts are added in the ranks' order, so all get the same bits.

A token's rounds alternate between two sides of the mailbox. A rank publishes round n + 2 only after it has every peer's
part of round n + 1, which each sent after it had read round n. So nothing is overwritten early, with no barrier, and
with no state on the host that a CUDA graph would freeze.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs
from hocket.kernels.norm import Norm, normalized, rms_norm_torch, row_launch
from hocket.kernels.quant.activations import QuantizedActivations, in_groups, rounding_arguments, store_rounded


class SymmetricBuffer(NamedTuple):
    inbox: Tensor  # [2, ranks, tokens, hidden]
    arrivals: Tensor  # [2, tokens] int32
    distances: Tensor  # [ranks] int64: bytes from these two to the same in each rank's mailbox
    sides: Tensor  # [tokens] int32: the side that each token uses next
    stalled: Tensor  # [1] int32 in the host's memory: set once a wait has given up. Sums are wrong from then on
    rank: int
    patience: int  # milliseconds


def symmetric_buffer_bytes(ranks: int, tokens: int, hidden: int, dtype: torch.dtype) -> int:
    return _counter_bytes(tokens) + -(-2 * ranks * tokens * hidden * dtype.itemsize // 256) * 256


def _counter_bytes(tokens: int) -> int:
    return -(-8 * tokens // 256) * 256


def open_symmetric_buffer(
    memory: Tensor, addresses: list[int], rank: int, tokens: int, hidden: int, dtype: torch.dtype, seconds: float
) -> SymmetricBuffer:
    """`memory` is `symmetric_buffer_bytes` of zeros, and `addresses` are where this rank sees each rank's."""
    shape = torch.Size((2, len(addresses), tokens, hidden))
    return SymmetricBuffer(
        inbox=memory[_counter_bytes(tokens) :].view(dtype)[: shape.numel()].view(shape),
        arrivals=memory[: 8 * tokens].view(torch.int32).view(2, tokens),
        distances=torch.tensor([address - addresses[rank] for address in addresses], device=memory.device),
        sides=memory.new_zeros(tokens, dtype=torch.int32),
        stalled=torch.zeros(1, dtype=torch.int32, pin_memory=memory.is_cuda),
        rank=rank,
        patience=min(round(seconds * 1000), 2**31 - 1),
    )


@triton.jit
def _at_peer(pointer: tensor, distance: tensor) -> tensor:
    return pointer + tl.multiple_of(distance // (pointer.dtype.element_ty.primitive_bitwidth // 8), 16)


# Thread 0 spins. In Triton's own loop, warps would read the clock apart, and could part ways at a barrier.
_SPIN = constexpr("""{
    .reg .pred stop; .reg .u64 start, waited;
    mov.u32 $0, %tid.x; setp.ne.u32 stop, $0, 0; @stop bra done;
    mov.u64 start, %globaltimer;
again:
    ld.acquire.sys.global.u32 $0, [$1]; setp.ge.u32 stop, $0, $2; @stop bra done;
    mov.u64 waited, %globaltimer; sub.u64 waited, waited, start; setp.lt.s64 stop, waited, 1000000; @stop bra again;
    ld.volatile.global.u32 $0, [$3]; setp.ne.u32 stop, $0, 0; setp.gt.or.s64 stop, waited, $4, stop; @!stop bra again;
    st.volatile.global.u32 [$3], 1;
done:
}""")


@triton.jit
def _await_arrivals(counter: tensor, count: constexpr, stalled: tensor, patience: tensor, GPU: constexpr) -> None:
    """Then resets the counter. Once one wait has given up, each of the others does after a millisecond."""
    if GPU:
        arguments = counter, tl.full((), count, tl.int32), stalled, patience.to(tl.int64) * 1_000_000
        tl.inline_asm_elementwise(_SPIN, "=&r,l,r,l,l", arguments, tl.int32, False, 1)
        tl.debug_barrier()
    elif tl.load(counter) < count:  # The interpreter runs one program at a time, so nothing more can arrive.
        tl.store(stalled, 1)
    tl.store(counter, 0)


@triton.jit
def _sum_parts(parts: tensor, live: tensor, COUNT: constexpr, STRIDE: constexpr) -> tensor:
    total = tl.load(parts, live, 0, cache_modifier=".cg").to(tl.float32)
    for rank in tl.static_range(1, COUNT):
        total += tl.load(parts + rank * STRIDE, live, 0, cache_modifier=".cg").to(tl.float32)
    return total


@triton.jit(do_not_specialize=["rank"])
def _publish(
    x: tensor, inbox: tensor, arrivals: tensor, distances: tensor, sides: tensor, rank: tensor,
    RANKS: constexpr, TOKENS: constexpr, N: constexpr, BLOCK: constexpr, TWO_SHOT: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one token's part, to one rank."""
    token, n = tl.program_id(0), tl.arange(0, BLOCK)
    distance = tl.load(distances + (token % RANKS if TWO_SHOT else tl.program_id(1)))
    await_inputs(PDL)
    side, part = tl.load(sides + token), tl.load(x + token * N + n, n < N)
    tl.store(_at_peer(inbox, distance) + ((side * RANKS + rank) * TOKENS + token) * N + n, part, n < N)
    tl.debug_barrier()
    tl.atomic_add(_at_peer(arrivals, distance) + side * TOKENS + token, 1, sem="release", scope="sys")


@triton.jit(do_not_specialize=["rank", "patience"])
def _relay(
    inbox: tensor, arrivals: tensor, distances: tensor, sides: tensor, stalled: tensor, rank: tensor, patience: tensor,
    RANKS: constexpr, TOKENS: constexpr, N: constexpr, BR: constexpr, BLOCK: constexpr, GPU: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: sums one of this rank's tokens, and sends that to every rank."""
    token, n, peers = rank + tl.program_id(0) * RANKS, tl.arange(0, BLOCK), tl.arange(0, BR)
    counters = _at_peer(arrivals, tl.load(distances + peers, peers < RANKS, 0))
    await_inputs(PDL)
    side = tl.load(sides + token)
    _await_arrivals(arrivals + side * TOKENS + token, RANKS, stalled, patience, GPU)
    at = (side * RANKS * TOKENS + token) * N + n
    total = _sum_parts(inbox + at, n < N, RANKS, TOKENS * N)
    for peer in tl.static_range(RANKS):
        tl.store(_at_peer(inbox, tl.load(distances + peer)) + rank * TOKENS * N + at, total, n < N)
    tl.debug_barrier()
    tl.atomic_add(counters + side * TOKENS + token, 1, peers < RANKS, sem="release", scope="sys")


@triton.jit(do_not_specialize=["patience", "room"])
def _finish(
    x: tensor, weight: tensor, out: tensor, eps: tensor, inbox: tensor, arrivals: tensor, sides: tensor,
    stalled: tensor, patience: tensor, RANKS: constexpr, TOKENS: constexpr, N: constexpr, BLOCK: constexpr,
    TWO_SHOT: constexpr, GPU: constexpr,
    codes: tensor, scales: tensor, room: tensor, GROUP: constexpr, LARGEST: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: adds one token's sum to the residual, and normalizes that."""
    COUNT: constexpr = 1 if TWO_SHOT else RANKS
    token, n = tl.program_id(0), in_groups(BLOCK, GROUP)
    gain = tl.load(weight + n, n < N, 0).to(tl.float32)
    await_inputs(PDL)
    side, value = tl.load(sides + token), tl.load(x + token * N + n, n < N, 0).to(tl.float32)
    _await_arrivals(arrivals + side * TOKENS + token, COUNT, stalled, patience, GPU)
    first = side * RANKS + (token % RANKS if TWO_SHOT else 0)
    value += _sum_parts(inbox + (first * TOKENS + token) * N + n, n < N, COUNT, TOKENS * N)
    tl.store(sides + token, 1 - side)
    tl.store(x + token * N + n, value, n < N)
    value = normalized(value, gain, eps, N)
    tl.store(out + token * N + n, value, n < N)
    if codes is not None:
        store_rounded(value, token, 0, codes, scales, room, N, GROUP, LARGEST, SM)


def _shapes(box: SymmetricBuffer) -> dict[str, Any]:
    _, ranks, tokens, hidden = box.inbox.shape
    return dict(RANKS=ranks, TOKENS=tokens, N=hidden, **row_launch(hidden, box.inbox.device))


def publish(part: Tensor, box: SymmetricBuffer, two_shot: bool) -> None:
    """Every rank must publish the same number of tokens, and finish before it publishes again."""
    _publish[len(part), 1 if two_shot else len(box.distances)](
        part, box.inbox, box.arrivals, box.distances, box.sides, box.rank, TWO_SHOT=two_shot, **_shapes(box)
    )


def relay(tokens: int, box: SymmetricBuffer) -> None:
    ranks = len(box.distances)
    _relay[(len(range(box.rank, tokens, ranks)),)](
        *box, BR=triton.next_power_of_2(ranks), GPU=not box.inbox.is_cpu, **_shapes(box)
    )


def finish(
    x: Tensor, norm: Norm, box: SymmetricBuffer, two_shot: bool, rounded: QuantizedActivations | None = None
) -> Tensor:
    """Adds the sum to `x` in place, and returns the normalized `x`, which also fills `rounded`."""
    out = torch.empty_like(x)
    _finish[(len(x),)](
        x, norm.weight, out, norm.eps, box.inbox, box.arrivals, box.sides, box.stalled, box.patience,
        TWO_SHOT=two_shot, GPU=not x.is_cpu, **rounding_arguments(rounded), **_shapes(box),
    )  # fmt: skip
    return out


def all_reduce_torch(x: Tensor, norm: Norm, parts: list[Tensor]) -> Tensor:
    return rms_norm_torch(x, norm, torch.stack(parts).float().sum(0))
