"""Starts a replica's processes, and waits for its controller."""

import contextlib
import selectors
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from tqdm import tqdm

from hocket.launch.launchers.local import LocalLauncher
from hocket.launch.launchers.ray.launcher import RayLauncher
from hocket.runtime.errors import EngineError
from hocket.runtime.protocol.channel import Address, Channel
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.frontend_messages import Attach, ControllerHeartbeat, Moved, ToFrontend
from hocket.runtime.protocol.worker_messages import Failure, Progress

PLACING_SECONDS = 600  # for Ray to start, and to start the replica's actors
POLL_SECONDS = 0.2
_Awaited = TypeVar("_Awaited")


class Launcher(Protocol):
    def controller_address(self) -> Address: ...

    def check(self) -> None:
        """Raises if a process has ended."""

    def dismiss(self) -> None:
        """Tells the processes to end."""

    def stop(self) -> None:
        """Returns once no process is left. Any thread may call it, and again."""


def launch(deployment: Deployment) -> Launcher:
    return (RayLauncher if deployment.options.uses_ray else LocalLauncher)(deployment)


def attach(
    launcher: Launcher,
    deployment: Deployment,
    kind: type[_Awaited],
    quiet: bool = False,
    on_progress: Callable[[], None] = lambda: None,
) -> tuple[Channel, _Awaited]:
    """Shows the controller's progress until it sends a message of that kind."""
    silence_seconds = deployment.options.start_silence_seconds
    try:
        with contextlib.ExitStack() as on_error:
            address = _controller_address(launcher)
            channel = Channel.connect(address, deployment.key, ToFrontend)
            on_error.callback(channel.close)
            channel.send(Attach())
            while True:
                message = _await((kind, Moved), channel, launcher, silence_seconds, quiet, on_progress)
                if not isinstance(message, Moved):
                    break
                from hocket.runtime.engine.gateway import enter_gateway  # one replica starts without gRPC

                channel.close()
                channel = Channel(enter_gateway((address[0], message.port)), deployment.key, ToFrontend, accepted=False)
                on_error.callback(channel.close)
            on_error.pop_all()
    except OSError as error:
        launcher.check()
        raise EngineError(f"The controller was lost while starting: {error}.") from None
    return channel, message


def _controller_address(launcher: Launcher) -> Address:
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
    kinds: tuple[type, ...],
    channel: Channel,
    launcher: Launcher,
    silence_seconds: float,
    quiet: bool,
    on_progress: Callable[[], None],
) -> Any:
    look = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
    bar = tqdm(desc="Starting", disable=quiet or None, leave=False, bar_format=look, total=1)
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
                case message if isinstance(message, kinds):
                    return message
                case Failure() as failure:
                    raise failure.error()
                case ControllerHeartbeat(progressed=True):
                    on_progress()
                case Progress(stage, done, total):
                    bar.n, bar.total = done, total
                    bar.set_description_str(stage)
    raise EngineError(f"While starting, the controller was silent for {silence_seconds:g} s: it is frozen or cut off.")
