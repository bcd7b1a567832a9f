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

MAX_CHOICES, MAX_LOGPROBS, MAX_STOPS, MAX_STOP_LENGTH = 1024, 128, 256, 1024

# name: kind, least, most, whether None is allowed. The bounds on floats keep every score finite in float32.
_NUMBERS: dict[str, tuple[type, float, float, bool]] = {
    "n": (int, 1, MAX_CHOICES, False),
    "max_tokens": (int, 1, math.inf, True),
    "min_tokens": (int, 0, math.inf, False),
    "temperature": (float, 0, 1e6, False),
    "top_k": (int, -1, math.inf, False),
    "top_p": (float, 0, 1, False),
    "min_p": (float, 0, 1, False),
    "seed": (int, -(2**63), 2**64 - 1, True),
    "presence_penalty": (float, -2, 2, False),
    "frequency_penalty": (float, -2, 2, False),
    "repetition_penalty": (float, 1e-6, 1e6, False),
    "logprobs": (int, 0, MAX_LOGPROBS, True),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS, True),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Checked when made; token ids are checked against the model when a request is sent. See docs/sampling.md."""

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
        checked: dict[str, Any] = {
            name: _number(name, getattr(self, name), kind, least, most)
            for name, (kind, least, most, optional) in _NUMBERS.items()
            if not (optional and getattr(self, name) is None)
        }
        if not isinstance(self.logit_bias, Mapping | None):
            raise RequestError("logit_bias must map token ids to numbers.")
        checked["logit_bias"] = {
            _number("A key of logit_bias", token, int): _number("A value of logit_bias", bias, float, -100, 100)
            for token, bias in bounded("logit_bias", self.logit_bias or {}).items()
        }
        ids = _listed("stop_token_ids", self.stop_token_ids)
        checked["stop_token_ids"] = [_number("Each of stop_token_ids", token, int) for token in ids]
        checked["stop"] = stops = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        if len(stops) > MAX_STOPS or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops):
            raise RequestError(f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters.")
        if stops and not self.detokenize:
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
            object.__setattr__(self, name, value)


def _signed_seed(seed: int) -> int | None:
    """Seeds travel as signed 64-bit integers, and programs often draw unsigned ones. As in vLLM, -1 means no seed."""
    if seed == -1:
        return None
    if seed == 2**64 - 1:  # It would become -1.
        return 2**63 - 1
    return seed if seed < 2**63 else seed - 2**64


def _number(name: str, value: Any, kind: type, least: float = -math.inf, most: float = math.inf) -> Any:
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise RequestError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {reprlib.repr(value)}.")
    number: Any = value
    if not least <= number <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise RequestError(f"{name} must be {bounds}, not {value}.")
    return kind(value)


def _listed(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple | set | range | None):
        raise RequestError(f"{name} must be a list, not {reprlib.repr(values)}.")
    return list(bounded(name, values or ()))
