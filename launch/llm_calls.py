"""What `LLM` and `AsyncLLM` share: turning a call's arguments into requests, and finished bundles into results."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.batches import checking_order, naming_prompt
from hocket.runtime.frontend.bundles import pooled, vectors_of
from hocket.runtime.frontend.chat.messages import Messages
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.frontend.input_processor import Prompt, TokenizedRequest
from hocket.runtime.outputs import EmbeddingOutput, EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput
from hocket.runtime.sampling_params import SamplingParams
from hocket.runtime.vllm_arguments import (
    REFUSED_CALL_ARGUMENTS,
    REFUSED_PROMPT_KEYS,
    REFUSED_TOKENIZATION_KWARGS,
    refuse_arguments,
)

Prompts = Prompt | Sequence[int] | Sequence[Prompt | Sequence[int]]
ParamsOfPrompts = SamplingParams | Sequence[SamplingParams] | None


def listed_prompts(prompts: Prompts) -> list[Prompt]:
    """Takes one prompt or several. A list of integers is one prompt's token ids."""
    listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if listed and isinstance(listed[0], numbers.Integral):
        listed = [listed]
    for index, prompt in enumerate(listed):
        if isinstance(prompt, list | tuple):
            listed[index] = {"prompt_token_ids": prompt}
        elif isinstance(prompt, Mapping):
            for key in REFUSED_PROMPT_KEYS.keys() & prompt.keys():
                with naming_prompt(index, len(listed)):
                    REFUSED_PROMPT_KEYS[key].check(key, prompt[key])
    return listed


def chat_prompts(
    messages: Messages | Sequence[Messages],
    *,
    chat_template_kwargs: Mapping[str, Any] | None,
    cache_salt: str | None,
    tools: Sequence[Mapping[str, Any]] | None,
    add_generation_prompt: bool | None,
    continue_final_message: bool,
) -> list[Prompt]:
    """Takes one conversation or several. `chat_template_kwargs` takes precedence over the template's other settings."""
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise RequestError("chat_template_kwargs must map names to values.")
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    settings: dict[str, Any] = {"add_generation_prompt": add_generation_prompt}
    if continue_final_message:
        settings["continue_final_message"] = True
    if tools:
        if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
            raise RequestError("tools must be a list of dicts, in OpenAI's format.")
        settings["tools"] = list(tools)
    settings.update(chat_template_kwargs or {})

    is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    conversations: Sequence[Any] = messages if is_batch else [messages]
    shared = {"chat_template_kwargs": settings, "cache_salt": cache_salt}
    return [{"messages": conversation, **shared} for conversation in conversations]


def copied_params(
    frontend: Frontend, given: ParamsOfPrompts, num_prompts: int, vllm_arguments: Mapping[str, Any]
) -> list[SamplingParams]:
    """Returns the parameters of each prompt. They are copies, so that later changes do not reach the requests."""
    arguments = dict(vllm_arguments)
    tokenization_kwargs = dict(arguments.pop("tokenization_kwargs", None) or {})
    truncate = tokenization_kwargs.pop("truncate_prompt_tokens", None)
    refuse_arguments(arguments, REFUSED_CALL_ARGUMENTS)
    refuse_arguments(tokenization_kwargs, REFUSED_TOKENIZATION_KWARGS)

    def copy_of(params: object) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be SamplingParams, not {type(params).__name__}.")
        copy = params.clone()
        if truncate is not None:
            copy.truncate_prompt_tokens = truncate
        return copy

    if not isinstance(given, Sequence):
        return [copy_of(frontend.sampling_params() if given is None else given)] * num_prompts
    if len(given) != num_prompts:
        raise RequestError(f"There are {num_prompts} prompts and {len(given)} sampling_params.")
    copies = []
    for index, params in enumerate(given):
        with naming_prompt(index, num_prompts):
            copies.append(copy_of(params))
    return copies


def tokenize(frontend: Frontend, prompts: list[Prompt], params: list[SamplingParams]) -> list[TokenizedRequest]:
    requests: dict[int, TokenizedRequest] = {}
    for index in checking_order(prompts, frontend.max_model_len):
        with naming_prompt(index, len(prompts)):
            requests[index] = _tokenize_one(frontend, prompts[index], params[index])
    return [requests[index] for index in range(len(prompts))]


def _tokenize_one(frontend: Frontend, prompt: Prompt, params: SamplingParams) -> TokenizedRequest:
    if isinstance(prompt, Mapping) and prompt.get("prompt_token_ids") is not None and "prompt" in prompt:
        # As in vLLM, a text beside token ids only comes back in the result.
        request = frontend.input_processor.accept({**prompt, "prompt": None}, params)
        return replace(request, text=prompt["prompt"])
    return frontend.input_processor.accept(prompt, params)


def scored_pairs(queries: str | Sequence[str], documents: str | Sequence[str]) -> list[tuple[str, str]]:
    queries = [queries] if isinstance(queries, str) else list(queries)
    documents = [documents] if isinstance(documents, str) else list(documents)
    if len(queries) not in (1, len(documents)):
        raise RequestError(f"There are {len(queries)} queries and {len(documents)} documents.")
    return list(zip(itertools.cycle(queries), documents))


def embedding_results(bundles: Iterable[Stream], num_prompts: int) -> list[EmbeddingRequestOutput]:
    # The results are made empty and filled later, because the garbage collector walks through every new list.
    results = [
        EmbeddingRequestOutput(request_id="", outputs=EmbeddingOutput([]), prompt_token_ids=[])
        for _ in range(num_prompts)
    ]
    for result, (request_id, token_ids, vector) in zip(results, _unbundle(bundles), strict=True):
        result.request_id = request_id
        result.prompt_token_ids += token_ids
        result.outputs.embedding += vector
    return results


def embedding_array(bundles: Iterable[Stream]) -> NDArray[np.float32]:
    arrays = [vectors_of(bundle) for bundle in bundles]
    return np.concatenate(arrays) if arrays else np.empty((0, 0), np.float32)


def scoring_results(bundles: Iterable[Stream]) -> list[ScoringRequestOutput]:
    return [
        ScoringRequestOutput(request_id=request_id, outputs=ScoringOutput(vector[0]), prompt_token_ids=token_ids)
        for request_id, token_ids, vector in _unbundle(bundles)
    ]


def _unbundle(bundles: Iterable[Stream]) -> Iterator[tuple[str, list[int], list[float]]]:
    """Yields the request id, the token ids and the vector of each text in these finished bundles."""
    for bundle in bundles:
        for index, (token_ids, vector) in enumerate(pooled([bundle])):
            yield f"{bundle.number}-{index}", token_ids, vector.tolist()


def progress_bar(description: str, total: int, use_tqdm: bool) -> Any:
    # With `disable=None`, tqdm shows the bar only on a terminal.
    return tqdm(desc=description, total=total, leave=False, disable=None if use_tqdm else True)
