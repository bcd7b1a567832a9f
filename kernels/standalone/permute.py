"""A layer of experts in separate steps, between which each pair is a row and the rows are sorted by expert."""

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
    x: tensor, experts: tensor, ranks: tensor, counts: tensor, out: tensor, places: tensor,
    N: constexpr, E: constexpr, TOP_K: constexpr, BN: constexpr, BE: constexpr, BT: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: copies BN channels of one token to the row of each of its pairs."""
    token, slot, e = tl.program_id(0).to(tl.int64), tl.arange(0, BT), tl.arange(0, BE)[None, :]
    pair, n = token * TOP_K + slot, tl.program_id(1) * BN + tl.arange(0, BN)
    await_inputs(PDL)
    value = tl.load(x + token * N + n, n < N)
    expert, rank = tl.load(experts + pair, slot < TOP_K, -1), tl.load(ranks + pair, slot < TOP_K, -1)
    place = rank + tl.sum(tl.where(e < expert[:, None], tl.load(counts + e, e < E, 0), 0), 1)
    tl.store(places + pair, tl.where(rank >= 0, place, -1), slot < TOP_K)
    tl.debug_barrier()  # Without the way through memory, every thread would sum all the counts for itself.
    place = tl.load(places + pair, slot < TOP_K, -1)[:, None]
    rows = out + place.to(tl.int64) * N
    tl.store(rows + n[None, :], value[None, :], (place >= 0) & (n < N)[None, :], cache_modifier=".cs")


def permute(x: Tensor, experts: Tensor, held: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, how many each expert has, and each pair's row or -1."""
    (ranks, counts), top_k = group(experts, held, inverse=True), experts.shape[1]
    out, places = x.new_empty(experts.numel(), x.shape[1]), torch.empty_like(ranks)
    block = min(4096 if top_k <= 8 else 1024, triton.next_power_of_2(max(1, x.shape[1])))
    _permute[len(x), max(1, triton.cdiv(x.shape[1], block))](
        x, experts, ranks, counts, out, places, x.shape[1], held, top_k, block,
        *map(triton.next_power_of_2, (held, top_k)), **dependent_launch(x.device),
    )  # fmt: skip
    return out, counts, places


def permute_torch(x: Tensor, experts: Tensor, held: int) -> tuple[Tensor, Tensor, Tensor]:
    live = (experts >= 0) & (experts < held)
    pairs = experts.where(live, held).flatten().argsort(stable=True)
    places = pairs.argsort().view_as(experts).where(live, -1)
    return x[pairs // experts.shape[1]], experts[live].bincount(minlength=held).int(), places.int()


def sorted_gemm(x: Tensor, bank: Linear, counts: Tensor) -> Tensor:
    out = x.new_empty(len(x), bank.weight.shape[1] // (2 if bank.gate else 1))
    multiply_groups(x, bank, out, len(x) / len(counts), None, None, counts)
    return out


def sorted_gemm_torch(x: Tensor, bank: Linear, counts: Tensor) -> Tensor:
    out, first = x.new_zeros(len(x), bank.weight.shape[1] // (2 if bank.gate else 1)), 0
    for expert, count in enumerate(counts.tolist()):
        if count:
            layer = Linear(bank.weight[expert], None if bank.bias is None else bank.bias[expert], bank.gate)
            out[first : first + count] = linear_torch(x[first : first + count], layer)
        first += count
    return out


def unpermute(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return sum_pairs(x, Routes(places, weights), rows=len(x))


def unpermute_torch(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    live = (places >= 0) & (places < len(x))
    return (x[places.where(live, 0)] * weights[:, :, None]).where(live[:, :, None], 0).sum(1).to(x.dtype)
