"""The residual stream, which each block reads through a norm and adds its result to.

Neither the norm nor the add has a kernel launch of its own, so both are deferred:

- Without tensor parallelism, a block's last GEMM adds to the stream in its epilogue, and the next block's first GEMM
  applies the norm in its prologue.
- With it, a block's result starts an all-reduce. When the stream is next read, one kernel waits for the sum, adds it
  and applies the norm.

A long step runs as two micro-batches, so that one computes while the other's all-reduce is under way. Each loop over
them starts the first one's transfer before it turns to the second. Only attention needs both at once.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hocket.comm.all_reduce import Finish
from hocket.kernels.gemm.linear import Linear, Stack
from hocket.kernels.moe.experts import Experts
from hocket.kernels.norm import Norm
from hocket.kernels.quant.activations import QuantizedActivations, room_to_round
from hocket.workers.step import ForwardContext


class Residual:
    """The hidden states of a step's tokens: [tokens, hidden]. They are updated in place."""

    def __init__(self, states: Tensor, step: ForwardContext) -> None:
        self.step = step
        self.micro_batches = [MicroBatch(states, tokens, step) for tokens in step.micro_batches]
        self._states = states

    @property
    def num_tokens(self) -> int:
        return len(self._states)

    def normed_by(self, norm: Norm) -> "NormedState":
        """A block's input. Nothing is computed until the block projects it."""
        return NormedState(self, norm)

    def normalized(self, norm: Norm) -> Tensor:
        """Applies the norm now."""
        return concatenated([batch.normalized(norm) for batch in self.micro_batches])

    def settled(self, any_norm: Norm) -> Tensor:
        """The states with every pending sum added. Only a norm's kernel adds those, and its result is dropped."""
        for batch in self.micro_batches:
            batch.read(any_norm)
        return self._states

    def add_projected(self, x: Tensor, out_proj: Linear, output_norm: Norm | None = None) -> None:
        """Adds `out_proj(x)`, summed over the tp ranks, and then normalized if there is an `output_norm`."""
        for batch, batch_x in self._split(x):
            batch.add_projected(batch_x, out_proj, None, output_norm)

    def add_mlp(
        self, norm: Norm, gate_up_proj: Linear | Stack, down_proj: Linear, output_norm: Norm | None = None
    ) -> None:
        """Adds a whole gated MLP, one micro-batch after the other."""
        deferred_gate = None
        if self.step.kernels.quantizes_input_of(down_proj):  # The pass that quantizes it can apply the gate too.
            deferred_gate = gate_up_proj.gate
            gate_up_proj = gate_up_proj._replace(gate=None)
        for batch in self.micro_batches:
            intermediate = batch.project(norm, gate_up_proj)
            batch.add_projected(intermediate, down_proj, deferred_gate, output_norm)

    def add_sum_over_ranks(self, x: Tensor) -> None:
        """Adds the sum of every tp rank's `x`. There must be several such ranks."""
        for batch, batch_x in self._split(x):
            batch.all_reduce(batch_x)

    def _split(self, x: Tensor) -> Iterable[tuple["MicroBatch", Tensor]]:
        if len(self.micro_batches) == 1:
            return [(self.micro_batches[0], x)]
        return zip(self.micro_batches, (x[tokens] for tokens in self.step.micro_batches), strict=True)


class AttentionInput(Protocol):
    def project(self, layer: Linear | Stack, /) -> Tensor:
        """Applies a block's first linear layer to the normalized input of each of the step's tokens."""


class NormedState(NamedTuple):
    """The residual stream as a block sees it, through a norm that has not been applied yet."""

    residual: Residual
    norm: Norm

    def project(self, layer: Linear | Stack) -> Tensor:
        """`layer(norm(states))` for all of the step's tokens."""
        return concatenated([batch.project(self.norm, layer) for batch in self.residual.micro_batches])


class MicroBatch:
    """The residual stream of some of a step's tokens, and any result that is still to be added to it."""

    def __init__(self, states: Tensor, tokens: slice, step: ForwardContext) -> None:
        self.step = step
        self.kernels = step.kernels
        self.slots = step.tokens.slots[tokens]
        self._states = states[tokens]
        self._tp_group = step.groups.tp
        # What a block's last kernel adds its result to. With several tp ranks, the all-reduce must come first.
        self.fused_residual = self._states if self._tp_group.size == 1 else None
        self._pending: Finish | None = None

    def read(
        self, norm: Norm, reader: Linear | Stack | Experts | None = None
    ) -> tuple[Tensor, Norm | QuantizedActivations | None]:
        """Adds any pending result. Returns an input for `reader`, and the prologue to give its kernel.

        The prologue is the norm if the input still needs it. Otherwise the input is normalized, and the prologue is its
        8-bit form if `reader` multiplies in 8 bits.
        """
        pending = self._pending
        if pending is None:
            return self._states, norm
        self._pending = None
        weight = self.kernels.quantizes_input_of(reader) if reader else None
        quantized = room_to_round(len(self._states), weight) if weight else None
        return pending(self._states, norm, quantized), quantized

    def normalized(self, norm: Norm) -> Tensor:
        x, still_needs_norm = self.read(norm)
        return self.kernels.norm(x, norm) if still_needs_norm else x

    def project(self, norm: Norm, layer: Linear | Stack) -> Tensor:
        x, prologue = self.read(norm, layer)
        return self.kernels.linear(x, layer, prologue)

    def add_projected(self, x: Tensor, layer: Linear, gate: str | None, output_norm: Norm | None) -> None:
        """`gate` is applied to `x` first."""
        if output_norm is None:
            self.all_reduce(self.kernels.linear(x, layer, gate, self.fused_residual))
            return
        result = self.kernels.linear(x, layer, gate)
        self.all_reduce(result)
        finish_all_reduce = self._pending
        add_and_norm = self.kernels.norm

        def finish(states: Tensor, norm: Norm, quantized: QuantizedActivations | None) -> Tensor:
            if finish_all_reduce:  # It can only add the sum to something and normalize that, so it is given zeros.
                normalized_result = finish_all_reduce(torch.zeros_like(states), output_norm, None)
            else:
                normalized_result = add_and_norm(result, output_norm)
            return add_and_norm(states, norm, normalized_result, quantized)

        self._pending = finish

    def all_reduce(self, result: Tensor) -> None:
        """Starts to sum a block's result over the tp ranks. A single rank has added it to `fused_residual` already."""
        if self.kernels.all_reduce:
            self._pending = self.kernels.all_reduce(result, self._tp_group, self.kernels.norm)

    def add_later(self, result: Callable[[], Tensor]) -> None:
        """Calls `result` when the stream is next read, and adds what it returns."""
        add_and_norm = self.kernels.norm
        self._pending = lambda states, norm, quantized: add_and_norm(states, norm, result(), quantized)


def concatenated(pieces: list[Tensor]) -> Tensor:
    """Unlike `torch.cat`, this does not copy a single piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
