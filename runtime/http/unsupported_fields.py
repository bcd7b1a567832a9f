"""The fields of OpenAI's and vLLM's APIs that would change the answer, and that hocket does not apply.

Each table maps a field to the values that ask for nothing, which are accepted like null. Any other value is refused,
even an empty one: `web_search_options: {}` asks for a search, and `thinking_token_budget: 0` for no reasoning.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from hocket.runtime.errors import RequestError

Unsupported = Mapping[str, Sequence[Any]]

IN_GENERATION: Unsupported = {
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "chat_template": [""],
    "ec_transfer_params": [{}],
    "function_call": ["none"],
    "functions": [[]],
    "guided_grammar": [""],
    "guided_whitespace_pattern": [],
    "kv_transfer_params": [{}],
    "logits_processors": [[]],
    "logprob_token_ids": [[]],
    "moderation": [],
    "prompt_embeds": [[]],
    "repetition_detection": [{}],
    "return_token_offsets": [False],
    "return_weight_versions": [False],
    "structural_tag": [""],
    "suffix": [""],
    "thinking_token_budget": [-1],
    "truncation_side": ["left"],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "vllm_xargs": [{}],
    "watermarking": [False],
    "web_search_options": [],
}
IN_POOLING: Unsupported = {
    "add_special_tokens": [True],
    "chat_template": [""],
    "chat_template_kwargs": [{}],
    "embed_dtype": ["float32"],
    "endianness": ["native", "little"],
    "instruction": [""],
    "max_tokens_per_doc": [0],
    "max_tokens_per_query": [0],
    "messages": [],
    "padding": ["do_not_pad"],
    "truncation_side": ["right"],
}
IN_A_MESSAGE: Unsupported = {"audio": [], "function_call": []}
IN_STRUCTURED_OUTPUTS: Unsupported = {
    "disable_additional_properties": [False],
    "disable_any_whitespace": [False],
    "grammar": [],
    "structural_tag": [],
    "whitespace_pattern": [],
}


def refuse_unsupported(fields: Mapping[str, Any], unsupported: Unsupported, place: str = "") -> None:
    """`place` goes before the field's name in the error."""
    for name, neutral_values in unsupported.items():
        value = fields.get(name)
        if value is not None and value not in neutral_values:
            raise RequestError(f"{place}{name} is not supported. Leave it out.")
