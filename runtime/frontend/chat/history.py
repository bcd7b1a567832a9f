"""Fits a chat's history to a template that would refuse or silently drop a part of it.

What a template can show is found by rendering small samples. A history that it can show is left as it is.
"""

import collections
import hashlib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hocket.runtime.frontend.chat.control_tokens import unguarded
from hocket.runtime.frontend.chat.messages import INSTRUCTION_ROLES, Message
from hocket.runtime.frontend.chat.tool_prompt import calls_as_text

_SHORT_ID_LENGTH = 9  # Mistral's templates take no other.
_SAMPLE_WORD = re.compile(r"sample\d")
_SAMPLE_FUNCTION = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
SAMPLE_TOOLS = [{"type": "function", "function": _SAMPLE_FUNCTION}]


@dataclass(frozen=True)
class Abilities:
    """The parts of a history that a template shows to the model."""

    system_message: bool = True
    several_system_messages: bool = True
    late_system_message: bool = True
    repeated_role: bool = True
    empty_answer: bool = True
    tool_calls: bool = True
    parallel_tool_calls: bool = True
    any_call_id: bool = True
    tool_results: bool = True


def find_abilities(render: Callable[[list[Message]], str]) -> Abilities:
    def shows(*messages: Message) -> bool:
        words = _SAMPLE_WORD.findall(str(messages))
        try:
            prompt = render(list(messages))
        except Exception:  # A template can raise anything.
            return False
        return all(word in prompt for word in words)

    def calling(*names: str, call_id: str = "a" * _SHORT_ID_LENGTH) -> Message:
        calls = [{"id": call_id, "type": "function", "function": {"name": name, "arguments": {}}} for name in names]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    user = _turn("user", "sample1")
    next_user = _turn("user", "sample2")
    system = _turn("system", "sample3")
    result = _turn("tool", "sample4") | {"tool_call_id": "a" * _SHORT_ID_LENGTH}
    if not shows(user):
        return Abilities()  # The template needs more than the samples give it, so nothing can be learned.
    return Abilities(
        system_message=shows(system, user),
        several_system_messages=shows(system, _turn("system", "sample5"), user),
        late_system_message=shows(system, user, _turn("assistant", "a"), _turn("system", "sample5"), next_user),
        repeated_role=shows(user, next_user),
        empty_answer=shows(user, _turn("assistant", ""), next_user),
        tool_calls=shows(user, calling("sample6")),
        parallel_tool_calls=shows(user, calling("sample6", "sample7")),
        any_call_id=shows(user, calling("f", call_id="call_" + "a" * 24)),
        tool_results=shows(user, calling("f"), result),
    )


def fit_history(messages: list[Message], template: str, abilities: Abilities) -> list[Message]:
    messages = _fit_instructions(messages, abilities)
    if not abilities.tool_results:
        messages = _results_as_user_turns(messages)
    if not abilities.tool_calls:
        messages = [_calls_as_content(message, template) for message in messages]
    elif not abilities.parallel_tool_calls:
        messages = one_call_per_turn(messages)
    if not abilities.any_call_id:
        messages = [_with_short_ids(message) for message in messages]
    if not abilities.repeated_role:
        messages = _alternating(messages)
    if not abilities.empty_answer:
        messages = [message | {"content": " "} if _is_empty_answer(message) else message for message in messages]
    return messages


def joined_turn(messages: list[Message]) -> Message:
    """The first message, with the contents of all."""
    contents = [message["content"] for message in messages if message["content"]]
    return messages[0] | {"content": "\n\n".join(contents)}


def one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Several calls in a message become one call after another, each followed by its result."""
    rounds: list[list[Message]] = []  # A round is a message and the results that follow it.
    for message in messages:
        if message["role"] == "tool" and rounds:
            rounds[-1].append(message)
        else:
            rounds.append([message])
    return [turn for caller, *results in rounds for turn in _calls_in_turn(caller, results)]


def _calls_in_turn(caller: Message, results: list[Message]) -> list[Message]:
    """A result belongs to the call that it names, or else to the earliest that has none."""
    calls = caller.get("tool_calls")
    if not calls:
        return [caller, *results]
    unanswered = collections.OrderedDict(enumerate(calls))
    number_of_id = {str(call.get("id")): number for number, call in reversed(unanswered.items())}
    turns: list[Message] = []

    def make_call(number: int) -> None:
        turn = _turn("assistant", "") if turns else caller
        turns.append(turn | {"tool_calls": [unanswered.pop(number)]})

    for result in results:
        if unanswered:
            named = number_of_id.get(str(result.get("tool_call_id")), -1)
            make_call(named if named in unanswered else next(iter(unanswered)))
        turns.append(result)
    for number in list(unanswered):
        make_call(number)
    return turns


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _is_instruction(message: Message) -> bool:
    return message["role"] in INSTRUCTION_ROLES


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _fit_instructions(messages: list[Message], abilities: Abilities) -> list[Message]:
    """Leading instructions are joined. One that the template has no place for becomes a user's turn."""

    def as_user(message: Message) -> Message:
        return message | {"role": "user"} if _is_instruction(message) else message

    leading = list(itertools.takewhile(_is_instruction, messages))
    rest = messages[len(leading) :]
    if leading and not abilities.several_system_messages:
        leading = [joined_turn(leading)]
    if not abilities.system_message:
        leading = list(map(as_user, leading))
    if not abilities.late_system_message:
        rest = list(map(as_user, rest))
    return leading + rest


def _results_as_user_turns(messages: list[Message]) -> list[Message]:
    names: dict[str, str] = {}
    turns = []
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[str(call.get("id"))] = call["function"]["name"]
        if message["role"] == "tool":
            name = names.get(str(message.get("tool_call_id")), "the function")
            message = _turn("user", f"The result of {name}:\n{message['content']}")
        turns.append(message)
    return turns


def _calls_as_content(message: Message, template: str) -> Message:
    if "tool_calls" not in message:
        return message
    turn = dict(message)
    calls = calls_as_text([call["function"] for call in turn.pop("tool_calls")], template)
    return turn | {"content": "\n".join(filter(None, [turn["content"], calls]))}


def _with_short_ids(message: Message) -> Message:
    turn = dict(message)
    if "tool_calls" in turn:
        turn["tool_calls"] = [call | {"id": _short_id(call.get("id"))} for call in turn["tool_calls"]]
    if turn["role"] == "tool":
        turn["tool_call_id"] = _short_id(turn.get("tool_call_id"))
    return turn


def _short_id(call_id: Any) -> str:
    text = unguarded(str(call_id))
    if len(text) == _SHORT_ID_LENGTH and text.isalnum():
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:_SHORT_ID_LENGTH]


def _alternating(messages: list[Message]) -> list[Message]:
    """Users and answers take turns. Calls and their results count as neither."""

    def speaker(message: Message) -> str | None:
        is_speech = message["role"] in ("user", "assistant") and "tool_calls" not in message
        return message["role"] if is_speech else None

    turns = []
    last_speaker = None
    for role, group in itertools.groupby(messages, speaker):
        if role is None:
            turns += list(group)
            continue
        if role == last_speaker == "user":
            turns.append(_turn("assistant", ""))
        turns.append(joined_turn(list(group)))
        last_speaker = role
    return turns
