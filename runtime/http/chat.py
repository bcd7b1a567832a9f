"""/v1/chat/completions."""

import re
from typing import Any

from msgspec.json import encode

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.harmony_prompt import CONSTRAIN
from hocket.runtime.frontend.service import Service
from hocket.runtime.http.bodies import ChatBody, Tool, typed
from hocket.runtime.http.harmony import STOPS
from hocket.runtime.http.logprobs import LogprobWriter
from hocket.runtime.http.message_parser import Markup, MessageParser
from hocket.runtime.http.reply import News, Part, Reply
from hocket.runtime.http.tools import arguments_schema, calls_schema
from hocket.runtime.structured_outputs import StructuredOutputsParams


class Chat(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, dialect: Markup) -> None:
        """`dialect` names the server's parsers."""
        for name in ("echo", "add_special_tokens"):
            if getattr(body, name):
                raise RequestError(f"{name} is not supported in a chat. Use /v1/completions.")
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        given = body.sampling() | {
            "max_tokens": body.max_completion_tokens or body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
        }
        text, settings = service.frontend.text, body.template_kwargs()
        harmony = bool(text and text.harmony)
        self._body, self._markup = body, _markup(body, dialect, harmony, given, settings)
        super().__init__(service, body, [{"messages": body.messages, "chat_template_kwargs": settings}], given)
        if text and (harmony or self._markup.tags & text.special_tokens):
            given["skip_special_tokens"] = False
        if text and harmony and not body.ignore_eos:  # Not every checkpoint lists both.
            stops = {*map(text.backend.token_to_id, STOPS)} - {None, *service.frontend.checkpoint.eos_token_ids}
            given["stop_token_ids"] = [*(body.stop_token_ids or ()), *stops]
        self._logprobs = LogprobWriter(self._text, body.top_logprobs, body.return_tokens_as_token_ids)
        self._parsers: dict[int, MessageParser] = {}

    def _events(self, news: News) -> bytes:
        first, events = not self._parsers, super()._events(news)
        if first and self._with_ids:
            events = events.replace(b"{", encode(self._about_prompt(0, False))[:-1] + b",", 1)
        return events

    def _whole(self, news: News) -> dict[str, Any]:
        return super()._whole(news) | self._about_prompt(0, self._body.prompt_logprobs is not None)

    def _choice(self, prompt: int, part: Part) -> dict[str, Any]:
        if begins := part.index not in self._parsers:
            self._parsers[part.index] = MessageParser(self._markup, self._requests[0].text or "")
        parser = self._parsers[part.index]
        message = parser.add(part.text, bool(part.finish_reason))
        if begins:
            message = {"role": "assistant", "content": None if parser.calls else ""} | message
        if not self._stream:
            for call in message.get("tool_calls", ()):
                del call["index"]
        logprobs = self._logprobs.chat(part.token_ids, part.logprobs) if part.logprobs else None
        key = "delta" if self._stream else "message"
        choice = self._ended({"index": part.index, key: message, "logprobs": logprobs}, part)
        if parser.calls and part.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice


def _markup(body: ChatBody, dialect: Markup, harmony: bool, given: dict[str, Any], settings: dict[str, Any]) -> Markup:
    """This also puts a demanded call's schema into `given`, and fits a `harmony` template's `settings` to the rest."""
    functions, choice = [tool.function for tool in typed(body.tools or [], list[Tool], "tools")], body.tool_choice
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    tools, demanded = {function.name: function.parameters for function in functions}, choice not in ("none", "auto")
    if harmony and (demanded or "structured_outputs" in given):
        settings["channel"] = "final"  # A grammar leaves no room for a header.
    if harmony and choice == "none":
        settings.pop("tools", None)  # A call would take the place of the answer.
    if demanded:
        if not functions:
            raise RequestError("tool_choice asks for a function that is not in tools.")
        name = functions[0].name
        if harmony and settings["add_generation_prompt"] and len(tools) == 1 and re.fullmatch(r"[\w.-]+", name):
            settings["channel"] = f"commentary to=functions.{name} {CONSTRAIN}json"
            given["structured_outputs"] = StructuredOutputsParams(json=arguments_schema(functions[0]))
            return Markup("none", "openai", tools)
        schema = calls_schema(functions, several=choice == "required" and body.parallel_tool_calls)
        given["structured_outputs"] = StructuredOutputsParams(json=schema)
        return Markup("none", "llama3_json", tools)
    if "structured_outputs" in given:
        return Markup()
    if choice == "none" or not functions:
        return dialect if dialect.harmony else Markup(dialect.reasoning_parser)
    if dialect.tool_call_parser == "none":
        raise RequestError(
            'tool_choice "auto" needs to know how this model writes a call. '
            'Start the server with --tool-call-parser, or choose "required" or a function.'
        )
    return Markup(dialect.reasoning_parser, dialect.tool_call_parser, tools, body.parallel_tool_calls)
