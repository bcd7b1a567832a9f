"""Qwen3-Next and Qwen3.5, in which most layers have a gated delta net in place of attention."""

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Size, choice, require
from hocket.runtime.model.families.qwen import with_qwen_experts
from hocket.runtime.model.families.reading import decoder, layers_of, with_attention_bias, with_defaults
from hocket.runtime.model.shape import GatedDeltaShape, ModelShape, SharedExpert


def _hybrid(config: ConfigFile, interleaved: bool) -> ModelShape:
    config = with_defaults(config, num_key_value_heads=2)
    require(config, hidden_act="silu", attn_output_gate=True)
    choice(config, "output_gate_type", ("silu", "swish"), "silu")  # They are two names of one function.
    shape = with_attention_bias(decoder(config, head_dim=256, turning=0.25), config)
    every = config.get("full_attention_interval", Size, 4)
    delta = GatedDeltaShape(
        layers=layers_of(config, "linear_attention", [i for i in range(shape.layers) if (i + 1) % every]),
        key_heads=config.get("linear_num_key_heads", Count),
        value_heads=config.get("linear_num_value_heads", Count),
        key_size=config.get("linear_key_head_dim", Size),
        value_size=config.get("linear_value_head_dim", Size),
        conv_kernel_size=config.get("linear_conv_kernel_dim", Size),
        interleaved=interleaved,
    )
    if (
        delta.value_heads % delta.key_heads
        or max(delta.key_size, delta.value_size) > 128
        or not 1 < delta.conv_kernel_size <= 8
    ):
        raise ConfigError(
            f"{config.name}: linear attention needs value heads that share its key heads evenly, heads of at most 128 "
            "channels, and a convolution over 2 to 8 tokens."
        )
    if len(delta.layers) == shape.layers:
        raise ConfigError(f"{config.name}: at least one layer must have full attention.")
    return replace(shape, delta=delta, qk_norm=True, gated_attention=True, norm_offset=1.0)


def _with_gated_shared_expert(shape: ModelShape, config: ConfigFile, normalize: bool) -> ModelShape:
    inner = config.get("shared_expert_intermediate_size", Size)
    return with_qwen_experts(shape, config, normalize=normalize, shared=SharedExpert("shared_expert", inner, True))


def qwen3_next(config: ConfigFile) -> ModelShape:
    return _with_gated_shared_expert(_hybrid(config, True), config, config.get("norm_topk_prob", bool, True))


def qwen3_5(config: ConfigFile) -> ModelShape:
    return _hybrid(with_defaults(config, num_key_value_heads=4), False)


def qwen3_5_moe(config: ConfigFile) -> ModelShape:
    config = with_defaults(config, intermediate_size=config.get("shared_expert_intermediate_size", Size))
    return _with_gated_shared_expert(_hybrid(config, False), config, True)
