"""The grammar of a tool call in each model's own form."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from hocket.runtime.frontend.chat import tags
from hocket.runtime.frontend.chat.harmony import CHANNEL, CONSTRAIN, MESSAGE
from hocket.runtime.frontend.grammar.enforceable import enforceable
from hocket.runtime.frontend.grammar.framing import Calls
from hocket.runtime.frontend.grammar.lark import Lark, any_of, literal
from hocket.runtime.frontend.grammar.literal_grammar import gemma_arguments, json_value, python_arguments
from hocket.runtime.frontend.grammar.subschema import Subschema, listed_values

LINE_BREAK = literal("\n")
_ANY_OBJECT = '{"type": "object"}'
_MISTRAL_ID = "/[A-Za-z0-9]{1,9}/"
_ANY_KEY = r"/[^<>\n]+/"


class _Tool(NamedTuple):
    name: str
    schema: str | None


def call_body(lark: Lark, calls: Calls) -> str:
    """One call of any of the tools, without the tags around it."""
    write = _BODIES[calls.parser]
    return lark.rule(any_of(write(lark, _Tool(name, schema)) for name, schema in calls.tools))


def call_openings(lark: Lark, calls: Calls) -> dict[str, str]:
    """Each text that opens a call, and what must follow it."""
    tools = [_Tool(name, schema) for name, schema in calls.tools]
    if calls.parser == "gemma3":
        return {f'{{"name": {literal(tool.name)}': _json_tail(lark, tool, "parameters") for tool in tools}
    call = call_body(lark, calls)
    if calls.parser == "pythonic":
        end = _end_of_list(call, calls)
        return {f"[{tool.name}(": f"{python_arguments(lark, tool.schema)} {end}" for tool in tools}
    if calls.parser == "granite":
        return dict.fromkeys((tags.GRANITE_CALLS, tags.CALL), call_list(call, calls))
    if calls.parser == "mistral":  # Each model keeps to the form that it knows.
        listed = lark.rule(any_of(_listed_by_mistral(lark, tool) for tool in tools))
        return {tags.MISTRAL_CALLS: any_of([call, call_list(listed, calls)])}
    call_tags = tags.CALL_TAGS[calls.parser]
    return {call_tags.begin: f"{call} {lark.tag(call_tags.end)}"}


def call_list(call: str, calls: Calls) -> str:
    return f'" "? "[" {call} {_end_of_list(call, calls)}'


def _end_of_list(call: str, calls: Calls) -> str:
    return f'(/, ?/ {call})* "]"' if calls.parallel else '"]"'


def llama_call_or_text(lark: Lark, calls: Calls) -> str:
    """Llama's calls have no tag, so an answer is a call if it begins like one."""
    heads = {name: literal(f'{{"name": {literal(name)}') for name, _ in calls.tools}
    tails = {name: _json_tail(lark, _Tool(name, schema), "parameters") for name, schema in calls.tools}
    call = lark.rule(any_of(f"{heads[name]} {tails[name]}" for name in heads))
    more = f'("; " {call})*' if calls.parallel else ""
    text = lark.text_without_prefix(any_of([literal(tags.LLAMA_CALL), *heads.values()]))
    return f"({lark.tag(tags.LLAMA_CALL)}? {call} {more} | {text})"


def _json_arguments(lark: Lark, tool: _Tool) -> str:
    return lark.json(enforceable(tool.schema or _ANY_OBJECT))


def _json_call(lark: Lark, tool: _Tool, arguments_key: str, more: str = "") -> str:
    # A JSON answer may stand in the same place, so these are its very lexemes: the lexer never backtracks.
    return f'"{{" {_quoted("name")} /: ?/ {_quoted(tool.name)} {_json_tail(lark, tool, arguments_key, more)}'


def _json_tail(lark: Lark, tool: _Tool, arguments_key: str, more: str = "") -> str:
    """`more` stands for the members after the arguments."""
    return f'/, ?/ {_quoted(arguments_key)} /: ?/ {_json_arguments(lark, tool)} {more} "}}"'


def _quoted(text: str) -> str:
    """Matches the text as a JSON string."""
    return literal(literal(text))


def _hermes(lark: Lark, tool: _Tool) -> str:
    return f"{LINE_BREAK}? {_json_call(lark, tool, 'arguments')} {LINE_BREAK}?"


def _llama(lark: Lark, tool: _Tool) -> str:
    return _json_call(lark, tool, "parameters")


def _granite(lark: Lark, tool: _Tool) -> str:
    return _json_call(lark, tool, "arguments")


def _mistral(lark: Lark, tool: _Tool) -> str:
    call_id = f"({lark.tag(tags.MISTRAL_ID)} {_MISTRAL_ID})?"
    return f"{literal(tool.name)} {call_id} {lark.tag(tags.MISTRAL_ARGUMENTS)} {_json_arguments(lark, tool)}"


def _listed_by_mistral(lark: Lark, tool: _Tool) -> str:
    quote = literal('"')
    return _json_call(lark, tool, "arguments", more=f"(/, ?/ {_quoted('id')} /: ?/ {quote} {_MISTRAL_ID} {quote})?")


def _python(lark: Lark, tool: _Tool) -> str:
    return f"{literal(f'{tool.name}(')} {python_arguments(lark, tool.schema)}"


def _functiongemma(lark: Lark, tool: _Tool) -> str:
    return f"{literal(tags.GEMMA_NAME + tool.name)} {gemma_arguments(lark, tool.schema)}"


def _deepseek_v3(lark: Lark, tool: _Tool) -> str:
    head = literal(f"{tool.name}\n```json\n")
    tail = literal("\n```")
    return f'"function" {lark.tag(tags.DEEPSEEK_SEPARATOR)} {head} {_json_arguments(lark, tool)} {tail}'


def _deepseek_v31(lark: Lark, tool: _Tool) -> str:
    return f"{literal(tool.name)} {lark.tag(tags.DEEPSEEK_SEPARATOR)} {_json_arguments(lark, tool)}"


def _kimi(lark: Lark, tool: _Tool) -> str:
    call_id = f"{literal(f'functions.{tool.name}:')} /[0-9]{{1,6}}/"
    return f"{call_id} {lark.tag(tags.KIMI_ARGUMENTS)} {_json_arguments(lark, tool)}"


def _harmony(lark: Lark, tool: _Tool) -> str:
    """The recipient stands before or after the channel."""
    recipient = literal(f" to=functions.{tool.name}")
    channel = f'{lark.tag(CHANNEL)} "commentary"'
    header = f'({channel} {recipient} | {recipient} {channel}) (" " {lark.tag(CONSTRAIN)}? "json")?'
    return f"{header} {lark.tag(MESSAGE)} {_json_arguments(lark, tool)}"


def _qwen(lark: Lark, tool: _Tool) -> str:
    def argument(key: str, value: str | None) -> str:
        end = f"\n{tags.QWEN_END_PARAMETER}"
        ended = f"{value} {literal(end)}" if value else f"{lark.free_text()} {lark.through(end)}"
        return f'{literal(tags.QWEN_PARAMETER)} {key} ">" {LINE_BREAK} {ended} {LINE_BREAK}'

    head = literal(f"{tags.QWEN_FUNCTION}{tool.name}>\n")
    return (
        f"{LINE_BREAK}? {head} {_xml_arguments(lark, tool, argument)} {literal(tags.QWEN_END_FUNCTION)} {LINE_BREAK}?"
    )


def _glm(lark: Lark, tool: _Tool) -> str:
    def argument(key: str, value: str | None) -> str:
        end = tags.GLM_END_VALUE
        ended = f"{value} {lark.tag(end)}" if value else f"{lark.free_text(end)} {lark.through(end)}"
        named = f"{lark.tag(tags.GLM_KEY)} {key} {lark.tag(tags.GLM_END_KEY)}"
        return f"{named} {LINE_BREAK}? {lark.tag(tags.GLM_VALUE)} {ended} {LINE_BREAK}?"

    return f"{literal(tool.name)} {LINE_BREAK}? {_xml_arguments(lark, tool, argument)}"


def _xml_arguments(lark: Lark, tool: _Tool, argument: Callable[[str, str | None], str]) -> str:
    """`argument` writes one from its key and its value, which is None for any text."""
    if tool.schema is None:
        return f"{lark.rule(argument(_ANY_KEY, None))}*"
    root = json.loads(tool.schema)
    schema = Subschema.of(root)
    required = root.get("required") if isinstance(root.get("required"), list) else []
    arguments = []
    for key in schema.keys:
        rule = lark.rule(argument(literal(key), _xml_value(lark, schema.member(key))))
        arguments.append(rule if key in required else f"{rule}?")
    return " ".join(arguments)


def _xml_value(lark: Lark, schema: Subschema) -> str | None:
    """A string is written as it is, and any other value as JSON."""
    if schema.types and "string" not in schema.types:
        return json_value(lark, schema)
    choices: list[Any] = []
    for branch in schema.branches:
        choices += listed_values(branch)
        if branch.get("type") == "null":
            choices.append(None)
        elif "type" in branch and not listed_values(branch):
            return None
    texts = [choice if isinstance(choice, str) else json.dumps(choice) for choice in choices]
    return lark.terminal(any_of(map(literal, texts))) if texts and schema.types else None


_BODIES = {
    "hermes": _hermes,
    "llama3_json": _llama,
    "openai": _harmony,
    "qwen3_coder": _qwen,
    "glm45": _glm,
    "deepseek_v3": _deepseek_v3,
    "deepseek_v31": _deepseek_v31,
    "kimi_k2": _kimi,
    "granite": _granite,
    "mistral": _mistral,
    "pythonic": _python,
    "gemma3": _llama,
    "functiongemma": _functiongemma,
}
