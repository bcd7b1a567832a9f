"""Reads generation_config.json. A setting that would change the tokens becomes a default of requests, or is refused."""

from typing import Any

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError, RequestError
from hocket.runtime.model.config_file import ConfigFile, Size
from hocket.runtime.model.kinds.encoder_decoder import EncoderDecoderKind
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.sampling_params import SamplingParams

GENERATION_CONFIG = "generation_config.json"
_SAMPLING_PARAMS = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "skip_special_tokens": bool,
}
DEFAULT_KEYS = frozenset({*_SAMPLING_PARAMS, "max_new_tokens", "do_sample"})
# The settings of transformers that hocket does not have, each with the values at which it does nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "bad_words_ids": ([],),
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "min_length": (0, 1),
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beam_groups": (1,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": ([], {}),
    "stop_strings": ([],),
    "suppress_tokens": ([],),
    "token_healing": (False,),
    "top_h": (),
    "typical_p": (1,),
    "watermarking_config": (),
}


def sampling_defaults(generation: ConfigFile) -> dict[str, Any]:
    """The arguments of SamplingParams that apply to requests that do not give their own."""
    for key, neutral in _UNSUPPORTED.items():
        value = generation.values.get(key)
        if value is not None and value not in neutral:
            raise ConfigError(
                f"{key} in {generation.name} is {value!r:.80}, which is not supported. To sample without it, remove it."
            )
    given = {key: generation.get(key, kind, None) for key, kind in _SAMPLING_PARAMS.items()}
    given["max_tokens"] = generation.get("max_new_tokens", Size, None)
    if not generation.get("do_sample", bool, True):
        given["temperature"] = 0.0
    defaults = {key: value for key, value in given.items() if value is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"{generation.name}: {error}") from None
    return defaults


def with_start_token(shape: ModelShape, generation: ConfigFile) -> ModelShape:
    """Sets the first token of an encoder-decoder's answers. generation_config.json overrides config.json."""
    if not isinstance(shape.kind, EncoderDecoderKind):
        return shape
    token = generation.get("decoder_start_token_id", int, shape.kind.start_token)
    if not 0 <= token < shape.vocab_size:
        raise ConfigError(f"decoder_start_token_id in {generation.name} is outside the vocabulary.")
    return replace(shape, kind=replace(shape.kind, start_token=token))


def eos_token_ids(*files: ConfigFile) -> frozenset[int]:
    """Every end-of-sequence id that any of the files names."""
    found: set[int] = set()
    for file in files:
        ids = file.get("eos_token_id", int | list[int], [])
        found.update([ids] if isinstance(ids, int) else ids)
    return frozenset(found)
