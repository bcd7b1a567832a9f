"""The gated delta rule for a step that verifies drafts. It reads each recurrent state once, and only writes a log.

For few requests this is bound by latency. So the weights and the states are loaded while the previous kernel still
runs, and a block of tokens is loaded and convolved at once, before they pass through the state one by one.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.gated_delta.inputs import inverse_l2_norm, load_gates
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, Log, State, sizes_of
from hocket.kernels.kv_cache.layout import Tokens

_BLOCK_TOKENS = 4  # The queries and keys of a block stay in registers, which would not hold more.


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
def _stack(rows: tl.tuple) -> tensor:
    """Undoes `_unbind`."""
    ROWS: constexpr = len(rows)
    COLUMNS: constexpr = rows[0].shape[0]
    if ROWS == 1:
        block = rows[0]
    else:
        halves = tl.join(_stack(rows[: ROWS // 2]), _stack(rows[ROWS // 2 :]))
        block = tl.permute(halves, (2, 0, 1))
    return tl.reshape(block, (ROWS, COLUMNS))


@triton.jit
def _load_weights(conv_weight: tensor, channels: tensor, mask: tensor, CONV_SIZE: constexpr) -> tensor:
    """Returns the convolution's weights for `channels` [1, n], as [taps, n]."""
    taps = tl.arange(0, triton.next_power_of_2(CONV_SIZE))[:, None]
    return tl.load(conv_weight + (channels * CONV_SIZE + taps), mask & (taps < CONV_SIZE), 0)


@triton.jit
def _load_taps(
    inputs: tensor, first_row: tensor, num_rows: constexpr, channels: tensor, mask: tensor,
    STRIDE: constexpr, TAPS: constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns for each tap the rows `first_row + tap` of `inputs`, as [tokens, n]. Rows that it lacks are zero."""
    by_tap: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        row = first_row + tap
        by_tap += (tl.load(inputs + (row * STRIDE + channels), mask & (row >= 0) & (row < num_rows), 0),)
    return by_tap


@triton.jit
def _convolve_taps(weights: tensor, old_inputs: tl.tuple, new_inputs: tl.tuple, token: tensor) -> tensor:
    """Applies the convolution and SiLU. Where a tap reaches back before token 0, it takes the old input."""
    HISTORY: constexpr = len(old_inputs)
    by_tap = _unbind(weights)
    acc = tl.zeros(new_inputs[0].shape, tl.float32)
    for tap in tl.static_range(HISTORY + 1):
        inputs = new_inputs[tap]
        if tap < HISTORY:
            inputs = tl.where(token + tap < HISTORY, old_inputs[tap], inputs)
        acc += inputs.to(tl.float32) * by_tap[tap][None, :].to(tl.float32)
    return acc * tl.sigmoid(acc)


@triton.jit
def _pass_tokens(
    state: tensor, q: tensor, k: tensor, v: tensor, beta: tensor, decay: tensor
) -> tuple[tensor, tensor, tensor]:
    """Returns the state after a block of tokens, and their writes and results. All but the state are [tokens, n]."""
    KEY_SHAPE: constexpr = (state.shape[0], state.shape[2])
    queries = _unbind(q)
    keys = _unbind(k)
    values = _unbind(v)
    betas = _unbind(beta)
    decays = _unbind(decay)
    writes: tl.tuple = ()
    results: tl.tuple = ()
    for index in tl.static_range(v.shape[0]):
        query = tl.reshape(queries[index], KEY_SHAPE)[:, None, :]
        key = tl.reshape(keys[index], KEY_SHAPE)[:, None, :]
        state *= decays[index][None, :, None]
        prediction = tl.sum(tl.sum(state * key, 0), 1)
        write = betas[index] * (values[index] - prediction)
        state += write[None, :, None] * key
        writes += (write,)
        results += (tl.sum(tl.sum(state * query, 0), 1),)
    return state, _stack(writes), _stack(results)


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
    HISTORY: constexpr = CONV_SIZE - 1
    GROUP_SIZE: constexpr = HEADS // KEY_HEADS
    tl.static_assert(HISTORY <= BQ)  # Only the first block of tokens reaches into the conv state.
    head = tl.program_id(1)
    key_head = head // GROUP_SIZE
    first_token = tl.program_id(2).to(tl.int64) * QUERIES
    slot = tl.load(slots + first_token).to(tl.int64)
    position = tl.load(positions + first_token)
    has_state = (slot >= 0) & (position > 0)

    offsets = tl.arange(0, BQ)[:, None]
    key_dims = tl.arange(0, BK)[None, :]
    rows = tl.program_id(0) * BV + tl.arange(0, BV)[None, :]
    is_key = key_dims < K
    is_row = (rows < V) | (V % BV == 0)
    q_channels = key_head * K + key_dims
    k_channels = KEY_HEADS * K + q_channels
    v_channels = 2 * KEY_HEADS * K + head * V + rows
    q_weights = _load_weights(conv_weight, q_channels, is_key, CONV_SIZE)
    k_weights = _load_weights(conv_weight, k_channels, is_key, CONV_SIZE)
    v_weights = _load_weights(conv_weight, v_channels, is_row, CONV_SIZE)

    # No kernel of this step changes the states of a request that has some, so they may be read before the wait.
    history = conv_state + slot * (HISTORY * CHANNELS)
    old_q = _load_taps(history, offsets, HISTORY, q_channels, is_key & has_state, CHANNELS, HISTORY)
    old_k = _load_taps(history, offsets, HISTORY, k_channels, is_key & has_state, CHANNELS, HISTORY)
    old_v = _load_taps(history, offsets, HISTORY, v_channels, is_row & has_state, CHANNELS, HISTORY)
    # The state is held as [2, BV, BK / 2]. A row then lies in half as many threads, and its sums take fewer shuffles.
    columns = tl.arange(0, 2)[:, None, None] * (BK // 2) + tl.arange(0, BK // 2)[None, None, :]
    state_pointers = recurrent_state + (slot * HEADS + head) * (V * K) + (rows[:, :, None] * K + columns)
    state_mask = is_row[:, :, None] & (columns < K)
    state = tl.load(state_pointers, state_mask & has_state, 0)
    await_inputs(PDL)

    if slot >= 0:
        if position == 0:  # The commit needs a state to add to.
            tl.store(state_pointers, 0, state_mask)
        inputs = x + first_token * INPUT_SIZE
        for start in range(0, QUERIES, BQ):
            token = start + offsets
            is_token = token < QUERIES
            new_q = _load_taps(inputs, token - HISTORY, QUERIES, q_channels, is_key, INPUT_SIZE, CONV_SIZE)
            new_k = _load_taps(inputs, token - HISTORY, QUERIES, k_channels, is_key, INPUT_SIZE, CONV_SIZE)
            new_v = _load_taps(inputs, token - HISTORY, QUERIES, v_channels, is_row, INPUT_SIZE, CONV_SIZE)
            b_pointers = inputs + (token + 1) * INPUT_SIZE - 2 * HEADS + head
            beta, log_decay = load_gates(b_pointers, is_token, rates + head, HEADS)
            decay = tl.exp(log_decay)
            q = _convolve_taps(q_weights, old_q, new_q, token)
            k = _convolve_taps(k_weights, old_k, new_k, token)
            v = _convolve_taps(v_weights, old_v, new_v, token)
            q *= inverse_l2_norm(tl.sum(q * q, 1))[:, None] * K**-0.5
            k *= inverse_l2_norm(tl.sum(k * k, 1))[:, None]

            # Several programs have the same decays and keys, and the first of them logs those.
            entry = slot * LOG_TOKENS + token
            logs_decay = is_token & (tl.program_id(0) == 0)
            logs_key = logs_decay & (head % GROUP_SIZE == 0)
            tl.store(decays + entry * HEADS + head, decay, logs_decay)
            tl.store(keys + (entry * KEY_HEADS + key_head) * K + key_dims, k, logs_key & is_key)

            state, block_writes, results = _pass_tokens(state, q, k, v, beta, decay)
            tl.store(writes + (entry * HEADS + head) * V + rows, block_writes, is_token & is_row)
            tl.store(out + ((first_token + token) * HEADS + head) * V + rows, results, is_token & is_row)


def verify_delta(x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, queries: int, out: Tensor) -> None:
    """Writes `out` before its norm, for requests of `queries` tokens each, and logs their keys, writes and decays."""
    sizes = sizes_of(layer, state)
    log = Log(*state.log)
    log_tokens = log.keys.shape[1]
    assert queries <= log_tokens
    block_tokens = triton.next_power_of_2(max(_BLOCK_TOKENS, sizes.conv_kernel_size - 1))
    block_rows = min(32, triton.next_power_of_2(sizes.value_dim))
    _verify[triton.cdiv(sizes.value_dim, block_rows), sizes.value_heads, len(x) // queries](
        x=x, conv_weight=layer.conv_weight, rates=layer.rates, conv_state=state.conv, recurrent_state=state.recurrent,
        slots=tokens.slots, positions=tokens.positions, QUERIES=queries, out=out,
        keys=log.keys, writes=log.writes, decays=log.decays, LOG_TOKENS=log_tokens, **sizes.kernel_arguments(),
        BQ=block_tokens, BV=block_rows, BK=triton.next_power_of_2(sizes.key_dim),
        **dependent_launch(x.device),
    )  # fmt: skip
