"""Splits a model's answer, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hocket.runtime.frontend.chat.tags import CALL_TAGS, END_THINK, THINK
from hocket.runtime.frontend.grammar.framing import MAX_LINE_BREAKS_AFTER_REASONING, Reasoning, open_harmony_header
from hocket.runtime.http.parsers.call_reader import CALL_READERS, CallReader
from hocket.runtime.http.parsers.harmony import MARKS, read_harmony
from hocket.runtime.http.parsers.message import AssistantMessage
from hocket.runtime.http.parsers.scanner import Reading, Scanner


@dataclass(frozen=True)
class Markup:
    """What to look for in a request's answers."""

    reasoning_parser: str = "none"
    tool_call_parser: str = "none"
    tools: Mapping[str, Any] = field(default_factory=dict)  # the schemas of their arguments, by name
    parallel_tool_calls: bool = True
    constrained: bool = False  # The content follows a constraint, so it is passed on to the letter.

    @property
    def harmony(self) -> bool:
        return self.reasoning_parser == "openai_gptoss" or self.tool_call_parser == "openai"

    @property
    def tags(self) -> set[str]:
        """If these are special tokens, the text must keep them."""
        if self.harmony:
            return set(MARKS)
        tags = {END_THINK} if self.reasoning_parser != "none" or self.constrained else set()
        if call_tags := CALL_TAGS.get(self.tool_call_parser):
            tags.update([call_tags.begin, call_tags.end, *call_tags.section])
        return tags


class MessageParser:
    def __init__(self, markup: Markup, prompt: str = "", reasoning: Reasoning = Reasoning.OPTIONAL) -> None:
        """`reasoning` tells where the prompt has left it."""
        self._markup = markup
        self._scanner = Scanner()
        self._message = AssistantMessage(markup.tools, markup.parallel_tool_calls)
        self._call_reader = CALL_READERS.get(markup.tool_call_parser)
        if markup.harmony:
            thinks = markup.reasoning_parser != "none"
            self._scanner.feed(open_harmony_header(prompt), last=False)
            self._reading = read_harmony(self._scanner, self._message, thinks, markup.constrained)
        else:
            self._reading = self._read(reasoning)

    @property
    def calls(self) -> int:
        return self._message.calls

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and a stop string has not cut the last one short."""
        return self._message.last_call is not None and self._message.last_call.closed

    def add(self, text: str, last: bool, cut: bool = False) -> dict[str, Any]:
        """What `text` adds to the message, as OpenAI's `delta`. The answer was `cut` if the model did not end it."""
        self._scanner.feed(text, last, cut)
        next(self._reading, None)
        return self._message.delta()

    def _read(self, reasoning: Reasoning) -> Reading[None]:
        scanner = self._scanner
        if self._markup.constrained:  # The grammar has decided. Left in the content, reasoning would break its form.
            may_reason = reasoning is not Reasoning.OVER
        else:
            may_reason = self._markup.reasoning_parser != "none"
        if may_reason:
            opened = yield from scanner.skips(THINK)
            if opened or reasoning is Reasoning.OPEN:
                yield from self._read_reasoning()
        if self._call_reader:
            yield from self._read_calls(self._call_reader)
        self._message.content(scanner.taken())
        yield from scanner.rest(self._message.content)

    def _read_reasoning(self) -> Reading[None]:
        scanner = self._scanner
        reader = self._call_reader
        openers = reader.openers if reader else ()
        pattern = reader.untagged_start if reader else ""
        yield from scanner.drop_blank()
        found = yield from scanner.until(self._message.reasoning, END_THINK, *openers, pattern=pattern)
        if reader and found not in ("", END_THINK):
            yield from self._read_reasoning_with_calls(reader)
        else:
            yield from self._skip_gap()

    def _read_reasoning_with_calls(self, reader: CallReader) -> Reading[None]:
        """A call within the reasoning is a draft, unless the model ends its turn with it. Only the end tells which."""
        scanner = self._scanner
        start = scanner.taken()
        _, rest = yield from scanner.between(END_THINK)
        text = start + rest
        yield from self._skip_gap()
        ends_the_turn = not (yield from scanner.ahead(1)) and not scanner.cut
        num_reasoned = reader.start_of_last_calls(text, self._message) if ends_the_turn else len(text)
        self._message.reasoning(text[:num_reasoned].rstrip())
        if num_reasoned < len(text):
            yield from reader.read(Scanner.of(text[num_reasoned:]), self._message)

    def _skip_gap(self) -> Reading[None]:
        """Drops the whitespace after the reasoning, but none that a constraint asks for."""
        scanner = self._scanner
        if self._markup.constrained:
            for _ in range(MAX_LINE_BREAKS_AFTER_REASONING):
                if (yield from scanner.ahead(1)) == "\n":
                    scanner.skip(1)
        else:
            yield from scanner.blank()
        scanner.taken()

    def _read_calls(self, reader: CallReader) -> Reading[None]:
        scanner = self._scanner
        message = self._message
        yield from reader.read_first_calls(scanner, message)
        # A constrained answer is either calls or content, and the content may quote a call.
        if message.calls or not self._markup.constrained or (yield from scanner.sees(*reader.openers)):
            yield from reader.read(scanner, message)
