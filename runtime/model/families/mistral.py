"""Mistral, which has a sliding window, and Mixtral, which has experts."""

from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.expert_names import mlx, separate, stacked
from hocket.runtime.model.families.reading import plain_decoder, with_experts, with_windows
from hocket.runtime.model.shape import ModelShape

_MIXTRAL_SPELLINGS = (
    separate("block_sparse_moe", gate="w1", up="w3", down="w2"),
    stacked("mlp"),
    separate("block_sparse_moe"),  # llmcompressor renames the projections.
    mlx("block_sparse_moe"),
)


def mistral(config: ConfigFile) -> ModelShape:
    return with_windows(plain_decoder(config), config)


def mixtral(config: ConfigFile) -> ModelShape:
    shape = plain_decoder(config, rope_theta=1e6, norm_eps=1e-5)
    shape = with_windows(shape, config, default_window=None)
    return with_experts(shape, config, *_MIXTRAL_SPELLINGS)
