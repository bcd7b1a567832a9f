"""Llama: the plain decoder, which may have biases."""

from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.reading import plain_decoder, with_attention_bias, with_mlp_bias
from hocket.runtime.model.shape import ModelShape


def llama(config: ConfigFile) -> ModelShape:
    shape = with_attention_bias(plain_decoder(config), config)
    return with_mlp_bias(shape, config.get("mlp_bias", bool, False))
