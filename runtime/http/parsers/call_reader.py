"""Finds the tool calls among the words of an answer, for every tool call parser but Harmony's."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from hocket.runtime.frontend.chat import tags
from hocket.runtime.frontend.chat.tags import CALL_TAGS, CallTags
from hocket.runtime.http.parsers.json_calls import read_json_calls
from hocket.runtime.http.parsers.literal_calls import read_gemma_call, read_python_calls
from hocket.runtime.http.parsers.message import AssistantMessage
from hocket.runtime.http.parsers.named_calls import read_deepseek_call, read_kimi_call, read_mistral_calls
from hocket.runtime.http.parsers.scanner import Reading, Scanner, finish
from hocket.runtime.http.parsers.xml_calls import read_glm_call, read_qwen_call

# How a call starts in each form, without its opening tag. The matches are short, as Scanner.until needs them to be.
_GAP = r"\s{0,16}"
_NAME = r"[A-Za-z0-9_.-]{1,128}+"
_JSON_START = (
    rf"""\{{{_GAP}(?:"type":{_GAP}"function",{_GAP})?["']name["']{_GAP}:{_GAP}["'](?P<name>{_NAME})["']{_GAP}"""
    rf"""(?:,{_GAP}["'](?:arguments|parameters)["']|\}}{_GAP}{tags.END_CALL})"""
)
_JSON_LIST_START = rf"(?:\[{_GAP})?{_JSON_START}"
_PYTHON_START = rf"\[{_GAP}(?P<name>{_NAME})\("
_GEMMA_START = rf"{tags.GEMMA_NAME}(?P<name>{_NAME})\{{"
_QWEN_START = rf"{tags.QWEN_FUNCTION}(?P<name>{_NAME})>{_GAP}(?:{tags.QWEN_PARAMETER}|{tags.QWEN_END_FUNCTION}|\{{)"
_GLM_START = rf"(?P<name>{_NAME}){_GAP}(?:{tags.GLM_KEY}|{tags.END_CALL})"
_DEEPSEEK_V3_START = rf"function{tags.DEEPSEEK_SEPARATOR}(?P<name>{_NAME}){_GAP}```"
_DEEPSEEK_V31_START = rf"(?P<name>{_NAME}){tags.DEEPSEEK_SEPARATOR}{_GAP}\{{"
_KIMI_START = rf"functions\.(?P<name>{_NAME}):[0-9]{{1,9}}{_GAP}{re.escape(tags.KIMI_ARGUMENTS)}"


@dataclass(frozen=True)
class CallReader:
    """Whatever looks like a call and has no name is content. So is a call without its opening tag, if it names no
    offered tool or stands in a code span or fence.
    """

    read_call: Callable[[Scanner, AssistantMessage], Reading[bool]]  # from after the opening tag
    tags: CallTags
    untagged_start: str  # a pattern, whose group `name` is the tool's name
    other_tags: tuple[str, ...] = ()  # These also open a call.
    first_marks: tuple[str, ...] = ()  # An answer that begins with one of these may be a call without any tag.

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.tags.begin, *self.other_tags, *self.tags.section)

    @property
    def _end_tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.tags.end, tags.QWEN_END_FUNCTION)))

    def read_first_calls(self, scanner: Scanner, message: AssistantMessage) -> Reading[None]:
        """Reads the calls without a tag with which the answer begins, if it does."""
        if not self.first_marks or not (yield from scanner.sees(*self.first_marks)):
            return
        if (yield from self.read_call(scanner, message)):
            yield from self._skip_closers(scanner)

    def read(self, scanner: Scanner, message: AssistantMessage) -> Reading[None]:
        """Reads the rest of the answer, into the message's content and calls."""
        while opener := (yield from scanner.until(message.content, *self.openers, pattern=self.untagged_start)):
            yield from self._read_markup(scanner, message, opener)

    def start_of_last_calls(self, text: str, message: AssistantMessage) -> int:
        """Where the calls begin with which `text` ends. That is its length if it ends in words."""
        scanner = Scanner.of(text)
        draft = AssistantMessage(message.tools)
        start = len(text)
        while True:
            opener = finish(scanner.until(draft.content, *self.openers, pattern=self.untagged_start))
            if "content" in draft.delta():
                start = len(text)
            if not opener:
                return start if draft.calls else len(text)
            start = min(start, len(text) - scanner.num_unread - len(opener))
            finish(self._read_markup(scanner, draft, opener))
            if "content" in draft.delta():
                start = len(text)

    def _read_markup(self, scanner: Scanner, message: AssistantMessage, opener: str) -> Reading[None]:
        if opener in self.tags.section:
            scanner.taken()
            yield from self._drop_cut_tag(scanner)
            return
        if untagged := re.fullmatch(self.untagged_start, opener):
            if untagged["name"] not in message.tools or message.in_code:
                message.content(scanner.taken())
                return
            scanner.unread(opener)
        if (yield from self.read_call(scanner, message)):
            yield from self._skip_closers(scanner)
        else:
            message.content(scanner.taken())

    def _skip_closers(self, scanner: Scanner) -> Reading[None]:
        """Models leave any of them out, and write some twice."""
        closers = (*self._end_tags, "}", "]")
        scanner.taken()
        if (yield from scanner.skips("```")):
            scanner.taken()
        while (yield from scanner.skips(*closers)):
            scanner.taken()
        yield from self._drop_cut_tag(scanner)

    def _drop_cut_tag(self, scanner: Scanner) -> Reading[None]:
        """Drops the rest of the answer if it is only the first part of a tag."""
        markup = (*self.openers, *self._end_tags)
        if not (yield from scanner.sees(*markup)) and scanner.ends_within(*markup):
            scanner.skip(scanner.num_unread)
            scanner.taken()


def _read_llama_calls(scanner: Scanner, message: AssistantMessage) -> Reading[bool]:
    """Llama also writes its tag before code."""
    return read_json_calls(scanner, message, tagged=False)


_LLAMA_TAGS = CallTags(tags.LLAMA_CALL, "<|eom_id|>")
# FunctionGemma ends its calls with the tag that opens their results.
_GEMMA_TAGS = CALL_TAGS["functiongemma"]._replace(section=(tags.GEMMA_RESULT,))
CALL_READERS = {
    "hermes": CallReader(read_qwen_call, CALL_TAGS["hermes"], _JSON_START),
    "llama3_json": CallReader(_read_llama_calls, _LLAMA_TAGS, _JSON_START, first_marks=("{", "[")),
    "qwen3_coder": CallReader(read_qwen_call, CALL_TAGS["qwen3_coder"], _QWEN_START),
    "glm45": CallReader(read_glm_call, CALL_TAGS["glm45"], _GLM_START),
    "deepseek_v3": CallReader(read_deepseek_call, CALL_TAGS["deepseek_v3"], _DEEPSEEK_V3_START),
    "deepseek_v31": CallReader(read_deepseek_call, CALL_TAGS["deepseek_v31"], _DEEPSEEK_V31_START),
    "kimi_k2": CallReader(read_kimi_call, CALL_TAGS["kimi_k2"], _KIMI_START),
    "granite": CallReader(read_json_calls, CALL_TAGS["granite"], _JSON_LIST_START, other_tags=(tags.CALL,)),
    "mistral": CallReader(read_mistral_calls, CALL_TAGS["mistral"], _JSON_LIST_START),
    "pythonic": CallReader(read_python_calls, _LLAMA_TAGS, _PYTHON_START, first_marks=("[",)),
    "gemma3": CallReader(_read_llama_calls, _LLAMA_TAGS, _JSON_START, first_marks=("{", "[", "```")),
    "functiongemma": CallReader(read_gemma_call, _GEMMA_TAGS, _GEMMA_START),
}
