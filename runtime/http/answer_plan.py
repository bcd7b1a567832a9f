"""Works out, from a chat's tools and constraint, what its answers may hold and how they are parsed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.grammar.framing import CallPlace, Calls, Framing, Reasoning
from hocket.runtime.http.bodies import AllowedToolsChoice, ChatBody, Function, NamedToolChoice, Tool, typed
from hocket.runtime.http.parsers.message_parser import Markup
from hocket.runtime.http.tools import arguments_schema, calls_schema
from hocket.runtime.structured_outputs import MAX_CONSTRAINT_CHARACTERS, StructuredOutputsParams

# A required call is written in the model's own form if that has tags, and its arguments are in JSON.
_ENFORCEABLE_FORMS = ("hermes", "deepseek_v3", "deepseek_v31", "kimi_k2", "openai", "granite", "mistral")


@dataclass(frozen=True, kw_only=True)
class AnswerPlan:
    markup: Markup
    framing: Framing
    constraint: StructuredOutputsParams | None


@dataclass(frozen=True, kw_only=True)
class _ToolChoice:
    functions: list[Function]  # those that may be called
    required: bool
    parallel: bool


def plan_answer(
    body: ChatBody, constraint: StructuredOutputsParams | None, parsers: Markup, harmony_template: bool
) -> AnswerPlan:
    """`parsers` names the server's parsers."""
    choice = _tool_choice(body)
    is_constrained = choice.required or constraint is not None
    is_strict = any(function.strict for function in choice.functions)
    if choice.functions and not is_constrained and parsers.tool_call_parser == "none":
        raise RequestError(
            'tool_choice "auto" needs to know how this model writes a call. '
            'Start the server with --tool-call-parser, or choose "required" or a function.'
        )
    if (harmony_template or parsers.harmony) and (is_constrained or is_strict):
        parsers = Markup(reasoning_parser="openai_gptoss", tool_call_parser="openai")
    markup = Markup(
        reasoning_parser=parsers.reasoning_parser,
        tool_call_parser=_call_parser(choice, parsers),
        tools={function.name: function.parameters for function in choice.functions},
        parallel_tool_calls=choice.parallel,
        constrained=is_constrained,
    )
    framing = Framing(reasoning=_usual_reasoning(markup), harmony=markup.harmony)
    calls = None
    if choice.required and markup.tool_call_parser in _ENFORCEABLE_FORMS:
        constraint = None
        calls = _calls(choice, markup, place="alone")
    elif choice.required:
        constraint = StructuredOutputsParams(json=calls_schema(choice.functions, several=choice.parallel))
    elif choice.functions and constraint:
        calls = _calls(choice, markup, place="instead of the content")
    elif is_strict:
        calls = _calls(choice, markup, place="among free text")
    if calls and (body.ignore_eos or body.min_tokens):
        raise RequestError("With strict or required tools, a grammar ends the answer. Drop ignore_eos and min_tokens.")
    return AnswerPlan(markup=markup, framing=replace(framing, calls=calls), constraint=constraint)


def _tool_choice(body: ChatBody) -> _ToolChoice:
    offered = [tool.function for tool in typed(body.tools or [], list[Tool], "tools")]
    parallel = body.parallel_tool_calls
    match body.tool_choice:
        case NamedToolChoice(function):
            return _ToolChoice(functions=_named(offered, [function]), required=True, parallel=False)
        case AllowedToolsChoice(allowed):
            functions = _named(offered, [tool.function for tool in allowed.tools])
            required = allowed.mode == "required"
        case mode:
            functions = [] if mode == "none" else offered
            required = mode == "required"
    if required and not functions:
        raise RequestError("tool_choice asks for a call, and there are no tools.")
    return _ToolChoice(functions=functions, required=required, parallel=parallel)


def _named(offered: Sequence[Function], wanted: Sequence[Function]) -> list[Function]:
    names = {function.name for function in wanted}
    if names - {function.name for function in offered}:
        raise RequestError("tool_choice asks for a function that is not in tools.")
    return [function for function in offered if function.name in names]


def _call_parser(choice: _ToolChoice, parsers: Markup) -> str:
    if parsers.harmony:
        return "openai"
    if not choice.functions:
        return "none"
    parser = parsers.tool_call_parser
    if parser == "none" or (choice.required and parser not in _ENFORCEABLE_FORMS):
        return "llama3_json"  # Under a grammar, any model can write a call in plain JSON.
    return parser


def _usual_reasoning(markup: Markup) -> Reasoning:
    """Where the reasoning stands if the prompt says nothing about it."""
    if markup.reasoning_parser == "none":
        return Reasoning.OVER
    return Reasoning.OPEN if markup.reasoning_parser == "deepseek_r1" else Reasoning.OPTIONAL


def _calls(choice: _ToolChoice, markup: Markup, place: CallPlace) -> Calls:
    tools = []
    num_characters = 0
    for function in choice.functions:
        is_enforced = choice.required or function.strict
        schema = StructuredOutputsParams(json=arguments_schema(function)).schema if is_enforced else None
        tools.append((function.name, schema))
        num_characters += len(function.name) + len(schema or "")
        if num_characters > MAX_CONSTRAINT_CHARACTERS:
            raise RequestError(f"The enforced schemas of tools may have up to {MAX_CONSTRAINT_CHARACTERS} characters.")
    return Calls(parser=markup.tool_call_parser, tools=tuple(tools), parallel=choice.parallel, place=place)
