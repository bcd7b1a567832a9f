"""The steps of an MoE layer one by one, and then the fused layer."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket import ops
from hocket.launch.bench.kernels.operators.case import Case, Inputs

NUM_TOKENS = 8192
HIDDEN_SIZE = 4096
INTERMEDIATE_SIZE = 768
NUM_EXPERTS = 64
TOP_K = 8


def _route_torch(logits: Tensor) -> tuple[Tensor, Tensor]:
    topk_logits, topk_ids = logits.topk(TOP_K)
    return topk_logits.softmax(-1), topk_ids.int()


def _permute_torch(x: Tensor, topk_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a row for each (token, expert) pair sorted by expert, each expert's count, and each pair's row."""
    expert_of_pair = topk_ids.flatten()
    pair_of_row = expert_of_pair.argsort(stable=True)
    counts = expert_of_pair.new_zeros(NUM_EXPERTS).index_add_(0, expert_of_pair, torch.ones_like(expert_of_pair))
    rows = x[pair_of_row // TOP_K]
    row_of_pair = pair_of_row.argsort().int().view_as(topk_ids)
    return rows, counts, row_of_pair


def _grouped_gemm_torch(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return torch._grouped_mm(x, weight.mT, counts.cumsum(0, dtype=torch.int32))


def _combine_torch(rows: Tensor, row_of_pair: Tensor, topk_weights: Tensor) -> Tensor:
    return (topk_weights.to(rows.dtype)[:, None] @ rows[row_of_pair])[:, 0]


def _moe_torch(x: Tensor, gate_up: Tensor, down: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    rows, counts, row_of_pair = _permute_torch(x, topk_ids)
    gate, up = _grouped_gemm_torch(rows, gate_up, counts).chunk(2, dim=-1)
    expert_outputs = _grouped_gemm_torch(F.silu(gate) * up, down, counts)
    return _combine_torch(expert_outputs, row_of_pair, topk_weights)


def cases(inputs: Inputs) -> Iterator[Case]:
    logits = torch.randn(NUM_TOKENS, NUM_EXPERTS, device=inputs.device)
    x = inputs.random(NUM_TOKENS, HIDDEN_SIZE)
    topk_weights, topk_ids = _route_torch(logits)
    rows, counts, row_of_pair = _permute_torch(x, topk_ids)
    yield Case(
        operator="moe_route",
        workload=f"{NUM_TOKENS} tokens, {TOP_K} of {NUM_EXPERTS}",
        ours=partial(ops.moe_route, logits, TOP_K, normalize=True),
        baseline=partial(_route_torch, logits),
        num_bytes=logits.nbytes + 2 * topk_weights.nbytes,
    )

    size = f"{NUM_TOKENS} x {HIDDEN_SIZE}, {TOP_K} of {NUM_EXPERTS}"
    yield Case(
        operator="moe_permute",
        workload=size,
        ours=partial(ops.moe_permute, x, topk_ids, NUM_EXPERTS),
        baseline=partial(_permute_torch, x, topk_ids),
        num_bytes=x.nbytes + rows.nbytes,
    )
    yield Case(
        operator="moe_combine",
        workload=size,
        ours=partial(ops.moe_combine, rows, row_of_pair, topk_weights),
        baseline=partial(_combine_torch, rows, row_of_pair, topk_weights),
        num_bytes=x.nbytes + rows.nbytes,
    )

    size += f", {INTERMEDIATE_SIZE} inner"
    gate_up = inputs.random(NUM_EXPERTS, 2 * INTERMEDIATE_SIZE, HIDDEN_SIZE, scale=0.02)
    gate_up_flops = 2 * len(rows) * gate_up[0].numel()
    output_bytes = rows.nbytes * 2 * INTERMEDIATE_SIZE // HIDDEN_SIZE
    yield Case(
        operator="grouped_gemm",
        workload=size,
        ours=partial(ops.grouped_gemm, rows, gate_up, counts),
        baseline=partial(_grouped_gemm_torch, rows, gate_up, counts),
        num_bytes=gate_up.nbytes + rows.nbytes + output_bytes,
        flops=gate_up_flops,
    )

    down = inputs.random(NUM_EXPERTS, HIDDEN_SIZE, INTERMEDIATE_SIZE, scale=0.02)
    down_flops = 2 * len(rows) * down[0].numel()
    yield Case(
        operator="fused_moe",
        workload=size,
        ours=partial(ops.fused_moe, x, gate_up, down, topk_weights, topk_ids),
        baseline=partial(_moe_torch, x, gate_up, down, topk_weights, topk_ids),
        num_bytes=gate_up.nbytes + down.nbytes + 2 * x.nbytes,
        flops=gate_up_flops + down_flops,
    )
