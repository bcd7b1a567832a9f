"""Where commands find API keys: in a flag or the config file, or else in the environment."""

import os
from collections.abc import Sequence

from hocket.runtime.errors import ConfigError

KEY_VARIABLES = ("HOCKET_API_KEY", "VLLM_API_KEY")


def server_keys(given: str | Sequence[str] | None) -> str | Sequence[str] | None:
    """Returns the keys that a server accepts. An empty variable is an error: whoever set it meant to have a key."""
    if given is not None:
        return given
    for name in KEY_VARIABLES:
        if name in os.environ:
            key = os.environ[name].strip()
            if not key:
                raise ConfigError(f"{name} is set, but empty. Put a key in it, or unset it to serve without one.")
            return key
    return None


def client_key(given: str | Sequence[str] | None) -> str | None:
    """Returns the key that a client sends. Of several in a server's config file, that is the first."""
    if given is not None:
        return given if isinstance(given, str) else given[0]
    for name in KEY_VARIABLES:
        if key := os.environ.get(name, "").strip():
            return key
    return None
