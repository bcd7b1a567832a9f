"""`--allowed-origins`: the web pages that may call a server, in the form that browsers put in `Origin`."""

import re
from collections.abc import Sequence

import msgspec

from hocket.runtime.errors import ConfigError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def is_origin(word: str) -> bool:
    """Whether a word of the command line is meant as an origin, valid or not."""
    return word in ("*", "null") or word.startswith("[") or "://" in word


def parse_origins(given: str | Sequence[str]) -> tuple[str, ...]:
    """Each word is an origin or, as vLLM writes this option, a JSON list of them."""
    origins = []
    for word in [given] if isinstance(given, str) else given:
        try:
            origins += msgspec.json.decode(word, type=list[str]) if word.lstrip().startswith("[") else [word]
        except msgspec.DecodeError as error:
            raise ConfigError(f"--allowed-origins is not a JSON list of strings: {error}.") from None
    return tuple(map(_as_browsers_send, origins))


def _as_browsers_send(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise ConfigError(f"--allowed-origins takes origins such as https://example.com:8443, or *, not {text!r:.80}.")
    scheme = origin.partition(":")[0]
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))
