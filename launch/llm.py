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

from hocket.launch import llm_calls
from hocket.launch.cli.config import ENGINE_OPTIONS, read_config
from hocket.launch.engine import start_engine
from hocket.launch.llm_calls import ParamsOfPrompts, Prompts
from hocket.runtime.errors import HocketError
from hocket.runtime.frontend.bundles import Task
from hocket.runtime.frontend.chat.messages import Messages
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.input_processor import TokenizedRequest
from hocket.runtime.options import parse_options
from hocket.runtime.outputs import (
    Delta,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
    join_deltas,
)
from hocket.runtime.sampling_params import SamplingParams

# The thread that sends a message to the controller then waits for the GIL, so one message carries several bundles.
_BUNDLES_PER_SUBMIT = 16


class LLM:
    """Starts a model's processes, which end at `close`, at the end of a `with` block, or with the program.

    `model` is a hub name or a folder; docs/options.md lists the options. Threads may share one LLM.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config_file = options.pop("config", None)
        if config_file:
            config = read_config(config_file)
            options = {name: config[name] for name in ENGINE_OPTIONS if name in config} | options
        engine = contextlib.ExitStack()
        self._frontend = engine.enter_context(start_engine(parse_options(model, **options)))
        self._finalizer = weakref.finalize(self, _close_unless_forked, engine, os.getpid())

    def generate(
        self, prompts: Prompts, sampling_params: ParamsOfPrompts = None, *, use_tqdm: bool = True, **vllm_arguments: Any
    ) -> list[RequestOutput]:
        """Returns one result for each prompt, in order. If any prompt is invalid, none is run."""
        listed = llm_calls.listed_prompts(prompts)
        params = llm_calls.copied_params(self._frontend, sampling_params, len(listed), vllm_arguments)
        requests = llm_calls.tokenize(self._frontend, listed, params)
        # Each choice reports its end here, as None or as an error.
        endings: queue.SimpleQueue[HocketError | None] = queue.SimpleQueue()

        def collect(deltas: list[Delta], output: Delta | HocketError) -> None:
            if not isinstance(output, Delta):
                endings.put(output)
                return
            deltas.append(output)
            if output.finish_reason:
                endings.put(None)

        all_deltas: list[list[Delta]] = [[] for _ in requests]
        streams = [
            Stream(request, sink=functools.partial(collect, deltas))
            for request, deltas in zip(requests, all_deltas, strict=True)
        ]
        num_choices = sum(request.params.n for request in requests)
        try:
            self._frontend.submit(streams)
            with llm_calls.progress_bar("Generating", num_choices, use_tqdm) as progress:
                for _ in range(num_choices):
                    error = endings.get()
                    if error:
                        raise error
                    progress.update()
        finally:
            self._frontend.cancel(streams)
        return [
            join_deltas(str(stream.number), stream.request.text, deltas)
            for stream, deltas in zip(streams, all_deltas, strict=True)
        ]

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: ParamsOfPrompts = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them, through the model's chat template."""
        prompts = llm_calls.chat_prompts(
            messages,
            chat_template_kwargs=chat_template_kwargs,
            cache_salt=cache_salt,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, **vllm_arguments)

    def embed(
        self, prompts: Prompts, *, truncate_prompt_tokens: int | None = None, use_tqdm: bool = True
    ) -> list[EmbeddingRequestOutput]:
        """Returns one result for each prompt, in order. `truncate_prompt_tokens=-1` cuts them to fit the model."""
        listed = llm_calls.listed_prompts(prompts)
        bundles = self._run_bundles("embed", listed, truncate_prompt_tokens, use_tqdm)
        return llm_calls.embedding_results(bundles, len(listed))

    def embed_array(
        self, prompts: Prompts, *, truncate_prompt_tokens: int | None = None, use_tqdm: bool = True
    ) -> NDArray[np.float32]:
        """Returns the vectors of `embed` as the rows of one array, which is quicker and an eighth of the size."""
        listed = llm_calls.listed_prompts(prompts)
        return llm_calls.embedding_array(self._run_bundles("embed", listed, truncate_prompt_tokens, use_tqdm))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[ScoringRequestOutput]:
        """Scores each document, in order: against the only query, or against the query with the same index."""
        pairs = llm_calls.scored_pairs(queries, documents)
        return llm_calls.scoring_results(self._run_bundles("rerank", pairs, truncate_prompt_tokens, use_tqdm))

    def get_tokenizer(self) -> Any:
        """Returns the tokenizer of transformers, or None with `skip_tokenizer_init`."""
        return self._frontend.tokenizer.tokenizer if self._frontend.tokenizer else None

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns SamplingParams with the values of the checkpoint's generation_config.json."""
        return self._frontend.sampling_params()

    def get_expert_load(self) -> dict[int, list[int]]:
        """Returns, for each MoE layer by its number, how many tokens each expert has been given since the start."""
        return self._frontend.expert_load()

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_bundles(self, task: Task, inputs: Sequence[Any], truncate: int | None, use_tqdm: bool) -> Iterator[Stream]:
        """Yields the finished bundles, in order. While the caller unpacks them, later ones run or are tokenized."""
        bundles = self._frontend.bundles(task, inputs, truncate)
        running: deque[_RunningBundle] = deque()
        progress = llm_calls.progress_bar("Encoding", len(inputs), use_tqdm)

        def tokenize_some() -> list[TokenizedRequest]:
            return list(itertools.islice(bundles, _BUNDLES_PER_SUBMIT))

        def finish_oldest() -> Stream:
            running[0].wait()
            stream = running.popleft().stream
            progress.update(len(stream.request.texts))
            return stream

        group = None
        try:
            with progress, ThreadPoolExecutor(1, "hocket-bundles") as tokenizer_thread:
                tokenizing = tokenizer_thread.submit(tokenize_some)
                while requests := tokenizing.result():
                    tokenizing = tokenizer_thread.submit(tokenize_some)
                    new_bundles = [_RunningBundle(request) for request in requests]
                    running += new_bundles
                    group = self._frontend.submit([bundle.stream for bundle in new_bundles], group)
                    while not tokenizing.done() and running and running[0].finished:
                        yield finish_oldest()
                while running:
                    yield finish_oldest()
        finally:
            self._frontend.cancel(bundle.stream for bundle in running)


class _RunningBundle:
    """A bundle has a single output, which is its end or an error."""

    def __init__(self, request: TokenizedRequest) -> None:
        self._output: queue.SimpleQueue[Delta | HocketError] = queue.SimpleQueue()
        self.stream = Stream(request, sink=self._output.put)

    @property
    def finished(self) -> bool:
        return not self._output.empty()

    def wait(self) -> None:
        output = self._output.get()
        if isinstance(output, HocketError):
            raise output


def _close_unless_forked(engine: contextlib.ExitStack, owner_pid: int) -> None:
    """A forked child inherits the finalizer, and must not stop its parent's engine."""
    if os.getpid() == owner_pid:
        engine.close()
