"""Expert parallelism: packs tokens for the ranks that hold their experts, and sums what comes back.

A token goes once to each rank that has any of its experts, as one row with its hidden state, those experts
and their routing weights. That rank returns one weighted sum. So no rank gets more rows from another than that one
has tokens, and buffers of that size never drop any. The ranks hold consecutive runs of the routed experts, the longer
runs first.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.gemm.linear import linear_torch, skinny_gemm
from hocket.kernels.moe.experts import Experts
from hocket.kernels.moe.routing import Routes, route_torch
from hocket.kernels.norm import row_launch


class DispatchBuffer(NamedTuple):
    """The tokens to send, sorted by destination.

    When padded, each rank's rows start at a multiple of the number of tokens, and blank ones fill the gaps.
    Otherwise they follow each other directly.
    """

    rows: Tensor  # [ep_size * tokens, width]
    counts: Tensor  # [ep_size] int32: how many rows each rank gets
    places: Tensor  # [tokens, ep_size] int32: the token's row for that rank, or -1


def _aligned(size: int) -> int:
    """Both sections of a row, the hidden state and the routes, take a multiple of 16 elements."""
    return -(-size // 16) * 16


def _new_dispatch_buffer(x: Tensor, top_k: int, ep_size: int) -> DispatchBuffer:
    num_tokens, hidden_size = x.shape
    route_bytes = 2 * top_k * 4  # an int32 expert and a float32 weight for each route
    width = _aligned(hidden_size) + _aligned(route_bytes // x.itemsize)
    places = x.new_empty(num_tokens, ep_size, dtype=torch.int32)
    return DispatchBuffer(
        rows=x.new_empty(ep_size * num_tokens, width), counts=places.new_empty(ep_size), places=places
    )


def unpack(rows: Tensor, hidden_size: int, top_k: int) -> tuple[Tensor, Routes]:
    """Returns views of the dispatched tokens' hidden states and of their routes."""
    words = rows[:, _aligned(hidden_size) :].view(torch.int32)
    routes = Routes(experts=words[:, :top_k], weights=words[:, top_k : 2 * top_k].view(torch.float32))
    return rows[:, :hidden_size], routes


@triton.jit
def _local_experts(experts: tensor, ep_rank: tensor, E: constexpr, EP_SIZE: constexpr) -> tensor:
    """Renumbers experts from the first one that `ep_rank` holds. Those of other ranks become -1."""
    first_expert = ep_rank * (E // EP_SIZE) + tl.minimum(ep_rank, E % EP_SIZE)
    local = experts - first_expert
    not_below = (experts >= 0) & (local >= 0)
    num_local = E // EP_SIZE + (ep_rank < E % EP_SIZE).to(tl.int32)
    return tl.where(not_below & (local < num_local), local, -1)


@triton.jit(do_not_specialize=["num_tokens"])
def _queue(
    experts: tensor,  # [tokens, TOP_K]
    positions: tensor,  # result [tokens, EP_SIZE]: the token's position among those for a rank, or -1
    counts: tensor,  # result [EP_SIZE]
    num_tokens: tensor,
    E: constexpr,
    EP_SIZE: constexpr,
    TOP_K: constexpr,
    BLOCK_TOP_K: constexpr,
    BLOCK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: numbers the tokens that go to one rank."""
    ep_rank = tl.program_id(0)
    choices = tl.arange(0, BLOCK_TOP_K)[None, :]
    await_inputs(PDL)
    count = 0
    for start in range(0, num_tokens, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        pointers = experts + tokens[:, None] * TOP_K + choices
        chosen = tl.load(pointers, (tokens[:, None] < num_tokens) & (choices < TOP_K), -1)
        local = _local_experts(chosen, ep_rank, E, EP_SIZE)
        is_sent = (tl.max(local, 1) >= 0).to(tl.int32)
        destination = positions + tokens * EP_SIZE + ep_rank
        position = tl.where(is_sent != 0, count + tl.cumsum(is_sent) - 1, -1)
        tl.store(destination, position, tokens < num_tokens)
        count += tl.sum(is_sent)
    tl.store(counts + ep_rank, count)


@triton.jit(do_not_specialize=["capacity"])
def _permute(
    # The tokens and their routes.
    x: tensor,
    experts: tensor,
    weights: tensor,
    # The results of `_queue`.
    positions: tensor,
    counts: tensor,
    # The dispatch buffer.
    places: tensor,
    out_states: tensor,
    out_experts: tensor,
    out_weights: tensor,
    capacity: tensor,  # the rows for each rank when padded, and otherwise 0
    # Sizes.
    N: constexpr,
    STATE_STRIDE: constexpr,
    ROUTE_STRIDE: constexpr,
    E: constexpr,
    EP_SIZE: constexpr,
    TOP_K: constexpr,
    BLOCK_RANKS: constexpr,
    BLOCK_TOP_K: constexpr,
    BLOCK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: one token's row for one rank. In a padded buffer, it also blanks one unused row."""
    token = tl.program_id(0).to(tl.int64)
    ep_rank = tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    choices = tl.arange(0, BLOCK_TOP_K)
    ranks = tl.arange(0, BLOCK_RANKS)
    await_inputs(PDL)
    is_padded = capacity > 0
    padded_start = ep_rank * capacity
    compact_start = tl.sum(tl.load(counts + ranks, ranks < ep_rank, 0))
    first_row = tl.where(is_padded, padded_start, compact_start).to(tl.int64)
    if is_padded & (token >= tl.load(counts + ep_rank)):
        tl.store(out_experts + (first_row + token) * ROUTE_STRIDE + choices, -1, choices < TOP_K)
    position = tl.load(positions + token * EP_SIZE + ep_rank)
    tl.store(places + token * EP_SIZE + ep_rank, tl.where(position >= 0, first_row + position, -1))
    if position >= 0:
        pairs = token * TOP_K + choices
        row = first_row + position
        route_offsets = row * ROUTE_STRIDE + choices
        state_pointers = out_states + row * STATE_STRIDE + columns
        state = tl.load(x + token * N + columns, columns < N)
        tl.store(state_pointers, state, columns < N)
        chosen = tl.load(experts + pairs, choices < TOP_K, -1)
        tl.store(out_experts + route_offsets, _local_experts(chosen, ep_rank, E, EP_SIZE), choices < TOP_K)
        tl.store(out_weights + route_offsets, tl.load(weights + pairs, choices < TOP_K), choices < TOP_K)


def dispatch(x: Tensor, layer: Experts, slots: Tensor, ep_size: int, padded: bool) -> DispatchBuffer:
    """Routes tokens that are already normalized, and packs them for the ranks that hold their experts."""
    num_tokens, hidden_size = x.shape
    routes = layer.routes(skinny_gemm(x, layer.router), slots)
    buffer = _new_dispatch_buffer(x, layer.top_k, ep_size)
    out_states, out_routes = unpack(buffer.rows, hidden_size, layer.top_k)
    positions = torch.empty_like(buffer.places)
    sizes = dict(
        E=len(layer.routed), EP_SIZE=ep_size, TOP_K=layer.top_k, BLOCK_TOP_K=triton.next_power_of_2(layer.top_k)
    )
    _queue[(ep_size,)](
        experts=routes.experts,
        positions=positions,
        counts=buffer.counts,
        num_tokens=num_tokens,
        BLOCK=256,
        **sizes,
        **dependent_launch(x.device),
    )
    _permute[num_tokens, ep_size](
        x=x,
        experts=routes.experts,
        weights=routes.weights,
        positions=positions,
        counts=buffer.counts,
        places=buffer.places,
        out_states=out_states,
        out_experts=out_routes.experts,
        out_weights=out_routes.weights,
        capacity=num_tokens if padded else 0,
        N=hidden_size,
        STATE_STRIDE=out_states.stride(0),
        ROUTE_STRIDE=out_routes.experts.stride(0),
        BLOCK_RANKS=triton.next_power_of_2(ep_size),
        **sizes,
        **row_launch(hidden_size, x.device),
    )
    return buffer


def dispatch_torch(x: Tensor, layer: Experts, slots: Tensor, ep_size: int, padded: bool) -> DispatchBuffer:
    routes = layer.routes(linear_torch(x, layer.router), slots, route_torch)
    buffer = _new_dispatch_buffer(x, layer.top_k, ep_size)
    out_states, out_routes = unpack(buffer.rows, x.shape[1], layer.top_k)
    out_routes.experts.fill_(-1)
    buffer.places.fill_(-1)
    all_experts = torch.arange(len(layer.routed), device=x.device)
    first_row = 0
    for ep_rank, rank_experts in enumerate(all_experts.tensor_split(ep_size)):
        is_on_rank = torch.isin(routes.experts, rank_experts)
        local_experts = torch.where(is_on_rank, routes.experts - int(rank_experts[0]), -1)
        sent = is_on_rank.any(1).nonzero()[:, 0]
        rows = first_row + torch.arange(len(sent), device=x.device)
        out_states[rows] = x[sent]
        out_routes.weights[rows] = routes.weights[sent]
        out_routes.experts[rows] = local_experts[sent]
        buffer.places[sent, ep_rank] = rows.int()
        buffer.counts[ep_rank] = len(sent)
        first_row += len(x) if padded else len(sent)
    return buffer


@triton.jit
def _sum_returns(
    returned: tensor,  # [dispatched tokens, N]
    places: tensor,  # [tokens, EP_SIZE]
    own: tensor,  # [tokens, N] or None
    out: tensor,  # [tokens, N]
    N: constexpr,
    EP_SIZE: constexpr,
    BN: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BN channels of one token, summed over the ranks that it went to."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    await_inputs(PDL)
    if own is None:
        acc = tl.zeros((BN,), tl.float32)
    else:
        acc = tl.load(own + token * N + columns, columns < N, 0).to(tl.float32)
    for ep_rank in tl.range(EP_SIZE, loop_unroll_factor=min(EP_SIZE, 8)):
        row = tl.load(places + token * EP_SIZE + ep_rank).to(tl.int64)
        acc += tl.load(returned + row * N + columns, (row >= 0) & (columns < N), 0).to(tl.float32)
    tl.store(out + token * N + columns, acc, columns < N)


def combine(returned: Tensor, places: Tensor, own: Tensor | None = None) -> Tensor:
    """Sums each token's results, and adds `own`. `returned` has one weighted row for each dispatched token."""
    num_tokens, ep_size = places.shape
    hidden_size = returned.shape[1]
    block = 1024
    out = returned.new_empty(num_tokens, hidden_size)
    _sum_returns[num_tokens, triton.cdiv(hidden_size, block)](
        returned=returned,
        places=places,
        own=own,
        out=out,
        N=hidden_size,
        EP_SIZE=ep_size,
        BN=block,
        **dependent_launch(out.device),
    )
    return out


def combine_torch(returned: Tensor, places: Tensor, own: Tensor | None = None) -> Tensor:
    was_sent = places >= 0
    tokens = was_sent.nonzero()[:, 0]
    total = returned.new_zeros(len(places), returned.shape[1], dtype=torch.float32)
    total.index_add_(0, tokens, returned[places[was_sent]].float())
    if own is not None:
        total = total + own
    return total.to(returned.dtype)
