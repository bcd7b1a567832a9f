"""Runs the steps of a model that only encodes, on one rank. It has no rows and no cache, and draws nothing."""

import bisect
import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hocket.comm.groups import Groups
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.models.encoder import Encoder, Texts
from hocket.workers.runners.graphs import Graphs
from hocket.workers.runners.pipeline import Pipeline
from hocket.workers.runners.results import PendingResult, download
from hocket.workers.step import kernels_for


class PoolingRunner:
    tile_tokens = 1  # Its graphs depend on the tokens alone.

    def __init__(self, model: Encoder, plan: EnginePlan, options: EngineOptions, groups: Groups) -> None:
        self._model, self._plan, self._groups = model, plan, groups
        self._pipeline = Pipeline(groups, options.most_steps_in_flight)
        self._graphs: Graphs | None = None
        ladder = 16, 32, 64, *range(128, 1024, 128), *range(1024, plan.step_tokens, max(256, plan.step_tokens // 32))
        self._sizes = [*(size for size in ladder if size < plan.step_tokens), plan.step_tokens]
        # The lists of Texts, each starting at a multiple of 16 bytes.
        self._buffer = torch.zeros(4, plan.step_tokens // 4 * 4 + 4, dtype=torch.int32, device=model.device)
        received = 0 if model.shard.first else plan.step_tokens
        self._incoming = torch.zeros(received, model.shape.hidden_size, dtype=model.dtype, device=model.device)

    def run(self, plan: StepPlan) -> PendingResult:
        result, tokens, model = PendingResult(), sum(plan.counts), self._model
        if not tokens:
            return result
        counts = [len(bundle.texts) for bundle in plan.bundles]
        size = self._sizes[bisect.bisect_left(self._sizes, tokens)] if model.device.type == "cuda" else tokens
        self._upload(plan, tokens)
        self._pipeline.receive_states(self._incoming[:size])
        states = self._graphs.replay(size) if self._graphs else self._forward(size)
        if model.shard.last:
            vectors = download(model.pool(states[:tokens], self._buffer[3, : sum(counts) + 1]))
            result.prompt_states = dict(enumerate(vectors.split(counts)))
            result.mark(model.device)
        else:
            self._pipeline.send_states(states)
        return result

    def warm_up_steps(self) -> None:
        """Steps without texts, of every size."""
        for size in reversed(self._sizes):
            states = self._forward(size)
        if self._model.shard.last:
            self._model.pool(states[:1], torch.arange(2, dtype=torch.int32, device=states.device))

    def capture_graphs(self, progress: Callable[[int, int], None]) -> int:
        graphs = Graphs()
        for done, size in enumerate(reversed(self._sizes), 1):
            graphs.capture(size, functools.partial(self._forward, size))
            progress(done, len(self._sizes))
        self._graphs = graphs
        return len(graphs)

    def _forward(self, size: int) -> Tensor:
        ids, positions, types, bounds = self._buffer
        texts = Texts(ids[:size], positions[:size], types[:size], bounds[: min(size, self._plan.rows) + 1])
        return self._model.forward(texts, self._incoming[:size], kernels_for(self._plan, size), self._groups.tp)

    def _upload(self, plan: StepPlan, tokens: int) -> None:
        """numpy fills the pinned memory. torch would copy with all cores, and wait for those that are tokenizing."""
        staging = torch.empty(self._buffer.shape, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        pooler, packed = self._model.pooler, staging.numpy()
        lengths, firsts = np.array([text for new in plan.bundles for text in new.texts]).T
        ids = np.fromiter(itertools.chain.from_iterable(new.token_ids for new in plan.bundles), np.int32, tokens)
        starts = lengths.cumsum() - lengths
        places = np.arange(tokens) - starts.repeat(lengths)
        types = np.minimum(places >= firsts.repeat(lengths), pooler.token_types - 1)
        if pooler.padding is not None:  # That id has a position of its own, and the others do not count it.
            real = ids != pooler.padding
            counted = real.cumsum()
            places = (counted - (counted - real)[starts].repeat(lengths)) * real + pooler.padding
        packed[:3, :tokens], packed[:3, tokens:] = (ids, places, types), 0
        packed[3, : len(starts)], packed[3, len(starts) :] = starts, tokens
        self._buffer.copy_(staging, non_blocking=True)
