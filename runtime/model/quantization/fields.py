"""The fields of a quantization config, each either understood or refused by name."""

from typing import Any

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.quantization.schemes import Code


def section(config: ConfigFile, key: str) -> ConfigFile:
    return ConfigFile(f"{key} in {config.name}", config.get(key, dict[str, Any]))


def sections(config: ConfigFile, key: str) -> dict[str, ConfigFile]:
    parts = config.get(key, dict[str, dict[str, Any] | None], {})
    return {name: ConfigFile(f"{name!r} in {config.name}", part or {}) for name, part in parts.items()}


def group_size(config: ConfigFile, keys: str) -> int:
    """0 for a whole row, which the tools write as -1."""
    size: int = config.get(keys, int)
    if size not in (-1, 16) and (not 0 < size < 2**31 or size % 32):
        raise ConfigError(f"{config.name}: group_size {size} is not supported. These are: -1, 16, multiples of 32.")
    return max(size, 0)


def integer_code(bits: int) -> Code:
    return "int4" if bits == 4 else "int8"
