"""Which of the ways to mark tool calls and reasoning a chat template shows. ServerOptions lists their names."""

from hocket.runtime.frontend.chat.harmony import is_harmony
from hocket.runtime.frontend.chat.tags import DEEPSEEK_SEPARATOR, END_THINK, THINK


def tool_call_parser_of(template: str) -> str:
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
    return "llama3_json" if "<|start_header_id|>" in template and '"parameters"' in template else "none"


def reasoning_parser_of(template: str) -> str:
    if is_harmony(template):
        return "openai_gptoss"
    return "qwen3" if THINK in template or END_THINK in template else "none"
