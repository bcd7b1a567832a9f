"""`hocket generate`: answers prompts from the command line."""

import argparse
import json
import queue
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from hocket.launch.cli.flags import add_engine_flags, engine_options, flag_of
from hocket.launch.engine import start_engine
from hocket.runtime.errors import HocketError, RequestError
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.outputs import Delta, join_deltas
from hocket.runtime.sampling_params import SamplingParams

_SAMPLING = {"max_tokens": int, "temperature": float, "top_k": int, "top_p": float, "seed": int}
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    parser.add_argument("prompts", metavar="PROMPT", nargs="+", help="each is answered on its own")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each prompt")
    add_sampling_flags(parser)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "By default 1024 tokens at most, and the model's own settings.")
    for name, kind in _SAMPLING.items():
        group.add_argument(flag_of(name), type=kind, metavar="N" if kind is int else "X")
    parser.set_defaults(max_tokens=1024)


def given_sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _SAMPLING if (value := getattr(arguments, name)) is not None}
    SamplingParams(**given)  # Mistakes should not wait for the model to load.
    return given


def run(arguments: argparse.Namespace) -> None:
    given = given_sampling(arguments)
    if not all(arguments.prompts):
        raise RequestError("The prompt is empty.")
    prompts = [
        text if arguments.raw else {"messages": [{"role": "user", "content": text}]} for text in arguments.prompts
    ]
    with start_engine(engine_options(arguments)) as frontend:
        params = frontend.sampling_params(**given)
        inboxes: list[queue.SimpleQueue[Delta | HocketError]] = [queue.SimpleQueue() for _ in prompts]
        frontend.submit(
            [Stream(frontend.accept(p, params), inbox.put) for p, inbox in zip(prompts, inboxes, strict=True)]
        )
        for inbox in inboxes:
            if arguments.json:
                answer = join_deltas("", None, list(_deltas(inbox))).outputs[0]
                fields = {key: getattr(answer, key) for key in ("text", "token_ids", "finish_reason")}
                print(json.dumps(fields), flush=True)
            else:
                print_answer(_deltas(inbox))


def print_answer(deltas: Iterable[Delta]) -> str:
    """As it comes. Returns the text."""
    pieces = []
    for delta in deltas:
        pieces.append(delta.text)
        print(harmless(delta.text), end="\n" if delta.finish_reason else "", flush=True)
    return "".join(pieces)


def harmless(text: str) -> str:
    return _TERMINAL_CONTROLS.sub("", text) if sys.stdout.isatty() else text


def _deltas(inbox: queue.SimpleQueue[Delta | HocketError]) -> Iterator[Delta]:
    while isinstance(news := inbox.get(), Delta):
        yield news
        if news.finish_reason:
            return
    raise news
