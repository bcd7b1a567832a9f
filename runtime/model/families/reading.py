"""Reads the plain decoder from a config, and applies the differences from it that several families have.

A family starts with `plain_decoder`, and passes the shape through the `with_*` functions that it needs.
"""

from collections.abc import Container, Iterable
from typing import Any

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Positive, Size
from hocket.runtime.model.kinds.decoder import DecoderKind
from hocket.runtime.model.rope_scaling import read_rope
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.gqa import GQASpec
from hocket.runtime.model.specs.mlp import MLPSpec
from hocket.runtime.model.specs.moe import ExpertNames, MoESpec
from hocket.runtime.model.specs.protocols import AttentionSpec, FeedForwardSpec, LayerSpec

# The kernels' name for each activation function that transformers names.
_GATES = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_LARGEST_HEAD_DIM = 256


def plain_decoder(
    config: ConfigFile,
    rope_theta: float = 1e4,
    norm_eps: float = 1e-6,
    head_dim: int | None = None,
    partial_rotary_factor: float | None = None,
) -> ModelShape:
    """A model like Llama, in which every layer has GQA and an MLP.

    The arguments are the family's defaults. Without `partial_rotary_factor`, RoPE must rotate all of a head.
    """
    hidden_size = config.get("hidden_size", Size)
    heads = config.get("num_attention_heads", Count)
    kv_heads = config.get("num_key_value_heads", Count, heads)
    positions = config.get("max_position_embeddings", Size)
    size = config.get("head_dim", Size, head_dim or hidden_size // heads)
    if heads % kv_heads:
        raise ConfigError(f"{config.name}: {heads} attention heads cannot share {kv_heads} key-value heads evenly.")
    if size % 2 or not 0 < size <= _LARGEST_HEAD_DIM:
        raise ConfigError(f"{config.name}: the head size must be even and at most {_LARGEST_HEAD_DIM}, not {size}.")
    rope = read_rope(config, size, positions, rope_theta, partial_rotary_factor)
    vocab_size = config.get("vocab_size", Size)
    intermediate_size = config.get("intermediate_size", Size)
    layer = LayerSpec(
        attention=GQASpec(hidden_size, heads=heads, kv_heads=kv_heads, head_dim=size, scale=size**-0.5, rope=rope),
        feed_forward=MLPSpec(hidden_size, intermediate_size),
    )
    return ModelShape(
        kind=DecoderKind(),
        layer_specs=(layer,) * config.get("num_hidden_layers", Count),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        max_positions=max(positions, rope.scaled_context),
        norm_eps=config.get("rms_norm_eps", Positive, norm_eps),
        gate=gate_of(config),
        tied_head=config.get("tie_word_embeddings", bool, False),
        dtype=config.get("dtype|torch_dtype", str, None),
    )


def with_defaults(config: ConfigFile, **defaults: object) -> ConfigFile:
    """The config, with these values for keys that it lacks."""
    return ConfigFile(config.name, defaults | config.values)


def with_overrides(config: ConfigFile, **overrides: object) -> ConfigFile:
    """The config, with these values in place of its own."""
    return ConfigFile(config.name, config.values | overrides)


def gate_of(config: ConfigFile, key: str = "hidden_act", default: str = "silu") -> str:
    """The activation function of a gated MLP."""
    return _supported_gate(config, key, config.get(key, str, default))


def activation_of(config: ConfigFile, name: str) -> str:
    """The activation function of an MLP that may have no gate."""
    return name if name == "relu" else _supported_gate(config, "The activation", name)


def _supported_gate(config: ConfigFile, key: str, activation: str) -> str:
    if activation not in _GATES:
        raise ConfigError(f"{key} {activation!r} in {config.name} is not supported. These are: {', '.join(_GATES)}.")
    return _GATES[activation]


def with_attention(shape: ModelShape, attention: AttentionSpec, layers: Container[int] | None = None) -> ModelShape:
    """Gives those layers this attention, or by default all layers."""
    specs = [
        replace(spec, attention=attention) if layers is None or layer in layers else spec
        for layer, spec in enumerate(shape.layer_specs)
    ]
    return replace(shape, layer_specs=tuple(specs))


def with_feed_forward(shape: ModelShape, block: FeedForwardSpec, layers: Container[int] | None = None) -> ModelShape:
    """Gives those layers this feed-forward block, or by default all layers."""
    specs = [
        replace(spec, feed_forward=block) if layers is None or layer in layers else spec
        for layer, spec in enumerate(shape.layer_specs)
    ]
    return replace(shape, layer_specs=tuple(specs))


def with_gqa_settings(shape: ModelShape, layers: Container[int] | None = None, **settings: Any) -> ModelShape:
    """Changes these fields of the GQASpec in those layers, or by default in all layers."""
    specs = list(shape.layer_specs)
    for layer, spec in enumerate(specs):
        if layers is None or layer in layers:
            assert isinstance(spec.attention, GQASpec)
            specs[layer] = replace(spec, attention=replace(spec.attention, **settings))
    return replace(shape, layer_specs=tuple(specs))


def with_attention_bias(shape: ModelShape, config: ConfigFile) -> ModelShape:
    bias = config.get("attention_bias", bool, False)
    return with_gqa_settings(shape, qkv_bias=bias, out_bias=bias)


def with_mlp_bias(shape: ModelShape, bias: bool) -> ModelShape:
    return with_feed_forward(shape, MLPSpec(shape.hidden_size, shape.intermediate_size, bias=bias))


def layers_of_type(config: ConfigFile, layer_type: str, default: Iterable[int]) -> frozenset[int]:
    """The layers that `layer_types` gives that type. All others must have full attention."""
    types = config.get("layer_types", list[str], None)
    layers = config.get("num_hidden_layers", Count)
    if not types:
        return frozenset(default)
    if len(types) != layers:
        raise ConfigError(f"layer_types in {config.name} lists {len(types)} layers, and the model has {layers}.")
    if unknown := set(types) - {layer_type, "full_attention"}:
        raise ConfigError(f"layer_types in {config.name} holds {min(unknown)!r}, which this family does not have.")
    return frozenset(layer for layer, listed in enumerate(types) if listed == layer_type)


def with_windows(
    shape: ModelShape, config: ConfigFile, layers: Iterable[int] | None = None, default_window: int | None = 4096
) -> ModelShape:
    """Gives those layers a sliding window, or by default all layers. `layer_types` takes precedence."""
    if "sliding_window" in config.values:
        default_window = None  # A null means that there is no window.
    window = config.get("sliding_window", Size, default_window)
    sliding = layers_of_type(config, "sliding_attention", range(shape.layers) if layers is None else layers)
    return with_gqa_settings(shape, sliding, window=window)


def with_experts(
    shape: ModelShape,
    config: ConfigFile,
    *spellings: ExpertNames,
    layers: Container[int] | None = None,
    **settings: Any,
) -> ModelShape:
    """Replaces the MLP of those layers, or by default of all layers, with experts. `settings` are MoESpec's fields."""
    count = config.get("num_experts|num_local_experts|n_routed_experts", Count)
    top_k = config.get("num_experts_per_tok", Count)
    if top_k > count:
        raise ConfigError(f"num_experts_per_tok in {config.name} is {top_k}, and there are only {count} experts.")
    settings.setdefault("intermediate_size", shape.intermediate_size)
    moe = MoESpec(hidden_size=shape.hidden_size, count=count, top_k=top_k, spellings=spellings, **settings)

    group_size, left_over = divmod(count, moe.groups)
    groups_of_one = group_size == 1 and moe.groups > 1
    if left_over or groups_of_one or moe.top_groups > moe.groups or top_k > group_size * moe.top_groups:
        raise ConfigError(
            f"n_group and topk_group in {config.name} do not fit: {top_k} of {count} experts cannot be chosen from "
            f"{moe.top_groups} of {moe.groups} equal groups of several."
        )
    return with_feed_forward(shape, moe, layers)
