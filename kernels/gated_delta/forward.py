"""The gated delta-net layer, from its input projection to its output projection."""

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
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, State, sizes_of
from hocket.kernels.gated_delta.prefill import prefill_delta
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import rms_norm_torch


@triton.jit
def _finish(
    x: tensor, weight: tensor, recent: tensor, rows: tensor, positions: tensor, out: tensor, eps: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr, CHANNELS: constexpr, COLUMNS: constexpr,
    WIDTH: constexpr, BH: constexpr, BV: constexpr, BW: constexpr, BC: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: norm and gate for BH heads of one token. A request's last token also renews BC channels of
    `recent`, which many programs of the kernels before had to read."""
    token = tl.program_id(0).to(tl.int64)
    head, e = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.arange(0, BV)[None, :]
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    last = (row >= 0) & (tl.load(rows + token + 1, token + 1 < tl.num_programs(0), -1) != row)
    back = WIDTH - 2 - tl.arange(0, BW)[:, None]  # for each input to keep, how far it is before this token
    fresh = tl.load(rows + token - back, (back >= 0) & (back <= token), -1) == row
    gain = tl.load(weight + e, e < V, 0).to(tl.float32)
    await_inputs(PDL)
    live, results = (head < HEADS) & (e < V), out + token * (HEADS * V) + (head * V + e)
    value = tl.load(results, live, 0).to(tl.float32)
    z = tl.load(x + token * COLUMNS + CHANNELS + (head * V + e), live, 0).to(tl.float32)
    if last:
        c = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
        slot, held = recent + ((row + 1) * (WIDTH - 1) - 1 - back) * CHANNELS + c, (back >= 0) & (c < CHANNELS)
        new, count = tl.load(x + (token - back) * COLUMNS + c, held & fresh, 0), tl.sum(fresh.to(tl.int32))
        old = tl.load(slot + count * CHANNELS, held & ~fresh & (position >= count), 0)
        tl.debug_barrier()  # the old inputs move up in place
        tl.store(slot, tl.where(fresh, new, old), held)
    value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / V + eps) * gain
    tl.store(results, apply_gate(z, value, "silu"), live)


def delta_net(x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork) -> Tensor:
    """From `x` [tokens, q | k | v | z | b | a] to [tokens, value heads * value size]. Advances `state` in place."""
    sizes, block = sizes_of(layer, state), 8
    out, parts = x.new_empty(len(x), sizes.heads * sizes.value), triton.cdiv(sizes.heads, block)
    decode_delta(x, layer, state, tokens, work, out)
    prefill_delta(x, layer, state, tokens, work, out)
    _finish[len(x), parts](
        x, layer.norm.weight, state.recent, tokens.slots, tokens.positions, out, layer.norm.eps, *sizes, block,
        *map(triton.next_power_of_2, (sizes.value, sizes.width - 1, triton.cdiv(sizes.channels, parts))),
        **dependent_launch(x.device),
    )  # fmt: skip
    return out


def _convolved_torch(x: Tensor, conv_kernel_size: Tensor, recent: Tensor) -> Tensor:
    inputs = torch.cat([recent, x])
    recent.copy_(inputs[len(x) :])
    total = x.new_zeros(x.shape, dtype=torch.float32)
    for at, tap in enumerate(conv_kernel_size.T.contiguous().float()):
        total.addcmul_(inputs[at : at + len(x)], tap)
    return F.silu(total)


def _block_torch(q: Tensor, k: Tensor, v: Tensor, strength: Tensor, decay: Tensor, memory: Tensor) -> Tensor:
    """Advances `memory` [heads, value size, key size] by some tokens. All else is [heads, tokens, size or 1]."""
    logs = decay.double().cumsum(1)
    between, kept = (logs - logs.mT).float().exp().tril(), logs.float().exp()
    errors = strength * (v - kept * (k @ memory.mT))
    writes = torch.linalg.solve_triangular(strength * between * (k @ k.mT), errors, upper=False, unitriangular=True)
    out: Tensor = kept * (q @ memory.mT) + (between * (q @ k.mT)) @ writes
    memory.mul_(kept[:, -1:]).baddbmm_(writes.mT * between[:, -1:], k)
    return out


def delta_net_torch(x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork) -> Tensor:
    """Takes nothing from the work lists."""
    key_heads, heads, key, value, channels, _, _ = sizes_of(layer, state)
    inputs, z, b, a = x.split([channels, heads * value, heads, heads], 1)
    gates = b.float().sigmoid(), -layer.rates[0].exp() * F.softplus(a.float() + layer.rates[1])
    out, end = x.new_zeros(len(x), heads, value), 0
    rows, counts = tokens.slots[tokens.slots >= 0].unique_consecutive(return_counts=True)
    for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
        first, end = end, end + count
        recent, memory = state.recent[row], state.memory[row].view(heads, value, key)
        if tokens.positions[first] == 0:
            recent.zero_()
            memory.zero_()
        for start in range(first, end, 64):
            block = slice(start, min(start + 64, end))
            mixed = _convolved_torch(inputs[block], layer.conv_kernel_size, recent)
            qk = mixed[:, : 2 * key_heads * key].unflatten(1, (-1, key)).transpose(0, 1)
            qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + 1e-6)
            q, k = qk.repeat_interleave(heads // key_heads, 0).chunk(2)
            v = mixed[:, -heads * value :].unflatten(1, (heads, value)).transpose(0, 1)
            strength, decay = (gate[block].T[..., None] for gate in gates)
            result = rms_norm_torch(_block_torch(q * key**-0.5, k, v, strength, decay, memory), layer.norm)
            out[block] = result.transpose(0, 1) * F.silu(z[block].float()).unflatten(1, (heads, value))
    return out.flatten(1)
