"""The plain decoder's shape, and the differences from it that several families read alike."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Positive, Size
from hocket.runtime.model.rope_scaling import read_rope
from hocket.runtime.model.shape import ExpertNames, ExpertsShape, ModelShape

_GATES = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def with_defaults(config: ConfigFile, **usual: object) -> ConfigFile:
    return ConfigFile(config.name, usual | config.values)


def gate_of(config: ConfigFile, key: str = "hidden_act", usual: str = "silu") -> str:
    return _gate(config, key, config.get(key, str, usual))


def _gate(config: ConfigFile, key: str, activation: str) -> str:
    if activation not in _GATES:
        raise ConfigError(f"{key} {activation!r} in {config.name} is not supported. These are: {', '.join(_GATES)}.")
    return _GATES[activation]


def activation_of(config: ConfigFile, name: str) -> str:
    """Of an MLP that may have no gate."""
    return name if name == "relu" else _gate(config, "The activation", name)


def decoder(
    config: ConfigFile,
    theta: float = 1e4,
    eps: float = 1e-6,
    head_dim: int | None = None,
    turning: float | None = None,
) -> ModelShape:
    """The arguments are a family's defaults. `turning` is the share of a head that RoPE turns, unless always all."""
    hidden, heads = config.get("hidden_size", Size), config.get("num_attention_heads", Count)
    kv_heads, positions = config.get("num_key_value_heads", Count, heads), config.get("max_position_embeddings", Size)
    size = config.get("head_dim", Size, head_dim or hidden // heads)
    if heads % kv_heads:
        raise ConfigError(f"{config.name}: {heads} attention heads cannot share {kv_heads} key-value heads evenly.")
    if size % 2 or not 0 < size <= 256:
        raise ConfigError(f"{config.name}: the head size must be even and at most 256, not {size}.")
    rope = read_rope(config, size, positions, theta, turning)
    return ModelShape(
        vocab_size=config.get("vocab_size", Size),
        hidden_size=hidden,
        intermediate_size=config.get("intermediate_size", Size),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size,
        windows=(None,) * config.get("num_hidden_layers", Count),
        max_positions=max(positions, rope.max_distance),
        rope=rope,
        norm_eps=config.get("rms_norm_eps", Positive, eps),
        gate=gate_of(config),
        tied_head=config.get("tie_word_embeddings", bool, False),
        dtype=config.get("dtype|torch_dtype", str, None),
        attention_scale=size**-0.5,
    )


def with_attention_bias(shape: ModelShape, config: ConfigFile) -> ModelShape:
    bias = config.get("attention_bias", bool, False)
    return replace(shape, qkv_bias=bias, out_bias=bias)


def layers_of(config: ConfigFile, kind: str, usual: Iterable[int]) -> frozenset[int]:
    """Those of that kind. All others must have full attention."""
    kinds, layers = config.get("layer_types", list[str], None), config.get("num_hidden_layers", Count)
    if not kinds:
        return frozenset(usual)
    if len(kinds) != layers:
        raise ConfigError(f"layer_types in {config.name} lists {len(kinds)} layers, and the model has {layers}.")
    if unknown := set(kinds) - {kind, "full_attention"}:
        raise ConfigError(f"layer_types in {config.name} holds {min(unknown)!r}, which this family does not have.")
    return frozenset(i for i, each in enumerate(kinds) if each == kind)


def with_windows(
    shape: ModelShape, config: ConfigFile, layers: Iterable[int] | None = None, usual: int | None = 4096
) -> ModelShape:
    """Those layers or all slide, unless the config lists them. A null window is none; an absent one is `usual`."""
    window = config.get("sliding_window", Size, None if "sliding_window" in config.values else usual)
    sliding = layers_of(config, "sliding_attention", range(shape.layers) if layers is None else layers)
    return replace(shape, windows=tuple(window if i in sliding else None for i in range(shape.layers)))


def with_experts(shape: ModelShape, config: ConfigFile, *spellings: ExpertNames, **differences: Any) -> ModelShape:
    count = config.get("num_experts|num_local_experts|n_routed_experts", Count)
    top_k = config.get("num_experts_per_tok", Count)
    if top_k > count:
        raise ConfigError(f"num_experts_per_tok in {config.name} is {top_k}, and there are only {count} experts.")
    experts = ExpertsShape(count, top_k, shape.intermediate_size, True, frozenset(range(shape.layers)), spellings)
    experts = replace(experts, **differences)
    each, left = divmod(count, experts.groups)
    if left or experts.top_groups > experts.groups or top_k > each * experts.top_groups or each == 1 < experts.groups:
        raise ConfigError(
            f"n_group and topk_group in {config.name} do not fit: {top_k} of {count} experts cannot be chosen from "
            f"{experts.top_groups} of {experts.groups} equal groups of several."
        )
    return replace(shape, experts=experts)


def stacked(block: str, router: str = "gate") -> ExpertNames:
    return ExpertNames(f"{block}.{router}.weight", f"{block}.experts.gate_up_proj", None, f"{block}.experts.down_proj")


def separate(block: str, *projections: str) -> ExpertNames:
    return ExpertNames(f"{block}.gate.weight", *(f"{block}.experts.{{}}.{name}.weight" for name in projections))


def switched(block: str, router: str = "gate") -> ExpertNames:
    """As MLX has them."""
    projections = (f"{block}.switch_mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
    return ExpertNames(f"{block}.{router}.weight", *projections)


def usual_spellings() -> tuple[ExpertNames, ...]:
    return separate("mlp", "gate_proj", "up_proj", "down_proj"), stacked("mlp"), switched("mlp")
