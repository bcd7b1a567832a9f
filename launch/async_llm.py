"""A model in a program that uses asyncio."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hocket.launch import llm_calls
from hocket.launch.llm import LLM
from hocket.launch.llm_calls import ParamsOfPrompts, Prompts
from hocket.runtime.errors import HocketError, RequestError
from hocket.runtime.frontend.bundles import Task
from hocket.runtime.frontend.chat.messages import Messages
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.input_processor import Prompt, TokenizedRequest
from hocket.runtime.outputs import Delta, EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput, join_deltas
from hocket.runtime.sampling_params import SamplingParams


class AsyncLLM:
    """`LLM` with coroutines for methods, and `stream`. Cancelling a call frees its requests.

    The constructor blocks until the model is loaded. It needs no event loop, and several loops may share the object.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._llm = LLM(model, **options)
        self._frontend = self._llm._frontend

    async def stream(
        self,
        prompt: Prompt | Sequence[int],
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Yields the answer as it grows. Closing the generator early frees the request.

        As on `AsyncClient`, a mapping changes only some of the checkpoint's settings, which have no default length.
        """
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        prompts = llm_calls.listed_prompts(prompt)
        if len(prompts) != 1:
            raise RequestError(f"stream takes one prompt, not {len(prompts)}.")
        if sampling_params is None or isinstance(sampling_params, Mapping):
            given = {"max_tokens": None, **(sampling_params or {})}
            if not given.keys() <= SamplingParams.__dataclass_fields__.keys():
                raise RequestError("sampling_params must be SamplingParams, or a mapping with some of its fields.")
            sampling_params = self._frontend.sampling_params(**given)
        params = llm_calls.copied_params(self._frontend, sampling_params, 1, {})
        async with asyncio.timeout_at(deadline):
            (request,) = await asyncio.to_thread(llm_calls.tokenize, self._frontend, prompts, params)

        inbox = _Inbox()
        streams = [Stream(request, sink=inbox.put)]
        num_unfinished = request.params.n
        try:
            self._frontend.submit(streams)
            while num_unfinished:
                async with asyncio.timeout_at(deadline):
                    delta = await inbox.get()
                if delta.finish_reason:
                    num_unfinished -= 1
                yield delta
        finally:
            self._frontend.cancel(streams)

    async def generate(
        self,
        prompts: Prompts,
        sampling_params: ParamsOfPrompts = None,
        *,
        use_tqdm: bool = False,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """Returns one result for each prompt, in order. If any prompt is invalid, none is run."""
        listed = llm_calls.listed_prompts(prompts)
        params = llm_calls.copied_params(self._frontend, sampling_params, len(listed), vllm_arguments)
        requests = await asyncio.to_thread(llm_calls.tokenize, self._frontend, listed, params)
        finished = await self._run_to_end(requests, "Generating", use_tqdm)

        def join_all() -> list[RequestOutput]:
            return [join_deltas(str(stream.number), stream.request.text, deltas) for stream, deltas in finished]

        return await asyncio.to_thread(join_all)

    async def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: ParamsOfPrompts = None,
        *,
        use_tqdm: bool = False,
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
        return await self.generate(prompts, sampling_params, use_tqdm=use_tqdm, **vllm_arguments)

    async def embed(
        self, prompts: Prompts, *, truncate_prompt_tokens: int | None = None, use_tqdm: bool = False
    ) -> list[EmbeddingRequestOutput]:
        listed = llm_calls.listed_prompts(prompts)
        bundles = await self._run_bundles("embed", listed, truncate_prompt_tokens, use_tqdm)
        return await asyncio.to_thread(llm_calls.embedding_results, bundles, len(listed))

    async def embed_array(
        self, prompts: Prompts, *, truncate_prompt_tokens: int | None = None, use_tqdm: bool = False
    ) -> NDArray[np.float32]:
        listed = llm_calls.listed_prompts(prompts)
        bundles = await self._run_bundles("embed", listed, truncate_prompt_tokens, use_tqdm)
        return await asyncio.to_thread(llm_calls.embedding_array, bundles)

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = False,
    ) -> list[ScoringRequestOutput]:
        pairs = llm_calls.scored_pairs(queries, documents)
        bundles = await self._run_bundles("rerank", pairs, truncate_prompt_tokens, use_tqdm)
        return await asyncio.to_thread(llm_calls.scoring_results, bundles)

    async def get_tokenizer(self) -> Any:
        return self._llm.get_tokenizer()

    async def get_default_sampling_params(self) -> SamplingParams:
        return self._llm.get_default_sampling_params()

    async def get_expert_load(self) -> dict[int, list[int]]:
        return await asyncio.to_thread(self._llm.get_expert_load)

    async def close(self) -> None:
        await asyncio.to_thread(self._llm.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run_bundles(
        self, task: Task, inputs: Sequence[Any], truncate: int | None, use_tqdm: bool
    ) -> list[Stream]:
        requests = await asyncio.to_thread(lambda: list(self._frontend.bundles(task, inputs, truncate)))
        finished = await self._run_to_end(requests, "Encoding", use_tqdm)
        return [stream for stream, _ in finished]

    async def _run_to_end(
        self, requests: list[TokenizedRequest], description: str, use_tqdm: bool
    ) -> list[tuple[Stream, list[Delta]]]:
        """Returns each request's finished stream, with its deltas. Only the end of a choice wakes the event loop."""
        endings = _Inbox()

        def collect(deltas: list[Delta], output: Delta | HocketError) -> None:
            if isinstance(output, Delta):
                deltas.append(output)
                if not output.finish_reason:
                    return
            endings.put(output)

        all_deltas: list[list[Delta]] = [[] for _ in requests]
        streams = [
            Stream(request, sink=functools.partial(collect, deltas))
            for request, deltas in zip(requests, all_deltas, strict=True)
        ]
        num_choices = sum(request.params.n for request in requests)
        try:
            self._frontend.submit(streams)
            with llm_calls.progress_bar(description, num_choices, use_tqdm) as progress:
                for _ in range(num_choices):
                    await endings.get()
                    progress.update()
        finally:
            self._frontend.cancel(streams)
        return list(zip(streams, all_deltas, strict=True))


class _Inbox:
    """Carries outputs from the front end's threads to the event loop on which it was made."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._outputs = asyncio.Queue[Delta | HocketError]()

    def put(self, output: Delta | HocketError) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._outputs.put_nowait, output)

    async def get(self) -> Delta:
        output = await self._outputs.get()
        if isinstance(output, HocketError):
            raise output
        return output
