"""The tools of the Responses API, as the plain functions that chat templates and parsers know."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from hocket.runtime.errors import RequestError
from hocket.runtime.http.bodies import MAX_TOOLS, AllowedTools, AllowedToolsChoice, Function, NamedToolChoice, Tool
from hocket.runtime.http.translation import by_type, chat_tool

# A custom tool takes free text. The model sees a function with this one argument.
CUSTOM_ARGUMENT = "input"
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}

Name = Annotated[str, Meta(min_length=1)]


class FunctionTool(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class TextFormat(Struct, tag="text"):
    pass


class GrammarFormat(Struct, tag="grammar"):
    syntax: str
    definition: str


class CustomTool(Struct):
    name: Name
    description: str | None = None
    format: TextFormat | GrammarFormat | None = None


class Namespace(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=256)]  # Each of its tools repeats it.
    tools: list[dict[str, Any]]
    description: str | None = None


class ChosenTool(Struct):
    name: Name
    namespace: str | None = None


class ChosenTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChosenTool]


_CALLABLE_TOOLS: dict[str, type[Struct]] = {"function": FunctionTool, "custom": CustomTool}
_CHOICES: dict[str, type[Struct]] = {"function": ChosenTool, "custom": ChosenTool, "allowed_tools": ChosenTools}


@dataclass(frozen=True, kw_only=True)
class OfferedTool:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self.chat_tools: list[dict[str, Any]] = []
        self._offered: dict[str, OfferedTool] = {}  # by the name that the model sees
        for index, given in enumerate(tools):
            tool = by_type(given, _CALLABLE_TOOLS | {"namespace": Namespace}, f"tools[{index}]")
            if isinstance(tool, Namespace):
                self._add_namespace(tool, f"tools[{index}]")
            else:
                self._add(tool)

    def called(self, name: str) -> OfferedTool:
        """A model may also call a tool that does not exist. The client can then tell it so."""
        return self._offered.get(name) or OfferedTool(name=name)

    def _add_namespace(self, namespace: Namespace, path: str) -> None:
        for index, given in enumerate(namespace.tools):
            tool = by_type(given, _CALLABLE_TOOLS, f"{path}.tools[{index}]")
            # The namespace's description may be long, so only its first tool shows it.
            self._add(tool, namespace.name, preface=namespace.description if index == 0 else None)

    def _add(self, tool: FunctionTool | CustomTool, namespace: str | None = None, preface: str | None = None) -> None:
        name = qualified_name(tool.name, namespace)
        if name in self._offered:
            raise RequestError(f"tools has the name {name!r:.80} twice.")
        if len(self._offered) == MAX_TOOLS:
            raise RequestError(f"tools may have up to {MAX_TOOLS} entries, counting those in namespaces.")
        self._offered[name] = OfferedTool(name=tool.name, namespace=namespace, is_custom=isinstance(tool, CustomTool))

        description = "\n\n".join(filter(None, [preface, tool.description]))
        if isinstance(tool, FunctionTool):
            self.chat_tools.append(chat_tool(name, description, tool.parameters, tool.strict))
            return
        description += f"\n\nPut the whole text for this tool in the argument `{CUSTOM_ARGUMENT}`."
        if isinstance(tool.format, GrammarFormat):
            description += f" It must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
        self.chat_tools.append(chat_tool(name, description.lstrip(), _CUSTOM_SCHEMA, strict=False))


def qualified_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def chat_tool_choice(given: str | dict[str, Any]) -> str | NamedToolChoice | AllowedToolsChoice:
    if isinstance(given, str):
        return given
    choice = by_type(given, _CHOICES, "tool_choice")
    if isinstance(choice, ChosenTool):
        return NamedToolChoice(_function(choice))
    tools = [Tool(type="function", function=_function(tool)) for tool in choice.tools]
    return AllowedToolsChoice(AllowedTools(mode=choice.mode, tools=tools))


def custom_input(arguments: str) -> str:
    """The text in a call of a custom tool. The model may have given its one argument another name."""
    try:
        members = msgspec.json.decode(arguments, type=dict[str, Any])
    except msgspec.DecodeError:
        return ""  # The call was cut short, and no client should run half of it.
    values = [members[CUSTOM_ARGUMENT]] if CUSTOM_ARGUMENT in members else list(members.values())
    match values:
        case [str(text)]:
            return text
    return arguments


def _function(tool: ChosenTool) -> Function:
    return Function(qualified_name(tool.name, tool.namespace))
