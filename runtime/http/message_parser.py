"""Splits a model's answer, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hocket.runtime.http.harmony import MARKS, open_header, read_harmony
from hocket.runtime.http.json_calls import CALL, END_CALL, read_json_calls
from hocket.runtime.http.message import Message
from hocket.runtime.http.named_calls import deepseek_tag, read_deepseek_call, read_kimi_call
from hocket.runtime.http.scanner import Reading, Scanner, ignore
from hocket.runtime.http.xml_calls import read_glm_call, read_qwen_call

THINK, END_THINK = "<think>", "</think>"


class _Tagged(NamedTuple):
    """A form whose calls stand between tags."""

    read: Callable[[Scanner, Message, Mapping[str, Any]], Reading[bool]]
    tags: tuple[str, ...]  # around a call, and then any around all the calls


_DEEPSEEK = tuple(deepseek_tag(f"tool {part} {edge}") for part in ("call", "calls") for edge in ("begin", "end"))
_KIMI = tuple(f"<|tool_{part}_{edge}|>" for part in ("call", "calls_section") for edge in ("begin", "end"))
_TAGGED = {
    "hermes": _Tagged(lambda scanner, message, tools: read_json_calls(scanner, message), (CALL, END_CALL)),
    "qwen3_coder": _Tagged(read_qwen_call, (CALL, END_CALL)),
    "glm45": _Tagged(read_glm_call, (CALL, END_CALL)),
    "deepseek_v3": _Tagged(read_deepseek_call, _DEEPSEEK),
    "deepseek_v31": _Tagged(read_deepseek_call, _DEEPSEEK),
    "kimi_k2": _Tagged(read_kimi_call, _KIMI),
}


@dataclass(frozen=True)
class Markup:
    """What to look for in a request's answers."""

    reasoning_parser: str = "none"
    tool_call_parser: str = "none"
    tools: Mapping[str, Any] = field(default_factory=dict)  # the schemas of their arguments, by name
    parallel_tool_calls: bool = True

    @property
    def harmony(self) -> bool:
        return self.reasoning_parser == "openai_gptoss" or self.tool_call_parser == "openai"

    @property
    def tags(self) -> set[str]:
        """If these are special tokens, the text must keep them."""
        if self.harmony:
            return set(MARKS)
        form = _TAGGED.get(self.tool_call_parser)
        return {*(form.tags if form else ()), *([END_THINK] if self.reasoning_parser != "none" else ())}


class MessageParser:
    """Whatever looks like a call and has no name is content."""

    def __init__(self, markup: Markup, prompt: str) -> None:
        self._markup, self._scanner, self._message = markup, Scanner(), Message(markup.parallel_tool_calls)
        if markup.harmony:
            self._scanner.feed(open_header(prompt), False)
            self._reading = read_harmony(self._scanner, self._message, markup.tools, markup.reasoning_parser != "none")
        else:
            self._reading = self._read(prompt)

    @property
    def calls(self) -> int:
        return self._message.calls

    def add(self, text: str, last: bool) -> dict[str, Any]:
        """What `text` adds to the message, as OpenAI's `delta`."""
        self._scanner.feed(text, last)
        next(self._reading, None)
        return self._message.delta()

    def _read(self, prompt: str) -> Reading[None]:
        scanner, markup, message = self._scanner, self._markup, self._message
        if markup.reasoning_parser != "none":
            # Some templates open the reasoning themselves, and close it too when thinking is turned off.
            opened = prompt.rstrip().endswith(THINK) or (
                markup.reasoning_parser == "deepseek_r1" and not prompt.rstrip().endswith(END_THINK)
            )
            if (yield from scanner.skips(THINK)) or opened:
                yield from scanner.drop_blank()
                yield from scanner.until(message.reasoning, END_THINK)
                yield from scanner.drop_blank()
        if form := _TAGGED.get(markup.tool_call_parser):
            begin, end, *around = form.tags
            while tag := (yield from scanner.until(message.content, begin, *around)):
                if tag in around:
                    scanner.taken()
                elif (yield from form.read(scanner, message, markup.tools)):
                    yield from scanner.until(ignore, end)
                    scanner.taken()
                else:
                    message.content(scanner.taken())
        elif markup.tool_call_parser == "llama3_json":
            yield from scanner.skips("<|python_tag|>")
            yield from read_json_calls(scanner, message, markup.tools)
        unread = scanner.taken()
        message.content(unread.lstrip("]; \n") if message.calls else unread)
        yield from scanner.rest(message.content)
