"""Packs tokens for the lanes that hold their experts, and sums what comes back.

A token goes once to each lane that has any of its experts, as a parcel: its hidden state, those experts and their
weights. That lane returns one weighted sum. So no lane gets more parcels from another than that one has tokens, and
buffers of that size never drop any. The lanes hold consecutive runs of the routed experts, the longer runs first.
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
    """Padded, each lane's parcels start at a multiple of the tokens, and blank ones follow. Otherwise they adjoin."""

    parcels: Tensor  # [lanes * tokens, width]
    counts: Tensor  # [lanes] int32
    places: Tensor  # [tokens, lanes] int32: the token's parcel for that lane, or -1


def _new_dispatch_buffer(x: Tensor, top_k: int, lanes: int) -> DispatchBuffer:
    width = sum(-(-size // 16) * 16 for size in (x.shape[1], 2 * top_k * 4 // x.itemsize))
    places = x.new_empty(len(x), lanes, dtype=torch.int32)
    return DispatchBuffer(x.new_empty(lanes * len(x), width), places.new_empty(lanes), places)


def unpack(parcels: Tensor, hidden: int, top_k: int) -> tuple[Tensor, Routes]:
    """Views of the hidden states and of their routes."""
    words = parcels[:, -(-hidden // 16) * 16 :].view(torch.int32)
    return parcels[:, :hidden], Routes(words[:, :top_k], words[:, top_k : 2 * top_k].view(torch.float32))


@triton.jit
def _within_lane(experts: tensor, lane: tensor, E: constexpr, LANES: constexpr) -> tensor:
    """Counts experts from the lane's first; -1 for those of others."""
    local = experts - (lane * (E // LANES) + tl.minimum(lane, E % LANES))
    return tl.where((experts >= 0) & (local >= 0) & (local < E // LANES + (lane < E % LANES).to(tl.int32)), local, -1)


@triton.jit(do_not_specialize=["tokens"])
def _queue(
    experts: tensor, turns: tensor, counts: tensor, tokens: tensor,
    E: constexpr, LANES: constexpr, TOP_K: constexpr, BT: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: numbers the tokens that go to one lane."""
    lane, slots = tl.program_id(0), tl.arange(0, BT)[None, :]
    await_inputs(PDL)
    count = 0
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        chosen = tl.load(experts + token[:, None] * TOP_K + slots, (token[:, None] < tokens) & (slots < TOP_K), -1)
        goes = (tl.max(_within_lane(chosen, lane, E, LANES), 1) >= 0).to(tl.int32)
        tl.store(turns + token * LANES + lane, tl.where(goes != 0, count + tl.cumsum(goes) - 1, -1), token < tokens)
        count += tl.sum(goes)
    tl.store(counts + lane, count)


@triton.jit(do_not_specialize=["room"])
def _permute(
    x: tensor, experts: tensor, shares: tensor, turns: tensor, counts: tensor, places: tensor, out: tensor,
    out_experts: tensor, out_shares: tensor, room: tensor, N: constexpr, WIDTH: constexpr, WORDS: constexpr,
    E: constexpr, LANES: constexpr, TOP_K: constexpr, BL: constexpr, BT: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one token's parcel for one lane. With `room` for each lane, it also blanks one unused parcel."""
    token, lane = tl.program_id(0).to(tl.int64), tl.program_id(1)
    n, slots, lanes = tl.arange(0, BLOCK), tl.arange(0, BT), tl.arange(0, BL)
    await_inputs(PDL)
    first = tl.where(room > 0, lane * room, tl.sum(tl.load(counts + lanes, lanes < lane, 0))).to(tl.int64)
    if (room > 0) & (token >= tl.load(counts + lane)):
        tl.store(out_experts + (first + token) * WORDS + slots, -1, slots < TOP_K)
    turn = tl.load(turns + token * LANES + lane)
    tl.store(places + token * LANES + lane, tl.where(turn >= 0, first + turn, -1))
    if turn >= 0:
        pairs, at = token * TOP_K + slots, (first + turn) * WORDS + slots
        tl.store(out + (first + turn) * WIDTH + n, tl.load(x + token * N + n, n < N), n < N)
        chosen = tl.load(experts + pairs, slots < TOP_K, -1)
        tl.store(out_experts + at, _within_lane(chosen, lane, E, LANES), slots < TOP_K)
        tl.store(out_shares + at, tl.load(shares + pairs, slots < TOP_K), slots < TOP_K)


def dispatch(x: Tensor, layer: Experts, rows: Tensor, lanes: int, padded: bool) -> DispatchBuffer:
    """Routes normalized tokens, and packs them."""
    routes, (tokens, hidden) = layer.routes(skinny_gemm(x, layer.router), rows), x.shape
    dispatched = _new_dispatch_buffer(x, layer.top_k, lanes)
    turns, (states, out) = torch.empty_like(dispatched.places), unpack(dispatched.parcels, hidden, layer.top_k)
    shapes = dict(E=len(layer.routed), LANES=lanes, TOP_K=layer.top_k, BT=triton.next_power_of_2(layer.top_k))
    _queue[(lanes,)](
        routes.experts, turns, dispatched.counts, tokens, BLOCK=256, **shapes, **dependent_launch(x.device)
    )
    _permute[tokens, lanes](
        x, *routes, turns, dispatched.counts, dispatched.places, states, *out, tokens if padded else 0,
        hidden, states.stride(0), out.experts.stride(0), BL=triton.next_power_of_2(lanes),
        **shapes, **row_launch(hidden, x.device),
    )  # fmt: skip
    return dispatched


def dispatch_torch(x: Tensor, layer: Experts, rows: Tensor, lanes: int, padded: bool) -> DispatchBuffer:
    routes = layer.routes(linear_torch(x, layer.router), rows, route_torch)
    dispatched = _new_dispatch_buffer(x, layer.top_k, lanes)
    (states, out), first = unpack(dispatched.parcels, x.shape[1], layer.top_k), 0
    out.experts.fill_(-1)
    dispatched.places.fill_(-1)
    for lane, held in enumerate(torch.arange(len(layer.routed), device=x.device).tensor_split(lanes)):
        there = torch.isin(routes.experts, held)
        going = there.any(1).nonzero()[:, 0]
        at = first + torch.arange(len(going), device=x.device)
        states[at], out.weights[at] = x[going], routes.weights[going]
        out.experts[at] = torch.where(there, routes.experts - int(held[0]), -1)[going]
        dispatched.places[going, lane], dispatched.counts[lane] = at.int(), len(going)
        first += len(x) if padded else len(going)
    return dispatched


@triton.jit
def _sum_returns(
    returned: tensor, places: tensor, own: tensor, out: tensor,
    N: constexpr, LANES: constexpr, BN: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BN channels of one token, summed over the lanes that it went to."""
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    await_inputs(PDL)
    total = tl.zeros((BN,), tl.float32) if own is None else tl.load(own + token * N + n, n < N, 0).to(tl.float32)
    for lane in tl.range(LANES, loop_unroll_factor=min(LANES, 8)):
        place = tl.load(places + token * LANES + lane).to(tl.int64)
        total += tl.load(returned + place * N + n, (place >= 0) & (n < N), 0).to(tl.float32)
    tl.store(out + token * N + n, total, n < N)


def combine(returned: Tensor, places: Tensor, own: Tensor | None = None) -> Tensor:
    """`returned` has a row for each parcel, already weighted by the lane that computed it. `own` is added."""
    (tokens, lanes), hidden, block = places.shape, returned.shape[1], 1024
    out = returned.new_empty(tokens, hidden)
    _sum_returns[tokens, triton.cdiv(hidden, block)](
        returned, places, own, out, hidden, lanes, block, **dependent_launch(out.device)
    )
    return out


def combine_torch(returned: Tensor, places: Tensor, own: Tensor | None = None) -> Tensor:
    total = returned.new_zeros(len(places), returned.shape[1], dtype=torch.float32)
    total.index_add_(0, (places >= 0).nonzero()[:, 0], returned[places[places >= 0]].float())
    return (total if own is None else total + own).to(returned.dtype)
