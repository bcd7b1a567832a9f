"""An all-reduce for a few tokens, over GPUs that map each other's memory, fused with the residual add and RMSNorm.

Each rank has a symmetric buffer. `publish` writes a rank's partial sum into its peers' buffers, and counts the arrival
there. `finish` waits for the count. In one shot, every rank gets every partial sum. In two shots, those of token t go
only to rank t % ranks, whose `relay` sends their total to all: a second hop for less traffic. Partial sums are added in
the order of the ranks, so all ranks get the same bits.

A token's rounds alternate between two sides of the buffer. A rank publishes round n + 2 only after it has round n + 1
from every peer, which each sent after it had read round n. So nothing is overwritten early, with no barrier, and with
no state on the host that a CUDA graph would freeze.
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
    """One rank's memory for the all-reduce. Its peers write into `inbox` and `arrivals`."""

    inbox: Tensor  # [2 sides, ranks, tokens, hidden_size]
    arrivals: Tensor  # [2 sides, tokens] int32
    distances: Tensor  # [ranks] int64: the bytes from those two tensors to the same in each rank's buffer
    sides: Tensor  # [tokens] int32: the side that each token uses next
    stalled: Tensor  # [1] int32 in the host's memory. It is set once a wait has timed out, after which sums are wrong.
    rank: int
    patience: int  # the timeout of a wait, in milliseconds


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // 256) * 256


def _arrival_bytes(tokens: int) -> int:
    return 2 * tokens * torch.int32.itemsize


def symmetric_buffer_bytes(ranks: int, tokens: int, hidden: int, dtype: torch.dtype) -> int:
    inbox_bytes = 2 * ranks * tokens * hidden * dtype.itemsize
    return _aligned(_arrival_bytes(tokens)) + _aligned(inbox_bytes)


def open_symmetric_buffer(
    memory: Tensor, addresses: list[int], rank: int, tokens: int, hidden: int, dtype: torch.dtype, seconds: float
) -> SymmetricBuffer:
    """`memory` is `symmetric_buffer_bytes` of zeros, and `addresses` are where this rank sees each rank's memory."""
    inbox_shape = torch.Size((2, len(addresses), tokens, hidden))
    inbox_start = _aligned(_arrival_bytes(tokens))
    return SymmetricBuffer(
        inbox=memory[inbox_start:].view(dtype)[: inbox_shape.numel()].view(inbox_shape),
        arrivals=memory[: _arrival_bytes(tokens)].view(torch.int32).view(2, tokens),
        distances=torch.tensor([address - addresses[rank] for address in addresses], device=memory.device),
        sides=memory.new_zeros(tokens, dtype=torch.int32),
        stalled=torch.zeros(1, dtype=torch.int32, pin_memory=memory.is_cuda),
        rank=rank,
        patience=min(round(seconds * 1000), 2**31 - 1),
    )


@triton.jit
def _at_peer(pointer: tensor, distance: tensor) -> tensor:
    """Moves a pointer into this rank's buffer by `distance` bytes, to the same place in a peer's."""
    ITEMSIZE: constexpr = pointer.dtype.element_ty.primitive_bitwidth // 8
    return pointer + tl.multiple_of(distance // ITEMSIZE, 16)


# Thread 0 spins until the counter $1 reaches $2. After a millisecond it also watches the flag $3, and it sets that flag
# and gives up if another has, or after $4 nanoseconds. In a loop written in Triton, the warps would each read the
# clock, and could part ways at a barrier.
_SPIN_PTX = constexpr("""{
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
def _await_arrivals(counter: tensor, COUNT: constexpr, stalled: tensor, timeout_ms: tensor, GPU: constexpr) -> None:
    """Waits for COUNT arrivals, then resets the counter. Once one wait has timed out, others do after a millisecond."""
    if GPU:
        expected = tl.full((), COUNT, tl.int32)
        timeout_ns = timeout_ms.to(tl.int64) * 1_000_000
        operands = (counter, expected, stalled, timeout_ns)
        tl.inline_asm_elementwise(_SPIN_PTX, "=&r,l,r,l,l", operands, tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()
    elif tl.load(counter) < COUNT:  # The interpreter runs one program at a time, so nothing more can arrive.
        tl.store(stalled, 1)
    tl.store(counter, 0)


@triton.jit
def _sum_over_ranks(pointers: tensor, mask: tensor, COUNT: constexpr, STRIDE: constexpr) -> tensor:
    """Sums COUNT rows of the inbox. The loads bypass L1, which does not see what the peers write."""
    total = tl.load(pointers, mask, 0, cache_modifier=".cg").to(tl.float32)
    for rank in tl.static_range(1, COUNT):
        total += tl.load(pointers + rank * STRIDE, mask, 0, cache_modifier=".cg").to(tl.float32)
    return total


@triton.jit(do_not_specialize=["rank"])
def _publish(
    x: tensor,
    # The symmetric buffer.
    inbox: tensor, arrivals: tensor, distances: tensor, sides: tensor, rank: tensor,
    RANKS: constexpr, TOKENS: constexpr, HIDDEN: constexpr,
    BLOCK: constexpr, TWO_SHOT: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: sends one token's partial sum to one rank."""
    token = tl.program_id(0)
    dims = tl.arange(0, BLOCK)
    peer = token % RANKS if TWO_SHOT else tl.program_id(1)
    distance = tl.load(distances + peer)
    await_inputs(PDL)

    side = tl.load(sides + token)
    partial = tl.load(x + token * HIDDEN + dims, dims < HIDDEN)
    row = (side * RANKS + rank) * TOKENS + token
    tl.store(_at_peer(inbox, distance) + row * HIDDEN + dims, partial, dims < HIDDEN)
    tl.debug_barrier()
    tl.atomic_add(_at_peer(arrivals, distance) + side * TOKENS + token, 1, sem="release", scope="sys")


@triton.jit(do_not_specialize=["rank", "timeout_ms"])
def _relay(
    # The symmetric buffer.
    inbox: tensor, arrivals: tensor, distances: tensor, sides: tensor, stalled: tensor, rank: tensor,
    timeout_ms: tensor, RANKS: constexpr, TOKENS: constexpr, HIDDEN: constexpr,
    # BR is RANKS, rounded up to a power of two.
    BR: constexpr, BLOCK: constexpr, GPU: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: sums one of this rank's tokens, and sends the total to every rank."""
    token = rank + tl.program_id(0) * RANKS
    dims = tl.arange(0, BLOCK)
    peers = tl.arange(0, BR)
    peer_arrivals = _at_peer(arrivals, tl.load(distances + peers, peers < RANKS, 0))
    await_inputs(PDL)

    side = tl.load(sides + token)
    _await_arrivals(arrivals + side * TOKENS + token, RANKS, stalled, timeout_ms, GPU)
    offsets = (side * RANKS * TOKENS + token) * HIDDEN + dims  # of what rank 0 sent
    total = _sum_over_ranks(inbox + offsets, dims < HIDDEN, RANKS, TOKENS * HIDDEN)
    for peer in tl.static_range(RANKS):
        peer_inbox = _at_peer(inbox, tl.load(distances + peer))
        tl.store(peer_inbox + rank * TOKENS * HIDDEN + offsets, total, dims < HIDDEN)
    tl.debug_barrier()
    tl.atomic_add(peer_arrivals + side * TOKENS + token, 1, peers < RANKS, sem="release", scope="sys")


@triton.jit(do_not_specialize=["timeout_ms", "room"])
def _finish(
    residual: tensor, norm_weight: tensor, out: tensor, eps: tensor,
    # The symmetric buffer.
    inbox: tensor, arrivals: tensor, sides: tensor, stalled: tensor, timeout_ms: tensor,
    RANKS: constexpr, TOKENS: constexpr, HIDDEN: constexpr,
    BLOCK: constexpr, TWO_SHOT: constexpr, GPU: constexpr,
    # From `rounding_arguments`, to quantize the result too.
    codes: tensor, scales: tensor, room: tensor, GROUP: constexpr, LARGEST: constexpr, SM: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """One program: adds one token's sum to the residual, and normalizes that."""
    SENDERS: constexpr = 1 if TWO_SHOT else RANKS
    token = tl.program_id(0)
    dims = in_groups(BLOCK, GROUP)
    mask = dims < HIDDEN
    weight = tl.load(norm_weight + dims, mask, 0).to(tl.float32)
    await_inputs(PDL)

    side = tl.load(sides + token)
    value = tl.load(residual + token * HIDDEN + dims, mask, 0).to(tl.float32)
    _await_arrivals(arrivals + side * TOKENS + token, SENDERS, stalled, timeout_ms, GPU)
    first_sender = side * RANKS + (token % RANKS if TWO_SHOT else 0)
    value += _sum_over_ranks(inbox + (first_sender * TOKENS + token) * HIDDEN + dims, mask, SENDERS, TOKENS * HIDDEN)
    tl.store(sides + token, 1 - side)
    tl.store(residual + token * HIDDEN + dims, value, mask)

    value = normalized(value, weight, eps, HIDDEN)
    tl.store(out + token * HIDDEN + dims, value, mask)
    if codes is not None:
        store_rounded(value, token, 0, codes, scales, room, HIDDEN, GROUP, LARGEST, SM)


def _buffer_arguments(buffer: SymmetricBuffer) -> dict[str, Any]:
    """Returns the keyword arguments and launch options that all three kernels take."""
    _, num_ranks, max_tokens, hidden_size = buffer.inbox.shape
    return dict(
        inbox=buffer.inbox, arrivals=buffer.arrivals, sides=buffer.sides,
        RANKS=num_ranks, TOKENS=max_tokens, HIDDEN=hidden_size, **row_launch(hidden_size, buffer.inbox.device),
    )  # fmt: skip


def publish(partial: Tensor, buffer: SymmetricBuffer, two_shot: bool) -> None:
    """Sends this rank's partial sum. All ranks must publish equally many tokens, and finish before the next."""
    num_receivers = 1 if two_shot else len(buffer.distances)
    _publish[len(partial), num_receivers](
        x=partial, distances=buffer.distances, rank=buffer.rank, TWO_SHOT=two_shot, **_buffer_arguments(buffer)
    )


def relay(tokens: int, buffer: SymmetricBuffer) -> None:
    """Runs the second shot, between `publish` and `finish`."""
    num_ranks = len(buffer.distances)
    own_tokens = len(range(buffer.rank, tokens, num_ranks))
    _relay[(own_tokens,)](
        distances=buffer.distances, stalled=buffer.stalled, rank=buffer.rank, timeout_ms=buffer.patience,
        BR=triton.next_power_of_2(num_ranks), GPU=not buffer.inbox.is_cpu, **_buffer_arguments(buffer),
    )  # fmt: skip


def finish(
    x: Tensor, norm: Norm, buffer: SymmetricBuffer, two_shot: bool, rounded: QuantizedActivations | None = None
) -> Tensor:
    """Adds the sum to the residual `x` in place. Returns the normalized `x`, and also quantizes that into `rounded`."""
    out = torch.empty_like(x)
    _finish[(len(x),)](
        residual=x, norm_weight=norm.weight, eps=norm.eps, out=out, stalled=buffer.stalled, timeout_ms=buffer.patience,
        TWO_SHOT=two_shot, GPU=not x.is_cpu, **rounding_arguments(rounded), **_buffer_arguments(buffer),
    )  # fmt: skip
    return out


def all_reduce_torch(x: Tensor, norm: Norm, partials: list[Tensor]) -> Tensor:
    total = torch.stack(partials).float().sum(0)
    return rms_norm_torch(x, norm, total)
