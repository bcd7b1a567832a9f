"""Which of the ways to mark tool calls and reasoning a chat template shows. ServerOptions lists their names."""

from hocket.runtime.frontend.text import is_harmony


def tool_call_parser_of(template: str) -> str:
    if is_harmony(template):
        return "openai"
    template = template.replace('\\"', '"')
    if "<tool_call>" in template and '"arguments"' in template:  # Others put XML between the same tags.
        return "hermes"
    return "llama3_json" if "<|start_header_id|>" in template and '"parameters"' in template else "none"


def reasoning_parser_of(template: str) -> str:
    if is_harmony(template):
        return "openai_gptoss"
    return "qwen3" if "</think>" in template else "none"
