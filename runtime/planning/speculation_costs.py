"""How long a decode step takes with each number of drafts. The controller compares these, so only ratios matter."""

import dataclasses
import functools

from msgspec.structs import replace

from hocket.runtime.model.drafters.speculation import Speculation, drafter_layout, drafter_shard
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.planning.costs import FITTED, Achieved, Cluster, Costs
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.memory import ITEMSIZES
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.planning.work import StepLoad

# All of these are assumed. A device whose rates are unknown is taken for a typical one of its kind.
_TYPICAL_BANDWIDTH = {"cuda": 1e12, "cpu": 30e9}
_TYPICAL_FLOPS_A_BYTE = {"cuda": 200, "cpu": 5}
_FLOAT32_SLOWDOWN = 16  # A GPU's products in float32 do not use the tensor cores.
_LAUNCHED_LAYER_SECONDS = 300e-6  # Without CUDA graphs, the host's launches are a layer's fixed cost.
# Fixed costs, as multiples of a layer's. A pass looks up tokens, normalizes, and samples.
_PASS_LAYERS = 1.0
_VERIFY_LAYERS = 1.0
_LOOKUP_LAYERS = 0.5
_CACHE_WRITE_LAYERS = 0.4  # A layer that only computes keys and values.

_CONTEXT_BITS = 5  # Contexts that agree in their highest bits share one cached result.
_CACHED_RESULTS = 4096


class SpeculationCosts:
    def __init__(
        self,
        shape: ModelShape,
        parallel: ParallelLayout,
        plan: EnginePlan,
        hardware: Hardware,
        speculation: Speculation,
        cluster: Cluster | None = None,
    ) -> None:
        """By default the replica's ranks fill nodes of the usual size."""
        assert plan.drafter
        self._spec = speculation.spec
        hardware = _with_rates(hardware, plan.dtype)
        cluster = (cluster or Cluster(hardware, gpus=parallel.ranks))._replace(gpu=hardware)
        achieved = FITTED
        if not plan.graph_tokens:
            achieved = FITTED._replace(
                layer_seconds=_LAUNCHED_LAYER_SECONDS, batch_layer_seconds=_LAUNCHED_LAYER_SECONDS
            )
        self._layer_seconds = achieved.batch_layer_seconds
        self._target = Costs(shape, parallel, plan, cluster, achieved)
        self._cached_seconds = functools.lru_cache(_CACHED_RESULTS)(self._step_seconds)
        self._drafter: Costs | None = None
        if self._spec.shape:
            own_plan = replace(plan, kernels=plan.drafter.kernels, cache=plan.drafter.cache, overlap_tokens=None)
            self._drafter = Costs(self._spec.shape, drafter_layout(self._spec, parallel), own_plan, cluster, achieved)
            self._observing = _Observing.of(speculation, shape, parallel, hardware, plan.dtype, achieved)

    def step_seconds(self, num_requests: int, context: float, num_drafts: int) -> float:
        """A step of one dp rank that verifies `num_drafts` drafts of each request, and proposes as many."""
        return self._cached_seconds(num_requests, _rounded(context), num_drafts)

    def plain_seconds(self, num_requests: int, context: float) -> float:
        """A step of an engine that has no drafter."""
        return self._target.step_seconds(StepLoad(num_requests, _rounded(context)))

    def _step_seconds(self, num_requests: int, context: int, num_drafts: int) -> float:
        queries = 1 + num_drafts
        tokens = num_requests * queries
        seconds = self._target.step_seconds(StepLoad(tokens, context, queries=queries))
        if self._drafter:
            seconds += self._observing.seconds(tokens)
        if self._drafter and self._spec.runs_whole_steps:
            seconds += self._drafter.step_seconds(StepLoad(tokens, context, queries=queries))
        if num_drafts:
            seconds += _VERIFY_LAYERS * self._layer_seconds + self._propose_seconds(num_requests, context, num_drafts)
        return seconds

    def _propose_seconds(self, num_requests: int, context: float, num_drafts: int) -> float:
        if not self._drafter:
            return _LOOKUP_LAYERS * self._layer_seconds
        sampling = num_drafts * _PASS_LAYERS * self._layer_seconds
        if block_size := self._spec.block_size:
            block = StepLoad(num_requests * block_size, context, queries=block_size)
            return sampling + self._drafter.step_seconds(block)
        return sampling + num_drafts * self._drafter.step_seconds(StepLoad(num_requests, context))


@dataclasses.dataclass(frozen=True)
class _Observing:
    """What it takes to project the target's features, and to write a drafter's keys and values from them."""

    fixed_seconds: float = 0
    reading_seconds: float = 0
    token_seconds: float = 0

    @classmethod
    def of(
        cls,
        speculation: Speculation,
        target: ModelShape,
        parallel: ParallelLayout,
        hardware: Hardware,
        dtype: str,
        achieved: Achieved,
    ) -> "_Observing":
        spec = speculation.spec
        assert spec.shape and hardware.bandwidth and hardware.flops
        if spec.runs_whole_steps:
            return cls()
        shard = drafter_shard(spec, parallel, rank=0)
        inputs = len(spec.feature_layers) + spec.reads_next_token
        numbers = inputs * target.hidden_size * spec.shape.hidden_size
        for layer in spec.shape.layer_specs:
            *input_projections, _ = layer.attention.matrices(shard)
            numbers += sum(matrix.outputs * matrix.inputs for matrix in input_projections)
        return cls(
            fixed_seconds=(_PASS_LAYERS + _CACHE_WRITE_LAYERS * spec.shape.layers) * achieved.layer_seconds,
            reading_seconds=numbers * ITEMSIZES[dtype] / (hardware.bandwidth * achieved.bandwidth),
            token_seconds=2 * numbers / (hardware.flops * achieved.flops),
        )

    def seconds(self, tokens: int) -> float:
        return self.fixed_seconds + max(self.reading_seconds, tokens * self.token_seconds)


def _rounded(context: float) -> int:
    dropped_bits = max(0, int(context).bit_length() - _CONTEXT_BITS)
    return int(context) >> dropped_bits << dropped_bits


def _with_rates(hardware: Hardware, dtype: str) -> Hardware:
    bandwidth = hardware.bandwidth or _TYPICAL_BANDWIDTH[hardware.kind]
    flops = hardware.flops or bandwidth * _TYPICAL_FLOPS_A_BYTE[hardware.kind]
    if hardware.kind == "cuda" and dtype == "float32":
        flops /= _FLOAT32_SLOWDOWN
    return replace(hardware, bandwidth=bandwidth, flops=flops)
