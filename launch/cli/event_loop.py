"""Runs a command's coroutine so that a signal ends it cleanly."""

import asyncio
import signal
import sys
from collections.abc import Awaitable


def run_until_sigterm(work: Awaitable[None]) -> None:
    """Runs `work` in an event loop. SIGTERM cancels it, and then ends the command.

    The command's usual handler raises SystemExit in whatever code is running. Inside an event loop, that may be a task
    whose exception asyncio logs with a traceback, or a finalizer, whose exception Python ignores.
    """
    import uvloop

    async def cancellable() -> None:
        loop = asyncio.get_running_loop()
        task = asyncio.ensure_future(work)
        usual_handler = signal.signal(signal.SIGTERM, lambda number, frame: loop.call_soon_threadsafe(task.cancel))
        try:
            await task
        finally:
            signal.signal(signal.SIGTERM, usual_handler)

    try:
        uvloop.run(cancellable())
    except asyncio.CancelledError:  # SIGINT cancels too, but asyncio turns that into KeyboardInterrupt.
        sys.exit(128 + signal.SIGTERM)
