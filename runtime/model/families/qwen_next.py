"""Qwen3-Next and Qwen3.5, in which most layers have a gated delta net in place of attention."""

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Size, choice, require
from hocket.runtime.model.families.qwen import with_qwen_experts
from hocket.runtime.model.families.reading import (
    layers_of_type,
    plain_decoder,
    with_attention,
    with_attention_bias,
    with_defaults,
    with_gqa_settings,
)
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.gated_delta_net import GatedDeltaNetSpec
from hocket.runtime.model.specs.moe import SharedExpert


def qwen3_next(config: ConfigFile) -> ModelShape:
    shape = _hybrid(config, interleaved=True)
    return _with_gated_shared_expert(shape, config, normalize=config.get("norm_topk_prob", bool, True))


def qwen3_5(config: ConfigFile) -> ModelShape:
    return _hybrid(with_defaults(config, num_key_value_heads=4), interleaved=False)


def qwen3_5_moe(config: ConfigFile) -> ModelShape:
    config = with_defaults(config, intermediate_size=config.get("shared_expert_intermediate_size", Size))
    return _with_gated_shared_expert(_hybrid(config, interleaved=False), config, normalize=True)


def _hybrid(config: ConfigFile, interleaved: bool) -> ModelShape:
    config = with_defaults(config, num_key_value_heads=2)
    require(config, hidden_act="silu", attn_output_gate=True)
    choice(config, "output_gate_type", ("silu", "swish"), "silu")  # They are two names of one function.
    shape = with_attention_bias(plain_decoder(config, head_dim=256, partial_rotary_factor=0.25), config)
    shape = with_gqa_settings(shape, qk_norm=True, gated=True)

    period = config.get("full_attention_interval", Size, 4)  # The last layer of each period has full attention.
    by_period = [layer for layer in range(shape.layers) if (layer + 1) % period]
    linear_layers = layers_of_type(config, "linear_attention", by_period)
    delta_net = _delta_net(config, shape.hidden_size, interleaved)
    if len(linear_layers) == shape.layers:
        raise ConfigError(f"{config.name}: at least one layer must have full attention.")
    return replace(with_attention(shape, delta_net, linear_layers), norm_offset=1.0)


def _delta_net(config: ConfigFile, hidden_size: int, interleaved: bool) -> GatedDeltaNetSpec:
    spec = GatedDeltaNetSpec(
        hidden_size=hidden_size,
        key_heads=config.get("linear_num_key_heads", Count),
        value_heads=config.get("linear_num_value_heads", Count),
        key_head_dim=config.get("linear_key_head_dim", Size),
        value_head_dim=config.get("linear_value_head_dim", Size),
        conv_kernel_size=config.get("linear_conv_kernel_dim", Size),
        interleaved=interleaved,
    )
    largest_head = max(spec.key_head_dim, spec.value_head_dim)
    if spec.value_heads % spec.key_heads or largest_head > 128 or not 2 <= spec.conv_kernel_size <= 8:
        raise ConfigError(
            f"{config.name}: linear attention needs value heads that share its key heads evenly, heads of at most 128 "
            "channels, and a convolution over 2 to 8 tokens."
        )
    return spec


def _with_gated_shared_expert(shape: ModelShape, config: ConfigFile, normalize: bool) -> ModelShape:
    shared = SharedExpert("shared_expert", config.get("shared_expert_intermediate_size", Size), gated=True)
    return with_qwen_experts(shape, config, normalize=normalize, shared=shared)
