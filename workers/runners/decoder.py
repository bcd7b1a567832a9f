"""Runs step plans on one rank, without ever waiting for the device."""

import bisect
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hocket.comm.groups import Groups
from hocket.kernels.attention.work import AttentionWork, split_target, tile_sizes
from hocket.kernels.device.info import device_info
from hocket.kernels.gemm.linear import STREAMED_SIZES
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.mla.forward import latent_split_target, latent_tile_sizes
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.memory import SCORED_AT_ONCE
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.worker_messages import PromptSpan, StepPlan
from hocket.runtime.sampling_params import MAX_LOGPROBS
from hocket.workers.kv_cache.allocation import allocate_cache
from hocket.workers.kv_cache.calibration import calibration_step, measuring
from hocket.workers.kv_cache.host import HostCache
from hocket.workers.kv_cache.recurrent_states import States
from hocket.workers.models.decoder import Decoder
from hocket.workers.runners.batch import Batcher, BatchLayout
from hocket.workers.runners.cascade import cascade_planner_for
from hocket.workers.runners.graphs import Graphs
from hocket.workers.runners.pipeline import Pipeline
from hocket.workers.runners.request_states import RequestStates
from hocket.workers.runners.results import PendingLogprobs, PendingResult, download
from hocket.workers.staging import upload
from hocket.workers.step import ForwardContext, kernels_for, micro_batches_for


class DecoderRunner:
    await_masks: Callable[[], list[bytes]]  # called between a step's forward pass and its draw, if it has masked rows

    def __init__(self, model: Decoder, plan: EnginePlan, options: EngineOptions, groups: Groups) -> None:
        self._model, self._plan, self._groups = model, plan, groups
        shape, self._shard, self._device = model.shape, model.shard, model.device
        vocabulary = shape.vocab_size if self._shard.last else 0
        self._rows = RequestStates(
            plan.rows, plan.max_model_len, options.page_size, vocabulary, self._device, len(plan.cache.windows)
        )
        target = split_target(len(self._shard.kv_heads), device_info(self._device))
        tile = tile_sizes(shape.head_dim, model.dtype.itemsize)
        if shape.latent:
            target = latent_split_target(len(self._shard.heads), device_info(self._device))
            tile = latent_tile_sizes(model.dtype.itemsize)
        self.tile_tokens = tile[0]
        sharing = cascade_planner_for(model, plan) if plan.shares_pages else None
        self._batcher = Batcher(plan.rows, plan.step_tokens, target, tile, self._device, plan.graph_tokens, sharing)
        self._pipeline = Pipeline(groups, options.most_steps_in_flight)
        # Before the forward graphs, between them and the sampling graphs, and after those.
        zeros = functools.partial(torch.zeros, dtype=model.dtype, device=self._device)
        self._incoming = zeros(0 if self._shard.first else plan.step_tokens, shape.hidden_size)
        self._last_hidden = zeros(plan.rows, shape.hidden_size)
        self._drawn = zeros(plan.rows, dtype=torch.int32)
        self._checked = zeros(plan.rows, dtype=torch.int32)  # the same for the controller, which may be NO_TOKEN
        self._graphs: Graphs | None = None
        self._host: HostCache | None = None
        self.cache = allocate_cache(model, plan.cache, 1)
        self.states = States(model, plan.rows + plan.snapshots)

    def allocate_cache(self, pages: int) -> None:
        plan = self._plan
        self.cache = allocate_cache(self._model, plan.cache, pages)
        if (copy_pages := kernels_for(plan, 1).copy_pages) and self.cache.tensors:
            self._host = HostCache(self.cache.tensors, plan.host_pages, copy_pages)

    def calibrate(self) -> None:
        """All ranks together, before any request."""
        step = calibration_step(self._model.shape.vocab_size, self._plan)
        self._rows.apply(step)
        layout = self._batcher.load(step, for_graph=False)
        self._pipeline.receive_states(self._incoming[: layout.tokens])
        hidden = self._forward(layout, calibrating=True)
        if not self._shard.last:
            self._pipeline.send_states(hidden)
        for load in self._model.expert_loads().values():
            load.zero_()

    def run(self, plan: StepPlan) -> PendingResult:
        if self._host:
            self._host.begin_step(plan.copies)
        self._pipeline.take_tokens(plan, self._rows.sampling.ids)
        self._start_rows(plan)
        layout = self._batcher.load(plan, for_graph=self._graphs is not None)
        graphs = self._graphs if layout.in_graph else None
        if graphs and layout not in graphs:  # Graphs for shared pages come late, since many loads never need them.
            graphs.capture(layout, functools.partial(self._forward, layout))
        self._pipeline.receive_states(self._incoming[: layout.tokens])
        self.states.copy(plan.restores)
        hidden = graphs.replay(layout) if graphs else self._forward(layout)
        self.states.copy(plan.saves)
        if self._shard.last:
            return self._draw(plan, hidden)
        self._pipeline.send_states(hidden)
        if self._shard.first:
            self._pipeline.expect_tokens(plan, self._device)
        return PendingResult()

    def warm_up_steps(self) -> None:
        """Runs steps of padding, in sizes that between them launch every variant of every kernel, and that exchange
        as many tokens as any step can."""
        plan = self._plan
        for tokens in self._warm_up_sizes():
            hidden = self._forward(self._batcher.load_padding(tokens), always_padded=True)
            if self._shard.last:
                logits = self._logits(hidden[:SCORED_AT_ONCE])
                PendingLogprobs.of(logits, self._drawn.new_zeros(len(logits)), MAX_LOGPROBS)
                self._sample(min(tokens, plan.rows))
        for tokens in {2, min(plan.rows, 32)} if plan.shares_pages else ():
            self._forward(self._batcher.load_padding(tokens, sharing=True), always_padded=True)

    def capture_graphs(self, progress: Callable[[int, int], None]) -> int:
        graphs, batcher = Graphs(), self._batcher
        counts = batcher.row_counts if self._shard.last else []
        jobs: list[tuple[BatchLayout | int, Callable[[], Tensor]]] = [
            *((count, functools.partial(self._sample, count)) for count in reversed(counts)),
            *((layout, functools.partial(self._forward, layout)) for layout in sorted(batcher.graph_layouts)[::-1]),
        ]
        for done, (key, run) in enumerate(jobs, 1):
            graphs.capture(key, run)
            progress(done, len(jobs))
        self._graphs = graphs
        return len(graphs)

    def _warm_up_sizes(self) -> list[int]:
        plan, most = self._plan, self._plan.step_tokens
        sizes = {2**power for power in range(most.bit_length() + 1)} | {plan.peer_tokens or 1, *STREAMED_SIZES}
        sizes |= {plan.overlap_tokens - 1, plan.overlap_tokens} if plan.overlap_tokens else set()
        return sorted({min(size, most) for size in sizes}, reverse=True)

    def _start_rows(self, plan: StepPlan) -> None:
        self._rows.apply(plan)

    def _step(self, tokens: list[Tokens], work: AttentionWork, always_padded: bool = False) -> ForwardContext:
        """`tokens` has an entry for each page table."""
        plan, held, count = self._plan, self.cache.layers | self.states.layers, len(tokens[0].slots)
        return ForwardContext(
            ids=self._rows.sampling.ids,
            encoded=self._rows.encoded,
            tokens=tokens[0],
            work=work,
            caches=[(held[layer], tokens[plan.cache.tables.get(layer, 0)]) for layer in self._shard.layers],
            kernels=kernels_for(plan, count),
            groups=self._groups,
            halves=micro_batches_for(plan, count),
            padded=always_padded or count <= plan.padded_tokens,
        )

    def _forward(self, layout: BatchLayout, always_padded: bool = False, calibrating: bool = False) -> Tensor:
        plan, batch, count = self._plan, self._batcher.views(layout), layout.tokens
        self._batcher.write_new_pages(self._rows.page_tables, layout)
        tokens = [Tokens(batch.slots, batch.positions, table) for table in self._rows.page_tables.unbind(1)]
        step = self._step(tokens, batch.work, always_padded)
        if calibrating:
            step = step._replace(kernels=step.kernels._replace(rope=measuring(self._model, step.kernels.rope)))
        hidden = self._model.forward(step, self._incoming[:count])
        if self._shard.last:
            count = min(count, plan.rows)
            torch.index_select(hidden, 0, self._batcher.sample_tokens[:count], out=self._last_hidden[:count])
        return hidden

    def _draw(self, plan: StepPlan, hidden: Tensor) -> PendingResult:
        result = PendingResult()
        for index, span in enumerate(plan.prompt_spans):
            first = sum(plan.counts[: span.index]) + span.start - plan.starts[span.index]
            states = hidden[first : first + span.stop - span.start]
            result.prompt_logprobs.append(self._score_prompt(states, plan.slots[span.index], span))
            if span.top is None and self._groups.tp.rank == 0:
                result.prompt_states[index] = download(states)
        if plan.masked:
            self._rows.mask(plan.masked, self.await_masks())
        if count := len(plan.samples):
            padded = self._batcher.row_counts[bisect.bisect_left(self._batcher.row_counts, count)]
            logits = self._sample(count) if self._graphs is None else self._graphs.replay(padded)
            self._pipeline.send_tokens(self._drawn[:count])
            result.token_ids, result.wanted = download(self._checked[:count]), plan.logprobs
            if plan.logprobs:
                parts = upload(list(plan.logprobs), np.int64, self._device).split(SCORED_AT_ONCE)
                top = max(plan.logprobs.values())
                result.logprobs = [PendingLogprobs.of(logits[part], self._drawn[part], top) for part in parts]
        result.mark(self._device)
        return result

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden, kernels_for(self._plan, len(hidden)), self._groups.tp)

    def _sample(self, count: int) -> Tensor:
        logits, batcher = self._logits(self._last_hidden[:count]), self._batcher
        rows, positions = batcher.sample_rows[:count], batcher.sample_positions[:count]
        kernels_for(self._plan, count).sample(logits, self._rows.sampling, rows, positions, self._drawn, self._checked)
        return logits

    def _score_prompt(self, states: Tensor, row: int, span: PromptSpan) -> list[PendingLogprobs]:
        if span.top is None:
            return []
        following = self._rows.sampling.ids[row, span.start + 1 : span.stop + 1].split(SCORED_AT_ONCE)
        return [
            PendingLogprobs.of(self._logits(part), chosen, span.top)
            for part, chosen in zip(states.split(SCORED_AT_ONCE), following, strict=True)
        ]
