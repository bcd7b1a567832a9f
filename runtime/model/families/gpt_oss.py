"""gpt-oss: attention with sinks and every other layer sliding, and experts with biases."""

from msgspec.structs import replace

from hocket.runtime.model.config_file import ConfigFile, require
from hocket.runtime.model.families.reading import (
    decoder,
    with_attention_bias,
    with_defaults,
    with_experts,
    with_windows,
)
from hocket.runtime.model.shape import ExpertNames, ModelShape

_USUAL_ROPE = dict(rope_type="yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)


def gpt_oss(config: ConfigFile) -> ModelShape:
    require(config, swiglu_limit=7.0, swiglu_alpha=1.702)
    if not config.get("rope_parameters|rope_scaling", dict, None):
        config = ConfigFile(config.name, config.values | {"rope_parameters": _USUAL_ROPE})
    shape = decoder(config, theta=150000, eps=1e-5, head_dim=64)
    shape = with_attention_bias(shape, with_defaults(config, attention_bias=True))
    shape = with_windows(shape, config, range(0, shape.layers, 2), usual=128)
    names = ExpertNames("mlp.router.weight", *(f"mlp.experts.{name}_proj.weight" for name in ("gate", "up", "down")))
    return with_experts(replace(shape, sinks=True, gate="clamped"), config, names, bias=True, interleaved=True)
