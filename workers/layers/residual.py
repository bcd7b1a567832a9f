"""The hidden state, which blocks read through a norm and add their results to. All traffic within a stage is here."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hocket.comm.all_reduce import Finish
from hocket.comm.all_to_all import AllToAll
from hocket.kernels.gemm.linear import Linear, Stack
from hocket.kernels.moe.dispatch import unpack
from hocket.kernels.moe.experts import Experts
from hocket.kernels.norm import Norm
from hocket.kernels.quant.activations import QuantizedActivations, room_to_round
from hocket.runtime.planning.memory import EXPERT_TOKENS
from hocket.workers.step import ForwardContext


class SharedExpertWeights(NamedTuple):
    """An expert for all tokens, which is split over the parts as any MLP is."""

    gate_up: Linear | Stack
    down: Linear
    share: Linear | None  # The sigmoid of its one output scales the result.


class Residual:
    """A long step runs as two halves: while one's results travel, the other computes.

    Each loop below starts the first half's transfer before it turns to the second, and a half waits for its own only
    when it is next read. Attention alone needs both.
    """

    def __init__(self, x: Tensor, step: ForwardContext) -> None:
        self._x, self._step = x, step
        self._halves = [_Half(x, cut, step) for cut in step.halves]

    def add_part(self, part: Tensor) -> None:
        """Adds the sum of every rank's `part`."""
        for half, mine in self._cut(part):
            half.reduce(mine)

    def normalized(self, norm: Norm) -> Tensor:
        return _joined([half.normalized(norm) for half in self._halves])

    def settled(self, any_norm: Norm) -> Tensor:
        """The state itself. Sums arrive only through a norm, whose result is dropped."""
        for half in self._halves:
            half.read(any_norm)
        return self._x

    def project(self, norm: Norm, layer: Linear | Stack) -> Tensor:
        return _joined([half.project(norm, layer) for half in self._halves])

    def add(self, x: Tensor, layer: Linear, after: Norm | None = None) -> None:
        """`after` normalizes the whole result first."""
        for half, mine in self._cut(x):
            half.add(mine, layer, None, after)

    def add_mlp(self, norm: Norm, gate_up: Linear | Stack, down: Linear, after: Norm | None = None) -> None:
        gate = None
        if self._step.kernels.rounds_for(down):  # The pass that rounds them can gate them too.
            gate, gate_up = gate_up.gate, gate_up._replace(gate=None)
        for half in self._halves:
            half.add(half.project(norm, gate_up), down, gate, after)

    def add_experts(self, norm: Norm, layer: Experts, shared: SharedExpertWeights | None = None) -> None:
        if self._step.groups.ep.size == 1:
            for half in self._halves:
                half.add_experts(norm, layer, shared)
            return
        sent = [half.dispatch(norm, layer, shared) for half in self._halves]
        for exchange, _ in sent:
            exchange.answer(functools.partial(self._run_experts, layer))
        for half, (exchange, own) in zip(self._halves, sent, strict=True):
            half.combine(exchange, own)

    def _run_experts(self, layer: Experts, parcels: Tensor) -> Tensor:
        """In batches, since all lanes' tokens may come here at once."""
        follow, hidden = self._step.kernels.routed_experts, self._x.shape[1]
        assert follow
        if not len(parcels):
            return parcels.new_empty(0, hidden)
        batches = (unpack(batch, hidden, layer.top_k) for batch in parcels.split(max(EXPERT_TOKENS, len(self._x))))
        return _joined([follow(states, layer, routes) for states, routes in batches])

    def _cut(self, x: Tensor) -> Iterator[tuple["_Half", Tensor]]:
        return (
            (half, x[cut] if len(self._halves) > 1 else x)
            for half, cut in zip(self._halves, self._step.halves, strict=True)
        )


class _Half:
    """Alone, a rank adds in the last product's epilogue and normalizes in the next one's prologue. Otherwise one kernel
    does both, when the sum has arrived."""

    def __init__(self, x: Tensor, cut: slice, step: ForwardContext) -> None:
        self._x, self._rows, self._step, self._kernels = x[cut], step.tokens.slots[cut], step, step.kernels
        self._parts = step.groups.tp
        self._epilogue = self._x if self._parts.size == 1 else None
        self._pending: Finish | None = None

    def normalized(self, norm: Norm) -> Tensor:
        x, before = self.read(norm)
        return self._kernels.norm(x, norm) if before else x

    def read(
        self, norm: Norm, reader: Linear | Stack | Experts | None = None
    ) -> tuple[Tensor, Norm | QuantizedActivations | None]:
        """An input, and either the norm that it still needs or what it has been rounded to."""
        pending, self._pending = self._pending, None
        if pending is None:
            return self._x, norm
        weight = self._kernels.rounds_for(reader) if reader else None
        rounded = room_to_round(len(self._x), weight) if weight else None
        return pending(self._x, norm, rounded), rounded

    def project(self, norm: Norm, layer: Linear | Stack) -> Tensor:
        x, prologue = self.read(norm, layer)
        return self._kernels.linear(x, layer, prologue)

    def add(self, x: Tensor, layer: Linear, gate: str | None, after: Norm | None) -> None:
        self.reduce(part := self._kernels.linear(x, layer, gate, None if after else self._epilogue))
        if after:
            finish, add_and_norm = self._pending, self._kernels.norm

            def arrive(x: Tensor, norm: Norm, rounded: QuantizedActivations | None) -> Tensor:
                result = finish(torch.zeros_like(x), after, None) if finish else add_and_norm(part, after)
                return add_and_norm(x, norm, result, rounded)

            self._pending = arrive

    def add_experts(self, norm: Norm, layer: Experts, shared: SharedExpertWeights | None) -> None:
        assert self._kernels.experts
        x, prologue = self.read(norm, layer)
        if shared and isinstance(prologue, Norm) and len(x) > 1 and not self._kernels.rounds_for(layer):
            x, prologue = self._kernels.norm(x, norm), None  # once for both
        # The shared expert reads first, since the others may add to what it reads.
        middle = shared and self._enter(shared, x, prologue if isinstance(prologue, Norm) else None)
        part = self._kernels.experts(x, layer, self._rows, prologue, self._epilogue)
        self.reduce(self._kernels.linear(middle, shared.down, None, part) if shared and middle is not None else part)

    def dispatch(
        self, norm: Norm, layer: Experts, shared: SharedExpertWeights | None
    ) -> tuple[AllToAll, Tensor | None]:
        """Also the shared expert's result, which is computed while the tokens travel."""
        assert self._kernels.dispatch
        x, lanes, padded = self.normalized(norm), self._step.groups.ep, self._step.padded
        exchange = AllToAll(self._kernels.dispatch(x, layer, self._rows, lanes.size, padded), lanes, padded)
        return exchange, self._kernels.linear(self._enter(shared, x, None), shared.down, None) if shared else None

    def combine(self, exchange: AllToAll, own: Tensor | None) -> None:
        combine, add_and_norm = self._kernels.combine, self._kernels.norm
        assert combine
        if self._parts.size > 1:
            self.reduce(combine(exchange.arrived(), exchange.places, own))
        else:
            self._pending = lambda x, norm, rounded: add_and_norm(
                x, norm, combine(exchange.arrived(), exchange.places, own), rounded
            )

    def _enter(self, shared: SharedExpertWeights, x: Tensor, norm: Norm | None) -> Tensor:
        linear = self._kernels.linear
        middle = linear(x, shared.gate_up, norm)
        return self._kernels.sigmoid_gate(middle, linear(x, shared.share, norm)) if shared.share else middle

    def reduce(self, part: Tensor) -> None:
        if self._kernels.all_reduce:
            self._pending = self._kernels.all_reduce(part, self._parts, self._kernels.norm)


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
