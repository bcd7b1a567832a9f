"""Describes the tools to a model whose chat template leaves them out, as Gemma 3's and DeepSeek's do.

The makers of these models have the caller put the tools in a message, in the layouts that are followed here.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hocket.runtime.frontend.chat import tags

_PROBE_NAME = "probe_of_the_template"


def shows_tools(tokenizer: Any, template: str) -> bool:
    """Whether the template writes `tools` into the prompt. `tokenizer` is transformers'."""
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": _PROBE_NAME, "description": "c", "parameters": parameters}}
    messages = [{"role": "user", "content": "d"}]
    try:
        prompt = tokenizer.apply_chat_template(messages, tools=[tool], chat_template=template, tokenize=False)
    except Exception:  # A template can raise anything. One that wants more than this chat is judged by its text.
        return "tools" in template
    return _PROBE_NAME in prompt


def with_tools_described(
    messages: Sequence[dict[str, Any]], tools: Sequence[Mapping[str, Any]], template: str
) -> list[dict[str, Any]]:
    """The description ends the first message, if that is a system message. Otherwise it becomes one."""
    functions = [tool.get("function", tool) for tool in tools]
    is_deepseek = tags.DEEPSEEK_SEPARATOR in template
    description = _for_deepseek(functions, template) if is_deepseek else _for_any_model(functions)
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{description}"}, *others]
    return [{"role": "system", "content": description}, *messages]


def calls_as_text(functions: Sequence[Mapping[str, Any]], template: str) -> str:
    """Earlier calls, in the form in which the template or the description tells the model to write them."""
    if tags.DEEPSEEK_SEPARATOR in template:
        return _deepseek_calls([(function["name"], _json(function["arguments"])) for function in functions], template)
    if tags.GRANITE_CALLS in template:
        calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
        return tags.GRANITE_CALLS + _json(calls)
    return "\n".join(_json({"name": function["name"], "parameters": function["arguments"]}) for function in functions)


def _for_deepseek(functions: Sequence[Mapping[str, Any]], template: str) -> str:
    sections = ["## Tools\nYou have access to the following tools:"]
    for function in functions:
        sections.append(f"### {function['name']}\nDescription: {function.get('description') or ''}")
        sections.append(f"Parameters: {_json(function.get('parameters') or {})}")
    markup = _deepseek_calls([("NAME", "ARGUMENTS")], template)
    sections.append(f"To use a tool, write exactly this, with the tool's name and its arguments in JSON:\n{markup}")
    return "\n\n".join(sections)


def _deepseek_calls(calls: Sequence[tuple[str, str]], template: str) -> str:
    """Each call is a name and the text of its arguments."""
    if "```json" in template:
        bodies = [f"function{tags.DEEPSEEK_SEPARATOR}{name}\n```json\n{arguments}\n```" for name, arguments in calls]
    else:
        bodies = [f"{name}{tags.DEEPSEEK_SEPARATOR}{arguments}" for name, arguments in calls]
    markup = "\n".join(f"{tags.DEEPSEEK_CALL}{body}{tags.DEEPSEEK_END_CALL}" for body in bodies)
    return f"{tags.DEEPSEEK_CALLS}{markup}{tags.DEEPSEEK_END_CALLS}"


def _for_any_model(functions: Sequence[Mapping[str, Any]]) -> str:
    return (
        "You can call the functions that are listed below. To call one, answer with nothing but "
        f'{{"name": the function\'s name, "parameters": an object with its arguments}}.\n\n{_json(functions)}'
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
