"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import Any

from hocket.runtime.model.config_file import ConfigFile, Size
from hocket.runtime.model.families.expert_names import USUAL_SPELLINGS
from hocket.runtime.model.families.reading import (
    plain_decoder,
    with_attention_bias,
    with_experts,
    with_gqa_settings,
    with_windows,
)
from hocket.runtime.model.shape import ModelShape


def qwen2(config: ConfigFile) -> ModelShape:
    shape = with_gqa_settings(plain_decoder(config), qkv_bias=True)
    return _with_qwen_windows(shape, config, first_sliding=config.get("max_window_layers", int, 28))


def qwen3(config: ConfigFile) -> ModelShape:
    shape = with_attention_bias(plain_decoder(config, head_dim=128), config)
    shape = with_gqa_settings(shape, qk_norm=True)
    return _with_qwen_windows(shape, config, first_sliding=config.get("max_window_layers", int, 28))


def qwen3_moe(config: ConfigFile) -> ModelShape:
    shape = with_attention_bias(plain_decoder(config), config)
    shape = with_gqa_settings(shape, qk_norm=True)
    shape = _with_qwen_windows(shape, config, first_sliding=0)
    return with_qwen_experts(shape, config, normalize=config.get("norm_topk_prob", bool, False))


def with_qwen_experts(shape: ModelShape, config: ConfigFile, **settings: Any) -> ModelShape:
    period = config.get("decoder_sparse_step", Size, 1)  # The last layer of each period has experts.
    dense_layers = config.get("mlp_only_layers", set[int], set())
    return with_experts(
        shape,
        config,
        *USUAL_SPELLINGS,
        layers=set(range(period - 1, shape.layers, period)) - dense_layers,
        intermediate_size=config.get("moe_intermediate_size", Size),
        **settings,
    )


def _with_qwen_windows(shape: ModelShape, config: ConfigFile, first_sliding: int) -> ModelShape:
    if not config.get("use_sliding_window", bool, False):
        return shape
    return with_windows(shape, config, range(max(0, first_sliding), shape.layers))
