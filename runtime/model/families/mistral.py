"""Mistral and Mixtral."""

from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.reading import decoder, separate, stacked, switched, with_experts, with_windows
from hocket.runtime.model.shape import ModelShape


def mistral(config: ConfigFile) -> ModelShape:
    return with_windows(decoder(config), config)


def mixtral(config: ConfigFile) -> ModelShape:
    shape = with_windows(decoder(config, theta=1e6, eps=1e-5), config, usual=None)
    block = "block_sparse_moe"
    renamed = separate(block, "gate_proj", "up_proj", "down_proj")  # by llmcompressor
    return with_experts(shape, config, separate(block, "w1", "w3", "w2"), stacked("mlp"), renamed, switched(block))
