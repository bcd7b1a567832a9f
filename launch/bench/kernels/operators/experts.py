"""The steps of a mixture of experts, and all of it."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket import ops
from hocket.launch.bench.kernels.operators.case import Case, Inputs

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 8192, 4096, 768, 64, 8


def _route(logits: Tensor) -> tuple[Tensor, Tensor]:
    best, experts = logits.topk(TOP_K)
    return best.softmax(-1), experts.int()


def _permute(x: Tensor, experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    flat = experts.flatten()
    pairs, counts = flat.argsort(stable=True), flat.new_zeros(EXPERTS).index_add_(0, flat, torch.ones_like(flat))
    return x[pairs // TOP_K], counts, pairs.argsort().int().view_as(experts)


def _multiply(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return torch._grouped_mm(x, weight.mT, counts.cumsum(0, dtype=torch.int32))


def _combine(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return (weights.to(x.dtype)[:, None] @ x[places])[:, 0]


def _layer(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    rows, counts, places = _permute(x, experts)
    gates, ups = _multiply(rows, gate_up, counts).chunk(2, -1)
    return _combine(_multiply(F.silu(gates) * ups, down, counts), places, weights)


def cases(inputs: Inputs) -> Iterator[Case]:
    logits, x = torch.randn(TOKENS, EXPERTS, device=inputs.device), inputs.random(TOKENS, HIDDEN)
    weights, experts = _route(logits)
    rows, counts, places = _permute(x, experts)
    size, copied = f"{TOKENS} x {HIDDEN}, {TOP_K} of {EXPERTS}", x.nbytes + rows.nbytes
    route, moved = partial(ops.moe_route, logits, TOP_K, normalize=True), logits.nbytes + 2 * weights.nbytes
    yield Case("moe_route", f"{TOKENS} tokens, {TOP_K} of {EXPERTS}", route, partial(_route, logits), moved)
    yield Case(
        "moe_permute", size, partial(ops.moe_permute, x, experts, EXPERTS), partial(_permute, x, experts), copied
    )
    given = rows, places, weights
    yield Case("moe_combine", size, partial(ops.moe_combine, *given), partial(_combine, *given), copied)
    gate_up = inputs.random(EXPERTS, 2 * INNER, HIDDEN, scale=0.02)
    given, size, operations = (rows, gate_up, counts), f"{size}, {INNER} inner", 2 * len(rows) * gate_up[0].numel()
    moved = gate_up.nbytes + rows.nbytes * (HIDDEN + 2 * INNER) // HIDDEN
    yield Case("grouped_gemm", size, partial(ops.grouped_gemm, *given), partial(_multiply, *given), moved, operations)
    layer = x, gate_up, inputs.random(EXPERTS, HIDDEN, INNER, scale=0.02), weights, experts
    costs = 1.5 * gate_up.nbytes + 2 * x.nbytes, 1.5 * operations
    yield Case("fused_moe", size, partial(ops.fused_moe, *layer), partial(_layer, *layer), *costs)
