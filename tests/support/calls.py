"""Tool calls as each family's chat template writes them."""

import json

DEEPSEEK = [
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
]  # fmt: skip
KIMI = [
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
]
JSON_PARSERS = ["hermes", "llama3_json", "deepseek_v3", "deepseek_v31", "kimi_k2"]
XML_PARSERS = ["qwen3_coder", "glm45"]
PARSERS = JSON_PARSERS + XML_PARSERS


def call_pieces(parser, name, arguments):
    """The opening tags, the call itself, and the closing tags. `arguments` is a dict, or for JSON also its text."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    if parser == "hermes":
        return "<tool_call>\n", f'{{"name": "{name}", "arguments": {text}}}', "\n</tool_call>"
    if parser == "llama3_json":
        return "<|python_tag|>", f'{{"name": "{name}", "parameters": {text}}}', ""
    if parser in XML_PARSERS:
        values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
        if parser == "glm45":
            pairs = "".join(
                f"\n<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>" for key, value in values.items()
            )
            return "<tool_call>", name + pairs, "\n</tool_call>"
        pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return "<tool_call>\n", f"<function={name}>\n{pairs}</function>", "\n</tool_call>"
    begin_all, begin, separator, end, end_all = KIMI if parser == "kimi_k2" else DEEPSEEK
    bodies = {
        "deepseek_v3": f"function{separator}{name}\n```json\n{text}\n```",
        "deepseek_v31": f"{name}{separator}{text}",
        "kimi_k2": f"functions.{name}:0{separator}{text}",
    }
    return begin_all + begin, bodies[parser], end + end_all


def written_call(parser, name, arguments):
    return "".join(call_pieces(parser, name, arguments))
