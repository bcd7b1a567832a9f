"""From `config.json` to a model's shape. Each family states how it differs from the plain decoder."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families import (
    bert,
    deepseek,
    gemma,
    glm,
    gpt_oss,
    granite,
    llama,
    mistral,
    qwen,
    qwen_next,
    t5,
)
from hocket.runtime.model.quantization_methods import read_rules
from hocket.runtime.model.quantization_rules import resolve
from hocket.runtime.model.shape import ModelShape

FAMILIES: dict[str, Callable[[ConfigFile], ModelShape]] = {
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": mistral.mistral,
    "MixtralForCausalLM": mistral.mixtral,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
    "GraniteMoeForCausalLM": granite.granite_moe,
    "DeepseekV2ForCausalLM": deepseek.deepseek_v2,
    "DeepseekV3ForCausalLM": deepseek.deepseek_v3,
    "GptOssForCausalLM": gpt_oss.gpt_oss,
    "Glm4MoeForCausalLM": glm.glm4_moe,
    "Gemma3ForCausalLM": gemma.gemma3,
    "Gemma3ForConditionalGeneration": gemma.gemma3,
    "Qwen3NextForCausalLM": qwen_next.qwen3_next,
    "Qwen3_5ForCausalLM": qwen_next.qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen_next.qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen_next.qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen_next.qwen3_5_moe,
    "T5ForConditionalGeneration": t5.t5,
    **{
        name + task: family
        for name, family in (("Bert", bert.bert), ("Roberta", bert.roberta), ("XLMRoberta", bert.roberta))
        for task in ("Model", "ForMaskedLM", "ForSequenceClassification")
    },
}


def text_config(config: ConfigFile) -> ConfigFile:
    """A model with a vision tower nests the settings of its text model. Its head and its quantization are its own."""
    nested = config.get("text_config", dict[str, Any], {})
    own = ("architectures", "tie_word_embeddings", "quantization_config")
    return ConfigFile(config.name, config.values | nested | {k: config.values[k] for k in own if k in config.values})


def read_shape(config: ConfigFile) -> ModelShape:
    config = text_config(config)
    names = config.get("architectures", list[str])
    if not names or names[0] not in FAMILIES:
        raise ConfigError(f"The architecture {names} is not supported. These are: {', '.join(FAMILIES)}.")
    shape, rules = FAMILIES[names[0]](config), read_rules(config)
    if rules and shape.has_encoder:
        raise ConfigError(f"{config.name} describes a quantized model with an encoder, which is not supported.")
    shape = replace(shape, nested="text_config" in config.values)
    return replace(shape, quantization=resolve(rules, shape)) if rules else shape
