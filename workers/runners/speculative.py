"""Runs the steps of a generating model with speculative decoding, without ever waiting for the device.

A step may verify the drafts that the step before it proposed. The last pipeline stage then shows the drafter the step's
tokens, and may have it propose the next drafts. On a GPU each of those three is one more CUDA graph.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hocket.comm.groups import Groups
from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.speculation.verify import Verified
from hocket.runtime.model.drafters.speculation import Speculation, drafter_shard
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.drafters.protocol import Drafter
from hocket.workers.layers.protocols import WorkSizes
from hocket.workers.models.protocol import GenerativeModel
from hocket.workers.runners.batch import PADDING_SLOT, BatchLayout
from hocket.workers.runners.decoder import AwaitMasks, DecoderRunner, GraphJobs
from hocket.workers.runners.forced_acceptance import ForcedAcceptance
from hocket.workers.runners.proposer import Proposer, drafter_work_sizes
from hocket.workers.runners.results import PendingResult, download
from hocket.workers.staging import staged, upload
from hocket.workers.step import ForwardContext, kernels_for

# Beyond this many requests, a verifying step needs no kernel that is new.
LARGEST_WARM_UP = 64


class GraphKey(NamedTuple):
    job: str  # "verify", "observe" or "propose"
    layout: BatchLayout
    num_drafts: int = 0


class SpeculativeRunner(DecoderRunner):
    def __init__(
        self,
        model: GenerativeModel,
        plan: EnginePlan,
        options: EngineOptions,
        groups: Groups,
        await_masks: AwaitMasks | None,
        speculation: Speculation,
        drafter: Drafter | None,
    ) -> None:
        """Only the last stage has the `drafter`. All stages verify, and collect the hidden states that it reads."""
        assert plan.drafter
        spec = speculation.spec
        self._speculation = speculation
        self._verified_tokens = plan.drafter.verified_tokens
        super().__init__(model, plan, options, groups, await_masks)

        self._proposer: Proposer | None = None
        if drafter:
            # The cache and the batches depend only on a rank's heads, which are the same on every dp rank.
            rank = options.parallel.rank(0, 0, groups.tp.rank)
            shard = drafter_shard(spec, options.parallel, rank) if spec.shape else model.shard
            self._proposer = Proposer(drafter, spec, shard, model, plan, groups, self._requests)
        feature_size = len(spec.feature_layers) * model.shape.hidden_size
        self._features = torch.zeros(plan.step_tokens, feature_size, dtype=model.dtype, device=self._device)

        self._forced_acceptance: ForcedAcceptance | None = None
        self._forced: Tensor | None = None
        if speculation.forced_acceptance is not None:
            self._forced_acceptance = ForcedAcceptance(speculation.forced_acceptance, speculation.max_drafts)
            self._forced = torch.zeros(plan.num_slots, dtype=torch.int32, device=self._device)

        # The slots whose recurrent states still lack the tokens of their last step, and where that step began.
        self._uncommitted: set[int] = set()
        self._verified_from = torch.zeros(plan.num_slots, dtype=torch.int32, device=self._device)

    # The start.

    def warm_up_steps(self) -> None:
        super().warm_up_steps()
        padding = upload([PADDING_SLOT], np.int32, self._device)
        self.recurrent_states.commit(padding, padding)
        for num_tokens in self._warm_up_sizes():
            layout = self._batcher.load_padding(num_tokens)
            self._place_tokens(layout)
            self._observe(layout, always_padded=True)
        for num_drafts in self._speculation.draft_counts:
            for num_requests in self._graph_sizes(num_drafts):
                if num_requests <= LARGEST_WARM_UP:
                    self._warm_up_drafts(num_requests, num_drafts)

    def allocate_cache(self, num_pages: int) -> None:
        if self._proposer:
            self._proposer.allocate_cache(num_pages)
        super().allocate_cache(num_pages)

    def _work_sizes(self) -> WorkSizes:
        """A drafter that runs whole steps uses the target's batch, so its tiles must suit both."""
        sizes = super()._work_sizes()
        spec = self._speculation.spec
        if not (spec.runs_whole_steps and spec.shape):
            return sizes
        short_tile, long_tile = sizes.tile_sizes
        own_short_tile, own_long_tile = drafter_work_sizes(spec, spec.shape.whole, self._model).tile_sizes
        return sizes._replace(tile_sizes=(min(short_tile, own_short_tile), min(long_tile, own_long_tile)))

    def _paged_tensors(self) -> list[Tensor]:
        drafter_tensors = self._proposer.cache.tensors if self._proposer else []
        return super()._paged_tensors() + drafter_tensors

    def _graph_sizes(self, num_drafts: int) -> list[int]:
        """The padded numbers of requests that can have that many drafts."""
        tokens_per_request = self._speculation.request_tokens(num_drafts)
        return [size for size in self._batcher.decode_sizes if size * tokens_per_request <= self._verified_tokens]

    def _warm_up_drafts(self, num_requests: int, num_drafts: int) -> None:
        layout = self._batcher.layout_for_drafts(num_requests, 1 + num_drafts, for_graph=False)
        self._batcher.load_drafts(layout, slots=[], starts=[])
        self._forward(layout, always_padded=True)
        if self._proposer:
            self._verify(layout)
            self._observe(layout, always_padded=True)
            layout = self._proposer.layout(num_requests, for_graph=False)
            self._proposer.batcher.load_drafts(layout, slots=[], starts=[])
            self._proposer.propose(layout, num_drafts, always_padded=True)

    def _graph_jobs(self) -> GraphJobs:
        """The graphs for fewer than the most drafts are left to their first use."""
        jobs = super()._graph_jobs()
        num_drafts = self._speculation.max_drafts
        sizes = self._graph_sizes(num_drafts)[::-1]
        verifying = [self._batcher.layout_for_drafts(size, 1 + num_drafts, for_graph=True) for size in sizes]
        jobs += [(layout, functools.partial(self._forward, layout)) for layout in verifying]
        proposer = self._proposer
        if not proposer:
            return jobs
        jobs += [(GraphKey("verify", layout), functools.partial(self._verify, layout)) for layout in verifying]
        if self._speculation.spec.shape:
            for layout in sorted(self._batcher.graph_layouts + verifying, reverse=True):
                jobs.append((GraphKey("observe", layout), functools.partial(self._observe, layout)))
        for size in sizes:
            layout = proposer.layout(size, for_graph=True)
            key = GraphKey("propose", layout, num_drafts)
            jobs.append((key, functools.partial(proposer.propose, layout, num_drafts)))
        return jobs

    # Before the forward pass.

    def _load_batch(self, step: StepPlan) -> BatchLayout:
        if step.num_drafts:
            return self._batcher.load_verifying(step, for_graph=self._graphs is not None)
        return super()._load_batch(step)

    def _receive_inputs(self, step: StepPlan, layout: BatchLayout) -> None:
        extras = self._passed_between_stages(layout, boundary=self._shard.layers.start)
        self._pipeline.receive_hidden(self._incoming[: layout.tokens], *extras)
        self._place_tokens(layout)
        if self.recurrent_states.layers:
            self._commit_recurrent_states(step)

    def _send_outputs(self, layout: BatchLayout, hidden: Tensor) -> None:
        self._pipeline.send_hidden(hidden, *self._passed_between_stages(layout, boundary=self._shard.layers.stop))

    def _passed_between_stages(self, layout: BatchLayout, boundary: int) -> list[Tensor]:
        """What travels with the hidden states into layer `boundary`. Only the first stage hears of new tokens."""
        lengths = self._requests.sampling.lengths
        if any(0 <= layer < boundary for layer in self._speculation.spec.feature_layers):
            return [lengths, self._features[: layout.tokens]]
        return [lengths]

    def _commit_recurrent_states(self, step: StepPlan) -> None:
        """A verifying step leaves recurrent states as they were. A request's next step first adds what was kept."""
        lengths = self._requests.sampling.lengths
        self._uncommitted.difference_update(new.slot for new in step.new_slots)
        if pending := self._uncommitted.intersection(step.slots):
            slots = upload(sorted(pending), np.int32, self._device)
            self.recurrent_states.commit(slots, (lengths - self._verified_from)[slots])
            self._uncommitted -= pending
        if step.num_drafts:
            slots = self._batcher.sample_slots[: len(step.slots)]
            self._verified_from[slots] = self._batcher.sample_positions[: len(step.slots)]
            self._uncommitted.update(step.slots)

    def _place_tokens(self, layout: BatchLayout) -> None:
        place_tokens = kernels_for(self._plan, 1).place_tokens
        place_tokens(self._requests.sampling.lengths, self._batcher.placed(layout), 0)

    def _context(self, by_table: list[Tokens], work: AttentionWork, always_padded: bool = False) -> ForwardContext:
        context = super()._context(by_table, work, always_padded)
        layers = self._speculation.spec.feature_layers
        if not layers:
            return context
        destinations = self._features[: len(context.tokens.slots)].chunk(len(layers), 1)
        return context._replace(features=dict(zip(layers, destinations, strict=True)))

    # After the forward pass, in the last stage.

    def _keep_for_sampling(self, hidden: Tensor, layout: BatchLayout) -> None:
        if layout.queries == 1:
            super()._keep_for_sampling(hidden, layout)
        else:
            self._last_hidden[: layout.tokens] = hidden

    def _sample_step(self, step: StepPlan, layout: BatchLayout, result: PendingResult) -> None:
        """A dp rank that samples nothing runs the same graphs, since the drafter's experts may serve the others."""
        if not step.num_drafts:
            super()._sample_step(step, layout, result)
        else:
            self._force_acceptance(step)
            logits = self._run(GraphKey("verify", layout), functools.partial(self._verify, layout), layout.in_graph)
            self._download_samples(step, logits, result)
        if self._speculation.spec.shape:
            self._run(GraphKey("observe", layout), functools.partial(self._observe, layout), layout.in_graph)
        if step.num_proposals:
            self._propose(step)
            self._download_drafts(step, result)

    def _force_acceptance(self, step: StepPlan) -> None:
        if self._forced_acceptance and self._forced is not None:
            num_accepted = self._forced_acceptance.num_accepted(step.number, step.slots)
            self._forced[: len(step.slots)].copy_(staged(num_accepted, np.int32, self._device), non_blocking=True)

    def _verify(self, layout: BatchLayout) -> Tensor:
        """Samples at all of a verifying step's positions, and returns their logits. A graph can capture this."""
        logits = self._logits(self._last_hidden[: layout.tokens])
        placed = self._batcher.placed(layout)
        out = Verified(sampled=self._sampled, reported=self._reported, last_rows=self._batcher.sample_tokens)
        verify_drafts = kernels_for(self._plan, layout.tokens).verify_drafts
        verify_drafts(logits, self._requests.sampling, placed.sample_slots, placed.sample_positions, out, self._forced)
        return logits

    def _observe(self, layout: BatchLayout, always_padded: bool = False) -> None:
        if self._proposer:
            last_tokens = self._batcher.sample_tokens[: layout.tokens // layout.queries]
            features = self._features[: layout.tokens]
            self._proposer.observe(self._batcher.views(layout), features, last_tokens, always_padded)

    def _propose(self, step: StepPlan) -> None:
        assert self._proposer
        layout = self._proposer.load(step, for_graph=self._graphs is not None)
        propose = functools.partial(self._proposer.propose, layout, step.num_proposals)
        self._run(GraphKey("propose", layout, step.num_proposals), propose, layout.in_graph)

    def _download_drafts(self, step: StepPlan, result: PendingResult) -> None:
        """The front end needs the drafts of constrained requests, to compute their masks."""
        if step.masked:
            sample_index = {step.slots[request]: index for index, request in enumerate(step.samples)}
            result.with_drafts = [sample_index[slot] for slot in step.masked]
            slots = upload(step.masked, np.int64, self._device)
            result.newest_tokens = download(self._requests.newest_tokens(slots))

    def _run(self, key: Hashable, run: Callable[[], Tensor | None], in_graph: bool) -> Any:
        if not (self._graphs and in_graph):
            return run()
        self._capture_if_new(key, run, in_graph)
        return self._graphs.replay(key)
