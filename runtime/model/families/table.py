"""From `config.json` to a model's shape. Each family states how it differs from the plain decoder."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, absent, require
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
from hocket.runtime.model.quantization.methods import read_rules
from hocket.runtime.model.quantization.rules import resolve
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
    "BertModel": bert.bert,
    "BertForMaskedLM": bert.bert,
    "BertForSequenceClassification": bert.bert,
    "RobertaModel": bert.roberta,
    "RobertaForMaskedLM": bert.roberta,
    "RobertaForSequenceClassification": bert.roberta,
    "XLMRobertaModel": bert.roberta,
    "XLMRobertaForMaskedLM": bert.roberta,
    "XLMRobertaForSequenceClassification": bert.roberta,
}
# `speculators` stores an MTP layer with the config of its text model, which has a model_type and no architecture.
MTP_LAYER_TYPES: dict[str, Callable[[ConfigFile], ModelShape]] = {
    "qwen3": qwen.qwen3,
    "qwen3_next": qwen_next.qwen3_next,
    "qwen3_5_text": qwen_next.qwen3_5,
    "qwen3_5_moe_text": qwen_next.qwen3_5_moe,
}
# In a model with a vision tower, the outer config has the last word on these keys.
_OUTER_KEYS = ("architectures", "tie_word_embeddings", "quantization_config")


def read_shape(config: ConfigFile) -> ModelShape:
    config = text_config(config)
    architectures = config.get("architectures", list[str])
    if not architectures or architectures[0] not in FAMILIES:
        raise ConfigError(f"The architecture {architectures} is not supported. These are: {', '.join(FAMILIES)}.")
    absent(config, "per_layer_config")
    read_family = FAMILIES[architectures[0]]
    shape = replace(read_family(config), nested="text_config" in config.values)
    _check_masks(config, shape)
    rules = read_rules(config)
    if not rules:
        return shape
    if shape.has_encoder:
        raise ConfigError(f"{config.name} describes a quantized model with an encoder, which is not supported.")
    return replace(shape, quantization=resolve(rules, shape))


def text_config(config: ConfigFile) -> ConfigFile:
    """The settings of the text model, which a model with a vision tower nests under `text_config`."""
    nested = config.get("text_config", dict[str, Any], {})
    outer = {key: config.values[key] for key in _OUTER_KEYS if key in config.values}
    return ConfigFile(config.name, config.values | nested | outer)


def _check_masks(config: ConfigFile, shape: ModelShape) -> None:
    """Refuses settings that would let a token see other tokens than it does in this family."""
    if shape.kind.is_causal is None and config.values.get("is_causal") is not None:
        raise ConfigError(f"is_causal in {config.name} is not supported for a model with an encoder and a decoder.")
    require(config, is_causal=shape.kind.is_causal)
    lists_sliding = "sliding_attention" in config.get("layer_types", list[str], [])
    switched_on = config.values.get("sliding_window") and config.get("use_sliding_window", bool, True)
    has_windows = any(pages.window for pages in shape.paged_layers().values())
    if lists_sliding and switched_on and not has_windows:
        raise ConfigError(f"layer_types in {config.name} holds 'sliding_attention', which this model does not have.")
