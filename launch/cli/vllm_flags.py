"""Rewrites a command line that was written for vLLM into hocket's own flags, before argparse reads it."""

import argparse
import json
import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from hocket.runtime.errors import ConfigError
from hocket.runtime.json_options import JSON_OPTIONS, guess_value
from hocket.runtime.vllm_options import SWITCHES, Translation
from hocket.runtime.vllm_table import RENAMED, SHORT_FLAGS

_FLAG = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)(?P<keys>(\.[\w-]+){0,16})(=(?P<value>.*))?", re.DOTALL)
_OPTIMIZATION_LEVEL = re.compile(r"-O[0-3]")


def translate_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> list[str]:
    """Only commands that take the engine's options are rewritten. Raises if any flag is unknown or refused."""
    remaining = deque(words)
    command_words = []
    while remaining and (subcommand := _subcommands(parser).get(remaining[0])):
        parser = subcommand
        command_words.append(remaining.popleft())
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    if "--speculative-config" not in actions:
        return list(words)
    return command_words + _Rewriter(actions, remaining).rewrite()


def _subcommands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    for action in parser._actions:
        if isinstance(action.choices, dict) and action.nargs == argparse.PARSER:
            return action.choices
    return {}


class _Rewriter:
    def __init__(self, actions: dict[str, argparse.Action], words: deque[str]) -> None:
        self._actions = actions
        self._words = words
        self._kept: list[str] = []
        self._translation = Translation({action.dest for action in actions.values()})

    def rewrite(self) -> list[str]:
        while self._words and self._words[0] != "--":
            self._read_word(self._words.popleft())
        for name, value in self._translation.finish().items():
            text = value if isinstance(value, str) else json.dumps(value)
            self._kept.append(f"{_flag_of(name)}={text}")
        return [*self._kept, *self._words]

    def _read_word(self, word: str) -> None:
        if _OPTIMIZATION_LEVEL.fullmatch(word):
            word = f"-O={word[2]}"
        match = _FLAG.fullmatch(word)
        # As in argparse, a word with a space and a single dash is text, such as a prompt.
        is_text = " " in word and not word.startswith("--") and not (match and match["flag"] in SHORT_FLAGS)
        if not match or is_text or (match["flag"] in self._actions and not _is_json_flag(match)):
            self._keep(word)
            return

        spelling = match["flag"] + match["keys"]
        name = SHORT_FLAGS.get(match["flag"]) or match["flag"].removeprefix("--").replace("-", "_")
        name = RENAMED.get(name, name) + match["keys"].replace("-", "_")
        option = name.partition(".")[0]
        value = match["value"]
        if name == "model":
            self._kept.insert(0, self._required_value(value, spelling))
        elif option in JSON_OPTIONS:
            text = self._required_value(value, spelling)
            self._translation.add(name, text if name == option else guess_value(text), spelling)
        elif _flag_of(name) in self._actions:
            self._keep(_flag_of(name) if value is None else f"{_flag_of(name)}={value}")
        elif _flag_of(option) in self._actions:
            raise ConfigError(f"{_flag_of(option)} takes no dotted keys, as {spelling} has.")
        elif name.startswith("no_"):
            self._translation.add(name.removeprefix("no_"), False, spelling)
        else:
            self._translation.add(name, self._optional_value(name, value), spelling)

    def _keep(self, word: str) -> None:
        """Leaves a word to argparse, with its value. A value that starts with a dash may be a secret, and no flag."""
        self._kept.append(word)
        action = self._actions.get(word)
        if action and action.nargs != 0 and self._words and not self._words[0].startswith("--"):
            self._kept.append(self._words.popleft())

    def _required_value(self, attached: str | None, spelling: str) -> str:
        if attached is not None:
            return attached
        if not self._value_follows():
            raise ConfigError(f"{spelling} needs a value.")
        return self._words.popleft()

    def _optional_value(self, name: str, attached: str | None) -> Any:
        """Takes the value of a flag that hocket does not have. A switch is True."""
        if attached is not None:
            return attached
        if name in SWITCHES or not self._value_follows():
            return True
        value = self._words.popleft()
        while value.isdigit() and self._words and self._words[0].isdigit():  # as in --cudagraph-capture-sizes 1 2 4
            self._words.popleft()
        return value

    def _value_follows(self) -> bool:
        return bool(self._words) and self._words[0] != "--" and not _FLAG.fullmatch(self._words[0])


def _is_json_flag(match: re.Match[str]) -> bool:
    return bool(match["keys"]) or match["flag"] in map(_flag_of, JSON_OPTIONS)


def _flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
