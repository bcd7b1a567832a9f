"""GLM-4.5: DeepSeek V3's experts, after GQA in which RoPE rotates half of each head."""

from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.deepseek import with_grouped_experts
from hocket.runtime.model.families.reading import plain_decoder, with_gqa_settings
from hocket.runtime.model.shape import ModelShape


def glm4_moe(config: ConfigFile) -> ModelShape:
    shape = plain_decoder(config, norm_eps=1e-5, partial_rotary_factor=0.5)
    shape = with_gqa_settings(
        shape,
        qkv_bias=config.get("attention_bias", bool, False),
        qk_norm=config.get("use_qk_norm", bool, False),
    )
    return with_grouped_experts(shape, config, sigmoid=True)
