"""Granite-MoE, which scales what passes between its parts."""

from msgspec.structs import replace

from hocket.runtime.model.config_file import ConfigFile, Positive
from hocket.runtime.model.families.reading import decoder, stacked, switched, with_attention_bias, with_experts
from hocket.runtime.model.shape import ExpertNames, ModelShape


def granite_moe(config: ConfigFile) -> ModelShape:
    shape = replace(
        with_attention_bias(decoder(config), config),
        attention_scale=config.get("attention_multiplier", Positive, 1.0),
        embedding_scale=config.get("embedding_multiplier", Positive, 1.0),
        residual_scale=config.get("residual_multiplier", Positive, 1.0),
        logit_scale=1 / config.get("logits_scaling", Positive, 1.0),
    )
    router, gate_up, down = (f"block_sparse_moe.{n}.weight" for n in ("router.layer", "input_linear", "output_linear"))
    others = stacked("block_sparse_moe", "router"), switched("block_sparse_moe", "router.layer")
    return with_experts(shape, config, ExpertNames(router, gate_up, None, down), *others)
