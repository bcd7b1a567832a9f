"""Which of the ways to mark tool calls and reasoning a chat template shows. ServerOptions lists their names."""

import re

from hocket.runtime.frontend.chat.harmony import is_harmony
from hocket.runtime.frontend.chat.tags import (
    DEEPSEEK_SEPARATOR,
    END_THINK,
    GEMMA_CALL,
    GRANITE_CALLS,
    MISTRAL_CALLS,
    THINK,
)

# vLLM's other names for the tool call parsers.
SYNONYMS = {
    "glm47": "glm45",
    "granite4": "hermes",
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "qwen3_json": "hermes",
    "qwen3_xml": "qwen3_coder",
}
# A template shows Python's form in an example, or writes a parenthesis after a call's name.
_PYTHON_CALL = re.compile(r"""\[func_name1\(|\.name\s*[+~]\s*['"]\(['"]""")


def tool_call_parser_of(template: str, named: str | None = None) -> str:
    """A parser that the user has `named` takes precedence over the template."""
    if named:
        return SYNONYMS.get(named, named)
    if is_harmony(template):
        return "openai"
    template = template.replace('\\"', '"')
    if DEEPSEEK_SEPARATOR in template:
        return "deepseek_v3" if "```json" in template else "deepseek_v31"
    if "<|tool_call_argument_begin|>" in template:
        return "kimi_k2"
    if "<tool_call>" in template and "<function=" in template:
        return "qwen3_coder"
    if "<tool_call>" in template and "<arg_key>" in template:
        return "glm45"
    if "<tool_call>" in template and '"arguments"' in template:
        return "hermes"
    if GRANITE_CALLS in template and "<|start_of_role|>" in template:
        return "granite"
    if MISTRAL_CALLS in template:
        return "mistral"
    if GEMMA_CALL in template:
        return "functiongemma"
    if _PYTHON_CALL.search(template):
        return "pythonic"
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return "llama3_json"
    # Gemma 3's template leaves the tools out, so the model is told to write its calls in JSON.
    return "gemma3" if "<start_of_turn>" in template and "tools" not in template else "none"


def reasoning_parser_of(template: str) -> str:
    if is_harmony(template):
        return "openai_gptoss"
    return "qwen3" if THINK in template or END_THINK in template else "none"
