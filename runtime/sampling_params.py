"""How to sample one request's answer."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from hocket.runtime.entries import bounded
from hocket.runtime.errors import RequestError
from hocket.runtime.structured_outputs import StructuredOutputsParams
from hocket.runtime.vllm_arguments import REFUSED_SAMPLING_FIELDS

MAX_CHOICES = 1024
MAX_LOGPROBS = 128
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024


@dataclass(frozen=True)
class _Number:
    """The values that a numeric parameter may have."""

    kind: type
    minimum: float = -math.inf
    maximum: float = math.inf
    optional: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Returns the value as a plain int or float."""
        if value is None and self.optional:
            return None
        if self.kind is int:
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if not isinstance(value, numbers.Integral):
                raise RequestError(f"{name} must be an integer, not {reprlib.repr(value)}.")
        elif not isinstance(value, numbers.Real):
            raise RequestError(f"{name} must be a number, not {reprlib.repr(value)}.")
        number: Any = value
        if self.minimum <= number <= self.maximum:
            return self.kind(number)
        if self.maximum == math.inf:
            raise RequestError(f"{name} must be at least {self.minimum}, not {value}.")
        raise RequestError(f"{name} must be from {self.minimum} to {self.maximum}, not {value}.")


# The bounds on floats keep every logit finite in float32.
_NUMBERS = {
    "n": _Number(int, 1, MAX_CHOICES),
    "max_tokens": _Number(int, minimum=1, optional=True),
    "min_tokens": _Number(int, minimum=0),
    "temperature": _Number(float, 0, 1e6),
    "top_k": _Number(int, minimum=-1),
    "top_p": _Number(float, 0, 1),
    "min_p": _Number(float, 0, 1),
    "seed": _Number(int, -(2**63), 2**64 - 1, optional=True),
    "presence_penalty": _Number(float, -2, 2),
    "frequency_penalty": _Number(float, -2, 2),
    "repetition_penalty": _Number(float, 1e-6, 1e6),
    "logprobs": _Number(int, 0, MAX_LOGPROBS, optional=True),
    "prompt_logprobs": _Number(int, 0, MAX_LOGPROBS, optional=True),
    "truncate_prompt_tokens": _Number(int, minimum=-1, optional=True),
}
_TOKEN_ID = _Number(int)
_BIAS = _Number(float, -100, 100)


@dataclass(kw_only=True)
class SamplingParams:
    """See docs/sampling.md. A value is checked whenever it is set, and token ids when a request is sent to a model.

    Fields that depend on each other are checked by the constructor and by `clone`, so they can change in any order.
    A request runs with a clone.
    """

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None

    # The rest are vLLM's, and are not applied. `best_of` may repeat `n`, and vllm_arguments.py has the others' rules.
    best_of: Any = field(default=None, repr=False)
    flat_logprobs: Any = field(default=False, repr=False)
    output_kind: Any = field(default=None, repr=False)
    output_text_buffer_length: Any = field(default=0, repr=False)
    routed_experts_prompt_start: Any = field(default=0, repr=False)
    skip_clone: Any = field(default=False, repr=False)
    spaces_between_special_tokens: Any = field(default=True, repr=False)
    stream_interval: Any = field(default=None, repr=False)
    allowed_token_ids: Any = field(default=None, repr=False)
    bad_words: Any = field(default=None, repr=False)
    extra_args: Any = field(default=None, repr=False)
    guided_decoding: Any = field(default=None, repr=False)
    logits_processors: Any = field(default=None, repr=False)
    logprob_token_ids: Any = field(default=None, repr=False)
    prompt_logprob_start: Any = field(default=None, repr=False)
    prompt_logprob_token_ids: Any = field(default=None, repr=False)
    repetition_detection: Any = field(default=None, repr=False)
    skip_reading_prefix_cache: Any = field(default=None, repr=False)
    thinking_token_budget: Any = field(default=None, repr=False)
    trace_decode_token_ids: Any = field(default=None, repr=False)
    watermarking: Any = field(default=None, repr=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"SamplingParams has no field {name!r}.")
        super().__setattr__(name, _checked_value(name, value))

    def __post_init__(self) -> None:
        if self.stop and not self.detokenize:
            raise RequestError("stop needs the text: set detokenize=True, or use stop_token_ids.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).")
        if self.structured_outputs is not None and (self.ignore_eos or self.min_tokens):
            raise RequestError("structured_outputs decides where an answer ends. Drop ignore_eos and min_tokens.")
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported, unless it equals n.")

    def clone(self) -> Self:
        """Returns a copy that has passed all checks, with its own `stop`, `stop_token_ids` and `logit_bias`."""
        return replace(self)


def _checked_value(name: str, value: Any) -> Any:
    """Returns what a field stores for this value. Lists and mappings are copied."""
    if name in _NUMBERS:
        value = _NUMBERS[name].check(name, value)
    elif name in REFUSED_SAMPLING_FIELDS:
        REFUSED_SAMPLING_FIELDS[name].check(name, value)
        return None
    match name:
        case "logit_bias":
            return _checked_logit_bias(value)
        case "stop":
            return _checked_stops(value)
        case "stop_token_ids":
            return [_TOKEN_ID.check("Each of stop_token_ids", token) for token in _checked_list(name, value)]
        case "seed" if value is not None:
            return _signed_seed(value)
        case "structured_outputs" if value is not None:
            return StructuredOutputsParams.of(value)
        case "top_p" if value == 0:
            raise RequestError("top_p must be above 0. For the likeliest token, set temperature to 0.")
        case "truncate_prompt_tokens" if value == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1 for as many as fit.")
    return value


def _signed_seed(seed: int) -> int | None:
    """Seeds travel as signed 64-bit integers, and programs often draw unsigned ones. As in vLLM, -1 means no seed."""
    if seed == -1:
        return None
    if seed == 2**64 - 1:  # It would become -1.
        return 2**63 - 1
    return seed if seed < 2**63 else seed - 2**64


def _checked_logit_bias(logit_bias: Any) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping | None):
        raise RequestError("logit_bias must map token ids to numbers.")
    return {
        _TOKEN_ID.check("A key of logit_bias", token): _BIAS.check("A value of logit_bias", bias)
        for token, bias in bounded("logit_bias", logit_bias or {}).items()
    }


def _checked_stops(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else _checked_list("stop", stop)
    valid = (isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stops)
    if len(stops) > MAX_STOPS or not all(valid):
        raise RequestError(f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters.")
    return stops


def _checked_list(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple | set | range | None):
        raise RequestError(f"{name} must be a list, not {reprlib.repr(values)}.")
    return list(bounded(name, values or ()))
