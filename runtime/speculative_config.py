"""The value of --speculative-config. Its keys are vLLM's, and it validates them when it is made."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from hocket.runtime.errors import ConfigError
from hocket.runtime.json_options import json_object

MAX_DRAFTS = 15  # Decode attention takes up to 16 queries of a request.
MAX_LOOKUP = 32
METHODS = ("ngram", "draft_model", "mtp", "eagle3", "dflash", "dspark", "none")


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str | None = None  # By default it follows from the config of `model`.
    model: str | None = None
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    adaptive: bool = True
    rejection_sample_method: Literal["standard", "synthetic"] = "standard"
    synthetic_acceptance_length: float | None = None

    def __post_init__(self) -> None:
        self._check_method()
        _check_range("num_speculative_tokens", self.num_speculative_tokens, MAX_DRAFTS)
        _check_range("prompt_lookup_max", self.prompt_lookup_max, MAX_LOOKUP)
        _check_range("prompt_lookup_min", self.prompt_lookup_min, self.prompt_lookup_max or MAX_LOOKUP)
        _check_range("synthetic_acceptance_length", self.synthetic_acceptance_length, MAX_DRAFTS + 1)
        if (self.prompt_lookup_min or self.prompt_lookup_max) and self.method not in ("ngram", "none"):
            raise _error('prompt_lookup_min and prompt_lookup_max need "method": "ngram"')
        is_synthetic = self.rejection_sample_method == "synthetic"
        if is_synthetic != (self.synthetic_acceptance_length is not None):
            raise _error('synthetic_acceptance_length and "rejection_sample_method": "synthetic" need each other')

    def to_json(self) -> str:
        """The keys that differ from their defaults, as the flag takes them."""
        values = dataclasses.asdict(self).items()
        changed = {key: value for key, value in values if value != getattr(SpeculativeConfig, key)}
        return msgspec.json.encode(changed).decode()

    def _check_method(self) -> None:
        if self.method is None:
            return
        if self.method not in METHODS:
            raise _error(f"the method {self.method!r:.80} is not supported. These are: {', '.join(METHODS)}")
        if self.method == "ngram" and self.model:
            raise _error("the method ngram takes no model")
        if self.method not in ("ngram", "mtp", "none") and not self.model:
            raise _error(f"the method {self.method} needs a model: a name on the hub, or a folder")


def parse_speculative_config(value: Any) -> SpeculativeConfig:
    """Takes a dict, or its JSON."""
    if isinstance(value, SpeculativeConfig):
        return value
    settings = json_object("speculative_config", value, example='{"method": "ngram"}')

    types = {field.name: field.type for field in dataclasses.fields(SpeculativeConfig)}
    values = {}
    for key, given in settings.items():
        if key not in types:
            raise _error(f"the key {key!r:.80} is unknown. These are known: {', '.join(types)}")
        try:
            values[key] = msgspec.convert(_plain_value(key, given), types[key], strict=False)
        except msgspec.ValidationError as error:
            raise _error(f"{key} is invalid: {error}") from None
    return SpeculativeConfig(**values)


def _plain_value(key: str, value: Any) -> Any:
    """vLLM also names MTP by its family, as in deepseek_mtp. A model may be a path object."""
    if key == "method" and isinstance(value, str) and value.endswith("_mtp"):
        return "mtp"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _check_range(key: str, value: float | None, most: int) -> None:
    if value is not None and not 1 <= value <= most:
        raise _error(f"{key} must be from 1 to {most}, not {value}")


def _error(problem: str) -> ConfigError:
    return ConfigError(f"In --speculative-config, {problem}.")
