"""Keeps one replica running. When any of its processes fails, all of them are ended and new ones are started."""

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
from hocket.runtime.frontend.link import ControllerLink, SocketLink
from hocket.runtime.frontend.replica import Replica
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.frontend_messages import Ready
from hocket.runtime.protocol.worker_messages import Failure

log = logging.getLogger("hocket")
MAX_RETRY_SECONDS = 30  # The pause after a failed restart doubles up to this.
_JOIN_SECONDS = 5


class Supervisor:
    """Owns a replica's processes, which start when it is made. Call `attach` and `serve`, then `dismiss` and `join`."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._launcher = launch(deployment)
        self._dismissed = threading.Event()
        # This lock keeps a restart from launching new processes just after `dismiss` has ended the old ones.
        self._launch_lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def attach(self, quiet: bool, on_progress: Callable[[], None] = lambda: None) -> Ready:
        """Connects to the controller, and waits until the replica has loaded the model."""
        self._channel, self._ready = attach(self._launcher, self._deployment, Ready, quiet, on_progress)
        return self._ready

    def serve(self, frontend: Frontend) -> None:
        """Hands the replica to the front end, and starts the thread that reads its messages and restarts it."""
        replica = frontend.replicas[self._deployment.replica]
        self._connect(frontend, replica)
        self._thread = threading.Thread(target=self._supervise, args=(frontend, replica), daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        """Tells the processes to end, and does not wait for them."""
        with self._launch_lock:
            self._dismissed.set()
            self._launcher.dismiss()

    def join(self) -> None:
        """Returns once none of the replica's processes is left."""
        self._launcher.stop()
        if self._thread and self._thread is not threading.current_thread():
            # The thread may be stuck on a node that is cut off. It owns no process any more, so it can be left.
            self._thread.join(_JOIN_SECONDS)

    def _connect(self, frontend: Frontend, replica: Replica) -> None:
        self._link = self._open_link()
        frontend.connect(replica, self._link, self._ready)

    def _open_link(self) -> ControllerLink:
        if self._ready.grpc_address is None:
            return SocketLink(self._channel)
        from hocket.runtime.frontend.grpc_link import GrpcLink  # A program that does not need gRPC does not load it.

        return GrpcLink(self._ready.grpc_address, self._deployment.key)

    def _supervise(self, frontend: Frontend, replica: Replica) -> None:
        try:
            while True:
                with contextlib.closing(self._channel):
                    reason = frontend.read(replica, self._link)  # This returns only when the replica fails.
                    frontend.disconnect_failed(replica, reason)
                    self._channel.hang_up()  # This ends the controller, whatever other clients it has.
                if frontend.failure:
                    return
                log.warning("Replica %d failed, and restarts. %s", replica.index, reason)
                if not self._restart(frontend, replica):
                    return
                self._connect(frontend, replica)
                log.info("Replica %d serves again.", replica.index)
        except Exception as error:
            frontend.close(Failure.of(error, "The front end").message)
            raise

    def _restart(self, frontend: Frontend, replica: Replica) -> bool:
        """Starts new processes until they are ready. Returns False if the engine ends first."""
        # Requests were accepted up to this length, so a smaller cache than before must not shorten it.
        options = dataclasses.replace(frontend.options, max_model_len=frontend.max_model_len)

        def note_progress() -> None:
            replica.restart_progress_at = time.monotonic()

        pause = 0
        while True:
            self._launcher.stop()
            self._dismissed.wait(pause)
            try:
                with self._launch_lock:
                    if self._dismissed.is_set() or frontend.failure:
                        return False
                    self._deployment = replace(self._deployment, options=options, key=secrets.token_bytes(32))
                    self._launcher = launch(self._deployment)
                note_progress()
                self.attach(quiet=True, on_progress=note_progress)
                return True
            except (HocketError, OSError) as error:
                replica.restart_progress_at = None
                replica.last_failure = str(error)
                pause = min(2 * pause, MAX_RETRY_SECONDS) if pause else 1
                if not self._dismissed.is_set():
                    log.warning("Replica %d did not start, and tries again in %d s. %s", replica.index, pause, error)
