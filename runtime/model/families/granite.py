"""Granite-MoE, which scales its embeddings, its scores, each block's result and its logits."""

from msgspec.structs import replace

from hocket.runtime.model.config_file import ConfigFile, Positive
from hocket.runtime.model.families.expert_names import mlx, stacked
from hocket.runtime.model.families.reading import plain_decoder, with_attention_bias, with_experts, with_gqa_settings
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.moe import ExpertNames

_SPELLINGS = (
    ExpertNames(
        router="block_sparse_moe.router.layer.weight",
        gate="block_sparse_moe.input_linear.weight",
        up=None,
        down="block_sparse_moe.output_linear.weight",
    ),
    stacked("block_sparse_moe", router="router"),
    mlx("block_sparse_moe", router="router.layer"),
)


def granite_moe(config: ConfigFile) -> ModelShape:
    shape = with_attention_bias(plain_decoder(config), config)
    shape = with_gqa_settings(shape, scale=config.get("attention_multiplier", Positive, 1.0))
    shape = with_experts(shape, config, *_SPELLINGS)
    return replace(
        shape,
        embedding_scale=config.get("embedding_multiplier", Positive, 1.0),
        residual_scale=config.get("residual_multiplier", Positive, 1.0),
        logit_scale=1 / config.get("logits_scaling", Positive, 1.0),
    )
