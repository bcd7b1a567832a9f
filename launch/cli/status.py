"""`hocket status`: a running server's replicas and workers."""

import argparse
import json
import sys
import time
from typing import Any

from hocket.launch.cli.connect import STATUS_TIMEOUT_SECONDS, add_server_flags, connect
from hocket.launch.cli.generate import terminal_safe
from hocket.launch.cli.tables import print_table
from hocket.runtime.errors import EngineError
from hocket.runtime.planning.hardware import GIB

VERSION = 1
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)
    parser.add_argument("--json", action="store_true", help="print it as a line of JSON")
    parser.add_argument("--watch", action="store_true", help="print it again every second, until Ctrl-C")


def run(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        while True:
            try:
                status = client.get_status(timeout=STATUS_TIMEOUT_SECONDS)
            except TimeoutError as error:
                raise EngineError(str(error)) from None
            if arguments.json:
                print(json.dumps({"version": VERSION} | status))
            else:
                if arguments.watch and sys.stdout.isatty():
                    print(_CLEAR_SCREEN, end="")
                print_status(status)
            sys.stdout.flush()
            if not arguments.watch:
                return
            time.sleep(1)


def print_status(status: dict[str, Any]) -> None:
    summary = "serving" if status["healthy"] else "not serving"
    if status["held"]:
        summary += f", {status['held']} requests wait for a replica"
    print(terminal_safe(f"{status['model']}: {summary}"))

    header = ["replica", "state", "running", "waiting", "cache used", "cache hits", "tokens", "preemptions", "restarts"]
    print_table("Replicas", header, [_replica_row(replica) for replica in status["replicas"]])
    if status["drafter"]:
        title = terminal_safe(f"Speculative decoding ({status['drafter']})")
        header = ["replica", "drafted", "accepted", "acceptance", "tokens a step"]
        print_table(title, header, [_acceptance_row(replica) for replica in status["replicas"]])
    header = ["replica", "rank", "node", "pid", "device", "memory"]
    print_table("Workers", header, [_worker_row(worker) for worker in status["workers"]])

    for replica in status["replicas"]:
        if replica["last_failure"]:
            print(terminal_safe(f"\nReplica {replica['replica']} last failed with: {replica['last_failure']}"))


def _replica_row(replica: dict[str, Any]) -> list[str]:
    cache_usage = replica["used_pages"] / (replica["pages"] or 1)
    cache_hit_rate = replica["cached_tokens"] / (replica["prompt_tokens"] or 1)
    return [
        *(str(replica[name]) for name in ("replica", "state", "running", "waiting")),
        f"{cache_usage:.0%}",
        f"{cache_hit_rate:.0%}",
        *(f"{replica[name]:,}" for name in ("generated_tokens", "preemptions", "restarts")),
    ]


def _acceptance_row(replica: dict[str, Any]) -> list[str]:
    """The tokens a step are the mean of one request, over the steps in which it had drafts."""
    drafted = replica["draft_tokens"]
    accepted = replica["accepted_draft_tokens"]
    acceptance_rate = accepted / (drafted or 1)
    tokens_per_step = 1 + accepted / (replica["drafts"] or 1)
    return [
        str(replica["replica"]),
        f"{drafted:,}",
        f"{accepted:,}",
        f"{acceptance_rate:.0%}",
        f"{tokens_per_step:.2f}",
    ]


def _worker_row(worker: dict[str, Any]) -> list[str]:
    used_gib = worker["memory_used_bytes"] / GIB
    total_gib = worker["memory_bytes"] / GIB
    return [
        *(str(worker[name]) for name in ("replica", "rank", "node", "pid", "device")),
        f"{used_gib:.1f} of {total_gib:.1f} GiB",
    ]
