"""The route /v1/completions."""

from typing import Any

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.batches import checking_order, naming_prompt
from hocket.runtime.frontend.input_processor import MAX_PROMPT_LOGPROBS, Prompt
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.http.bodies import CompletionBody, listed_prompts
from hocket.runtime.http.logprobs import LogprobWriter, TokenRun
from hocket.runtime.http.reply import Reply
from hocket.runtime.outputs import Delta
from hocket.runtime.sampling_params import MAX_CHOICES
from hocket.runtime.service.output_stream import IndexedDeltas
from hocket.runtime.service.service import Service


def complete(service: Service, body: CompletionBody) -> Reply:
    prompts = listed_prompts(body.prompt, MAX_CHOICES)
    if len(prompts) > 1 and len(prompts) * max(body.n, 1) > MAX_CHOICES:
        raise RequestError(f"The entries of prompt times n may be at most {MAX_CHOICES}. Send several requests.")
    tokenizer = service.frontend.tokenizer
    if tokenizer and not body.add_special_tokens:
        _tokenize_without_special_tokens(prompts, tokenizer, service.max_model_len)
    return Completion(service, body, prompts)


def _tokenize_without_special_tokens(prompts: list[Prompt], tokenizer: Tokenizer, max_model_len: int) -> None:
    """Replaces each text in `prompts` with its token ids."""
    for index in checking_order(prompts, max_model_len):
        prompt = prompts[index]
        if isinstance(prompt, str):
            with naming_prompt(index, len(prompts)):
                token_ids = tokenizer.encode(prompt, max_model_len, add_special_tokens=False)
            prompts[index] = {"prompt_token_ids": token_ids}


class Completion(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, service: Service, body: CompletionBody, prompts: list[Prompt]) -> None:
        self._body = body
        self._only_echo = body.echo and body.max_tokens == 0
        sampling_args = body.sampling()
        if self._only_echo:  # The engine always samples a token, which is then dropped.
            sampling_args["max_tokens"] = 1
        if body.echo and body.logprobs is not None:
            sampling_args["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        super().__init__(service, body, prompts, sampling_args)
        self._logprobs = LogprobWriter(self._tokenizer, body.logprobs or 0, body.return_tokens_as_token_ids)
        # For each choice that has begun: where in its text the next token starts.
        self._text_offsets: dict[int, int] = {}
        self._awaiting_prompt_logprobs: IndexedDeltas = []

    def _check_requests(self) -> None:
        choices_repeat_prompt = self._echo or self._with_token_ids or "prompt_logprobs" in self._sampling_args
        if not choices_repeat_prompt:
            return
        entries_per_token = max(self._sampling_args.get("prompt_logprobs", 0), 1)
        if self._n * self._prompt_tokens * entries_per_token > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"n times the prompts' tokens and their logprobs may be at most {MAX_PROMPT_LOGPROBS} "
                "when the reply repeats them. Send several requests."
            )

    def _events(self, deltas: IndexedDeltas) -> bytes:
        if "prompt_logprobs" in self._sampling_args:
            deltas = self._with_known_prompt_logprobs(deltas)
        return super()._events(deltas)

    def _with_known_prompt_logprobs(self, deltas: IndexedDeltas) -> IndexedDeltas:
        """Every choice repeats its prompt's logprobs, which come with choice 0. The other choices wait for that."""
        deltas = sorted(self._awaiting_prompt_logprobs + deltas, key=lambda pair: pair[1].index)
        arriving = {prompt_index for prompt_index, delta in deltas if delta.index == 0}
        known = self._prompt_logprobs.keys() | arriving
        self._awaiting_prompt_logprobs = [(index, delta) for index, delta in deltas if index not in known]
        return [(index, delta) for index, delta in deltas if index in known]

    def _record(self, prompt_index: int, delta: Delta) -> None:
        if self._only_echo:
            delta.text = ""
            delta.token_ids = []
            delta.logprobs = []
            delta.finish_reason = "length"
            delta.stop_reason = None
        super()._record(prompt_index, delta)

    def _choice(self, prompt_index: int, delta: Delta) -> dict[str, Any]:
        index = prompt_index * self._n + delta.index
        choice: dict[str, Any] = {"index": index, "text": delta.text, "logprobs": None}
        runs = []
        if index not in self._text_offsets:
            runs = self._begin_choice(prompt_index, choice)
        if self._body.logprobs is not None:
            runs.append(TokenRun(delta.token_ids, logprobs=delta.logprobs or (), offset=self._text_offsets[index]))
            choice["logprobs"] = self._logprobs.completion(runs)
            self._text_offsets[index] += self._logprobs.num_characters(delta.token_ids)
        self._add_shared_fields(choice, delta)
        return choice

    def _begin_choice(self, prompt_index: int, choice: dict[str, Any]) -> list[TokenRun]:
        """Adds what a choice says about its prompt. Returns the echoed tokens, if their logprobs are wanted."""
        choice |= self._prompt_fields(prompt_index, with_logprobs=self._body.prompt_logprobs is not None)
        if not self._echo:
            self._text_offsets[choice["index"]] = 0
            return []

        request = self._requests[prompt_index]
        echo = request.text or ""
        if not echo and self._tokenizer:
            echo = self._tokenizer.decode(request.token_ids)
        choice["text"] = echo + choice["text"]
        self._text_offsets[choice["index"]] = len(echo)
        if self._body.logprobs is None:
            return []
        # The offset is counted from the end, since the tokenizer may put tokens in front of the text.
        offset = len(echo) - self._logprobs.num_characters(request.token_ids)
        return [TokenRun(request.token_ids, logprobs=self._prompt_logprobs[prompt_index], offset=offset)]
