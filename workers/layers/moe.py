"""A mixture of experts, and any shared expert beside it."""

import functools
from typing import NamedTuple, Protocol

from torch import Tensor

from hocket.comm.all_to_all import AllToAll
from hocket.kernels.gemm.linear import Linear, Stack
from hocket.kernels.moe.dispatch import DispatchBuffer, combine, combine_torch, dispatch, dispatch_torch, unpack
from hocket.kernels.moe.experts import Experts, follow_grouped_routes_torch
from hocket.kernels.moe.grouped_gemm import follow_grouped_routes
from hocket.kernels.moe.routing import Routes
from hocket.kernels.norm import Norm
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.moe import MoESpec
from hocket.runtime.planning.memory import EXPERT_TOKENS
from hocket.workers.kernel_table import Kernels, Role
from hocket.workers.layers.expert_weights import load_experts
from hocket.workers.layers.parameters import ParameterLoader
from hocket.workers.layers.protocols import implements_feed_forward
from hocket.workers.layers.residual import MicroBatch, NormedState, Residual, concatenated


class Dispatch(Protocol):
    def __call__(self, x: Tensor, layer: Experts, slots: Tensor, dp_size: int, padded: bool, /) -> DispatchBuffer: ...


class RoutedExperts(Protocol):
    def __call__(self, x: Tensor, layer: Experts, routes: Routes, /) -> Tensor:
        """Runs the experts of tokens that have been routed already."""


class Combine(Protocol):
    def __call__(self, returned: Tensor, places: Tensor, shared_result: Tensor | None = None, /) -> Tensor: ...


# With several dp ranks, these three roles take the place of `Kernels.experts`.
DISPATCH = Role[Dispatch]("dispatch", dispatch, dispatch_torch)
ROUTED_EXPERTS = Role[RoutedExperts](
    "routed_experts",
    follow_grouped_routes,
    follow_grouped_routes_torch,
    eight_bit_routes=functools.partial(follow_grouped_routes, eight_bits=True),
    eight_bit_routes_torch=functools.partial(follow_grouped_routes_torch, eight_bits=True),
)
COMBINE = Role[Combine]("combine", combine, combine_torch)


class SharedExpert(NamedTuple):
    """An expert for all tokens, which is split over the tp ranks as any MLP is."""

    gate_up_proj: Linear | Stack
    down_proj: Linear
    gate: Linear | None  # The sigmoid of its one output scales the result.

    def intermediate(self, x: Tensor, norm: Norm | None, kernels: Kernels) -> Tensor:
        """The input of `down_proj`. `norm` is applied to `x` first."""
        intermediate = kernels.linear(x, self.gate_up_proj, norm)
        if self.gate is None:
            return intermediate
        return kernels.sigmoid_gate(intermediate, kernels.linear(x, self.gate, norm))


class _InFlight(NamedTuple):
    """A micro-batch whose tokens are on their way to their experts."""

    all_to_all: AllToAll
    shared_result: Tensor | None


@implements_feed_forward
class MoE:
    def __init__(self, spec: MoESpec, load: ParameterLoader, shard: Shard) -> None:
        self.hidden_size = spec.hidden_size
        self.experts = load_experts(spec, load, shard)
        self.shared: SharedExpert | None = None
        if spec.shared:
            gate_up_proj, down_proj = load.gated_mlp(*spec.matrices(shard))
            gate = spec.shared_gate()
            self.shared = SharedExpert(gate_up_proj, down_proj, Linear(load.small_matrix(gate)) if gate else None)

    @property
    def expert_load(self) -> Tensor | None:
        return self.experts.load

    def __call__(self, hidden: NormedState, output_norm: Norm | None) -> None:
        assert output_norm is None, "No family has a norm after its experts."
        residual = hidden.residual
        if residual.step.groups.ep.size == 1:
            for batch in residual.micro_batches:
                self._add_local(batch, hidden.norm)
            return
        # Each loop starts the first micro-batch's transfer before it computes for the second.
        in_flight = [self._dispatch(batch, hidden.norm) for batch in residual.micro_batches]
        for sent in in_flight:
            sent.all_to_all.answer(functools.partial(self._run_dispatched, residual))
        for batch, sent in zip(residual.micro_batches, in_flight, strict=True):
            self._combine(batch, sent)

    def _add_local(self, batch: MicroBatch, norm: Norm) -> None:
        """Runs the experts without an all-to-all. Each tp rank computes a part of every token's result."""
        kernels = batch.kernels
        x, prologue = batch.read(norm, self.experts)
        if self.shared is None:
            batch.all_reduce(kernels.experts(x, self.experts, batch.slots, prologue, batch.fused_residual))
            return
        if isinstance(prologue, Norm) and len(x) > 1 and not kernels.quantizes_input_of(self.experts):
            x = kernels.norm(x, norm)  # The shared expert and the routed ones then need not each do it.
            prologue = None
        # The shared expert reads `x` first, because the routed experts may add their result to it in place.
        intermediate = self.shared.intermediate(x, prologue if isinstance(prologue, Norm) else None, kernels)
        routed = kernels.experts(x, self.experts, batch.slots, prologue, batch.fused_residual)
        batch.all_reduce(kernels.linear(intermediate, self.shared.down_proj, None, routed))

    def _dispatch(self, batch: MicroBatch, norm: Norm) -> _InFlight:
        """Sends tokens to the dp ranks that hold their experts, and runs the shared expert while they travel."""
        kernels = batch.kernels
        ep_group = batch.step.groups.ep
        padded = batch.step.padded
        x = batch.normalized(norm)
        buffer = kernels.for_role(DISPATCH)(x, self.experts, batch.slots, ep_group.size, padded)
        all_to_all = AllToAll(buffer, ep_group, padded)
        shared_result = None
        if self.shared:
            shared_result = kernels.linear(self.shared.intermediate(x, None, kernels), self.shared.down_proj, None)
        return _InFlight(all_to_all, shared_result)

    def _run_dispatched(self, residual: Residual, dispatched: Tensor) -> Tensor:
        """Runs this rank's experts in chunks, since the tokens of all dp ranks may come here at once."""
        if not len(dispatched):
            return dispatched.new_empty(0, self.hidden_size)
        kernel = residual.step.kernels.for_role(ROUTED_EXPERTS)
        results = []
        for chunk in dispatched.split(max(EXPERT_TOKENS, residual.num_tokens)):
            x, routes = unpack(chunk, self.hidden_size, self.experts.top_k)
            results.append(kernel(x, self.experts, routes))
        return concatenated(results)

    def _combine(self, batch: MicroBatch, sent: _InFlight) -> None:
        kernel = batch.kernels.for_role(COMBINE)

        def combined() -> Tensor:
            return kernel(sent.all_to_all.arrived(), sent.all_to_all.places, sent.shared_result)

        if batch.step.groups.tp.size > 1:
            batch.all_reduce(combined())
        else:
            batch.add_later(combined)
