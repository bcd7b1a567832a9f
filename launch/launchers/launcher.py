"""Starts a replica's processes, locally or on Ray, and connects to its controller."""

import contextlib
import selectors
import threading
from collections.abc import Callable
from typing import Protocol, TypeVar

from tqdm import tqdm

from hocket.launch.launchers.local import LocalLauncher
from hocket.launch.launchers.ray.launcher import RayLauncher
from hocket.runtime.errors import EngineError
from hocket.runtime.protocol.channel import Address, Channel
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.frontend_messages import Attach, ControllerHeartbeat, ToFrontend
from hocket.runtime.protocol.worker_messages import Failure, Progress

PLACING_SECONDS = 600  # The time that Ray gets to start itself and the replica's actors.
POLL_SECONDS = 0.2
_Awaited = TypeVar("_Awaited")


class Launcher(Protocol):
    """Owns the processes of one replica, which it starts when it is made."""

    def controller_address(self) -> Address:
        """Waits until the controller listens, and returns where."""

    def check(self) -> None:
        """Raises if a process has ended."""

    def dismiss(self) -> None:
        """Tells the processes to end, and does not wait for them."""

    def stop(self) -> None:
        """Returns once no process is left. Any thread may call it, any number of times."""


def launch(deployment: Deployment) -> Launcher:
    if deployment.options.uses_ray:
        return RayLauncher(deployment)
    return LocalLauncher(deployment)


def attach(
    launcher: Launcher,
    deployment: Deployment,
    kind: type[_Awaited],
    quiet: bool = False,
    on_progress: Callable[[], None] = lambda: None,
) -> tuple[Channel, _Awaited]:
    """Connects to the controller, and shows its progress until it sends a message of the type `kind`."""
    silence_seconds = deployment.options.start_silence_seconds
    try:
        with contextlib.ExitStack() as on_error:
            address = _controller_address(launcher)
            channel = Channel.connect(address, deployment.key, ToFrontend)
            on_error.callback(channel.close)
            channel.send(Attach())
            message = _await(kind, channel, launcher, silence_seconds, quiet, on_progress)
            on_error.pop_all()
    except OSError as error:
        launcher.check()
        raise EngineError(f"The controller was lost while starting: {error}.") from None
    return channel, message


def _controller_address(launcher: Launcher) -> Address:
    """Waits for the address for up to PLACING_SECONDS. Stopping the launcher is what interrupts the wait."""
    overdue = threading.Event()

    def give_up() -> None:
        overdue.set()
        launcher.stop()

    deadline = threading.Timer(PLACING_SECONDS, give_up)
    deadline.daemon = True
    deadline.start()
    try:
        return launcher.controller_address()
    except EngineError:
        if overdue.is_set():
            raise EngineError(f"Ray did not start the replica's processes in {PLACING_SECONDS} s.") from None
        raise
    finally:
        deadline.cancel()


def _await(
    kind: type[_Awaited],
    channel: Channel,
    launcher: Launcher,
    silence_seconds: float,
    quiet: bool,
    on_progress: Callable[[], None],
) -> _Awaited:
    """Returns the controller's first message of the type `kind`. Raises if the replica fails or falls silent."""
    bar = tqdm(
        desc="Starting",
        disable=True if quiet else None,  # With None, tqdm shows the bar only on a terminal.
        leave=False,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}",
        total=1,
    )
    # Polls are counted in place of time, so a pause of this process does not count as the controller's silence.
    silent_polls = 0
    with bar, selectors.DefaultSelector() as selector:
        selector.register(channel, selectors.EVENT_READ)
        while silent_polls * POLL_SECONDS < silence_seconds:
            if not selector.select(POLL_SECONDS):
                launcher.check()
                bar.refresh()
                silent_polls += 1
                continue
            silent_polls = 0
            match channel.receive():
                case message if isinstance(message, kind):
                    return message
                case Failure() as failure:
                    raise failure.error()
                case ControllerHeartbeat(progressed=True):
                    on_progress()
                case Progress(stage, done, total):
                    bar.n = done
                    bar.total = total
                    bar.set_description_str(stage)
    raise EngineError(f"While starting, the controller was silent for {silence_seconds:g} s: it is frozen or cut off.")
