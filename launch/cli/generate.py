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

_Inbox = queue.SimpleQueue[Delta | HocketError]  # It receives one request's deltas, or the error that ended it.
_SAMPLING_FLAGS = {"max_tokens": int, "temperature": float, "top_k": int, "top_p": float, "seed": int}
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser, without=["seed"])  # Here it is among the sampling flags.
    parser.add_argument("prompts", metavar="PROMPT", nargs="+", help="each is answered on its own")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each prompt")
    add_sampling_flags(parser)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "By default 1024 tokens at most, and the model's own settings.")
    for name, kind in _SAMPLING_FLAGS.items():
        group.add_argument(flag_of(name), type=kind, metavar="N" if kind is int else "X")
    parser.set_defaults(max_tokens=1024)


def given_sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns only the sampling parameters that were given, so that the model's own defaults fill in the rest."""
    values = {name: getattr(arguments, name) for name in _SAMPLING_FLAGS}
    given = {name: value for name, value in values.items() if value is not None}
    SamplingParams(**given)  # This validates them now, so that a mistake does not wait for the model to load.
    return given


def run(arguments: argparse.Namespace) -> None:
    sampling = given_sampling(arguments)
    if not all(arguments.prompts):
        raise RequestError("The prompt is empty.")
    prompts = arguments.prompts
    if not arguments.raw:
        prompts = [{"messages": [{"role": "user", "content": text}]} for text in prompts]

    with start_engine(engine_options(arguments)) as frontend:
        params = frontend.sampling_params(**sampling)
        inboxes = [_Inbox() for _ in prompts]
        streams = []
        for prompt, inbox in zip(prompts, inboxes, strict=True):
            streams.append(Stream(frontend.input_processor.accept(prompt, params), inbox.put))
        # All prompts run at once, and their answers are printed in order.
        frontend.submit(streams)
        for inbox in inboxes:
            if arguments.json:
                _print_json(_read_deltas(inbox))
            else:
                print_answer(_read_deltas(inbox))


def print_answer(deltas: Iterable[Delta]) -> str:
    """Prints an answer as it arrives, and returns its whole text."""
    pieces = []
    for delta in deltas:
        pieces.append(delta.text)
        print(terminal_safe(delta.text), end="\n" if delta.finish_reason else "", flush=True)
    return "".join(pieces)


def terminal_safe(text: str) -> str:
    """Removes control characters if stdout is a terminal, which would otherwise obey a model's escape sequences."""
    return _TERMINAL_CONTROLS.sub("", text) if sys.stdout.isatty() else text


def _print_json(deltas: Iterable[Delta]) -> None:
    answer = join_deltas("", None, list(deltas)).outputs[0]
    fields = {"text": answer.text, "token_ids": answer.token_ids, "finish_reason": answer.finish_reason}
    print(json.dumps(fields), flush=True)


def _read_deltas(inbox: _Inbox) -> Iterator[Delta]:
    while True:
        delta = inbox.get()
        if not isinstance(delta, Delta):
            raise delta
        yield delta
        if delta.finish_reason:
            return
