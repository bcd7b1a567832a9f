"""The gated delta rule for requests with one new token, which is bound by reading and writing their memories."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import prefetch
from hocket.kernels.gated_delta.inputs import gates, inverse_length
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, State, sizes_of
from hocket.kernels.kv_cache.layout import Tokens


@triton.jit
def _convolved(
    x: tensor, conv_kernel_size: tensor, recent: tensor, first: tensor, begun: tensor,
    D: constexpr, CHANNELS: constexpr, WIDTH: constexpr,
) -> tensor:  # fmt: skip
    """The D channels from `first` of one token."""
    d = tl.arange(0, triton.next_power_of_2(D))
    total, c, live = tl.zeros(d.shape, tl.float32), first + d, d < D
    for tap in tl.static_range(WIDTH):
        inputs = tl.load(x + c, live, 0) if tap == WIDTH - 1 else tl.load(recent + tap * CHANNELS + c, live & begun, 0)
        total += inputs.to(tl.float32) * tl.load(conv_kernel_size + c * WIDTH + tap, live, 0).to(tl.float32)
    return total * tl.sigmoid(total)


@triton.jit
def _request(
    rows: tensor, positions: tensor, splits: tensor, listed: tensor, at: tensor
) -> tuple[tensor, tensor, tensor, tensor]:
    """Token, row, position, and whether the list goes on. The row is -1 for all but a request's first split.

    With no splits `listed`, the step has no chunks and `at` counts tokens.
    """
    work = splits + at * 8
    used = tl.load(work + 4, at < listed, 0) > 0
    token, wanted = tl.load(work, used, at), (listed == 0) | (tl.load(work + 3, used, 1) == 0)
    row, position = tl.load(rows + token, wanted, -1), tl.load(positions + token, wanted, 0)
    return token.to(tl.int64), row.to(tl.int64), position, used


@triton.jit(do_not_specialize=["listed"])
def _recur(
    x: tensor, conv_kernel_size: tensor, rates: tensor, recent: tensor, memory: tensor, rows: tensor, positions: tensor,
    splits: tensor, listed: tensor, out: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr, CHANNELS: constexpr, COLUMNS: constexpr,
    WIDTH: constexpr, BV: constexpr, BK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BV rows of one head's memory, for one request after another."""
    first, head, at = tl.program_id(0) * BV, tl.program_id(1), tl.program_id(2)
    d, e, memory = tl.arange(0, BK), tl.arange(0, BV), memory + (head * V + first) * K
    live = (first + e < V) | (V % BV == 0)
    token, row, position, more = _request(rows, positions, splits, listed, at)
    if PDL and V % BV == 0 and K % 4 == 0:  # noqa: SIM102
        if row >= 0:
            prefetch(memory + row * (HEADS * V * K) + tl.arange(0, 1), BV * K)
    await_inputs(PDL)
    while more | (row >= 0):
        if row >= 0:
            slot = memory + row * (HEADS * V * K) + (e[:, None] * K + d[None, :])
            held, begun = live[:, None] & (d < K)[None, :], position > 0
            state = tl.load(slot, held & begun, 0)
            new, old = x + token * COLUMNS, recent + row * ((WIDTH - 1) * CHANNELS)
            strength, decay = gates(new + COLUMNS - 2 * HEADS + head, True, rates + head, HEADS)
            c = head // (HEADS // KEY_HEADS) * K
            q = _convolved(new, conv_kernel_size, old, c, begun, K, CHANNELS, WIDTH)
            k = _convolved(new, conv_kernel_size, old, KEY_HEADS * K + c, begun, K, CHANNELS, WIDTH)
            # Threads share out a whole head's channels, while each would compute many of a mere BV for itself.
            v = _convolved(new, conv_kernel_size, old, 2 * KEY_HEADS * K + head * V, begun, V, CHANNELS, WIDTH)
            q, k = q * (inverse_length(tl.sum(q * q)) * K**-0.5), k * inverse_length(tl.sum(k * k))
            state *= tl.exp(decay)
            state += (strength * (tl.gather(v, first + e, 0) - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]
            tl.store(slot, state, held)
            tl.store(out + (token * HEADS + head) * V + first + e, tl.sum(state * q[None, :], 1), live)
        at += tl.num_programs(2)
        token, row, position, more = _request(rows, positions, splits, tl.maximum(listed, 1), at)


def decode_delta(
    x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork, out: Tensor
) -> None:
    """Writes `out` for the tokens of `work.splits`, before its norm, and advances their memories."""
    if not len(work.splits):
        return
    sizes, listed = sizes_of(layer, state), len(work.splits) if len(work.tiles) else 0
    block = min(32, triton.next_power_of_2(sizes.value))
    slices = triton.cdiv(sizes.value, block)
    # Beside chunks most of the list may be unused, and a program for each entry would cost more than the work.
    few = triton.cdiv(16 * device_info(x.device).multiprocessors, slices * sizes.heads)
    _recur[slices, sizes.heads, min(len(work.splits), few if listed else len(x))](
        x, layer.conv_kernel_size, layer.rates, *state, tokens.slots, tokens.positions, work.splits, listed, out,
        *sizes, block, triton.next_power_of_2(sizes.key), **dependent_launch(x.device),
    )  # fmt: skip
