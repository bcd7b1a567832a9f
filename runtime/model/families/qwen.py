"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import Any

from msgspec.structs import replace

from hocket.runtime.model.config_file import ConfigFile, Size
from hocket.runtime.model.families.reading import (
    decoder,
    usual_spellings,
    with_attention_bias,
    with_experts,
    with_windows,
)
from hocket.runtime.model.shape import ModelShape


def _with_qwen_windows(shape: ModelShape, config: ConfigFile, first: int) -> ModelShape:
    if not config.get("use_sliding_window", bool, False):
        return shape
    return with_windows(shape, config, range(max(0, first), shape.layers))


def qwen2(config: ConfigFile) -> ModelShape:
    shape = replace(decoder(config), qkv_bias=True)
    return _with_qwen_windows(shape, config, config.get("max_window_layers", int, 28))


def qwen3(config: ConfigFile) -> ModelShape:
    shape = replace(with_attention_bias(decoder(config, head_dim=128), config), qk_norm=True)
    return _with_qwen_windows(shape, config, config.get("max_window_layers", int, 28))


def qwen3_moe(config: ConfigFile) -> ModelShape:
    shape = _with_qwen_windows(replace(with_attention_bias(decoder(config), config), qk_norm=True), config, 0)
    return with_qwen_experts(shape, config, normalize=config.get("norm_topk_prob", bool, False))


def with_qwen_experts(shape: ModelShape, config: ConfigFile, **differences: Any) -> ModelShape:
    step, dense = config.get("decoder_sparse_step", Size, 1), config.get("mlp_only_layers", set[int], set())
    inner, layers = config.get("moe_intermediate_size", Size), frozenset(range(step - 1, shape.layers, step)) - dense
    return with_experts(shape, config, *usual_spellings(), intermediate_size=inner, layers=layers, **differences)
