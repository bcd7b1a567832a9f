"""gpt-oss: attention with sinks and every other layer sliding, and experts with biases."""

from msgspec.structs import replace

from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.reading import (
    decoder,
    require,
    with_attention_bias,
    with_defaults,
    with_experts,
    with_windows,
)
from hocket.runtime.model.shape import ExpertNames, ModelShape


def gpt_oss(config: ConfigFile) -> ModelShape:
    require(config, swiglu_limit=7.0, swiglu_alpha=1.702)
    shape = decoder(config, theta=150000, eps=1e-5, head_size=64)
    shape = with_attention_bias(shape, with_defaults(config, attention_bias=True))
    shape = with_windows(shape, config, range(0, shape.layers, 2), usual=128)
    names = ExpertNames("mlp.router.weight", *(f"mlp.experts.{name}_proj.weight" for name in ("gate", "up", "down")))
    return with_experts(replace(shape, sinks=True, gate="clamped"), config, names, bias=True, interleaved=True)
