"""Options as command-line flags, made from their one definition."""

import argparse
import dataclasses
import types
import typing
from collections.abc import Collection, Sequence
from typing import Any, Literal

from hocket.launch.cli.config import ENGINE_OPTIONS, read_config
from hocket.runtime.errors import ConfigError
from hocket.runtime.options import EngineOptions, parse_options

MODEL_HELP = "a name on the Hugging Face hub, or a folder"


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class StoreOnce(argparse.Action):
    """Refuses a second use of its flag, which would drop the first one's keys or origins in silence."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        given: frozenset[str] = getattr(namespace, "given_once", frozenset())
        if self.dest in given:
            advice = ". Put all its values after one flag" if self.nargs else ""
            parser.error(f"{flag} is given twice{advice}")
        namespace.given_once = given | {self.dest}
        setattr(namespace, self.dest, values)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_config_flag(parser)
    add_option_flags(parser, ENGINE_OPTIONS)


def add_config_flag(
    parser: argparse.ArgumentParser, meaning: str = "read options from this YAML file; flags win over it"
) -> None:
    parser.add_argument("--config", action=StoreOnce, metavar="FILE", help=meaning)
    parser.set_defaults(configured=parser)


def add_option_flags(parser: argparse.ArgumentParser, wanted: Collection[str]) -> None:
    add_flags_of(parser, "engine options", [f for f in dataclasses.fields(EngineOptions) if f.name in wanted])


def add_flags_of(parser: argparse.ArgumentParser, title: str, options: Sequence[dataclasses.Field[Any]]) -> None:
    group = parser.add_argument_group(title)
    for option in options:
        kind: Any = option.type
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        how: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(kind) is Literal:
            choices = typing.get_args(kind)
            how = {"type": type(choices[0]), "choices": choices}
        elif typing.get_origin(kind) is tuple:
            how = {"action": StoreOnce, "nargs": "+", "metavar": "TEXT"}
        names = filter(None, [flag_of(option.name), option.metadata["alias"]])
        usual = "" if option.default in (None, False, ()) else f" (default: {option.default})"
        group.add_argument(*names, default=option.default, help=option.metadata["help"] + usual, **how)


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = parser.parse_args()
    if getattr(arguments, "config", None) is None:
        return arguments
    arguments.configured.set_defaults(**read_config(arguments.config))
    return parser.parse_args()


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    if arguments.model is None:
        raise ConfigError("MODEL is missing. Give it after the command, or as `model` in the --config file.")
    return parse_options(arguments.model, **{name: getattr(arguments, name) for name in ENGINE_OPTIONS})
