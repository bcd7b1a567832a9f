"""Fits a chat to the template of Harmony, which is gpt-oss's format."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from hocket.runtime.frontend.chat.history import joined_turn, one_call_per_turn
from hocket.runtime.frontend.chat.messages import INSTRUCTION_ROLES, Message

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
ASSISTANT = START + "assistant"
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_ESCAPED_CONTENT = re.compile(r"""(\.content|\[['"]content['"]\])\s*\|\s*tojson(\([^()]*\))?""")
_LATER_MESSAGES = "for future_message in loop_messages[loop.index:]"


def is_harmony(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


def harmony_template(template: str) -> str:
    """Mends two faults of the published template.

    It escapes a tool's result as a JSON string, where the model was trained on the result as it is. And for each call
    it searches all later messages for a final answer, which takes seconds in a long history.
    """
    template = _ESCAPED_CONTENT.sub(r"\1", template)
    return template.replace(_LATER_MESSAGES, "for future_message in message.later_answers")


def without_channels(message: Message) -> Message:
    """An answer that is sent back as the model wrote it is cut down to its final channel, as the template demands."""
    content = message["content"]
    if message["role"] != "assistant" or CHANNEL not in content or not content.startswith(("<|", " to=")):
        return message
    final = content.partition(CHANNEL + "final")[2].partition(MESSAGE)[2]
    return message | {"content": final.partition(END)[0]}


def harmony_messages(messages: list[Message]) -> list[Message]:
    """The template drops instructions that are not first, and calls that are not the first of their message."""
    instructions = [message for message in messages if message["role"] in INSTRUCTION_ROLES]
    others = [message for message in messages if message["role"] not in INSTRUCTION_ROLES]
    turns = one_call_per_turn([_answer(message) if message["role"] == "assistant" else message for message in others])
    later_answers: list[Message] = []
    for turn in reversed(turns):
        if "tool_calls" in turn:
            turn["later_answers"] = later_answers
        elif turn["role"] == "assistant":
            later_answers = [{"role": "assistant"}]  # The template only asks whether there is one.
    return [joined_turn(instructions), *turns] if instructions else turns


def _answer(message: Message) -> Message:
    """The template refuses a call that comes with both content and `thinking`."""
    thinking = message.get("thinking") or message.get("reasoning_content")
    content = message["content"]
    if thinking and content and "tool_calls" in message:
        thinking = f"{thinking}{END}{ASSISTANT}{CHANNEL}commentary{MESSAGE}{content}"
        content = ""
    answer = message | {"content": content}
    if thinking:
        answer["thinking"] = thinking
    return answer


def harmony_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The model knows three efforts. The template fails on a description or a choice's default that is no string."""
    tools = copy.deepcopy(settings.get("tools"))
    for function in (tool["function"] for tool in tools or () if isinstance(tool, Mapping)):
        function["description"] = function.get("description") or ""
        for schema in ((function.get("parameters") or {}).get("properties") or {}).values():
            is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
            if is_choice and not isinstance(schema.get("default", ""), str):
                schema["default"] = msgspec.json.encode(schema["default"]).decode()
    effort = _EFFORTS.get(settings.get("reasoning_effort", ""))
    fitted = settings | {"tools": tools}
    if effort:
        fitted["reasoning_effort"] = effort
    return fitted


def harmony_opening(settings: dict[str, Any], constrained: bool, guard: Callable[[str], str]) -> str:
    """What follows the assistant's name in the prompt. A request may name any channel, so that is guarded."""
    default_channel = "final" if constrained else ""
    channel = settings.get("channel") or default_channel
    if channel:
        header = CONSTRAIN.join(map(guard, str(channel).split(CONSTRAIN, 1)))
        return f"{CHANNEL}{header}{MESSAGE}"
    return f"{CHANNEL}analysis{MESSAGE}{END}{ASSISTANT}" if settings.get("enable_thinking") is False else ""
