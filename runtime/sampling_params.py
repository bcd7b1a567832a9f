"""How to sample one request's answer."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hocket.runtime.entries import bounded
from hocket.runtime.errors import RequestError
from hocket.runtime.structured_outputs import StructuredOutputsParams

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
}
_TOKEN_ID = _Number(int)
_BIAS = _Number(float, -100, 100)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """See docs/sampling.md. Values are checked here, and token ids when a request is sent to a model."""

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

    def __post_init__(self) -> None:
        checked = {name: number.check(name, getattr(self, name)) for name, number in _NUMBERS.items()}
        checked["logit_bias"] = _checked_logit_bias(self.logit_bias)
        checked["stop_token_ids"] = [
            _TOKEN_ID.check("Each of stop_token_ids", token)
            for token in _checked_list("stop_token_ids", self.stop_token_ids)
        ]
        checked["stop"] = _checked_stops(self.stop)
        if checked["stop"] and not self.detokenize:
            raise RequestError("stop needs the text: set detokenize=True, or use stop_token_ids.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).")
        if self.seed is not None:
            checked["seed"] = _signed_seed(checked["seed"])
        if self.top_p == 0:
            raise RequestError("top_p must be above 0. For the likeliest token, set temperature to 0.")
        if self.structured_outputs is not None:
            checked["structured_outputs"] = StructuredOutputsParams.of(self.structured_outputs)
            if self.ignore_eos or self.min_tokens:
                raise RequestError("structured_outputs decides where an answer ends. Drop ignore_eos and min_tokens.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)  # The class is frozen.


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
