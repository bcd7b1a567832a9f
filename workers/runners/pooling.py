"""Runs the steps of a model that embeds or reranks, on one rank. It has no slots and no KV cache, and never samples."""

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
from hocket.workers.runners.runner import ReportProgress
from hocket.workers.step import kernels_for

# The buffer has a row for each list of Texts.
_NUM_ROWS = 4
_IDS, _POSITIONS, _TYPES, _BOUNDS = range(_NUM_ROWS)


class PoolingRunner:
    """Implements `Runner`."""

    tile_tokens = 1  # Its graphs depend on the number of tokens alone.

    def __init__(self, model: Encoder, plan: EnginePlan, options: EngineOptions, groups: Groups) -> None:
        self._model = model
        self._plan = plan
        self._groups = groups
        self._pipeline = Pipeline(groups, options.most_steps_in_flight)
        self._graphs: Graphs | None = None
        self._sizes = _padded_sizes(plan.step_tokens)
        # The bounds need one entry more than the tokens, and each row starts at a multiple of 16 bytes.
        row_length = plan.step_tokens // 4 * 4 + 4
        self._buffer = torch.zeros(_NUM_ROWS, row_length, dtype=torch.int32, device=model.device)
        num_incoming = 0 if model.shard.first else plan.step_tokens
        self._incoming = torch.zeros(num_incoming, model.shape.hidden_size, dtype=model.dtype, device=model.device)

    def warm_up_steps(self) -> None:
        for size in reversed(self._sizes):
            states = self._forward(size)
        if self._model.shard.last:
            self._model.pool(states[:1], torch.arange(2, dtype=torch.int32, device=states.device))

    def prepare(self, num_pages: int, barrier: Callable[[], None], progress: ReportProgress) -> int:
        if not self._plan.graph_tokens:
            return 0
        graphs = Graphs()
        for done, size in enumerate(reversed(self._sizes), 1):
            graphs.capture(size, functools.partial(self._forward, size))
            progress(done, len(self._sizes))
        self._graphs = graphs
        return len(graphs)

    def run(self, step: StepPlan) -> PendingResult:
        model = self._model
        result = PendingResult()
        num_tokens = sum(step.counts)
        if not num_tokens:
            return result
        size = num_tokens
        if model.device.type == "cuda":
            size = self._sizes[bisect.bisect_left(self._sizes, num_tokens)]

        self._upload(step, num_tokens)
        self._pipeline.receive_hidden(self._incoming[:size])
        states = self._graphs.replay(size) if self._graphs else self._forward(size)
        if not model.shard.last:
            self._pipeline.send_hidden(states)
            return result

        texts_by_bundle = [len(bundle.texts) for bundle in step.bundles]
        bounds = self._buffer[_BOUNDS, : sum(texts_by_bundle) + 1]
        vectors = download(model.pool(states[:num_tokens], bounds))
        result.prompt_states = dict(enumerate(vectors.split(texts_by_bundle)))
        result.mark(model.device)
        return result

    def _forward(self, size: int) -> Tensor:
        ids, positions, types, bounds = self._buffer
        max_texts = min(size, self._plan.num_slots)
        texts = Texts(ids[:size], positions[:size], types[:size], bounds[: max_texts + 1])
        return self._model.forward(texts, self._incoming[:size], kernels_for(self._plan, size), self._groups.tp)

    def _upload(self, step: StepPlan, num_tokens: int) -> None:
        """numpy fills the pinned memory, since torch would copy with all cores and wait for those that tokenize."""
        pooler = self._model.pooler
        all_ids = itertools.chain.from_iterable(bundle.token_ids for bundle in step.bundles)
        ids = np.fromiter(all_ids, np.int32, num_tokens)
        lengths, first_type_lengths = np.array([text for bundle in step.bundles for text in bundle.texts]).T
        starts = lengths.cumsum() - lengths
        positions = np.arange(num_tokens) - starts.repeat(lengths)
        is_second_type = positions >= first_type_lengths.repeat(lengths)
        types = np.minimum(is_second_type, pooler.token_types - 1)
        if pooler.padding is not None:
            # The padding token has a position of its own. The other tokens count on from there, and skip it.
            is_real = ids != pooler.padding
            num_real = is_real.cumsum()
            num_real_before_text = (num_real - is_real)[starts].repeat(lengths)
            positions = np.where(is_real, num_real - num_real_before_text, 0) + pooler.padding

        staging = torch.empty(self._buffer.shape, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        packed = staging.numpy()
        for row, values in ((_IDS, ids), (_POSITIONS, positions), (_TYPES, types)):
            packed[row, :num_tokens] = values
            packed[row, num_tokens:] = 0
        packed[_BOUNDS, : len(starts)] = starts
        packed[_BOUNDS, len(starts) :] = num_tokens  # The texts of the padding are empty.
        self._buffer.copy_(staging, non_blocking=True)


def _padded_sizes(step_tokens: int) -> list[int]:
    """On a GPU, a step is padded to the next of these numbers of tokens."""
    stride = max(256, step_tokens // 32)
    ladder = [16, 32, 64, *range(128, 1024, 128), *range(1024, step_tokens, stride)]
    return [size for size in ladder if size < step_tokens] + [step_tokens]
