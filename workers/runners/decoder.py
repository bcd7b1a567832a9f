"""Runs the steps of a generating model on one rank, without ever waiting for the device.

A step updates the request states, uploads its batch, runs the forward pass, and in the last pipeline stage samples. On
a GPU, the forward pass of a short step is one CUDA graph, and the sampling is another.
"""

import bisect
import functools
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from hocket.comm.groups import Groups
from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import device_info
from hocket.kernels.gemm.linear import STREAMED_SIZES
from hocket.kernels.kv_cache.layout import Tokens
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.memory import SCORED_AT_ONCE
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.worker_messages import PromptSpan, StepPlan
from hocket.runtime.sampling_params import MAX_LOGPROBS
from hocket.workers.kv_cache.allocation import allocate_cache
from hocket.workers.kv_cache.calibration import calibration_step, measuring_rope
from hocket.workers.kv_cache.host import HostCache
from hocket.workers.kv_cache.recurrent_states import States
from hocket.workers.layers.lookup import attention_work_sizes
from hocket.workers.layers.protocols import WorkSizes
from hocket.workers.models.protocol import GenerativeModel
from hocket.workers.runners.batch import Batcher, BatchLayout
from hocket.workers.runners.cascade import cascade_planner_for
from hocket.workers.runners.graphs import Graphs
from hocket.workers.runners.pipeline import Pipeline
from hocket.workers.runners.request_states import RequestStates
from hocket.workers.runners.results import PendingLogprobs, PendingResult, download
from hocket.workers.runners.runner import ReportProgress
from hocket.workers.staging import upload
from hocket.workers.step import ForwardContext, kernels_for, micro_batches_for

# Blocks until the grammar masks of the current step have arrived, and returns them.
AwaitMasks = Callable[[], list[list[bytes]]]
GraphJobs = list[tuple[Hashable, Callable[[], Tensor | None]]]  # The key of each graph, and what it captures.


class DecoderRunner:
    """Implements `Runner`."""

    def __init__(
        self,
        model: GenerativeModel,
        plan: EnginePlan,
        options: EngineOptions,
        groups: Groups,
        await_masks: AwaitMasks | None = None,
    ) -> None:
        """Only steps with masked slots need `await_masks`. They call it between the forward pass and the sampling."""
        self._model = model
        self._plan = plan
        self._groups = groups
        self._await_masks = await_masks
        self._shard = model.shard
        self._device = model.device
        self._requests = RequestStates(
            num_slots=plan.num_slots,
            max_model_len=plan.max_model_len + plan.lookahead,
            page_size=options.page_size,
            vocab_size=model.shape.vocab_size if self._shard.last else 0,
            device=self._device,
            num_tables=len(plan.cache.windows),
            max_drafts=plan.max_drafts,
        )
        work_sizes = self._work_sizes()
        self.tile_tokens = work_sizes.tile_sizes[0]
        self._batcher = Batcher(
            num_slots=plan.num_slots,
            step_tokens=plan.step_tokens,
            split_target=work_sizes.split_target,
            tile_sizes=work_sizes.tile_sizes,
            device=self._device,
            graph_tokens=plan.graph_tokens,
            cascade=cascade_planner_for(model, plan) if plan.shares_pages else None,
        )
        self._pipeline = Pipeline(groups, options.most_steps_in_flight)

        # Graphs need fixed addresses. These buffers lead into the forward graphs, from them to the sampling graphs, and
        # out of those.
        hidden_size = model.shape.hidden_size
        num_incoming = 0 if self._shard.first else plan.step_tokens
        self._incoming = torch.zeros(num_incoming, hidden_size, dtype=model.dtype, device=self._device)
        max_samples = max(plan.num_slots, plan.drafter.verified_tokens if plan.drafter else 0)
        self._last_hidden = torch.zeros(max_samples, hidden_size, dtype=model.dtype, device=self._device)
        self._sampled = torch.zeros(max_samples, dtype=torch.int32, device=self._device)
        # The controller gets the same tokens, but with NO_TOKEN where the logits were not finite.
        self._reported = torch.zeros(max_samples, dtype=torch.int32, device=self._device)

        self._graphs: Graphs | None = None
        self._host_cache: HostCache | None = None
        self.cache = allocate_cache(model, plan.cache, num_pages=1)  # The warm-up needs no more.
        self.recurrent_states = States(
            model,
            num_slots=plan.num_slots + plan.snapshots,
            num_request_slots=plan.num_slots,
            max_queries=1 + plan.max_drafts,
            kernels=kernels_for(plan, 1),
        )

    def warm_up_steps(self) -> None:
        """The largest of these steps also sends as many tokens to other ranks as any step can."""
        num_slots = self._plan.num_slots
        for num_tokens in self._warm_up_sizes():
            hidden = self._forward(self._batcher.load_padding(num_tokens), always_padded=True)
            if self._shard.last:
                logits = self._logits(hidden[:SCORED_AT_ONCE])
                PendingLogprobs.of(logits, self._sampled.new_zeros(len(logits)), MAX_LOGPROBS)
                self._sample(min(num_tokens, num_slots))
        if self._plan.shares_pages:
            for num_tokens in {2, min(num_slots, 32)}:
                self._forward(self._batcher.load_padding(num_tokens, cascade=True), always_padded=True)

    def prepare(self, num_pages: int, barrier: Callable[[], None], progress: ReportProgress) -> int:
        self.allocate_cache(num_pages)
        if self._plan.cache.rotated:
            barrier()
            self._calibrate()
        return self.capture_graphs(progress) if self._plan.graph_tokens else 0

    def allocate_cache(self, num_pages: int) -> None:
        self.cache = allocate_cache(self._model, self._plan.cache, num_pages)
        copy_pages = kernels_for(self._plan, 1).copy_pages  # The plan has this kernel only with a host cache.
        tensors = self._paged_tensors()
        if copy_pages and tensors:
            self._host_cache = HostCache(tensors, self._plan.host_pages, copy_pages)

    def capture_graphs(self, progress: ReportProgress) -> int:
        jobs = self._graph_jobs()
        graphs = Graphs()
        for done, (key, run) in enumerate(jobs, 1):
            graphs.capture(key, run)
            progress(done, len(jobs))
        self._graphs = graphs
        return len(graphs)

    def run(self, step: StepPlan) -> PendingResult:
        if self._host_cache:
            self._host_cache.begin_step(step.copies)
        self._pipeline.take_tokens(step, self._requests)
        self._update_requests(step)
        layout = self._load_batch(step)
        self._capture_if_new(layout, functools.partial(self._forward, layout), layout.in_graph)

        self._receive_inputs(step, layout)
        self.recurrent_states.copy(step.restores)
        hidden: Tensor = self._graphs.replay(layout) if self._graphs and layout.in_graph else self._forward(layout)
        self.recurrent_states.copy(step.saves)

        if self._shard.last:
            return self._finish_step(step, layout, hidden)
        self._send_outputs(layout, hidden)
        if self._shard.first:
            self._pipeline.expect_tokens(step, self._requests)
        return PendingResult()

    def _work_sizes(self) -> WorkSizes:
        model = self._model
        return attention_work_sizes(model.shape, self._shard, model.dtype.itemsize, device_info(self._device))

    def _paged_tensors(self) -> list[Tensor]:
        """The tensors that hold the pages' contents."""
        return self.cache.tensors

    def _graph_jobs(self) -> GraphJobs:
        """A sampling graph's key is its number of requests, and a forward graph's key is its BatchLayout."""
        jobs: GraphJobs = []
        if self._shard.last:
            for count in reversed(self._batcher.decode_sizes):
                jobs.append((count, functools.partial(self._sample, count)))
        for layout in sorted(self._batcher.graph_layouts, reverse=True):
            jobs.append((layout, functools.partial(self._forward, layout)))
        return jobs

    def _capture_if_new(self, key: Hashable, run: Callable[[], Tensor | None], in_graph: bool) -> None:
        """Graphs that many workloads never need, such as those with cascade attention, are captured at first use."""
        if self._graphs and in_graph and key not in self._graphs:
            self._graphs.capture(key, run)

    def _load_batch(self, step: StepPlan) -> BatchLayout:
        return self._batcher.load(step, for_graph=self._graphs is not None)

    def _receive_inputs(self, step: StepPlan, layout: BatchLayout) -> None:
        self._pipeline.receive_hidden(self._incoming[: layout.tokens])

    def _send_outputs(self, layout: BatchLayout, hidden: Tensor) -> None:
        self._pipeline.send_hidden(hidden)

    def _warm_up_sizes(self) -> list[int]:
        """Returns the powers of two, and each size at which the plan changes its kernels, largest first."""
        plan = self._plan
        sizes = {2**power for power in range(plan.step_tokens.bit_length() + 1)}
        sizes.update(STREAMED_SIZES)
        if plan.peer_tokens:
            sizes.add(plan.peer_tokens)
        if plan.overlap_tokens:
            sizes.update((plan.overlap_tokens - 1, plan.overlap_tokens))
        return sorted({min(size, plan.step_tokens) for size in sizes}, reverse=True)

    def _calibrate(self) -> None:
        """Measures the mean key and the rotation of a quantized KV cache. All ranks do this together."""
        step = calibration_step(self._model.shape.vocab_size, self._plan)
        self._requests.apply(step)
        layout = self._batcher.load(step, for_graph=False)
        self._pipeline.receive_hidden(self._incoming[: layout.tokens])
        hidden = self._forward(layout, calibrating=True)
        if not self._shard.last:
            self._pipeline.send_hidden(hidden)
        for load in self._model.expert_loads().values():
            load.zero_()

    def _update_requests(self, step: StepPlan) -> None:
        self._requests.apply(step)

    def _context(self, by_table: list[Tokens], work: AttentionWork, always_padded: bool = False) -> ForwardContext:
        """`by_table` has the step's tokens once for each page table."""
        plan = self._plan
        num_tokens = len(by_table[0].slots)
        memory = self.cache.layers | self.recurrent_states.layers
        # A recurrent layer has no page table of its own, and reads only the tokens' slots and positions.
        caches = [(memory[layer], by_table[plan.cache.tables.get(layer, 0)]) for layer in self._shard.layers]
        return ForwardContext(
            ids=self._requests.sampling.ids,
            num_encoder_tokens=self._requests.num_encoder_tokens,
            tokens=by_table[0],
            work=work,
            caches=caches,
            kernels=kernels_for(plan, num_tokens),
            groups=self._groups,
            micro_batches=micro_batches_for(plan, num_tokens),
            padded=always_padded or num_tokens <= plan.padded_tokens,
        )

    def _forward(self, layout: BatchLayout, always_padded: bool = False, calibrating: bool = False) -> Tensor:
        """Runs the model on the uploaded batch. A graph can capture this, since it depends on the layout alone."""
        batch = self._batcher.views(layout)
        page_tables = self._requests.page_tables
        self._batcher.write_new_pages(page_tables, layout)
        by_table = [Tokens(batch.slots, batch.positions, table) for table in page_tables.unbind(1)]
        context = self._context(by_table, batch.work, always_padded)
        if calibrating:
            rope = measuring_rope(self._model, context.kernels.rope)
            context = context._replace(kernels=context.kernels._replace(rope=rope))
        hidden = self._model.forward(context, self._incoming[: layout.tokens])
        if self._shard.last:
            self._keep_for_sampling(hidden, layout)
        return hidden

    def _keep_for_sampling(self, hidden: Tensor, layout: BatchLayout) -> None:
        max_samples = min(layout.tokens, self._plan.num_slots)
        indices = self._batcher.sample_tokens[:max_samples]
        torch.index_select(hidden, 0, indices, out=self._last_hidden[:max_samples])

    def _finish_step(self, step: StepPlan, layout: BatchLayout, hidden: Tensor) -> PendingResult:
        """Does the last stage's work after the forward pass, and starts to download the results."""
        result = PendingResult()
        self._score_prompts(step, hidden, result)
        if step.masked:
            assert self._await_masks is not None
            self._requests.mask(step.masked, self._await_masks())
        self._sample_step(step, layout, result)
        if step.samples:
            self._pipeline.send_tokens(self._requests, self._batcher.sample_slots[: len(step.samples)])
        result.mark(self._device)
        return result

    def _score_prompts(self, step: StepPlan, hidden: Tensor, result: PendingResult) -> None:
        for index, span in enumerate(step.prompt_spans):
            request_offset = sum(step.counts[: span.index])
            first = request_offset + span.start - step.starts[span.index]
            states = hidden[first : first + span.stop - span.start]
            result.prompt_logprobs.append(self._prompt_logprobs(states, step.slots[span.index], span))
            if span.top is None and self._groups.tp.rank == 0:
                result.prompt_states[index] = download(states)

    def _prompt_logprobs(self, states: Tensor, slot: int, span: PromptSpan) -> list[PendingLogprobs]:
        """Works in chunks, which bounds the memory that the logits take."""
        if span.top is None:
            return []
        next_tokens = self._requests.sampling.ids[slot, span.start + 1 : span.stop + 1]
        chunks = zip(states.split(SCORED_AT_ONCE), next_tokens.split(SCORED_AT_ONCE), strict=True)
        return [PendingLogprobs.of(self._logits(chunk), chosen, span.top) for chunk, chosen in chunks]

    def _sample_step(self, step: StepPlan, layout: BatchLayout, result: PendingResult) -> None:
        count = len(step.samples)
        if not count:
            return
        if self._graphs is None:
            logits = self._sample(count)
        else:
            sizes = self._batcher.decode_sizes
            logits = self._graphs.replay(sizes[bisect.bisect_left(sizes, count)])
        self._download_samples(step, logits, result)

    def _download_samples(self, step: StepPlan, logits: Tensor, result: PendingResult) -> None:
        queries = 1 + step.num_drafts  # Each request has this many rows of logits.
        result.token_ids = download(self._reported[: len(step.samples) * queries])
        result.num_alternatives = step.logprobs
        result.rows_per_sample = queries
        if step.logprobs:
            top = max(step.logprobs.values())
            rows = [index * queries + query for index in step.logprobs for query in range(queries)]
            chunks = upload(rows, np.int64, self._device).split(SCORED_AT_ONCE)
            result.logprobs = [PendingLogprobs.of(logits[chunk], self._sampled[chunk], top) for chunk in chunks]

    def _sample(self, count: int) -> Tensor:
        """Samples for that many requests, and returns their logits. A graph can capture this."""
        logits = self._logits(self._last_hidden[:count])
        slots = self._batcher.sample_slots[:count]
        positions = self._batcher.sample_positions[:count]
        sample = kernels_for(self._plan, count).sample
        sample(logits, self._requests.sampling, slots, positions, self._sampled, self._reported)
        return logits

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden, kernels_for(self._plan, len(hidden)), self._groups.tp)
