"""`hocket chat`: a conversation with a running server, a line for each turn."""

import argparse
import io
import logging
import sys

from hocket.launch.cli.connect import add_server_flags, connect
from hocket.launch.cli.generate import add_sampling_flags, given_sampling, print_answer
from hocket.runtime.errors import RequestError


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's first message")
    add_sampling_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    given, terminal = given_sampling(arguments), sys.stdin.isatty()
    messages = [{"role": "system", "content": arguments.system_prompt}] if arguments.system_prompt else []
    if isinstance(sys.stdin, io.TextIOWrapper):  # The client then refuses the one line that is in another encoding.
        sys.stdin.reconfigure(errors="surrogateescape")
    with connect(arguments) as client:
        if terminal:
            import readline  # noqa: F401  (gives `input` editing and history)

            logging.getLogger("hocket").info("Ctrl-C stops an answer, and Ctrl-D leaves.")
        while True:
            try:
                line = input("> " if terminal else "").removeprefix("\ufeff").strip()
            except EOFError:
                return
            if not line:
                continue
            asked = [*messages, {"role": "user", "content": line}]
            answer = client.stream({"messages": asked}, given)
            try:
                messages = [*asked, {"role": "assistant", "content": print_answer(answer)}]
            except (KeyboardInterrupt, RequestError) as error:  # The turn is forgotten.
                if not terminal:
                    raise
                print(f"\n{error}".rstrip(), file=sys.stderr)
            finally:
                answer.close()
