"""Folds the tokens that a verifying step logged, as far as they were kept, into the states of all layers."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.gated_delta.layer import Log, State


@triton.jit(do_not_specialize=["state_slots", "log_slots"], do_not_specialize_on_alignment=["slots", "counts"])
def _commit_states(
    conv_state: tensor, recurrent_state: tensor, state_slots: tensor,
    # From `Log`.
    inputs: tensor, keys: tensor, writes: tensor, decays: tensor, log_slots: tensor, LOG_TOKENS: constexpr,
    slots: tensor, counts: tensor,
    # As in `GatedDeltaSizes`.
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr, CHANNELS: constexpr, CONV_SIZE: constexpr,
    # A block of the recurrent state has BV value channels and BK key channels. One of the conv state has BW inputs
    # and BC channels.
    BV: constexpr, BK: constexpr, BW: constexpr, BC: constexpr,
) -> None:  # fmt: skip
    """One program: BV rows of one head's recurrent state and BC channels of the conv state, for a layer's request."""
    ROW_BLOCKS: constexpr = (V + BV - 1) // BV
    block = tl.program_id(0)
    layer = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + tl.program_id(2))
    count = tl.load(counts + tl.program_id(2))
    if slot >= 0:
        state_index = layer * state_slots + slot
        first_entry = (layer * log_slots + slot) * LOG_TOKENS
        head = block // ROW_BLOCKS
        key_head = head // (HEADS // KEY_HEADS)
        rows = block % ROW_BLOCKS * BV + tl.arange(0, BV)[:, None]
        key_dims = tl.arange(0, BK)[None, :]
        state_pointers = recurrent_state + (state_index * HEADS + head) * (V * K) + (rows * K + key_dims)
        state_mask = (rows < V) & (key_dims < K)
        state = tl.load(state_pointers, state_mask, 0)

        # The conv state keeps the last of its own inputs and the kept tokens. `token` is negative for the former.
        ages = tl.arange(0, BW)[:, None]
        token = count - 1 - ages
        channels = block * BC + tl.arange(0, BC)[None, :]
        history = conv_state + ((state_index + 1) * (CONV_SIZE - 1) - 1 - ages) * CHANNELS + channels
        history_mask = (ages < CONV_SIZE - 1) & (channels < CHANNELS)
        new_inputs = tl.load(inputs + (first_entry + token) * CHANNELS + channels, history_mask & (token >= 0), 0)
        old_inputs = tl.load(history + count * CHANNELS, history_mask & (token < 0), 0)

        for index in range(count):
            entry = first_entry + index
            key = tl.load(keys + (entry * KEY_HEADS + key_head) * K + key_dims, key_dims < K, 0)
            write = tl.load(writes + (entry * HEADS + head) * V + rows, rows < V, 0)
            state *= tl.load(decays + entry * HEADS + head)
            state += write * key
        tl.store(state_pointers, state, state_mask)
        tl.debug_barrier()  # The old inputs move up in place.
        tl.store(history, tl.where(token >= 0, new_inputs, old_inputs), history_mask)


def commit_delta(states: State, slots: Tensor, counts: Tensor) -> None:
    """Advances each slot by that count of its logged tokens. The tensors of `states` are [layers, slots, ...].

    This is an ordinary launch, because a verifying step reads the states before it waits for earlier kernels.
    """
    log = Log(*states.log)
    num_layers, state_slots, value_heads, key_dim, value_dim = states.recurrent.shape
    _, log_slots, log_tokens, key_heads, _ = log.keys.shape
    _, _, history, channels = states.conv.shape
    block_rows = min(32, triton.next_power_of_2(value_dim))
    num_blocks = value_heads * triton.cdiv(value_dim, block_rows)
    _commit_states[num_blocks, num_layers, len(slots)](
        conv_state=states.conv, recurrent_state=states.recurrent, state_slots=state_slots,
        **log._asdict(), log_slots=log_slots, LOG_TOKENS=log_tokens, slots=slots, counts=counts,
        KEY_HEADS=key_heads, HEADS=value_heads, K=key_dim, V=value_dim, CHANNELS=channels, CONV_SIZE=history + 1,
        BV=block_rows, BK=triton.next_power_of_2(key_dim),
        BW=triton.next_power_of_2(history), BC=triton.next_power_of_2(triton.cdiv(channels, num_blocks)),
    )  # fmt: skip


def commit_delta_torch(states: State, slots: Tensor, counts: Tensor) -> None:
    num_layers, _, value_heads, key_dim, value_dim = states.recurrent.shape
    for slot, count in zip(slots.tolist(), counts.tolist(), strict=True):
        if slot < 0:
            continue
        kept = Log(*(logged[:, slot, :count] for logged in states.log))
        conv_state = states.conv[:, slot]
        conv_state.copy_(torch.cat([conv_state, kept.inputs], 1)[:, count:])
        state = states.recurrent[:, slot].view(num_layers, value_heads, value_dim, key_dim)
        keys = kept.keys.repeat_interleave(value_heads // kept.keys.shape[2], 2)
        for token in range(count):
            state.mul_(kept.decays[:, token, :, None, None])
            state.addcmul_(kept.writes[:, token, :, :, None], keys[:, token, :, None, :])
