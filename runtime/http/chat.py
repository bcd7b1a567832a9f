"""The route /v1/chat/completions."""

from dataclasses import replace
from typing import Any

from msgspec.json import encode

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.chat.tags import HARMONY_STOPS
from hocket.runtime.frontend.grammar.framing import Reasoning
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.http.answer_plan import AnswerPlan, plan_answer
from hocket.runtime.http.bodies import ChatBody
from hocket.runtime.http.logprobs import LogprobWriter
from hocket.runtime.http.parsers.message_parser import Markup, MessageParser
from hocket.runtime.http.reply import Reply
from hocket.runtime.http.unsupported_fields import IN_A_MESSAGE, refuse_unsupported
from hocket.runtime.outputs import Delta
from hocket.runtime.service.output_stream import IndexedDeltas
from hocket.runtime.service.service import Service


class Chat(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, markup: Markup) -> None:
        """`markup` names the server's parsers."""
        tokenizer = service.frontend.tokenizer
        if not tokenizer:
            raise RequestError("messages needs the tokenizer, which was skipped. Send token ids to /v1/completions.")
        _check_fields(body, tokenizer)
        sampling_args = body.sampling()
        plan = plan_answer(body, sampling_args.get("structured_outputs"), markup, tokenizer.harmony)
        sampling_args["structured_outputs"] = plan.constraint
        sampling_args["max_tokens"] = body.max_completion_tokens or body.max_tokens
        sampling_args["logprobs"] = body.top_logprobs if body.logprobs else None
        if tokenizer.harmony or plan.markup.tags & tokenizer.special_tokens:
            sampling_args["skip_special_tokens"] = False
        if tokenizer.harmony and not body.ignore_eos:  # Not every checkpoint lists both of Harmony's stop tokens.
            stops = {tokenizer.backend.token_to_id(tag) for tag in HARMONY_STOPS}
            stops -= {None, *service.frontend.checkpoint.eos_token_ids}
            sampling_args["stop_token_ids"] = [*(body.stop_token_ids or ()), *stops]
        settings = _template_settings(body, plan, tokenizer)
        framing = plan.framing
        if tokenizer.harmony and settings.get("enable_thinking") is False:  # The prompt holds an empty analysis.
            framing = replace(framing, reasoning=Reasoning.OVER)
        prompt = {"messages": body.messages, "chat_template_kwargs": settings, "framing": framing}
        super().__init__(service, body, [prompt], sampling_args)
        self._body = body
        self._markup = plan.markup
        self._logprobs = LogprobWriter(self._tokenizer, body.top_logprobs, body.return_tokens_as_token_ids)
        self._parsers: dict[int, MessageParser] = {}

    def _events(self, deltas: IndexedDeltas) -> bytes:
        is_first = not self._parsers
        events = super()._events(deltas)
        prompt_fields = self._prompt_fields(0, with_logprobs=False) if is_first else None
        if prompt_fields:  # They go to the start of the first event's object.
            events = events.replace(b"{", encode(prompt_fields).removesuffix(b"}") + b",", 1)
        return events

    def _whole_response(self, answers: IndexedDeltas) -> dict[str, Any]:
        response = super()._whole_response(answers)
        return response | self._prompt_fields(0, with_logprobs=self._body.prompt_logprobs is not None)

    def _prompt_fields(self, prompt_index: int, with_logprobs: bool) -> dict[str, Any]:
        fields = super()._prompt_fields(prompt_index, with_logprobs)
        if self._body.return_prompt_text:
            fields["prompt_text"] = self._requests[prompt_index].text
        return fields

    def _choice(self, prompt_index: int, delta: Delta) -> dict[str, Any]:
        request = self._requests[prompt_index]
        is_first = delta.index not in self._parsers
        if is_first:
            self._parsers[delta.index] = MessageParser(self._markup, request.text or "", request.framing.reasoning)
        parser = self._parsers[delta.index]
        cut = delta.finish_reason == "length" or isinstance(delta.stop_reason, str)
        message = parser.add(delta.text, last=bool(delta.finish_reason), cut=cut)
        if is_first:
            message = {"role": "assistant", "content": None if parser.calls else ""} | message
        if not self._body.include_reasoning:
            message.pop("reasoning", None)
            message.pop("reasoning_content", None)
        if not self._stream:
            for call in message.get("tool_calls", ()):
                del call["index"]
        logprobs = self._logprobs.chat(delta.token_ids, delta.logprobs) if delta.logprobs else None
        key = "delta" if self._stream else "message"
        choice = {"index": delta.index, key: message, "logprobs": logprobs}
        self._add_shared_fields(choice, delta)
        if delta.finish_reason == "stop" and parser.has_whole_calls:
            choice["finish_reason"] = "tool_calls"
        return choice


def _check_fields(body: ChatBody, tokenizer: Tokenizer) -> None:
    for name in ("echo", "add_special_tokens"):
        if getattr(body, name):
            raise RequestError(f"{name} is not supported in a chat. Use /v1/completions.")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.")
    if body.documents and "documents" not in tokenizer.templates:
        raise RequestError("documents is not supported by this model's chat template. Put them in a message.")
    for message in body.messages:
        if not IN_A_MESSAGE.keys().isdisjoint(message):
            refuse_unsupported(message, IN_A_MESSAGE, "In messages, ")


def _template_settings(body: ChatBody, plan: AnswerPlan, tokenizer: Tokenizer) -> dict[str, Any]:
    settings = body.template_kwargs(tokenizer.chat_template)
    calls = plan.framing.calls
    if plan.markup.harmony and calls and calls.place == "alone":  # The call needs a message of its own.
        if not settings["add_generation_prompt"]:
            raise RequestError("tool_choice cannot ask this model for a call without add_generation_prompt.")
        settings.pop("channel", None)
    return settings
