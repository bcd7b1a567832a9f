"""Runs a drafter on one rank of the last stage. It holds the drafter's cache, and builds the batches of its passes."""

import functools

import torch
from msgspec.structs import replace
from torch import Tensor

from hocket.comm.groups import Groups
from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import device_info
from hocket.kernels.kv_cache.layout import Tokens
from hocket.runtime.model.drafters.spec import DrafterSpec
from hocket.runtime.model.shard import Shard
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.drafters.protocol import DraftBatch, Drafter
from hocket.workers.kv_cache.allocation import CacheMemory, allocate_shard_cache
from hocket.workers.layers.lookup import attention_work_sizes
from hocket.workers.layers.protocols import WorkSizes
from hocket.workers.models.protocol import GenerativeModel
from hocket.workers.runners.batch import Batch, Batcher, BatchLayout
from hocket.workers.runners.request_states import RequestStates
from hocket.workers.step import ForwardContext, kernels_for


def drafter_work_sizes(spec: DrafterSpec, shard: Shard, target: GenerativeModel) -> WorkSizes:
    """A drafter without layers gets the target's sizes, and never uses them."""
    shape = spec.shape or target.shape
    return attention_work_sizes(shape, shard, target.dtype.itemsize, device_info(target.device))


class Proposer:
    def __init__(
        self,
        drafter: Drafter,
        spec: DrafterSpec,
        shard: Shard,
        target: GenerativeModel,
        plan: EnginePlan,
        groups: Groups,
        requests: RequestStates,
    ) -> None:
        """`shard` is this rank's slice of the drafter."""
        assert plan.drafter
        self._drafter = drafter
        self._spec = spec
        self._shard = shard
        self._target = target
        self._target_plan = plan
        self._plan = replace(plan, kernels=plan.drafter.kernels, cache=plan.drafter.cache)
        self._groups = groups
        self.requests = requests
        work_sizes = drafter_work_sizes(spec, shard, target)
        self.batcher = Batcher(
            num_slots=plan.num_slots,
            step_tokens=plan.drafter.verified_tokens,
            split_target=work_sizes.split_target,
            tile_sizes=work_sizes.tile_sizes,
            device=target.device,
        )
        # This buffer leads from the graph of `observe` to that of `propose`.
        self._states = torch.zeros(plan.num_slots, drafter.state_size, dtype=target.dtype, device=target.device)
        self.cache = CacheMemory(layers={}, tensors=[])
        self.allocate_cache(num_pages=1)

    def allocate_cache(self, num_pages: int) -> None:
        if shape := self._spec.shape:
            dtype = self._target.dtype
            self.cache = allocate_shard_cache(
                shape, self._shard, dtype, self._target.device, self._plan.cache, num_pages
            )

    def observe(self, batch: Batch, features: Tensor, last_tokens: Tensor, always_padded: bool = False) -> None:
        """Shows the drafter the target's batch. `last_tokens` index the tokens that gave requests their newest."""
        states = self._drafter.observe(self.context(batch, batch.work, always_padded), features)
        if states is not None:
            torch.index_select(states, 0, last_tokens, out=self._states[: len(last_tokens)])

    def layout(self, num_requests: int, for_graph: bool) -> BatchLayout:
        return self.batcher.layout_for_drafts(num_requests, self._spec.block_size or 1, for_graph)

    def load(self, step: StepPlan, for_graph: bool) -> BatchLayout:
        """Uploads the requests that have sampled in a step, padded to those of the busiest dp rank."""
        layout = self.layout(step.joint.samples if step.joint else len(step.samples), for_graph)
        slots = [step.slots[index] for index in step.samples]
        starts = [step.starts[index] + step.counts[index] for index in step.samples]
        self.batcher.load_drafts(layout, slots, starts)
        return layout

    def propose(self, layout: BatchLayout, num_drafts: int, always_padded: bool = False) -> None:
        """Drafts for the uploaded requests. A graph can capture this."""
        batch = _Passes(self, self._plan, self._target_plan, layout, always_padded)
        self._drafter.propose(batch, self._states[: len(batch.slots)], num_drafts)

    def context(self, batch: Batch, work: AttentionWork, always_padded: bool) -> ForwardContext:
        num_tokens = len(batch.slots)
        tokens = Tokens(batch.slots, batch.positions, self.requests.page_tables[:, 0])
        return ForwardContext(
            ids=self.requests.sampling.ids,
            num_encoder_tokens=self.requests.num_encoder_tokens,
            tokens=tokens,
            work=work,
            caches=[(cache, tokens) for cache in self.cache.layers.values()],
            kernels=kernels_for(self._plan, num_tokens),
            groups=self._groups,
            micro_batches=(slice(num_tokens),),
            padded=always_padded or num_tokens <= self._plan.padded_tokens,
        )


class _Passes(DraftBatch):
    def __init__(
        self, proposer: Proposer, plan: EnginePlan, target_plan: EnginePlan, layout: BatchLayout, always_padded: bool
    ) -> None:
        num_requests = layout.tokens // layout.queries
        self._batch = proposer.batcher.views(layout)
        self._placed = proposer.batcher.placed(layout)
        self._context = functools.partial(proposer.context, self._batch, always_padded=always_padded)
        self._place_tokens = kernels_for(target_plan, num_requests).place_tokens
        self.slots = self._placed.sample_slots
        self.sampling = proposer.requests.sampling
        self.kernels = kernels_for(plan, num_requests)

    def context(self, offset: int, causal: bool = True) -> ForwardContext:
        self._place_tokens(self.sampling.lengths, self._placed, offset)
        return self._context(self._batch.work._replace(causal=causal))

    def sample(self, logits: Tensor, index: int) -> Tensor:
        return self.kernels.sample_draft(logits, self.sampling, self.slots, self._placed.sample_positions, index)
