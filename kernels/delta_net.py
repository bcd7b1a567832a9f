"""The gated delta-net layer, from its input projection to its output projection."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.kernels.attention_work import AttentionWork
from hocket.kernels.delta_layer import DeltaNet, State, sizes_of
from hocket.kernels.norm import rms_norm_twin
from hocket.kernels.paging import Tokens


def delta_net(x: Tensor, layer: DeltaNet, state: State, tokens: Tokens, work: AttentionWork) -> Tensor:
    return delta_net_twin(x, layer, state, tokens, work)


def _convolved_twin(x: Tensor, taps: Tensor, recent: Tensor) -> Tensor:
    inputs = torch.cat([recent, x])
    recent.copy_(inputs[len(x) :])
    total = x.new_zeros(x.shape, dtype=torch.float32)
    for at, tap in enumerate(taps.T.contiguous().float()):
        total.addcmul_(inputs[at : at + len(x)], tap)
    return F.silu(total)


def _block_twin(q: Tensor, k: Tensor, v: Tensor, strength: Tensor, decay: Tensor, memory: Tensor) -> Tensor:
    """Advances `memory` [heads, value size, key size] by some tokens. All else is [heads, tokens, size or 1]."""
    logs = decay.double().cumsum(1)
    between, kept = (logs - logs.mT).float().exp().tril(), logs.float().exp()
    errors = strength * (v - kept * (k @ memory.mT))
    writes = torch.linalg.solve_triangular(strength * between * (k @ k.mT), errors, upper=False, unitriangular=True)
    out: Tensor = kept * (q @ memory.mT) + (between * (q @ k.mT)) @ writes
    memory.mul_(kept[:, -1:]).baddbmm_(writes.mT * between[:, -1:], k)
    return out


def delta_net_twin(x: Tensor, layer: DeltaNet, state: State, tokens: Tokens, work: AttentionWork) -> Tensor:
    """Takes nothing from the work lists."""
    key_heads, heads, key, value, channels, _, _ = sizes_of(layer, state)
    inputs, z, b, a = x.split([channels, heads * value, heads, heads], 1)
    gates = b.float().sigmoid(), -layer.rates[0].exp() * F.softplus(a.float() + layer.rates[1])
    out, end = x.new_zeros(len(x), heads, value), 0
    rows, counts = tokens.rows[tokens.rows >= 0].unique_consecutive(return_counts=True)
    for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
        first, end = end, end + count
        recent, memory = state.recent[row], state.memory[row].view(heads, value, key)
        if tokens.positions[first] == 0:
            recent.zero_()
            memory.zero_()
        for start in range(first, end, 64):
            block = slice(start, min(start + 64, end))
            mixed = _convolved_twin(inputs[block], layer.taps, recent)
            qk = mixed[:, : 2 * key_heads * key].unflatten(1, (-1, key)).transpose(0, 1)
            qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + 1e-6)
            q, k = qk.repeat_interleave(heads // key_heads, 0).chunk(2)
            v = mixed[:, -heads * value :].unflatten(1, (heads, value)).transpose(0, 1)
            strength, decay = (gate[block].T[..., None] for gate in gates)
            result = rms_norm_twin(_block_twin(q * key**-0.5, k, v, strength, decay, memory), layer.norm)
            out[block] = result.transpose(0, 1) * F.silu(z[block].float()).unflatten(1, (heads, value))
    return out.flatten(1)
