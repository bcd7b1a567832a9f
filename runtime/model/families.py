"""From `config.json` to a model's shape. Each family states how it differs from the plain decoder."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Positive, Size
from hocket.runtime.model.quantization_methods import read_rules
from hocket.runtime.model.quantization_rules import resolve
from hocket.runtime.model.rope_scaling import read_rope
from hocket.runtime.model.shape import ExpertNames, ExpertsShape, ModelShape

_GATES = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def _decoder(config: ConfigFile, theta: float = 1e4, eps: float = 1e-6, head_size: int | None = None) -> ModelShape:
    hidden, heads = config.get("hidden_size", Size), config.get("num_attention_heads", Count)
    kv_heads, positions = config.get("num_key_value_heads", Count, heads), config.get("max_position_embeddings", Size)
    size = config.get("head_dim", Size, head_size or hidden // heads)
    if heads % kv_heads:
        raise ConfigError(f"{config.name}: {heads} attention heads cannot share {kv_heads} key-value heads evenly.")
    if size % 2 or not 0 < size <= 256:
        raise ConfigError(f"{config.name}: the head size must be even and at most 256, not {size}.")
    if (activation := config.get("hidden_act", str, "silu")) not in _GATES:
        raise ConfigError(
            f"hidden_act {activation!r} in {config.name} is not supported. These are: {', '.join(_GATES)}."
        )
    rope = read_rope(config, size, positions, theta)
    return ModelShape(
        vocabulary=config.get("vocab_size", Size),
        hidden=hidden,
        inner=config.get("intermediate_size", Size),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        windows=(None,) * config.get("num_hidden_layers", Count),
        max_positions=max(positions, rope.reach),
        rope=rope,
        norm_eps=config.get("rms_norm_eps", Positive, eps),
        gate=_GATES[activation],
        tied_head=config.get("tie_word_embeddings", bool, False),
        dtype=config.get("dtype|torch_dtype", str, None),
        attention_scale=size**-0.5,
    )


def _with_attention_bias(shape: ModelShape, config: ConfigFile) -> ModelShape:
    bias = config.get("attention_bias", bool, False)
    return replace(shape, qkv_bias=bias, out_bias=bias)


def _with_windows(shape: ModelShape, config: ConfigFile, first: int = 0, usual: int | None = 4096) -> ModelShape:
    """Layers from `first` on slide, unless the config lists them. A null window is none; an absent one is `usual`."""
    window = config.get("sliding_window", Size, None if "sliding_window" in config.values else usual)
    kinds = config.get("layer_types", list[Literal["full_attention", "sliding_attention"]], None)
    if kinds and len(kinds) != shape.layers:
        raise ConfigError(f"layer_types in {config.name} lists {len(kinds)} layers, and the model has {shape.layers}.")
    sliding = [kind == "sliding_attention" for kind in kinds] if kinds else [i >= first for i in range(shape.layers)]
    return replace(shape, windows=tuple(window if slides else None for slides in sliding))


def _with_qwen_windows(shape: ModelShape, config: ConfigFile, first: int) -> ModelShape:
    return _with_windows(shape, config, first) if config.get("use_sliding_window", bool, False) else shape


def _with_experts(shape: ModelShape, config: ConfigFile, *spellings: ExpertNames, **differences: Any) -> ModelShape:
    count = config.get("num_experts|num_local_experts|n_routed_experts", Count)
    top_k = config.get("num_experts_per_tok", Count)
    if top_k > count:
        raise ConfigError(f"num_experts_per_tok in {config.name} is {top_k}, and there are only {count} experts.")
    experts = ExpertsShape(count, top_k, shape.inner, True, frozenset(range(shape.layers)), spellings)
    return replace(shape, experts=replace(experts, **differences))


def _stacked(block: str, router: str = "gate") -> ExpertNames:
    return ExpertNames(f"{block}.{router}.weight", f"{block}.experts.gate_up_proj", None, f"{block}.experts.down_proj")


def _separate(block: str, *projections: str) -> ExpertNames:
    return ExpertNames(f"{block}.gate.weight", *(f"{block}.experts.{{}}.{name}.weight" for name in projections))


def _switched(block: str, router: str = "gate") -> ExpertNames:
    """As MLX has them."""
    projections = (f"{block}.switch_mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
    return ExpertNames(f"{block}.{router}.weight", *projections)


def llama(config: ConfigFile) -> ModelShape:
    return replace(_with_attention_bias(_decoder(config), config), mlp_bias=config.get("mlp_bias", bool, False))


def mistral(config: ConfigFile) -> ModelShape:
    return _with_windows(_decoder(config), config)


def mixtral(config: ConfigFile) -> ModelShape:
    shape = _with_windows(_decoder(config, theta=1e6, eps=1e-5), config, usual=None)
    block = "block_sparse_moe"
    renamed = _separate(block, "gate_proj", "up_proj", "down_proj")  # by llmcompressor
    return _with_experts(shape, config, _separate(block, "w1", "w3", "w2"), _stacked("mlp"), renamed, _switched(block))


def qwen2(config: ConfigFile) -> ModelShape:
    shape = replace(_decoder(config), qkv_bias=True)
    return _with_qwen_windows(shape, config, config.get("max_window_layers", int, 28))


def qwen3(config: ConfigFile) -> ModelShape:
    shape = replace(_with_attention_bias(_decoder(config, head_size=128), config), qk_norm=True)
    return _with_qwen_windows(shape, config, config.get("max_window_layers", int, 28))


def qwen3_moe(config: ConfigFile) -> ModelShape:
    shape = _with_qwen_windows(replace(_with_attention_bias(_decoder(config), config), qk_norm=True), config, 0)
    step, dense = config.get("decoder_sparse_step", Size, 1), config.get("mlp_only_layers", set[int], set())
    return _with_experts(
        shape,
        config,
        _separate("mlp", "gate_proj", "up_proj", "down_proj"),
        _stacked("mlp"),
        _switched("mlp"),
        inner=config.get("moe_intermediate_size", Size),
        normalize=config.get("norm_topk_prob", bool, False),
        layers=frozenset(range(step - 1, shape.layers, step)) - dense,
    )


def granite_moe(config: ConfigFile) -> ModelShape:
    shape = replace(
        _with_attention_bias(_decoder(config), config),
        attention_scale=config.get("attention_multiplier", Positive, 1.0),
        embedding_scale=config.get("embedding_multiplier", Positive, 1.0),
        residual_scale=config.get("residual_multiplier", Positive, 1.0),
        logit_scale=1 / config.get("logits_scaling", Positive, 1.0),
    )
    router, gate_up, down = (f"block_sparse_moe.{n}.weight" for n in ("router.layer", "input_linear", "output_linear"))
    others = _stacked("block_sparse_moe", "router"), _switched("block_sparse_moe", "router.layer")
    return _with_experts(shape, config, ExpertNames(router, gate_up, None, down), *others)


FAMILIES: dict[str, Callable[[ConfigFile], ModelShape]] = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "MixtralForCausalLM": mixtral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
    "Qwen3MoeForCausalLM": qwen3_moe,
    "GraniteMoeForCausalLM": granite_moe,
}


def read_shape(config: ConfigFile) -> ModelShape:
    names = config.get("architectures", list[str])
    if not names or names[0] not in FAMILIES:
        raise ConfigError(f"The architecture {names} is not supported. These are: {', '.join(FAMILIES)}.")
    shape, rules = FAMILIES[names[0]](config), read_rules(config)
    return replace(shape, quantization=resolve(rules, shape)) if rules else shape
