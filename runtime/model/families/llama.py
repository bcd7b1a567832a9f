"""Llama: the plain decoder."""

from msgspec.structs import replace

from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.reading import decoder, with_attention_bias
from hocket.runtime.model.shape import ModelShape


def llama(config: ConfigFile) -> ModelShape:
    return replace(with_attention_bias(decoder(config), config), mlp_bias=config.get("mlp_bias", bool, False))
