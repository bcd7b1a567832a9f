"""Keeps one replica running: reads what it says, and when it fails, ends all its processes and starts new ones."""

import contextlib
import dataclasses
import logging
import secrets
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from hocket.launch.launchers.launcher import attach, launch
from hocket.runtime.errors import HocketError
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.frontend.replica import Replica
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.frontend_messages import Ready
from hocket.runtime.protocol.worker_messages import Failure

log = logging.getLogger("hocket")
LONGEST_PAUSE = 30  # seconds between starts that fail


class Supervisor:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._launcher = deployment, launch(deployment)
        self._dismissed, self._launching = threading.Event(), threading.Lock()
        self._keeper: threading.Thread | None = None

    def attach(self, quiet: bool, on_progress: Callable[[], None] = lambda: None) -> Ready:
        self._channel, self._ready = attach(self._launcher, self._deployment, Ready, quiet, on_progress)
        return self._ready

    def serve(self, frontend: Frontend) -> None:
        replica = frontend.replicas[self._deployment.replica]
        frontend.connect(replica, self._channel, self._ready)
        self._keeper = threading.Thread(target=self._keep, args=(frontend, replica), daemon=True)
        self._keeper.start()

    def dismiss(self) -> None:
        """Replicas end side by side, since each may take seconds."""
        with self._launching:
            self._dismissed.set()
            self._launcher.dismiss()

    def join(self) -> None:
        self._launcher.stop()
        if self._keeper and self._keeper is not threading.current_thread():
            self._keeper.join(5)  # One that waits on a node that is cut off owns no process any more.

    def _keep(self, frontend: Frontend, replica: Replica) -> None:
        try:
            while True:
                with contextlib.closing(self._channel):
                    frontend.lose(replica, reason := frontend.read(replica, self._channel))
                if frontend.failure:
                    return
                log.warning("Replica %d failed, and restarts. %s", replica.index, reason)
                if not self._restart(frontend, replica):
                    return
                frontend.connect(replica, self._channel, self._ready)
                log.info("Replica %d serves again.", replica.index)
        except Exception as error:
            frontend.close(Failure.of(error, "The front end").message)
            raise

    def _restart(self, frontend: Frontend, replica: Replica) -> bool:
        """Tries until it works, or the engine ends."""
        # Requests were accepted up to this length, so a smaller cache than before must not shorten it.
        options, pause = dataclasses.replace(frontend.options, max_model_len=frontend.max_model_len), 0

        def note_progress() -> None:
            replica.restart_progress_at = time.monotonic()

        while True:
            self._launcher.stop()
            self._dismissed.wait(pause)
            try:
                with self._launching:
                    if self._dismissed.is_set() or frontend.failure:
                        return False
                    self._deployment = replace(self._deployment, options=options, key=secrets.token_bytes(32))
                    self._launcher = launch(self._deployment)
                note_progress()
                self.attach(quiet=True, on_progress=note_progress)
                return True
            except (HocketError, OSError) as error:
                replica.restart_progress_at = None
                replica.last_failure, pause = str(error), min(2 * pause or 1, LONGEST_PAUSE)
                if not self._dismissed.is_set():
                    log.warning("Replica %d did not start, and tries again in %d s. %s", replica.index, pause, error)
