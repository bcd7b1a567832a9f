"""gpt-oss: attention with sinks, a sliding window in every other layer, and experts with biases."""

from msgspec.structs import replace

from hocket.runtime.model.config_file import ConfigFile, require
from hocket.runtime.model.families.reading import (
    plain_decoder,
    with_attention_bias,
    with_defaults,
    with_experts,
    with_gqa_settings,
    with_overrides,
    with_windows,
)
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.moe import ExpertNames

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_EXPERT_NAMES = ExpertNames(
    router="mlp.router.weight",
    gate="mlp.experts.gate_proj.weight",
    up="mlp.experts.up_proj.weight",
    down="mlp.experts.down_proj.weight",
)


def gpt_oss(config: ConfigFile) -> ModelShape:
    require(config, swiglu_limit=7.0, swiglu_alpha=1.702)
    if not config.get("rope_parameters|rope_scaling", dict, None):
        config = with_overrides(config, rope_parameters=_DEFAULT_ROPE)
    shape = plain_decoder(config, rope_theta=150000, norm_eps=1e-5, head_dim=64)
    shape = with_attention_bias(shape, with_defaults(config, attention_bias=True))
    shape = with_gqa_settings(shape, sinks=True)
    shape = with_windows(shape, config, range(0, shape.layers, 2), default_window=128)
    shape = with_experts(shape, config, _EXPERT_NAMES, bias=True, interleaved=True)
    return replace(shape, gate="clamped")
