"""The fields of a quantization config, each either understood or refused by name."""

from typing import Any

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.schemes import Code


def section(config: ConfigFile, key: str) -> ConfigFile:
    return ConfigFile(f"{key} in {config.name}", config.get(key, dict[str, Any]))


def sections(config: ConfigFile, key: str) -> dict[str, ConfigFile]:
    parts = config.get(key, dict[str, dict[str, Any] | None], {})
    return {name: ConfigFile(f"{name!r} in {config.name}", part or {}) for name, part in parts.items()}


def choice(config: ConfigFile, keys: str, supported: tuple[Any, ...], default: Any = ...) -> Any:
    value = config.get(keys, Any, default)
    if value not in supported:
        key = next((key for key in keys.split("|") if config.values.get(key) is not None), keys)
        known = ", ".join(str(option) for option in supported if option is not None)
        raise ConfigError(f"{config.name}: {key} {value!r:.80} is not supported. These are: {known}.")
    return supported[supported.index(value)]


def absent(config: ConfigFile, *keys: str) -> None:
    for key in keys:
        if config.values.get(key):
            raise ConfigError(f"{config.name}: {key} is not supported. Use a checkpoint made without it.")


def group_size(config: ConfigFile, keys: str) -> int:
    """0 for a whole row, which the tools write as -1."""
    size: int = config.get(keys, int)
    if size not in (-1, 16) and (not 0 < size < 2**31 or size % 32):
        raise ConfigError(f"{config.name}: group_size {size} is not supported. These are: -1, 16, multiples of 32.")
    return max(size, 0)


def integer_code(bits: int) -> Code:
    return "int4" if bits == 4 else "int8"
