"""`hocket status`: a running server's replicas and workers."""

import argparse
import json
import sys
import time
from typing import Any

from hocket.launch.cli.connect import PATIENCE_SECONDS, add_server_flags, connect
from hocket.launch.cli.generate import harmless
from hocket.launch.cli.tables import print_table
from hocket.runtime.errors import EngineError
from hocket.runtime.planning.hardware import GIB

VERSION = 1


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)
    parser.add_argument("--json", action="store_true", help="print it as a line of JSON")
    parser.add_argument("--watch", action="store_true", help="print it again every second, until Ctrl-C")


def run(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        while True:
            try:
                status = client.get_status(timeout=PATIENCE_SECONDS)
            except TimeoutError as error:
                raise EngineError(str(error)) from None
            if arguments.json:
                print(json.dumps({"version": VERSION} | status))
            else:
                print("\x1b[H\x1b[2J" * (arguments.watch and sys.stdout.isatty()), end="")
                print_status(status)
            sys.stdout.flush()
            if not arguments.watch:
                return
            time.sleep(1)


def print_status(status: dict[str, Any]) -> None:
    held = f", {status['held']} requests wait for a replica" if status["held"] else ""
    print(harmless(f"{status['model']}: {'serving' if status['healthy'] else 'not serving'}{held}"))
    rows = [
        [
            *(str(r[name]) for name in ("replica", "state", "running", "waiting")),
            f"{r['used_pages'] / (r['pages'] or 1):.0%}",
            f"{r['cached_tokens'] / (r['prompt_tokens'] or 1):.0%}",
            *(f"{r[name]:,}" for name in ("generated_tokens", "preemptions", "restarts")),
        ]
        for r in status["replicas"]
    ]
    header = ["replica", "state", "running", "waiting", "cache used", "cache hits", "tokens", "preemptions", "restarts"]
    print_table("Replicas", header, rows)
    names = ["replica", "rank", "node", "pid", "device"]
    rows = [
        [*(str(w[name]) for name in names), f"{w['memory_used_bytes'] / GIB:.1f} of {w['memory_bytes'] / GIB:.1f} GiB"]
        for w in status["workers"]
    ]
    print_table("Workers", [*names, "memory"], rows)
    for replica in status["replicas"]:
        if replica["last_failure"]:
            print(harmless(f"\nReplica {replica['replica']} last failed with: {replica['last_failure']}"))
