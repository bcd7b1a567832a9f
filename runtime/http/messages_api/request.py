"""A request of Anthropic's Messages API, and its translation into a chat."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from hocket.runtime.errors import RequestError
from hocket.runtime.http.bodies import (
    MAX_TOOLS,
    ChatBody,
    Function,
    JsonSchema,
    NamedToolChoice,
    ResponseFormat,
    TokenizeBody,
)
from hocket.runtime.http.translation import TranslatedBody, by_type, chat_call, chat_tool

# Claude Code starts `system` with such a block. It changes with every request, so no prefix would ever be cached.
_BILLING_HEADER = "x-anthropic-billing-header"

Content = str | list[dict[str, Any]]


class TextBlock(Struct):
    text: str


class ThinkingBlock(Struct):
    thinking: str


class RedactedThinkingBlock(Struct):
    """Only Anthropic can read it, so it is left out."""


class ToolUseBlock(Struct):
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


_BLOCKS_OF_ROLE: dict[str, dict[str, type[Struct]]] = {
    "system": {"text": TextBlock},
    "user": {"text": TextBlock, "tool_result": ToolResultBlock},
    "assistant": {
        "text": TextBlock,
        "thinking": ThinkingBlock,
        "redacted_thinking": RedactedThinkingBlock,
        "tool_use": ToolUseBlock,
    },
}


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class ClientTool(Struct):
    name: Annotated[str, Meta(min_length=1)]
    input_schema: dict[str, Any]
    description: str | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class ContextManagement(Struct):
    edits: list[dict[str, Any]] | None = None


class CountTokensBody(TranslatedBody, kw_only=True):
    UNSUPPORTED = {**TranslatedBody.UNSUPPORTED, "container": [], "mcp_servers": [[]]}  # noqa: RUF012

    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: Content = ""
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    context_management: ContextManagement = msgspec.field(default_factory=ContextManagement)


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None  # the earlier name of output_config.format


def chat_to_count(body: CountTokensBody) -> TokenizeBody:
    return body.as_chat(TokenizeBody, _prompt_fields(body))


def chat_to_answer(body: MessagesBody) -> ChatBody:
    fields = _prompt_fields(body)
    fields["stop"] = body.stop_sequences
    fields["parallel_tool_calls"] = not body.tool_choice.disable_parallel_tool_use
    if body.thinking:
        fields["include_reasoning"] = body.thinking.display != "omitted"
    if output_format := body.output_config.format or body.output_format:
        fields["response_format"] = ResponseFormat(type="json_schema", json_schema=JsonSchema(output_format.schema))
    return body.as_chat(ChatBody, fields)


def _prompt_fields(body: CountTokensBody) -> dict[str, Any]:
    """The fields of the chat that go into its template."""
    _check_edits(body.context_management)
    messages = _chat_messages(body)
    last = messages[-1]
    fields = {
        "messages": messages,
        "continue_final_message": last["role"] == "assistant" and bool(last["content"]) and not last["tool_calls"],
        "tools": [_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)],
        "tool_choice": _tool_choice(body.tool_choice),
        "reasoning_effort": body.output_config.effort,
    }
    if body.thinking and body.thinking.type == "disabled":
        fields["reasoning_effort"] = "none"
    elif body.thinking:
        fields["chat_template_kwargs"] = {"enable_thinking": True} | body.chat_template_kwargs
    return fields


def _check_edits(management: ContextManagement) -> None:
    """Claude Code sends an edit that keeps all thinking, and so asks for nothing."""
    for edit in management.edits or ():
        if edit.get("keep") not in ("all", {"type": "all"}):
            raise RequestError("context_management is not supported, unless it keeps everything. Leave it out.")


def _chat_messages(body: CountTokensBody) -> list[dict[str, Any]]:
    messages = []
    instructions = [text for text in _texts(body.system, "system") if not _is_billing_header(text)]
    if any(instructions):
        messages.append({"role": "system", "content": "\n".join(instructions)})
    for index, message in enumerate(body.messages):
        blocks = _blocks(message.content, _BLOCKS_OF_ROLE[message.role], f"messages[{index}].content")
        if message.role == "assistant":
            messages.append(_assistant_message(blocks))
            continue
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        messages += [_tool_message(result, f"messages[{index}].content.tool_result") for result in results]
        texts = [block.text for block in blocks if isinstance(block, TextBlock)]
        if texts or not results:
            messages.append({"role": message.role, "content": "\n".join(texts)})
    return messages


def _is_billing_header(text: str) -> bool:
    """A text of several lines holds instructions too."""
    return text.startswith(_BILLING_HEADER) and "\n" not in text.strip()


def _blocks(content: Content, types: dict[str, type[Struct]], path: str) -> list[Any]:
    if isinstance(content, str):
        return [TextBlock(content)]
    return [by_type(block, types, f"{path}[{index}]") for index, block in enumerate(content)]


def _texts(content: Content, path: str) -> list[str]:
    return [block.text for block in _blocks(content, {"text": TextBlock}, path)]


def _assistant_message(blocks: list[Any]) -> dict[str, Any]:
    texts = [block.text for block in blocks if isinstance(block, TextBlock)]
    thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
    calls = [chat_call(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUseBlock)]
    return {"role": "assistant", "content": "".join(texts), "reasoning": "".join(thoughts) or None, "tool_calls": calls}


def _tool_message(result: ToolResultBlock, path: str) -> dict[str, Any]:
    content = "\n".join(_texts(result.content or "", path))
    if result.is_error:  # Chat templates have no place for this flag.
        content = f"Error: {content}"
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _tool(given: dict[str, Any], path: str) -> dict[str, Any]:
    tool: ClientTool = by_type(given, {"custom": ClientTool}, path, default="custom")
    description = tool.description or ""
    if tool.input_examples:
        description += f"\nExamples of input: {json.dumps(tool.input_examples, ensure_ascii=False)}"
    return chat_tool(tool.name, description, tool.input_schema, tool.strict)


def _tool_choice(choice: ToolChoice) -> str | NamedToolChoice:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if not choice.name:
        raise RequestError("tool_choice of type tool needs a name.")
    return NamedToolChoice(Function(choice.name))
