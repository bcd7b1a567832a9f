"""The gated delta rule for a step that verifies drafts. It reads each recurrent state once, and only writes a log.

One request's step is bound by latency. So all that does not depend on this layer's input is loaded while the previous
kernel still runs, and all tokens are convolved at once, before they pass through the state one by one.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.gated_delta.inputs import inverse_l2_norm, load_gates
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, Log, State, sizes_of
from hocket.kernels.kv_cache.layout import Tokens


@triton.jit
def _start_convolution(
    conv_weight: tensor, history: tensor, channels: tensor, is_channel: tensor, has_state: tensor,
    CHANNELS: constexpr, CONV_SIZE: constexpr, BQ: constexpr,
) -> tuple[tl.tuple, tensor]:  # fmt: skip
    """Does the part of the convolution that needs no input of this step, for `channels` [1, n].

    Returns a tuple of each tap's weights, and what the conv state adds to each token's sum.
    """
    token = tl.arange(0, BQ)[:, None]
    acc = tl.zeros((BQ, channels.shape[1]), tl.float32)
    weights: tl.tuple = ()
    for tap in tl.static_range(CONV_SIZE):
        weight = tl.load(conv_weight + channels * CONV_SIZE + tap, is_channel, 0).to(tl.float32)
        weights += (weight,)
        if tap < CONV_SIZE - 1:
            mask = (token + tap < CONV_SIZE - 1) & is_channel & has_state
            acc += tl.load(history + ((token + tap) * CHANNELS + channels), mask, 0).to(tl.float32) * weight
    return weights, acc


@triton.jit
def _finish_convolution(
    started: tl.tuple, x: tensor, channels: tensor, mask: tensor,
    INPUT_SIZE: constexpr, CONV_SIZE: constexpr,
) -> tensor:  # fmt: skip
    """Returns those channels of the tokens at `x`, after the convolution and SiLU, as [BQ, n]."""
    weights, acc = started
    token = tl.arange(0, acc.shape[0])[:, None]
    for tap in tl.static_range(CONV_SIZE):
        source = token + (tap + 1 - CONV_SIZE)
        acc += tl.load(x + (source * INPUT_SIZE + channels), mask & (source >= 0), 0).to(tl.float32) * weights[tap]
    return acc * tl.sigmoid(acc)


@triton.jit
def _unbind(block: tensor) -> tl.tuple:
    """Returns the rows of a block, as `torch.unbind` does."""
    ROWS: constexpr = block.shape[0]
    COLUMNS: constexpr = block.shape[1]
    if ROWS == 1:
        rows = (tl.reshape(block, (COLUMNS,)),)
    else:
        upper, lower = tl.split(tl.permute(tl.reshape(block, (2, ROWS // 2, COLUMNS)), (1, 2, 0)))
        rows = _unbind(upper) + _unbind(lower)
    return rows


@triton.jit
def _verify(
    x: tensor, conv_weight: tensor, rates: tensor, conv_state: tensor, recurrent_state: tensor,
    slots: tensor, positions: tensor, QUERIES: constexpr, out: tensor,
    # From `Log`.
    keys: tensor, writes: tensor, decays: tensor, LOG_TOKENS: constexpr,
    # From `GatedDeltaSizes`.
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr,
    CHANNELS: constexpr, INPUT_SIZE: constexpr, CONV_SIZE: constexpr,
    # A block has BQ tokens, BV value channels and BK key channels.
    BQ: constexpr, BV: constexpr, BK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BV rows of one head's recurrent state, through all the tokens of one request."""
    GROUP_SIZE: constexpr = HEADS // KEY_HEADS
    head = tl.program_id(1)
    key_head = head // GROUP_SIZE
    first_token = tl.program_id(2).to(tl.int64) * QUERIES
    slot = tl.load(slots + first_token).to(tl.int64)
    position = tl.load(positions + first_token)
    has_state = (slot >= 0) & (position > 0)
    token = tl.arange(0, BQ)[:, None]
    is_token = token < QUERIES
    rows = tl.program_id(0) * BV + tl.arange(0, BV)
    is_row = (rows < V) | (V % BV == 0)
    key_dims = tl.arange(0, BK)[None, :]
    is_key = key_dims < K

    # No kernel of this step changes the state of a request that has one, so it may be read before the wait.
    state_pointers = recurrent_state + (slot * HEADS + head) * (V * K) + (rows[:, None] * K + key_dims)
    state_mask = is_row[:, None] & is_key
    state = tl.load(state_pointers, state_mask & has_state, 0)
    history = conv_state + slot * ((CONV_SIZE - 1) * CHANNELS)
    q_channels = key_head * K + key_dims
    k_channels = KEY_HEADS * K + q_channels
    v_channels = 2 * KEY_HEADS * K + head * V + rows[None, :]
    q_started = _start_convolution(conv_weight, history, q_channels, is_key, has_state, CHANNELS, CONV_SIZE, BQ)
    k_started = _start_convolution(conv_weight, history, k_channels, is_key, has_state, CHANNELS, CONV_SIZE, BQ)
    is_value = is_row[None, :]
    v_started = _start_convolution(conv_weight, history, v_channels, is_value, has_state, CHANNELS, CONV_SIZE, BQ)
    await_inputs(PDL)

    if slot >= 0:
        if position == 0:  # The commit needs a state to add to.
            tl.store(state_pointers, state, state_mask)
        inputs = x + first_token * INPUT_SIZE
        q = _finish_convolution(q_started, inputs, q_channels, is_token & is_key, INPUT_SIZE, CONV_SIZE)
        k = _finish_convolution(k_started, inputs, k_channels, is_token & is_key, INPUT_SIZE, CONV_SIZE)
        v = _finish_convolution(v_started, inputs, v_channels, is_token & is_value, INPUT_SIZE, CONV_SIZE)
        b_pointers = inputs + (token + 1) * INPUT_SIZE - 2 * HEADS + head
        beta, log_decay = load_gates(b_pointers, is_token, rates + head, HEADS)
        decay = tl.exp(log_decay)
        q *= inverse_l2_norm(tl.sum(q * q, 1))[:, None] * K**-0.5
        k *= inverse_l2_norm(tl.sum(k * k, 1))[:, None]

        first_entry = slot * LOG_TOKENS
        logs_head = is_token & (tl.program_id(0) == 0)
        logs_key = logs_head & (head % GROUP_SIZE == 0)
        tl.store(decays + (first_entry + token) * HEADS + head, decay, logs_head)
        tl.store(keys + ((first_entry + token) * KEY_HEADS + key_head) * K + key_dims, k, logs_key & is_key)

        token_q = _unbind(q)
        token_k = _unbind(k)
        token_v = _unbind(v)
        token_beta = _unbind(beta)
        token_decay = _unbind(decay)
        for index in tl.static_range(QUERIES):
            state *= token_decay[index][:, None]
            error = token_v[index] - tl.sum(state * token_k[index][None, :], 1)
            write = token_beta[index] * error
            state += write[:, None] * token_k[index][None, :]
            result = tl.sum(state * token_q[index][None, :], 1)
            tl.store(writes + ((first_entry + index) * HEADS + head) * V + rows, write, is_row)
            tl.store(out + ((first_token + index) * HEADS + head) * V + rows, result, is_row)


def verify_delta(x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, queries: int, out: Tensor) -> None:
    """Writes `out` before its norm, for requests of `queries` tokens each, and logs their keys, writes and decays."""
    sizes = sizes_of(layer, state)
    log = Log(*state.log)
    log_tokens = log.keys.shape[1]
    assert queries <= log_tokens
    block_rows = min(32, triton.next_power_of_2(sizes.value_dim))
    _verify[triton.cdiv(sizes.value_dim, block_rows), sizes.value_heads, len(x) // queries](
        x=x, conv_weight=layer.conv_weight, rates=layer.rates, conv_state=state.conv, recurrent_state=state.recurrent,
        slots=tokens.slots, positions=tokens.positions, QUERIES=queries, out=out,
        keys=log.keys, writes=log.writes, decays=log.decays, LOG_TOKENS=log_tokens, **sizes.kernel_arguments(),
        BQ=triton.next_power_of_2(queries), BV=block_rows, BK=triton.next_power_of_2(sizes.key_dim),
        **dependent_launch(x.device),
    )  # fmt: skip
