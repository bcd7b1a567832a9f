"""`hocket chat`: a conversation with a running server. Each line of input is one of the user's turns."""

import argparse
import io
import logging
import sys

from hocket.launch.cli.connect import add_server_flags, connect
from hocket.launch.cli.generate import add_sampling_flags, given_sampling, print_answer
from hocket.runtime.errors import RequestError

_BYTE_ORDER_MARK = "\ufeff"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's first message")
    add_sampling_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    sampling = given_sampling(arguments)
    interactive = sys.stdin.isatty()
    history = []
    if arguments.system_prompt:
        history.append({"role": "system", "content": arguments.system_prompt})
    if isinstance(sys.stdin, io.TextIOWrapper):
        # A line in another encoding must not end the chat. The client refuses just that line.
        sys.stdin.reconfigure(errors="surrogateescape")

    with connect(arguments) as client:
        if interactive:
            import readline  # noqa: F401  (Importing it gives `input` line editing and history.)

            logging.getLogger("hocket").info("Ctrl-C stops an answer, and Ctrl-D leaves.")
        while True:
            try:
                line = input("> " if interactive else "")
            except EOFError:
                return
            line = line.removeprefix(_BYTE_ORDER_MARK).strip()
            if not line:
                continue

            messages = [*history, {"role": "user", "content": line}]
            stream = client.stream({"messages": messages}, sampling)
            try:
                answer = print_answer(stream)
                history = [*messages, {"role": "assistant", "content": answer}]
            except (KeyboardInterrupt, RequestError) as error:
                if not interactive:
                    raise
                # The chat goes on, and this turn stays out of its history.
                print(f"\n{error}".rstrip(), file=sys.stderr)
            finally:
                stream.close()
