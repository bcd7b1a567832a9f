"""The `hocket` command, run in the test's own process, for tests in which the process is not the point."""

import contextlib
import io
import logging
import os
import signal
import subprocess
import sys
from unittest import mock

from hocket.launch.cli.main import main
from support.threads import ThreadLauncher


def hocket_in_process(*arguments):
    """Gives the same result as `support.processes.hocket`. An engine has one rank, which is a thread."""
    argv = ["hocket", *map(str, arguments)]
    stdout = io.StringIO()
    stderr = io.StringIO()
    status = 0
    with (
        _restoring_process_state(),
        mock.patch.object(sys, "argv", argv),
        mock.patch("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as ending:
            status = ending.code
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())


@contextlib.contextmanager
def _restoring_process_state():
    """The command sets up logging, a signal handler and environment variables, which later tests must not inherit."""
    log = logging.getLogger("hocket")
    level = log.level
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with mock.patch.dict(os.environ), mock.patch.multiple(log, handlers=[], propagate=log.propagate):
            yield
    finally:
        log.setLevel(level)
        signal.signal(signal.SIGTERM, on_sigterm)
