"""GLM-4.5: DeepSeek V3's experts, behind attention in which half of each head turns."""

from msgspec.structs import replace

from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.deepseek import with_grouped_experts
from hocket.runtime.model.families.reading import decoder
from hocket.runtime.model.shape import ModelShape


def glm4_moe(config: ConfigFile) -> ModelShape:
    shape = replace(
        decoder(config, eps=1e-5, turning=0.5),
        qkv_bias=config.get("attention_bias", bool, False),
        qk_norm=config.get("use_qk_norm", bool, False),
    )
    return with_grouped_experts(shape, config, sigmoid=True)
