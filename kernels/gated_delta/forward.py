"""The gated delta net layer, between its input projection and its output projection."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.activation import apply_gate
from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.gated_delta.decode import decode_delta
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, Log, State, sizes_of
from hocket.kernels.gated_delta.prefill import prefill_delta
from hocket.kernels.gated_delta.verify import verify_delta
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import rms_norm_torch

_BLOCK_HEADS = 8


@triton.jit
def _finish(
    x: tensor, norm_weight: tensor, conv_state: tensor, slots: tensor, positions: tensor, out: tensor, eps: tensor,
    # Only a step that verifies drafts has QUERIES above 1, and `Log.inputs`.
    QUERIES: constexpr, logged_inputs: tensor, LOG_TOKENS: constexpr,
    # From `GatedDeltaSizes`.
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr,
    CHANNELS: constexpr, INPUT_SIZE: constexpr, CONV_SIZE: constexpr,
    # A block of the output has BH heads and BV channels. One of the conv state has BW inputs and BC channels.
    BH: constexpr, BV: constexpr, BW: constexpr, BC: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: the norm and the gate for BH heads of one token.

    A request's last token also updates BC channels of the conv state, which the earlier kernels still had to read.
    In a step that verifies drafts, every token logs those channels instead.
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BH + tl.arange(0, BH)[:, None]
    dims = tl.arange(0, BV)[None, :]
    slot = tl.load(slots + token).to(tl.int64)
    position = tl.load(positions + token)
    next_slot = tl.load(slots + token + 1, token + 1 < tl.num_programs(0), -1)
    is_last = (slot >= 0) & (next_slot != slot)
    # For each input that the conv state will hold: how far it is before this token, and whether it is in this step.
    back = CONV_SIZE - 2 - tl.arange(0, BW)[:, None]
    in_step = tl.load(slots + token - back, (back >= 0) & (back <= token), -1) == slot
    weight = tl.load(norm_weight + dims, dims < V, 0).to(tl.float32)
    await_inputs(PDL)

    mask = (head < HEADS) & (dims < V)
    out_pointers = out + token * (HEADS * V) + (head * V + dims)
    value = tl.load(out_pointers, mask, 0).to(tl.float32)
    z = tl.load(x + token * INPUT_SIZE + CHANNELS + (head * V + dims), mask, 0).to(tl.float32)
    if QUERIES > 1:
        channels = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
        is_channel = (slot >= 0) & (channels < CHANNELS)
        inputs = tl.load(x + token * INPUT_SIZE + channels, is_channel, 0)
        tl.store(logged_inputs + (slot * LOG_TOKENS + token % QUERIES) * CHANNELS + channels, inputs, is_channel)
        # The commit needs a conv state to move up, which a request at position 0 does not have yet.
        history = conv_state + (slot * (CONV_SIZE - 1) + back) * CHANNELS + channels
        tl.store(history, 0, is_channel & (back >= 0) & (position == 0))
    elif is_last:
        channels = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
        history = conv_state + ((slot + 1) * (CONV_SIZE - 1) - 1 - back) * CHANNELS + channels
        history_mask = (back >= 0) & (channels < CHANNELS)
        new_inputs = tl.load(x + (token - back) * INPUT_SIZE + channels, history_mask & in_step, 0)
        num_new = tl.sum(in_step.to(tl.int32))
        old_inputs = tl.load(history + num_new * CHANNELS, history_mask & ~in_step & (position >= num_new), 0)
        tl.debug_barrier()  # The old inputs move up in place.
        tl.store(history, tl.where(in_step, new_inputs, old_inputs), history_mask)
    value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / V + eps) * weight
    tl.store(out_pointers, apply_gate(z, value, "silu"), mask)


def delta_net(x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork) -> Tensor:
    """Takes `x` [tokens, q | k | v | z | b | a] to [tokens, value heads * value_dim], and advances `state` in place.

    A step that verifies drafts leaves the state as it is, and writes its log for `commit_delta`.
    """
    sizes = sizes_of(layer, state)
    out = x.new_empty(len(x), sizes.value_heads * sizes.value_dim)
    logged_inputs = None
    log_tokens = 0
    if work.queries > 1:
        verify_delta(x, layer, state, tokens, work.queries, out)
        logged_inputs = Log(*state.log).inputs
        log_tokens = logged_inputs.shape[1]
    else:
        decode_delta(x, layer, state, tokens, work, out)
        prefill_delta(x, layer, state, tokens, work, out)

    head_blocks = triton.cdiv(sizes.value_heads, _BLOCK_HEADS)
    channels_per_program = triton.cdiv(sizes.channels, head_blocks)
    _finish[len(x), head_blocks](
        x=x, norm_weight=layer.norm.weight, eps=layer.norm.eps, conv_state=state.conv,
        slots=tokens.slots, positions=tokens.positions, out=out,
        QUERIES=work.queries, logged_inputs=logged_inputs, LOG_TOKENS=log_tokens, **sizes.kernel_arguments(),
        BH=_BLOCK_HEADS, BV=triton.next_power_of_2(sizes.value_dim),
        BW=triton.next_power_of_2(sizes.conv_kernel_size - 1), BC=triton.next_power_of_2(channels_per_program),
        **dependent_launch(x.device),
    )  # fmt: skip
    return out


def _convolve_torch(x: Tensor, conv_weight: Tensor, conv_state: Tensor) -> Tensor:
    """Applies the convolution and SiLU to consecutive tokens of one request, and advances its `conv_state`."""
    inputs = torch.cat([conv_state, x])
    conv_state.copy_(inputs[len(x) :])
    acc = x.new_zeros(x.shape, dtype=torch.float32)
    for tap, weights in enumerate(conv_weight.T.contiguous().float()):
        acc.addcmul_(inputs[tap : tap + len(x)], weights)
    return F.silu(acc)


def _delta_rule_torch(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Advances `state` [heads, value_dim, key_dim] by a block of tokens, and returns their results and their writes.

    All else is [heads, tokens, channels or 1].
    """
    cumulative = log_decay.double().cumsum(1)
    decay_between = (cumulative - cumulative.mT).float().exp().tril()
    decay_since_start = cumulative.float().exp()
    errors = beta * (v - decay_since_start * (k @ state.mT))
    system = beta * decay_between * (k @ k.mT)
    writes = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    out = decay_since_start * (q @ state.mT) + (decay_between * (q @ k.mT)) @ writes
    state.mul_(decay_since_start[:, -1:])
    state.baddbmm_(writes.mT * decay_between[:, -1:], k)
    return out, writes


def delta_net_torch(x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork) -> Tensor:
    """This reference ignores the tables of `work`, so comparing it with the kernels checks those too."""
    key_heads, value_heads, key_dim, value_dim, channels, _, _ = sizes_of(layer, state)
    inputs, z, b, a = x.split([channels, value_heads * value_dim, value_heads, value_heads], 1)
    a_log, dt_bias = layer.rates
    betas = b.float().sigmoid()
    log_decays = -a_log.exp() * F.softplus(a.float() + dt_bias)
    out = x.new_zeros(len(x), value_heads, value_dim)

    group_size = value_heads // key_heads
    verifies = work.queries > 1

    slots, counts = tokens.slots[tokens.slots >= 0].unique_consecutive(return_counts=True)
    end_token = 0
    for slot, count in zip(slots.tolist(), counts.tolist(), strict=True):
        first_token = end_token
        end_token += count
        conv_state = state.conv[slot]
        recurrent_state = state.recurrent[slot].view(value_heads, value_dim, key_dim)
        if tokens.positions[first_token] == 0:
            conv_state.zero_()
            recurrent_state.zero_()
        if verifies:
            conv_state = conv_state.clone()
            recurrent_state = recurrent_state.clone()
        for start in range(first_token, end_token, 64):
            block = slice(start, min(start + 64, end_token))
            qkv = _convolve_torch(inputs[block], layer.conv_weight, conv_state)
            qk = qkv[:, : 2 * key_heads * key_dim].unflatten(1, (-1, key_dim)).transpose(0, 1)
            qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + 1e-6)
            q, k = qk.repeat_interleave(group_size, 0).chunk(2)
            v = qkv[:, -value_heads * value_dim :].unflatten(1, (value_heads, value_dim)).transpose(0, 1)
            beta = betas[block].T[..., None]
            log_decay = log_decays[block].T[..., None]
            result, writes = _delta_rule_torch(q * key_dim**-0.5, k, v, beta, log_decay, recurrent_state)
            if verifies:  # The request's few tokens are all in this block.
                log = Log(*(logged[slot, :count] for logged in state.log))
                log.inputs.copy_(inputs[block])
                log.keys.copy_(k[::group_size].transpose(0, 1))
                log.writes.copy_(writes.transpose(0, 1))
                log.decays.copy_(log_decays[block].exp())
            gate = F.silu(z[block].float()).unflatten(1, (value_heads, value_dim))
            out[block] = rms_norm_torch(result, layer.norm).transpose(0, 1) * gate
    return out.flatten(1)
