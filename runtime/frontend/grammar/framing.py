"""What an answer may hold beside its content, and whether the prompt has begun the reasoning.

A constraint applies to the content alone. The model reasons before it, and may call tools in its place.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from hocket.runtime.frontend.chat.harmony import CHANNEL, END, MESSAGE, START
from hocket.runtime.frontend.chat.tags import CALL, END_CALL, END_THINK, HARMONY_STOPS, THINK
from hocket.runtime.frontend.text.tokenizer import Tokenizer

MAX_LINE_BREAKS_AFTER_REASONING = 2
CallPlace = Literal["instead of the content", "among free text", "alone"]
_ANSWER_TAGS = {THINK, END_THINK, CALL, END_CALL}  # These end no turn, even as special tokens.


class Reasoning(enum.Enum):
    """Where the reasoning stands when the answer begins."""

    OVER = enum.auto()  # or not expected at all
    OPTIONAL = enum.auto()  # The model may open it.
    OPEN = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Calls:
    """The calls that an answer may make, in the model's own form."""

    parser: str  # a value of --tool-call-parser
    # Each tool's name, and the text of the schema that its arguments must fit. With None, any arguments will do.
    tools: tuple[tuple[str, str | None], ...]
    parallel: bool
    place: CallPlace


@dataclass(frozen=True, kw_only=True)
class Framing:
    """An HTTP chat passes one in its prompt's mapping, under "framing". Other prompts have the default."""

    reasoning: Reasoning = Reasoning.OVER
    harmony: bool = False
    calls: Calls | None = None


def asked_framing(prompt: Any) -> Framing | None:
    framing = prompt.get("framing") if isinstance(prompt, Mapping) else None
    return framing if isinstance(framing, Framing) else None


def framing_of(tokenizer: Tokenizer, prompt: Any, rendered: str) -> Framing:
    """The framing that the prompt asks for, with the reasoning as the prompt's `rendered` text leaves it.

    A chat's text is guarded, so a tag that a user or a tool wrote is not found in it.
    """
    framing = asked_framing(prompt) or Framing()
    if tokenizer.harmony:
        return _harmony_framing(framing, rendered)
    is_chat = isinstance(prompt, Mapping) and prompt.get("messages") is not None
    is_in_reasoning = _ends_in_think if is_chat else _text_is_in_reasoning
    if is_in_reasoning(tokenizer, rendered):
        return replace(framing, reasoning=Reasoning.OPEN)
    answer = _rest_of_turn(tokenizer, rendered, END_THINK)
    if answer is not None and (not answer.strip() or (is_chat and _continues_an_answer(prompt))):
        return replace(framing, reasoning=Reasoning.OVER)
    return framing


def open_harmony_header(prompt: str) -> str:
    """The header of the message that the answer continues, if there is one."""
    header, opened, body = prompt.rpartition(START)[2].partition(MESSAGE)
    ended = any(end in body for end in (END, *HARMONY_STOPS))
    return START + header + MESSAGE if opened and not ended else ""


def _harmony_framing(framing: Framing, rendered: str) -> Framing:
    header = open_harmony_header(rendered)
    if f"{CHANNEL}analysis" in header:
        return replace(framing, reasoning=Reasoning.OPEN, harmony=True)
    # Within any other message, there is room for nothing but its body.
    return Framing() if header else framing


def _text_is_in_reasoning(tokenizer: Tokenizer, prompt: str) -> bool:
    """A plain prompt may be a chat that its sender has rendered, or a document that merely holds the tag."""
    if not _ends_in_think(tokenizer, prompt):
        return False
    before, _, after = prompt.rpartition(THINK)
    return not after.strip() or any(token in before for token in tokenizer.special_tokens)


def _ends_in_think(tokenizer: Tokenizer, prompt: str) -> bool:
    after = _rest_of_turn(tokenizer, prompt, THINK)
    return after is not None and END_THINK not in after


def _rest_of_turn(tokenizer: Tokenizer, prompt: str, tag: str) -> str | None:
    """What follows the last `tag`. None if there is none, or if a special token has since ended its turn."""
    _, found, after = prompt.rpartition(tag)
    if not found or any(token in after for token in tokenizer.special_tokens - _ANSWER_TAGS):
        return None
    return after


def _continues_an_answer(prompt: Mapping[str, Any]) -> bool:
    settings = prompt.get("chat_template_kwargs") or {}
    continues = settings.get("continue_final_message") or not settings.get("add_generation_prompt", True)
    return bool(continues) and prompt["messages"][-1]["role"] == "assistant"
