"""/v1/completions."""

from typing import Any

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.batches import checking_order, naming_prompt
from hocket.runtime.frontend.input_processor import MAX_PROMPT_LOGPROBS, Prompt
from hocket.runtime.http.bodies import CompletionBody, listed_prompts
from hocket.runtime.http.logprobs import LogprobWriter, ScoredTokens
from hocket.runtime.http.reply import News, Part, Reply
from hocket.runtime.outputs import Delta
from hocket.runtime.sampling_params import MAX_CHOICES
from hocket.runtime.service.service import Service


def complete(service: Service, body: CompletionBody) -> Reply:
    prompts = listed_prompts(body.prompt, MAX_CHOICES)
    if len(prompts) > 1 and len(prompts) * max(body.n, 1) > MAX_CHOICES:
        raise RequestError(f"The entries of prompt times n may be at most {MAX_CHOICES}. Send several requests.")
    if not body.add_special_tokens and (text := service.frontend.text):
        for index in checking_order(prompts, service.max_model_len):
            if isinstance(prompt := prompts[index], str):
                with naming_prompt(index, len(prompts)):
                    prompts[index] = {"prompt_token_ids": text.encode(prompt, service.max_model_len, False)}
    return Completion(service, body, prompts)


class Completion(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody, prompts: list[Prompt]) -> None:
        given = body.sampling()
        self._body, self._only_echo = body, body.echo and body.max_tokens == 0
        if self._only_echo:  # The engine always draws a token, which is then dropped.
            given["max_tokens"] = 1
        if body.echo and body.logprobs is not None:
            given["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        super().__init__(service, body, prompts, given)
        self._logprobs = LogprobWriter(self._text, body.logprobs or 0, body.return_tokens_as_token_ids)
        self._offsets: dict[int, int] = {}  # by choice, once it has begun: where its next token starts
        self._held: News = []

    def _check(self) -> None:
        if self._body.echo or self._with_ids or "prompt_logprobs" in self._given:  # Each choice repeats its prompt.
            size = self._n * self._prompt_tokens * max(self._given.get("prompt_logprobs", 0), 1)
            if size > MAX_PROMPT_LOGPROBS:
                raise RequestError(
                    f"n times the prompts' tokens and their logprobs may be at most {MAX_PROMPT_LOGPROBS} "
                    "when the reply repeats them. Send several requests."
                )

    def _events(self, news: News) -> bytes:
        if "prompt_logprobs" in self._given:  # They come with choice 0, and the other choices echo them too.
            news = sorted(self._held + news, key=lambda pair: pair[1].index)
            scored = self._prompt_logprobs.keys() | {prompt for prompt, delta in news if delta.index == 0}
            self._held = [pair for pair in news if pair[0] not in scored]
            news = [pair for pair in news if pair[0] in scored]
        return super()._events(news)

    def _count(self, prompt: int, delta: Delta) -> None:
        if self._only_echo:
            delta.text, delta.token_ids, delta.logprobs = "", [], []
            delta.finish_reason, delta.stop_reason = "length", None
        super()._count(prompt, delta)

    def _choice(self, prompt: int, part: Part) -> dict[str, Any]:
        index = prompt * self._n + part.index
        choice: dict[str, Any] = {"index": index, "text": part.text, "logprobs": None}
        runs = [] if index in self._offsets else self._begin(prompt, choice)
        if self._body.logprobs is not None:
            runs.append(ScoredTokens(part.token_ids, entries=part.logprobs or (), offset=self._offsets[index]))
            choice["logprobs"] = self._logprobs.completion(runs)
            self._offsets[index] += self._logprobs.characters(part.token_ids)
        return self._ended(choice, part)

    def _begin(self, prompt: int, choice: dict[str, Any]) -> list[ScoredTokens]:
        """Adds what a choice says of its prompt. Returns the echoed tokens, if their logprobs are wanted."""
        request, echo = self._requests[prompt], ""
        runs = []
        choice |= self._about_prompt(prompt, self._body.prompt_logprobs is not None)
        if self._body.echo:
            echo = request.text or (self._text.decode(request.token_ids) if self._text else "")
            choice["text"] = echo + choice["text"]
            if self._body.logprobs is not None:
                # Counted from the end, since the tokenizer may put tokens in front of the text.
                start = len(echo) - self._logprobs.characters(request.token_ids)
                runs.append(ScoredTokens(request.token_ids, entries=self._prompt_logprobs[prompt], offset=start))
        self._offsets[choice["index"]] = len(echo)
        return runs
