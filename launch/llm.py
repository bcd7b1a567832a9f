"""The offline interface: a model in a Python program."""

import contextlib
import functools
import itertools
import os
import queue
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from hocket.launch.cli.config import ENGINE_OPTIONS, read_config
from hocket.launch.engine import start_engine
from hocket.runtime.errors import HocketError, RequestError
from hocket.runtime.frontend.batches import checking_order, naming_prompt
from hocket.runtime.frontend.bundles import Task, pooled, vectors_of
from hocket.runtime.frontend.chat.messages import Messages
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.input_processor import Prompt, TokenizedRequest
from hocket.runtime.options import parse_options
from hocket.runtime.outputs import (
    Delta,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    join_deltas,
)
from hocket.runtime.sampling_params import SamplingParams

_SUBMITTED_AT_ONCE = 16  # bundles. The thread that sends them waits for the GIL after each message.


class LLM:
    """Starts a model's processes, which end at `close`, at the end of a `with` block, or with the program.

    `model` is a hub name or a folder; docs/options.md lists the options. Threads may share one LLM.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        if config := options.pop("config", None):
            stored = read_config(config)
            options = {name: stored[name] for name in ENGINE_OPTIONS if name in stored} | options
        running = contextlib.ExitStack()
        self._frontend = running.enter_context(start_engine(parse_options(model, **options)))
        self._finalizer = weakref.finalize(self, _close_unless_forked, running, os.getpid())

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is invalid, none is run."""
        prompts = _listed(prompts)
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        each = list(params) if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts and {len(each)} sampling_params.")
        ends: queue.SimpleQueue[HocketError | None] = queue.SimpleQueue()

        def collect(deltas: list[Delta], news: Delta | HocketError) -> None:
            if not isinstance(news, Delta):
                return ends.put(news)
            deltas.append(news)
            if news.finish_reason:
                ends.put(None)

        collected: list[list[Delta]] = [[] for _ in prompts]
        requests: dict[int, TokenizedRequest] = {}
        for index in checking_order(prompts, self._frontend.max_model_len):
            with naming_prompt(index, len(prompts)):
                requests[index] = self._frontend.accept(prompts[index], each[index])
        streams = [Stream(requests[index], functools.partial(collect, collected[index])) for index in sorted(requests)]
        try:
            self._frontend.submit(streams)
            for _ in tqdm(range(sum(p.n for p in each)), "Generating", leave=False, disable=None if use_tqdm else True):
                if error := ends.get():
                    raise error
        finally:
            self._frontend.cancel(streams)
        return [
            join_deltas(str(s.number), s.request.text, deltas) for s, deltas in zip(streams, collected, strict=True)
        ]

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them, through the model's chat template."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        shared = {"chat_template_kwargs": chat_template_kwargs, "cache_salt": cache_salt}
        prompts = [{"messages": turns, **shared} for turns in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def embed(
        self, prompts: Prompt | Sequence[Prompt], *, truncate_prompt_tokens: int | None = None, use_tqdm: bool = True
    ) -> list[EmbeddingRequestOutput]:
        """One result for each prompt, in order. `truncate_prompt_tokens` of -1 cuts them to what the model takes."""
        prompts = _listed(prompts)
        # Made empty and then filled, because the garbage collector walks through every list while that is new.
        results = [EmbeddingRequestOutput("", EmbeddingOutput([]), []) for _ in prompts]
        finished = _named(self._pool("embed", prompts, truncate_prompt_tokens, use_tqdm))
        for result, (name, ids, vector) in zip(results, finished, strict=True):
            result.request_id = name
            result.prompt_token_ids += ids
            result.outputs.embedding += vector
        return results

    def embed_array(
        self, prompts: Prompt | Sequence[Prompt], *, truncate_prompt_tokens: int | None = None, use_tqdm: bool = True
    ) -> NDArray[np.float32]:
        """The same vectors as rows of one array, which takes an eighth of the memory of lists, and less time."""
        prompts = _listed(prompts)
        parts = list(map(vectors_of, self._pool("embed", prompts, truncate_prompt_tokens, use_tqdm)))
        return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[ScoringRequestOutput]:
        """One result for each document, in order: against the one query, or against the one in the same place."""
        queries, documents = ([each] if isinstance(each, str) else list(each) for each in (queries, documents))
        if len(queries) not in (1, len(documents)):
            raise RequestError(f"There are {len(queries)} queries and {len(documents)} documents.")
        pairs = list(zip(itertools.cycle(queries), documents))
        results = _named(self._pool("rerank", pairs, truncate_prompt_tokens, use_tqdm))
        return [ScoringRequestOutput(name, ScoringOutput(vector[0]), ids) for name, ids, vector in results]

    def _pool(self, task: Task, inputs: Sequence[Any], truncate: int | None, use_tqdm: bool) -> Iterator[Stream]:
        """The finished bundles, in order. While the caller unpacks them, later ones run or are being tokenized."""
        bundles = self._frontend.bundles(task, inputs, truncate)
        running: deque[tuple[Stream, queue.SimpleQueue[Delta | HocketError]]] = deque()

        def take() -> list[TokenizedRequest]:
            return list(itertools.islice(bundles, _SUBMITTED_AT_ONCE))

        def finish() -> Stream:
            if isinstance(error := running[0][1].get(), HocketError):
                raise error
            stream, _ = running.popleft()
            bar.update(len(stream.request.texts))
            return stream

        group = None
        bar = tqdm(None, "Encoding", len(inputs), leave=False, disable=None if use_tqdm else True)
        try:
            with bar, ThreadPoolExecutor(1, "hocket-bundles") as thread:
                coming = thread.submit(take)
                while some := coming.result():
                    coming, ends = thread.submit(take), [queue.SimpleQueue[Delta | HocketError]() for _ in some]
                    streams = [Stream(bundle, end.put) for bundle, end in zip(some, ends, strict=True)]
                    running += zip(streams, ends, strict=True)
                    group = self._frontend.submit(streams, group)
                    while not coming.done() and running and not running[0][1].empty():
                        yield finish()
                while running:
                    yield finish()
        finally:
            self._frontend.cancel(stream for stream, _ in running)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer; None with `skip_tokenizer_init`."""
        return self._frontend.text.tokenizer if self._frontend.text else None

    def get_default_sampling_params(self) -> SamplingParams:
        """With the values of the checkpoint's generation_config.json."""
        return self._frontend.sampling_params()

    def get_expert_load(self) -> dict[int, list[int]]:
        """For each layer with experts, by its number: how many tokens each expert has been given since the start."""
        return self._frontend.expert_load()

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _listed(prompts: Prompt | Sequence[Prompt]) -> list[Prompt]:
    return [prompts] if isinstance(prompts, str | Mapping) else list(prompts)


def _named(streams: Iterator[Stream]) -> Iterator[tuple[str, list[int], list[float]]]:
    for stream in streams:
        for at, (ids, vector) in enumerate(pooled([stream])):
            yield f"{stream.number}-{at}", ids, vector.tolist()


def _close_unless_forked(running: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        running.close()
