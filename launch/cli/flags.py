"""Makes command-line flags from the dataclasses in `runtime/options.py`, and options from the parsed flags."""

import argparse
import dataclasses
import sys
import types
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

from hocket.launch.cli.config import ENGINE_OPTIONS, read_config
from hocket.launch.cli.vllm_flags import translate_flags
from hocket.runtime.errors import ConfigError
from hocket.runtime.json_options import JSON_OPTIONS
from hocket.runtime.options import EngineOptions, parse_options, plain_option

MODEL_HELP = "a name on the Hugging Face hub, or a folder"


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class StoreOnce(argparse.Action):
    """Refuses a second use of its flag, which would drop the first one's keys or origins in silence."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        already_given: frozenset[str] = getattr(namespace, "given_once", frozenset())
        if self.dest in already_given:
            advice = ". Put all its values after one flag" if self.nargs else ""
            parser.error(f"{flag} is given twice{advice}")
        namespace.given_once = already_given | {self.dest}
        setattr(namespace, self.dest, values)


def add_engine_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_config_flag(parser)
    add_option_flags(parser, set(ENGINE_OPTIONS) - set(without))


def add_config_flag(
    parser: argparse.ArgumentParser, help: str = "read options from this YAML file; flags take precedence over it"
) -> None:
    parser.add_argument("--config", action=StoreOnce, metavar="FILE", help=help)
    # `parse_flags` needs to know which subcommand's parser takes the file's values.
    parser.set_defaults(command_parser=parser)


def add_option_flags(parser: argparse.ArgumentParser, wanted: Collection[str]) -> None:
    """Adds the flags of the engine options that have those names."""
    options = [field for field in dataclasses.fields(EngineOptions) if field.name in wanted]
    add_flag_group(parser, "engine options", options)


def add_flag_group(parser: argparse.ArgumentParser, title: str, options: Sequence[dataclasses.Field[Any]]) -> None:
    group = parser.add_argument_group(title)
    for option in options:
        flags = [flag_of(option.name)]
        if option.metadata["alias"]:
            flags.append(option.metadata["alias"])
        help_text = option.metadata["help"]
        if option.default not in (None, False, ()):
            help_text += f" (default: {option.default})"
        group.add_argument(*flags, default=option.default, help=help_text, **_argparse_settings(option))


def _argparse_settings(option: dataclasses.Field[Any]) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that parse a value of the option's type."""
    annotation: Any = option.type
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]  # `X | None` is parsed as X.
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if option.name in JSON_OPTIONS:
        return {"action": StoreOnce, "metavar": "JSON"}
    if typing.get_origin(annotation) is Literal:
        choices = typing.get_args(annotation)
        return {"type": _value_parser(option.name, type(choices[0])), "choices": choices}
    if typing.get_origin(annotation) is tuple:
        return {"action": StoreOnce, "nargs": "+", "metavar": "TEXT"}
    metavar = {int: "N", float: "X"}.get(annotation, "TEXT")
    return {"type": _value_parser(option.name, annotation), "metavar": metavar}


def _value_parser(name: str, kind: type) -> Callable[[str], Any]:
    """The function also takes the option's other spellings, such as `half` or `32k`."""

    def parse(text: str) -> Any:
        value = plain_option(name, text)
        return None if value is None else kind(value)

    parse.__name__ = kind.__name__  # argparse puts this name into its error.
    return parse


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    words = translate_flags(parser, sys.argv[1:])
    arguments = parser.parse_args(words)
    if getattr(arguments, "config", None) is None:
        return arguments
    # The file's values become the defaults of a second parse, so that flags take precedence over them.
    arguments.command_parser.set_defaults(**read_config(arguments.config))
    return parser.parse_args(words)


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    if arguments.model is None:
        raise ConfigError("MODEL is missing. Give it after the command, or as `model` in the --config file.")
    values = {name: getattr(arguments, name) for name in ENGINE_OPTIONS}
    return parse_options(arguments.model, **values)
