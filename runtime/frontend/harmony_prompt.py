"""Fits a chat to the template of Harmony, which is gpt-oss's format."""

import copy
from collections.abc import Mapping
from typing import Any

import msgspec

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
ASSISTANT = START + "assistant"
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def is_harmony(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


def harmony_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The template drops instructions that are not first, and calls that are not the first of their message."""
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    turns: list[dict[str, Any]] = []
    if instructions:
        turns.append(instructions[0] | {"content": "\n\n".join(m["content"] for m in instructions)})
    calls: dict[Any, Any] = {}  # that wait for their results, since a result is named after the call before it

    def make(key: Any) -> None:
        if turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]:
            turns.append({"role": "assistant", "content": ""})
        turns[-1]["tool_calls"] = [calls.pop(key)]

    for message in messages:
        if message["role"] == "tool" and calls:
            make(message["tool_call_id"] if message.get("tool_call_id", ()) in calls else next(iter(calls)))
        elif message["role"] in ("system", "developer"):
            continue
        while calls and message["role"] != "tool":
            make(next(iter(calls)))
        turns.append(_answer(message) if message["role"] == "assistant" else message)
        made: list[dict[str, Any]] = turns[-1].pop("tool_calls", [])
        for number, call in enumerate(made):
            calls[number if call.get("id") in calls else call.get("id")] = call
    while calls:
        make(next(iter(calls)))
    return turns


def _answer(message: dict[str, Any]) -> dict[str, Any]:
    """The template refuses channels in the content, and a call that comes with both content and `thinking`."""
    thinking, content = message.get("thinking") or message.get("reasoning_content"), message["content"]
    if CHANNEL in content and content.startswith(("<|", " to=")):  # as the model wrote it
        content = content.partition(CHANNEL + "final")[2].partition(MESSAGE)[2].partition(END)[0]
    if thinking and content and "tool_calls" in message:
        thinking, content = f"{thinking}{END}{ASSISTANT}{CHANNEL}commentary{MESSAGE}{content}", ""
    return message | {"content": content} | ({"thinking": thinking} if thinking else {})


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
    return settings | {"tools": tools} | ({"reasoning_effort": effort} if effort else {})


def harmony_opening(settings: dict[str, Any], constrained: bool) -> str:
    if channel := settings.get("channel") or "final" * constrained:
        return f"{CHANNEL}{channel}{MESSAGE}"
    return f"{CHANNEL}analysis{MESSAGE}{END}{ASSISTANT}" if settings.get("enable_thinking") is False else ""
