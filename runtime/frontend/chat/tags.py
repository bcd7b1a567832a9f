"""The tags with which models mark reasoning and tool calls. Most of Harmony's are in harmony.py."""

from typing import NamedTuple

THINK = "<think>"
END_THINK = "</think>"

# Hermes, Qwen and GLM put these around each call.
CALL = "<tool_call>"
END_CALL = "</tool_call>"

QWEN_FUNCTION = "<function="
QWEN_END_FUNCTION = "</function>"
QWEN_PARAMETER = "<parameter="
QWEN_END_PARAMETER = "</parameter>"

GLM_KEY = "<arg_key>"
GLM_END_KEY = "</arg_key>"
GLM_VALUE = "<arg_value>"
GLM_END_VALUE = "</arg_value>"

LLAMA_CALL = "<|python_tag|>"

GRANITE_CALLS = "<|tool_call|>"

MISTRAL_CALLS = "[TOOL_CALLS]"
MISTRAL_ID = "[CALL_ID]"
MISTRAL_ARGUMENTS = "[ARGS]"

GEMMA_CALL = "<start_function_call>"
GEMMA_NAME = "call:"
GEMMA_QUOTE = "<escape>"
GEMMA_END_CALL = "<end_function_call>"
GEMMA_RESULT = "<start_function_response>"

HARMONY_STOPS = ("<|call|>", "<|return|>")

DEEPSEEK_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
DEEPSEEK_CALL = "<\uff5ctool\u2581call\u2581begin\uff5c>"
DEEPSEEK_SEPARATOR = "<\uff5ctool\u2581sep\uff5c>"
DEEPSEEK_END_CALL = "<\uff5ctool\u2581call\u2581end\uff5c>"
DEEPSEEK_END_CALLS = "<\uff5ctool\u2581calls\u2581end\uff5c>"

KIMI_CALLS = "<|tool_calls_section_begin|>"
KIMI_CALL = "<|tool_call_begin|>"
KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
KIMI_END_CALL = "<|tool_call_end|>"
KIMI_END_CALLS = "<|tool_calls_section_end|>"


class CallTags(NamedTuple):
    """What stands around each call, and around all the calls of an answer."""

    begin: str
    end: str = ""
    section: tuple[str, ...] = ()


_DEEPSEEK = CallTags(DEEPSEEK_CALL, DEEPSEEK_END_CALL, section=(DEEPSEEK_CALLS, DEEPSEEK_END_CALLS))
# By the name of the tool call parser. Calls in plain JSON, in Python and in Harmony have no such tags.
CALL_TAGS = {
    "hermes": CallTags(CALL, END_CALL),
    "qwen3_coder": CallTags(CALL, END_CALL),
    "glm45": CallTags(CALL, END_CALL),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v31": _DEEPSEEK,
    "kimi_k2": CallTags(KIMI_CALL, KIMI_END_CALL, section=(KIMI_CALLS, KIMI_END_CALLS)),
    "granite": CallTags(GRANITE_CALLS),
    "mistral": CallTags(MISTRAL_CALLS),
    "functiongemma": CallTags(GEMMA_CALL, GEMMA_END_CALL),
}
