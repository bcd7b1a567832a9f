"""Small tokenizers of both kinds, and short chat templates with the habits of the published ones."""

from tokenizers import AddedToken
from transformers import LlamaTokenizer

from support.checkpoints import byte_level_tokenizer

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|user|>", "<|system|>", "[INST]"]
SPECIAL += [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")]
# Checkpoints add these without flagging them as special.
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<result>", "<|EOT|>"]
CONTROL = ["<s>", "</s>", *SPECIAL, *MARKUP]
ORDINARY = ["<table>", "\n\n\n"]

# Like Qwen's: it trims, splits the reasoning off, makes tags of a schema's keys, and wants its system message first.
XML = """{{ greeting }}{% for tool in tools or [] %}{{ tool | tojson(ensure_ascii=true) }}
{%- for key, value in tool.function.items() %}{{ '<' ~ key ~ '>' ~ [value] }}{% endfor %}{% endfor %}
{%- for document in documents or [] %}{{ document.title }}{{ document.text }}{% endfor %}
{%- for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('system first') }}{% endif -%}
<|im_start|>{{ m.role }}{{ m.name }}{{ '\\n' }}{% if m.role == 'tool' %}<result>{% endif %}
{%- if m.role == 'assistant' %}{% set thought = m.content.split('</think>')[:-1] | join %}
{{- '<think>' ~ (m.reasoning_content or thought.split('<think>')[-1]) ~ '</think>' ~ m.content.split('</think>')[-1] }}
{%- else %}{{ m.content | trim }}{% endif %}
{%- for c in m.tool_calls %}<tool_call>{{ c.id }}{{ c.function.name }}
{%- for key, value in c.function.arguments | items %}{{ key }}={{ value | tojson }}{% endfor %}</tool_call>{% endfor -%}
<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"""
# Like Zephyr's, it makes a token of the role. It also cuts a switch out, and joins turns with nothing between them.
JOINING = """{% for m in messages %}{% if loop.changed(m.role) %}{{ '<|' + m.role + '|>' }}{% endif %}
{{- m.content.replace('/quiet', '') | trim }}{% endfor %}"""
# Like Gemma 3's: users and answers take turns, and it knows no tools.
ALTERNATING = """{% set first = 1 if messages[0].role == 'system' else 0 %}{{ messages[0].content if first }}
{%- for m in messages[first:] %}{% if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('turns') }}
{%- endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"""
# Like Mistral's: calls do not count as turns, an id has nine characters, and an answer may not be empty.
SHORT_IDS = """{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{%- if (m.role == 'user') != loop.index0 is even or not m.content %}{{ raise_exception('turns') }}{% endif %}
{%- endfor %}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_call_id }}
{%- for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}{{ c.function | tojson }}{{ c.id }}
{%- endfor %}{% endfor %}"""
# Like Llama 3's, it takes one call at a time. Like DeepSeek's, it wants the arguments as text.
SINGLE_CALL = """{% for m in messages %}{{ raise_exception('one') if m.tool_calls | length > 1 }}[{{ m.role }}]
{{- m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function['arguments'] + ';' }}{% endfor %}
{%- endfor %}"""
# Like gpt-oss's: it escapes a tool's result, and keeps a call's reasoning until a final answer follows.
HARMONY = """{% set loop_messages = messages %}{{ tools | tojson }}{% for m in loop_messages %}{% set message = m %}
{%- if m.role == 'tool' %}<|start|>tool<|channel|>commentary<|message|>{{ m.content|tojson }}<|end|>
{%- elif m.tool_calls %}{% set answered = namespace(yet=false) %}
{%- for future_message in loop_messages[loop.index:] %}
{%- if future_message.role == 'assistant' and not future_message.tool_calls %}{% set answered.yet = true %}{% endif %}
{%- endfor %}{% if not answered.yet %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
{%- endif %}<|start|>assistant to={{ m.tool_calls[0].function.name }}<|message|>
{{- m.tool_calls[0].function.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"""


def sentencepiece_tokenizer():
    """As Llama 2's. Its merges can reach `<s>` from plain characters."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    merges = [("<", "s"), ("<s", ">"), ("▁", "a")]
    vocabulary = {piece: token_id for token_id, piece in enumerate([*pieces, "<s", "▁a"])}
    return LlamaTokenizer(vocab=vocabulary, merges=merges)


def chat_tokenizer(template, kind=byte_level_tokenizer):
    tokenizer = kind()
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in SPECIAL], special_tokens=True)
    tokenizer.add_tokens([AddedToken(name, normalized=True) for name in (*MARKUP, *ORDINARY)])
    tokenizer.chat_template = template
    return tokenizer


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
