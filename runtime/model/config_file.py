"""Typed access to a checkpoint's JSON files, and checks that refuse a setting by name."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from hocket.runtime.errors import ConfigError

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Count = Annotated[int, msgspec.Meta(gt=0, le=2**14)]  # A number of layers, heads or experts.
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


class ConfigFile:
    def __init__(self, name: str, values: dict[str, Any]) -> None:
        self.name = name  # How error messages refer to it.
        self.values = values

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        try:
            return cls(str(path), msgspec.convert(json.loads(path.read_bytes()), dict[str, Any]))
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise ConfigError(f"{path} is not a valid JSON object: {error}.") from None

    @classmethod
    def optional(cls, path: Path) -> "ConfigFile":
        """A file that does not exist counts as empty."""
        return cls.read(path) if path.exists() else cls(str(path), {})

    def get(self, keys: str, kind: Any, default: Any = ...) -> Any:
        """The value of the first `|`-separated key that is present and not null, converted to the type `kind`.

        Without a default, it is an error if there is none.
        """
        for key in keys.split("|"):
            if self.values.get(key) is not None:
                try:
                    return msgspec.convert(self.values[key], kind, strict=False)
                except msgspec.ValidationError as error:
                    raise ConfigError(f"{key} in {self.name} is invalid: {error}.") from None
        if default is ...:
            raise ConfigError(f"{self.name} lacks {keys.replace('|', ' or ')}.")
        return default


def require(config: ConfigFile, **only: object) -> None:
    """Refuses a config that gives any of these keys another value. A key may be absent or null."""
    for key, value in only.items():
        if config.values.get(key) not in (None, value):
            raise ConfigError(f"{key} in {config.name} is {config.values[key]!r}, and only {value!r} is supported.")


def choice(config: ConfigFile, keys: str, supported: tuple[Any, ...], default: Any = ...) -> Any:
    """The value of a key, which must be one of `supported`."""
    value = config.get(keys, Any, default)
    if value not in supported:
        key = next((key for key in keys.split("|") if config.values.get(key) is not None), keys)
        known = ", ".join(str(option) for option in supported if option is not None)
        raise ConfigError(f"{config.name}: {key} {value!r:.80} is not supported. These are: {known}.")
    return supported[supported.index(value)]


def absent(config: ConfigFile, *keys: str) -> None:
    """Refuses these keys, unless they are false or empty."""
    for key in keys:
        if config.values.get(key):
            raise ConfigError(f"{config.name}: {key} is not supported. Use a checkpoint made without it.")
