"""The `hocket` command."""

import argparse
import logging
import os
import signal
import sys
from typing import NoReturn

import hocket
from hocket.launch.batch import command as run_batch
from hocket.launch.bench import command as bench
from hocket.launch.cli import chat, generate, plan, serve, status
from hocket.launch.cli.flags import parse_flags
from hocket.launch.eval import command as evaluate
from hocket.runtime.errors import EngineError, HocketError

# Each command's module has `add_flags(parser)` and `run(arguments)`.
COMMANDS = {
    "generate": (generate, "stream an answer to each prompt"),
    "serve": (serve, "serve a model over gRPC and HTTP"),
    "run-batch": (run_batch, "answer a file of requests in OpenAI's batch format"),
    "status": (status, "show a running server's replicas and workers"),
    "chat": (chat, "talk with a running server's model"),
    "plan": (plan, "choose a layout for a cluster, and show its sharding, memory and kernels, without running"),
    "eval": (evaluate, "measure what quantization costs, on your own text"),
    "bench": (bench, "measure speed"),
}


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the whole usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hocket: {message}. See `{self.prog} --help`.\n")


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hocket", description="Serves large language models on many GPUs.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"hocket {hocket.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in COMMANDS.items():
        # An abbreviation that works today would break when a later flag shares it.
        module.add_flags(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def _log_to_stderr() -> logging.Logger:
    log = logging.getLogger("hocket")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("hocket: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    return log


def main() -> None:
    """Exits with 1 if the engine failed, 2 for a mistake in the input, and 128 plus the number of a signal."""
    parser = _make_parser()
    log = _log_to_stderr()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Raising SystemExit lets the command end the processes that it started.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        arguments = parse_flags(parser)
        module, _ = COMMANDS[arguments.command]
        module.run(arguments)
    except HocketError as error:
        log.error("%s", error)
        sys.exit(1 if isinstance(error, EngineError) else 2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # The reader of stdout has left, as in `hocket generate ... | head`.
        os._exit(128 + signal.SIGPIPE)
