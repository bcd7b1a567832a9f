"""Reads the layers of a drafter that has a checkpoint of its own, in its authors' format or that of `speculators`.

`speculators` keeps a drafter's settings at the top of config.json, and nests those of its layers.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Size, absent, choice
from hocket.runtime.model.families.reading import (
    plain_decoder,
    with_attention_bias,
    with_gqa_settings,
    with_mlp_bias,
    with_windows,
)
from hocket.runtime.model.quantization.methods import read_rules
from hocket.runtime.model.quantization.rules import resolve
from hocket.runtime.model.shape import ModelShape

# A drafter's files have no "model." before their names. The tensors that are left out serve only in training.
_STORED_PREFIXES = (
    ("layers.", "model.layers."),
    ("midlayer.", "model.layers.0."),
    ("embed_tokens.", "model.embed_tokens."),
    ("norm.", "model.norm."),
    ("t2d", None),
    ("verifier_lm_head.", None),
    ("verifier_norm.", None),
    ("", ""),
)


def speculators_method(config: ConfigFile) -> str | None:
    """The method that a config of `speculators` names, or None for any other config."""
    method: str | None = config.get("speculators_model_type", str, None)
    return method


def layer_config(config: ConfigFile) -> ConfigFile:
    """The settings of the drafter's layers."""
    if not speculators_method(config):
        return config
    return ConfigFile(config.name, config.get("transformer_layer_config", dict[str, Any]))


def read_layers(target: ModelShape, config: ConfigFile, outside_layers: Sequence[str] = ("fc",)) -> ModelShape:
    """The drafter's dense layers, with the vocabulary of its head. Raises if they were made for another target.

    `outside_layers` names its other matrices, which a quantization config may refer to.
    """
    layers = layer_config(config)
    absent(layers, "per_layer_config")
    has_head_norms = choice(layers, "model_type", ("llama", "qwen3"), "llama") == "qwen3"
    shape = plain_decoder(layers, head_dim=128 if has_head_norms else None, partial_rotary_factor=1.0)
    shape = with_gqa_settings(with_attention_bias(shape, layers), qk_norm=has_head_norms)
    shape = with_mlp_bias(shape, not has_head_norms and layers.get("mlp_bias", bool, False))
    if layers.get("use_sliding_window", bool, True):
        shape = with_windows(shape, layers, layers=(), default_window=None)
    check_fits(target, config, shape.vocab_size, config.get("target_hidden_size", Size, shape.hidden_size))

    draft_vocab_size = config.get("draft_vocab_size", Size, shape.vocab_size)
    if draft_vocab_size > target.vocab_size:
        raise ConfigError(
            f"draft_vocab_size in {config.name} is {draft_vocab_size}, and the model's vocabulary has only "
            f"{target.vocab_size} tokens. Use a drafter that was trained for this model."
        )
    shape = replace(
        shape,
        vocab_size=draft_vocab_size,
        max_positions=target.max_positions,  # Beyond the length that it was trained on, it only drafts less well.
        tied_head=False,
        logit_scale=layers.get("logit_scale", float, 1.0),
        stored_prefixes=_STORED_PREFIXES,
    )
    rules = read_rules(config)
    return replace(shape, quantization=resolve(rules, shape, outside_layers)) if rules else shape


def check_fits(target: ModelShape, config: ConfigFile, vocab_size: int, hidden_size: int) -> None:
    """The sizes are those of the model that the drafter was made for."""
    if vocab_size != target.vocab_size:
        raise ConfigError(
            f"{config.name} describes a drafter for a vocabulary of {vocab_size} tokens, and the model has "
            f"{target.vocab_size}. Use a drafter that was trained for this model."
        )
    if hidden_size != target.hidden_size:
        raise ConfigError(
            f"{config.name} describes a drafter for a hidden size of {hidden_size}, and the model's is "
            f"{target.hidden_size}. Use a drafter that was trained for this model."
        )


def checked_feature_layers(target: ModelShape, config: ConfigFile, layers: Sequence[int]) -> tuple[int, ...]:
    """`layers` are numbered as in `DrafterSpec.feature_layers`."""
    in_range = all(0 <= layer <= target.layers for layer in layers)
    if not layers or not in_range or len(set(layers)) < len(layers):
        raise ConfigError(
            f"{config.name} describes a drafter that reads the inputs of layers {list(layers)}. They must all differ, "
            f"and the model has {target.layers} layers. Use a drafter that was trained for this model."
        )
    return tuple(layers)
