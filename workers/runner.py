"""Runs step plans on one rank, without ever waiting for the device."""

import bisect
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hocket.kernels.attention_work import split_target, tile_sizes
from hocket.kernels.chip import chip_of
from hocket.kernels.paging import Cache, Tokens
from hocket.kernels.precompile import compile_variants, missing_variants
from hocket.runtime.engine.worker_messages import PromptSpan, StepPlan
from hocket.runtime.planning.memory import GRAPH_TOKENS, SCORED_AT_ONCE
from hocket.runtime.planning.planner import Plan
from hocket.runtime.sampling_params import MAX_LOGPROBS
from hocket.workers.batch import Batcher, Layout
from hocket.workers.graphs import Graphs
from hocket.workers.models.decoder import Decoder
from hocket.workers.results import PendingResult, PendingScores, download
from hocket.workers.rows import Rows
from hocket.workers.staging import upload
from hocket.workers.step import Step, kernels_for


class Runner:
    def __init__(self, model: Decoder, plan: Plan, page_size: int) -> None:
        self._model, self._plan, self._page_size = model, plan, page_size
        shape, like, self._device = model.shape, model.embedding, model.embedding.device
        self._rows = Rows(plan.rows, plan.max_model_len, page_size, shape.vocabulary, self._device)
        target = split_target(len(model.shard.kv_heads), chip_of(self._device))
        tile = tile_sizes(shape.head_size, like.itemsize)
        self._batcher = Batcher(plan.rows, plan.step_tokens, target, tile, self._device)
        # Between the forward graphs and the sampling graphs, and after the latter.
        self._last_hidden = like.new_zeros(plan.rows, shape.hidden)
        self._drawn = like.new_zeros(plan.rows, dtype=torch.int32)
        self._graphs: Graphs | None = None
        self.allocate_cache(1)

    def allocate_cache(self, pages: int) -> None:
        shape, kv_heads = self._model.shape, len(self._model.shard.kv_heads)
        memory = self._model.embedding.new_empty(shape.layers, 2, pages, kv_heads, self._page_size, shape.head_size)
        self.caches = [Cache(*layer) for layer in memory]

    def run(self, plan: StepPlan) -> PendingResult:
        self._rows.apply(plan)
        graphs = None if plan.prompt_spans else self._graphs  # Those need every token's hidden state.
        layout, result = self._batcher.load(plan, graphs is not None), PendingResult()
        if graphs is not None and layout in graphs:
            graphs.replay(layout)
        else:
            hidden = self._forward(layout)
            result.prompt_logprobs = [self._score_prompt(hidden, plan, span) for span in plan.prompt_spans]
        if count := len(plan.samples):
            padded = self._batcher.row_counts[bisect.bisect_left(self._batcher.row_counts, count)]
            logits = self._sample(count) if self._graphs is None else self._graphs.replay(padded)
            result.token_ids, result.wanted = download(self._drawn[:count]), plan.logprobs
            if plan.logprobs:
                parts = upload(list(plan.logprobs), np.int64, self._device).split(SCORED_AT_ONCE)
                top = max(plan.logprobs.values())
                result.logprobs = [PendingScores.of(logits[part], self._drawn[part], top) for part in parts]
        if self._device.type == "cuda":
            result.done = torch.cuda.Event()
            result.done.record()
        return result

    def rehearse(self) -> None:
        """Runs steps of padding, in sizes that between them launch every variant of every kernel."""
        most = self._plan.step_tokens
        for tokens in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}, reverse=True):
            layout = self._batcher.layout(tokens, 1)
            layout = layout._replace(tile_tokens=self._batcher.tile_sizes[tokens > GRAPH_TOKENS])
            self._batcher.load_padding(layout)
            self._model.logits(
                self._forward(layout)[:SCORED_AT_ONCE], kernels_for(self._plan, min(tokens, SCORED_AT_ONCE))
            )
            self._sample(min(tokens, self._plan.rows))

    def warm_up(self, progress: Callable[[int, int], None]) -> None:
        """Compiles every kernel, and uses as much memory as any step will."""
        compile_variants(missing_variants(self.rehearse), self._device, progress)
        self.rehearse()
        logits = self._sample(self._plan.rows)[:SCORED_AT_ONCE]
        PendingScores.of(logits.clone(), self._drawn[: len(logits)], MAX_LOGPROBS)

    def capture_graphs(self, progress: Callable[[int, int], None]) -> int:
        graphs, batcher = Graphs(), self._batcher
        jobs: list[tuple[Layout | int, Callable[[], Tensor]]] = [
            *((count, functools.partial(self._sample, count)) for count in reversed(batcher.row_counts)),
            *((layout, functools.partial(self._forward, layout)) for layout in sorted(batcher.graph_layouts)[::-1]),
        ]
        for done, (key, run) in enumerate(jobs, 1):
            graphs.capture(key, run)
            progress(done, len(jobs))
        self._graphs = graphs
        return len(graphs)

    def _forward(self, layout: Layout) -> Tensor:
        batch, kernels = self._batcher.views(layout), kernels_for(self._plan, layout.tokens)
        self._batcher.write_new_pages(self._rows.page_table, layout)
        tokens = Tokens(batch.rows, batch.positions, self._rows.page_table)
        hidden = self._model.forward(Step(self._rows.sampling.ids, tokens, batch.work, self.caches, kernels))
        count = min(layout.tokens, self._plan.rows)
        torch.index_select(hidden, 0, self._batcher.sample_tokens[:count], out=self._last_hidden[:count])
        return hidden

    def _sample(self, count: int) -> Tensor:
        kernels, batcher = kernels_for(self._plan, count), self._batcher
        logits = self._model.logits(self._last_hidden[:count], kernels)
        rows, positions = batcher.sample_rows[:count], batcher.sample_positions[:count]
        kernels.sample(logits, self._rows.sampling, rows, positions, self._drawn)
        return logits

    def _score_prompt(self, hidden: Tensor, plan: StepPlan, span: PromptSpan) -> list[PendingScores]:
        first = sum(plan.counts[: span.index]) + span.start - plan.starts[span.index]
        states = hidden[first : first + span.stop - span.start].split(SCORED_AT_ONCE)
        following = self._rows.sampling.ids[plan.rows[span.index], span.start + 1 : span.stop + 1].split(SCORED_AT_ONCE)
        return [
            PendingScores.of(self._model.logits(part, kernels_for(self._plan, len(part))), chosen, span.top)
            for part, chosen in zip(states, following, strict=True)
        ]
