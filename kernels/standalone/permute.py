"""A layer of experts in separate steps. Between them each (token, expert) pair is a row, sorted by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.gemm.linear import Linear, linear_torch
from hocket.kernels.moe.grouped_gemm import multiply_groups, sum_pairs
from hocket.kernels.moe.routing import Routes, group


@triton.jit
def _permute(
    x: tensor,  # [tokens, N]
    experts: tensor,  # [tokens, TOP_K]
    positions: tensor,  # [tokens, TOP_K]: each pair's position among its expert's pairs, or -1
    counts: tensor,  # [E]
    out: tensor,  # result [pairs, N]
    places: tensor,  # result [tokens, TOP_K]: each pair's row of `out`, or -1
    N: constexpr,
    E: constexpr,
    TOP_K: constexpr,
    BN: constexpr,
    BLOCK_E: constexpr,
    BLOCK_TOP_K: constexpr,
    PDL: constexpr,
) -> None:
    """One program: copies BN channels of one token to the row of each of its pairs."""
    token = tl.program_id(0).to(tl.int64)
    choices = tl.arange(0, BLOCK_TOP_K)
    ids = tl.arange(0, BLOCK_E)[None, :]
    pairs = token * TOP_K + choices
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    await_inputs(PDL)
    value = tl.load(x + token * N + columns, columns < N)
    expert = tl.load(experts + pairs, choices < TOP_K, -1)
    position = tl.load(positions + pairs, choices < TOP_K, -1)
    earlier_counts = tl.where(ids < expert[:, None], tl.load(counts + ids, ids < E, 0), 0)
    row = position + tl.sum(earlier_counts, 1)
    tl.store(places + pairs, tl.where(position >= 0, row, -1), choices < TOP_K)
    # The rows are read back from memory. Otherwise every thread would sum all the counts for itself.
    tl.debug_barrier()
    row = tl.load(places + pairs, choices < TOP_K, -1)[:, None]
    out_rows = out + row.to(tl.int64) * N
    tl.store(out_rows + columns[None, :], value[None, :], (row >= 0) & (columns < N)[None, :], cache_modifier=".cs")


def permute(x: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sorted rows, how many each expert has, and each pair's row or -1."""
    num_tokens, hidden_size = x.shape
    top_k = experts.shape[1]
    positions, counts = group(experts, num_experts, inverse=True)
    out = x.new_empty(experts.numel(), hidden_size)
    places = torch.empty_like(positions)
    max_block = 4096 if top_k <= 8 else 1024
    block = min(max_block, triton.next_power_of_2(max(1, hidden_size)))
    _permute[num_tokens, max(1, triton.cdiv(hidden_size, block))](
        x=x,
        experts=experts,
        positions=positions,
        counts=counts,
        out=out,
        places=places,
        N=hidden_size,
        E=num_experts,
        TOP_K=top_k,
        BN=block,
        BLOCK_E=triton.next_power_of_2(num_experts),
        BLOCK_TOP_K=triton.next_power_of_2(top_k),
        **dependent_launch(x.device),
    )
    return out, counts, places


def permute_torch(x: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    live = (experts >= 0) & (experts < num_experts)
    sorted_pairs = experts.where(live, num_experts).flatten().argsort(stable=True)
    places = sorted_pairs.argsort().view_as(experts).where(live, -1)
    counts = experts[live].bincount(minlength=num_experts)
    return x[sorted_pairs // experts.shape[1]], counts.int(), places.int()


def _num_outputs(bank: Linear) -> int:
    return bank.weight.shape[1] // (2 if bank.gate else 1)


def sorted_gemm(x: Tensor, bank: Linear, counts: Tensor) -> Tensor:
    """Multiplies each expert's run of `counts[expert]` rows by that expert's weight."""
    out = x.new_empty(len(x), _num_outputs(bank))
    multiply_groups(x, bank, out, tokens_per_expert=len(x) / len(counts), experts=None, pairs=None, counts=counts)
    return out


def sorted_gemm_torch(x: Tensor, bank: Linear, counts: Tensor) -> Tensor:
    out = x.new_zeros(len(x), _num_outputs(bank))
    start = 0
    for expert, count in enumerate(counts.tolist()):
        if count:
            bias = None if bank.bias is None else bank.bias[expert]
            layer = Linear(bank.weight[expert], bias, gate=bank.gate)
            out[start : start + count] = linear_torch(x[start : start + count], layer)
        start += count
    return out


def unpermute(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Returns each token's weighted sum of the rows of `x` at its `places`."""
    return sum_pairs(x, Routes(places, weights), num_rows=len(x))


def unpermute_torch(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    live = (places >= 0) & (places < len(x))
    weighted = x[places.where(live, 0)] * weights[:, :, None]
    return weighted.where(live[:, :, None], 0).sum(1).to(x.dtype)
