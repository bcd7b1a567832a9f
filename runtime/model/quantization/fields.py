"""Reads the fields that several tools' quantization configs have in common."""

from typing import Any

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.quantization.schemes import Code


def section(config: ConfigFile, key: str) -> ConfigFile:
    """The object under that key, as a config of its own."""
    return ConfigFile(f"{key} in {config.name}", config.get(key, dict[str, Any]))


def sections(config: ConfigFile, key: str) -> dict[str, ConfigFile]:
    """Each object within the object under that key, by its name."""
    objects = config.get(key, dict[str, dict[str, Any] | None], {})
    return {name: ConfigFile(f"{name!r} in {config.name}", values or {}) for name, values in objects.items()}


def group_size(config: ConfigFile, keys: str) -> int:
    """Returns 0 if a whole row shares a scale, which the tools write as -1."""
    size: int = config.get(keys, int)
    is_multiple_of_32 = 0 < size < 2**31 and size % 32 == 0
    if size not in (-1, 16) and not is_multiple_of_32:
        raise ConfigError(f"{config.name}: group_size {size} is not supported. These are: -1, 16, multiples of 32.")
    return max(size, 0)


def integer_code(bits: int) -> Code:
    return "int4" if bits == 4 else "int8"
