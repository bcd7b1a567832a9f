"""/v1/chat/completions."""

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
from hocket.runtime.http.reply import News, Part, Reply
from hocket.runtime.http.unsupported_fields import IN_A_MESSAGE, refuse_unsupported
from hocket.runtime.service.service import Service


class Chat(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, dialect: Markup) -> None:
        """`dialect` names the server's parsers."""
        text = service.frontend.text
        if not text:
            raise RequestError("messages needs the tokenizer, which was skipped. Send token ids to /v1/completions.")
        _check_fields(body, text)
        given = body.sampling()
        plan = plan_answer(body, given.get("structured_outputs"), dialect, text.harmony)
        given["structured_outputs"] = plan.constraint
        given["max_tokens"] = body.max_completion_tokens or body.max_tokens
        given["logprobs"] = body.top_logprobs if body.logprobs else None
        if text.harmony or plan.markup.tags & text.special_tokens:
            given["skip_special_tokens"] = False
        if text.harmony and not body.ignore_eos:  # Not every checkpoint lists both.
            stops = {*map(text.backend.token_to_id, HARMONY_STOPS)} - {None, *service.frontend.checkpoint.eos_token_ids}
            given["stop_token_ids"] = [*(body.stop_token_ids or ()), *stops]
        settings = _template_settings(body, plan, text)
        framing = plan.framing
        if text.harmony and settings.get("enable_thinking") is False:  # The prompt holds an empty analysis.
            framing = replace(framing, reasoning=Reasoning.OVER)
        prompt = {"messages": body.messages, "chat_template_kwargs": settings, "framing": framing}
        super().__init__(service, body, [prompt], given)
        self._body = body
        self._markup = plan.markup
        self._logprobs = LogprobWriter(self._text, body.top_logprobs, body.return_tokens_as_token_ids)
        self._parsers: dict[int, MessageParser] = {}

    def _events(self, news: News) -> bytes:
        is_first = not self._parsers
        events = super()._events(news)
        if is_first and (about_prompt := self._about_prompt(0, with_logprobs=False)):
            events = events.replace(b"{", encode(about_prompt)[:-1] + b",", 1)
        return events

    def _whole(self, news: News) -> dict[str, Any]:
        return super()._whole(news) | self._about_prompt(0, self._body.prompt_logprobs is not None)

    def _about_prompt(self, prompt: int, with_logprobs: bool) -> dict[str, Any]:
        fields = super()._about_prompt(prompt, with_logprobs)
        if self._body.return_prompt_text:
            fields["prompt_text"] = self._requests[prompt].text
        return fields

    def _choice(self, prompt: int, part: Part) -> dict[str, Any]:
        request = self._requests[prompt]
        if begins := part.index not in self._parsers:
            self._parsers[part.index] = MessageParser(self._markup, request.text or "", request.framing.reasoning)
        parser = self._parsers[part.index]
        cut = part.finish_reason == "length" or isinstance(part.stop_reason, str)
        message = parser.add(part.text, last=bool(part.finish_reason), cut=cut)
        if begins:
            message = {"role": "assistant", "content": None if parser.calls else ""} | message
        if not self._body.include_reasoning:
            message.pop("reasoning", None)
            message.pop("reasoning_content", None)
        if not self._stream:
            for call in message.get("tool_calls", ()):
                del call["index"]
        logprobs = self._logprobs.chat(part.token_ids, part.logprobs) if part.logprobs else None
        key = "delta" if self._stream else "message"
        choice = self._ended({"index": part.index, key: message, "logprobs": logprobs}, part)
        if part.finish_reason == "stop" and parser.has_whole_calls:
            choice["finish_reason"] = "tool_calls"
        return choice


def _check_fields(body: ChatBody, text: Tokenizer) -> None:
    for name in ("echo", "add_special_tokens"):
        if getattr(body, name):
            raise RequestError(f"{name} is not supported in a chat. Use /v1/completions.")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.")
    if body.documents and "documents" not in text.templates:
        raise RequestError("documents is not supported by this model's chat template. Put them in a message.")
    for message in body.messages:
        if not IN_A_MESSAGE.keys().isdisjoint(message):
            refuse_unsupported(message, IN_A_MESSAGE, "In messages, ")


def _template_settings(body: ChatBody, plan: AnswerPlan, text: Tokenizer) -> dict[str, Any]:
    settings = body.template_kwargs(text.chat_template)
    calls = plan.framing.calls
    if plan.markup.harmony and calls and calls.place == "alone":  # The call needs a message of its own.
        if not settings["add_generation_prompt"]:
            raise RequestError("tool_choice cannot ask this model for a call without add_generation_prompt.")
        settings.pop("channel", None)
    return settings
