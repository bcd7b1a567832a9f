"""The gated delta rule for requests with one new token. It is bound by reading and writing the recurrent states."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.work import SPLIT_COLUMNS, SPLIT_COUNT, SPLIT_INDEX, SPLIT_TOKEN, AttentionWork
from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import prefetch
from hocket.kernels.gated_delta.inputs import inverse_l2_norm, load_gates
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, State, sizes_of
from hocket.kernels.kv_cache.layout import Tokens


@triton.jit
def _convolve_token(
    x: tensor, conv_weight: tensor, conv_state: tensor, first_channel: tensor, has_state: tensor,
    D: constexpr, CHANNELS: constexpr, CONV_SIZE: constexpr,
) -> tensor:  # fmt: skip
    """Returns D channels of the token at `x`, after the convolution and SiLU."""
    dims = tl.arange(0, triton.next_power_of_2(D))
    acc = tl.zeros(dims.shape, tl.float32)
    channels = first_channel + dims
    mask = dims < D
    for tap in tl.static_range(CONV_SIZE):
        if tap == CONV_SIZE - 1:
            inputs = tl.load(x + channels, mask, 0)
        else:
            inputs = tl.load(conv_state + tap * CHANNELS + channels, mask & has_state, 0)
        acc += inputs.to(tl.float32) * tl.load(conv_weight + channels * CONV_SIZE + tap, mask, 0).to(tl.float32)
    return acc * tl.sigmoid(acc)


@triton.jit
def _load_request(
    slots: tensor, positions: tensor, splits: tensor, num_splits: tensor, index: tensor
) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns the token, slot and position of a split, and whether that row of the table is in use.

    The slot is -1 for all but a request's first split. If `num_splits` is 0, every token decodes, and `index` is one.
    """
    work = splits + index * SPLIT_COLUMNS
    used = tl.load(work + SPLIT_COUNT, index < num_splits, 0) > 0
    token = tl.load(work + SPLIT_TOKEN, used, index)
    wanted = (num_splits == 0) | (tl.load(work + SPLIT_INDEX, used, 1) == 0)
    slot = tl.load(slots + token, wanted, -1)
    position = tl.load(positions + token, wanted, 0)
    return token.to(tl.int64), slot.to(tl.int64), position, used


@triton.jit(do_not_specialize=["num_splits"])
def _recur(
    x: tensor, conv_weight: tensor, rates: tensor, conv_state: tensor, recurrent_state: tensor,
    # The step's tokens and work.
    slots: tensor, positions: tensor, splits: tensor, num_splits: tensor,
    out: tensor,
    # From `GatedDeltaSizes`.
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr,
    CHANNELS: constexpr, INPUT_SIZE: constexpr, CONV_SIZE: constexpr,
    # A block of the state has BV value channels and BK key channels.
    BV: constexpr, BK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BV rows of one head's recurrent state, for one request after another."""
    STATE_SIZE: constexpr = HEADS * V * K
    first_row = tl.program_id(0) * BV
    head = tl.program_id(1)
    index = tl.program_id(2)
    key_dims = tl.arange(0, BK)
    rows = tl.arange(0, BV)
    recurrent_state += (head * V + first_row) * K
    is_row = (first_row + rows < V) | (V % BV == 0)
    token, slot, position, used = _load_request(slots, positions, splits, num_splits, index)
    if PDL and V % BV == 0 and K % 4 == 0:  # noqa: SIM102
        if slot >= 0:
            prefetch(recurrent_state + slot * STATE_SIZE + tl.arange(0, 1), BV * K)
    await_inputs(PDL)

    while used | (slot >= 0):
        if slot >= 0:
            state_pointers = recurrent_state + slot * STATE_SIZE + (rows[:, None] * K + key_dims[None, :])
            state_mask = is_row[:, None] & (key_dims < K)[None, :]
            has_state = position > 0
            state = tl.load(state_pointers, state_mask & has_state, 0)

            inputs = x + token * INPUT_SIZE
            history = conv_state + slot * ((CONV_SIZE - 1) * CHANNELS)
            beta, log_decay = load_gates(inputs + INPUT_SIZE - 2 * HEADS + head, True, rates + head, HEADS)
            q_channel = head // (HEADS // KEY_HEADS) * K
            q = _convolve_token(inputs, conv_weight, history, q_channel, has_state, K, CHANNELS, CONV_SIZE)
            k_channel = KEY_HEADS * K + q_channel
            k = _convolve_token(inputs, conv_weight, history, k_channel, has_state, K, CHANNELS, CONV_SIZE)
            # The threads divide a whole head's channels among them. Of a mere BV, each would compute many for itself.
            v_channel = 2 * KEY_HEADS * K + head * V
            v = _convolve_token(inputs, conv_weight, history, v_channel, has_state, V, CHANNELS, CONV_SIZE)
            q = q * (inverse_l2_norm(tl.sum(q * q)) * K**-0.5)
            k = k * inverse_l2_norm(tl.sum(k * k))

            # The delta rule moves what the state predicts for `k` towards `v`.
            state *= tl.exp(log_decay)
            error = tl.gather(v, first_row + rows, 0) - tl.sum(state * k[None, :], 1)
            state += (beta * error)[:, None] * k[None, :]
            tl.store(state_pointers, state, state_mask)
            tl.store(out + (token * HEADS + head) * V + first_row + rows, tl.sum(state * q[None, :], 1), is_row)
        index += tl.num_programs(2)
        token, slot, position, used = _load_request(slots, positions, splits, tl.maximum(num_splits, 1), index)


def decode_delta(
    x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork, out: Tensor
) -> None:
    """Writes `out` for the tokens of `work.splits`, before its norm, and advances their recurrent states."""
    if not len(work.splits):
        return
    sizes = sizes_of(layer, state)
    block_rows = min(32, triton.next_power_of_2(sizes.value_dim))
    row_blocks = triton.cdiv(sizes.value_dim, block_rows)
    if len(work.tiles):
        # Beside prompts most of the table may be unused, and a program for each row would cost more than the work.
        num_splits = len(work.splits)
        at_once = triton.cdiv(16 * device_info(x.device).multiprocessors, row_blocks * sizes.value_heads)
    else:  # Every token decodes, so the kernel needs no table.
        num_splits = 0
        at_once = len(x)
    _recur[row_blocks, sizes.value_heads, min(len(work.splits), at_once)](
        x=x, conv_weight=layer.conv_weight, rates=layer.rates, conv_state=state.conv, recurrent_state=state.recurrent,
        slots=tokens.slots, positions=tokens.positions, splits=work.splits, num_splits=num_splits, out=out,
        **sizes.kernel_arguments(), BV=block_rows, BK=triton.next_power_of_2(sizes.key_dim),
        **dependent_launch(x.device),
    )  # fmt: skip
