"""What vLLM's Python interface takes and hocket does not apply. docs/api.md lists all of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hocket.runtime.errors import RequestError


@dataclass(frozen=True)
class Refusal:
    """Refuses any value of an argument, except None and those that ask for nothing."""

    advice: str = "Leave it out."
    neutral_values: tuple[Any, ...] = ()

    def check(self, name: str, value: Any) -> None:
        # Comparing the types first keeps an array from being compared with a list.
        is_neutral = any(type(value) is type(neutral) and value == neutral for neutral in self.neutral_values)
        if value is not None and not is_neutral:
            raise RequestError(f"{name} is not supported. {self.advice}")


# vLLM's other fields of SamplingParams cannot change an answer here, so they may have any value.
REFUSED_SAMPLING_FIELDS: Mapping[str, Refusal] = {
    "allowed_token_ids": Refusal("Use the choice of structured_outputs, or logit_bias."),
    "bad_words": Refusal("To ban single tokens, give them a logit_bias of -100.", ([],)),
    "extra_args": Refusal(neutral_values=({},)),
    "guided_decoding": Refusal("Use structured_outputs."),
    "logits_processors": Refusal("Use logit_bias or structured_outputs.", ([],)),
    "logprob_token_ids": Refusal("Ask for the likeliest tokens with logprobs.", ([],)),
    "prompt_logprob_start": Refusal("Use prompt_logprobs, which covers the whole prompt.", (0,)),
    "prompt_logprob_token_ids": Refusal("Ask for the likeliest tokens with prompt_logprobs."),
    "repetition_detection": Refusal("Limit the answer with max_tokens."),
    "skip_reading_prefix_cache": Refusal("Give the prompt a new cache_salt.", (False,)),
    "thinking_token_budget": Refusal("Limit the whole answer with max_tokens.", (-1,)),
    "trace_decode_token_ids": Refusal("Put the tokens in the prompt, and ask for prompt_logprobs."),
    "watermarking": Refusal(neutral_values=(False,)),
}
# These are arguments of `generate` and `chat`.
REFUSED_CALL_ARGUMENTS: Mapping[str, Refusal] = {
    "chat_template": Refusal("All calls use the template that the engine started with."),
    "chat_template_content_format": Refusal("A message's parts are joined into a string.", ("auto", "string")),
    "lora_request": Refusal("Merge the adapter into the checkpoint."),
    "mm_processor_kwargs": Refusal("Only text is read.", ({},)),
    "priority": Refusal("Calls take turns in the queue.", (0,)),
}
REFUSED_TOKENIZATION_KWARGS: Mapping[str, Refusal] = {
    "truncation_side": Refusal("A prompt always loses its start.", ("left",)),
}
REFUSED_PROMPT_KEYS: Mapping[str, Refusal] = {
    "decoder_prompt": Refusal("The decoder starts from the checkpoint's own start tokens."),
    "encoder_prompt": Refusal("Give the encoder's input as the prompt itself."),
    "multi_modal_data": Refusal("Only text is read.", ({},)),
    "prompt_embeds": Refusal("Send text or prompt_token_ids."),
    "token_type_ids": Refusal("To score a pair of texts, use score."),
}


def refuse_arguments(given: Mapping[str, Any], refusals: Mapping[str, Refusal]) -> None:
    """Checks arguments that hocket does not apply. One that the table lacks may only be None."""
    for name, value in given.items():
        refusals.get(name, Refusal()).check(name, value)
