"""Applies the table in `runtime/vllm_table.py` to flags, to keys of a config file, and to arguments of `LLM`."""

import difflib
import logging
from collections.abc import Collection
from typing import Any

from hocket.runtime.errors import ConfigError
from hocket.runtime.json_options import json_object, set_key
from hocket.runtime.vllm_table import HARMLESS_VALUES, IGNORED, REFUSED, RENAMED

log = logging.getLogger("hocket")

SWITCHES = frozenset(name for group in IGNORED for name in group.switches.split())
_IGNORED_NAMES = frozenset(name for group in IGNORED for name in group.names)
_ADVICE = {name: group.advice for group in REFUSED for name in group.names}


class Translation:
    """Collects the options of one call, so that `finish` can report all of their problems together."""

    def __init__(self, own_names: Collection[str]) -> None:
        self._own_names = own_names
        self._values: dict[str, Any] = {}
        self._json_keys: dict[str, Any] = {}  # By paths such as `speculative_config.method`.
        self._ignored: list[str] = []
        self._unknown: list[str] = []
        self._refused: dict[str, list[str]] = {}  # By their advice.

    def add(self, name: str, value: Any, spelling: str) -> None:
        """`name` has underscores, and may go on with dotted keys. Messages call the option by its `spelling`."""
        name = RENAMED.get(name, name)
        option, _, keys = name.partition(".")
        if option in self._own_names:
            self._add_own(name, value, spelling)
        elif option not in _IGNORED_NAMES and option not in _ADVICE:
            self._unknown.append(spelling + self._suggestion(option))
        elif value is None:  # vLLM's `LLM` takes None for an option that is not set.
            return
        elif option in _IGNORED_NAMES or (not keys and _is_harmless(option, value)):
            self._ignored.append(spelling)
        else:
            self._refused.setdefault(_ADVICE[option], []).append(spelling)

    def finish(self, where: str = "") -> dict[str, Any]:
        """Returns the values of hocket's own options. `where` starts the message of any error."""
        problems = []
        if self._unknown:
            noun = "options" if len(self._unknown) > 1 else "option"
            problems.append(f"Unknown {noun} {', '.join(self._unknown)}. The command's --help lists those that exist.")
        for advice, spellings in self._refused.items():
            problems.append(f"Not supported: {', '.join(spellings)}. {advice}")
        if problems:
            raise ConfigError(where + " ".join(problems))

        values = dict(self._values)
        for path, value in self._json_keys.items():
            option, *keys = path.split(".")
            values[option] = set_key(json_object(option, values.get(option) or {}), keys, value)
        self._drop_ignored_keys(values)
        if self._ignored:
            log.warning("Ignoring options of vLLM that change no result here: %s.", ", ".join(self._ignored))
        return values

    def _add_own(self, name: str, value: Any, spelling: str) -> None:
        if "." in name:
            if value is not None:
                self._json_keys[name] = value
        elif self._values.get(name) is None:
            self._values[name] = value
        elif value is not None:
            raise ConfigError(f"{spelling} is given twice, or under two names. Keep one of them.")

    def _drop_ignored_keys(self, values: dict[str, Any]) -> None:
        given = values.get("speculative_config")
        if not isinstance(given, str | dict):
            return
        kept = {}
        for key, value in json_object("speculative_config", given).items():
            path = f"speculative_config.{key}"
            if path in _IGNORED_NAMES:
                self._ignored.append(path)
            else:
                kept[key] = value
        values["speculative_config"] = kept

    def _suggestion(self, name: str) -> str:
        matches = difflib.get_close_matches(name[:80], sorted(self._own_names), n=1, cutoff=0.8)
        return f" (did you mean {matches[0]}?)" if matches else ""


def _is_harmless(name: str, value: Any) -> bool:
    text = str(value).lower()
    return text == "false" or text in HARMLESS_VALUES.get(name, ())
