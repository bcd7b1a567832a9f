"""Starts a replica's processes, and waits for its controller."""

import contextlib
import selectors
from typing import Any, Protocol, TypeVar

from tqdm import tqdm

from hocket.launch.local import LocalLauncher
from hocket.launch.ray_launcher import RayLauncher
from hocket.runtime.engine.channel import Address, Channel
from hocket.runtime.engine.deployment import Deployment
from hocket.runtime.engine.frontend_messages import Attach, Moved, ToFrontend
from hocket.runtime.engine.worker_messages import Failure, Progress
from hocket.runtime.errors import EngineError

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


def attach(launcher: Launcher, key: bytes, kind: type[_Awaited], quiet: bool = False) -> tuple[Channel, _Awaited]:
    """Shows the controller's progress until it sends a message of that kind."""
    try:
        with contextlib.ExitStack() as on_error:
            channel = Channel.connect(address := launcher.controller_address(), key, ToFrontend)
            on_error.callback(channel.close)
            channel.send(Attach())
            while isinstance(message := _await((kind, Moved), channel, launcher, quiet), Moved):
                from hocket.runtime.engine.gateway import enter_gateway  # one replica starts without gRPC

                channel.close()
                channel = Channel(enter_gateway((address[0], message.port)), key, ToFrontend, accepted=False)
                on_error.callback(channel.close)
            on_error.pop_all()
    except OSError as error:
        launcher.check()
        raise EngineError(f"The controller was lost while starting: {error}.") from None
    return channel, message


def _await(kinds: tuple[type, ...], channel: Channel, launcher: Launcher, quiet: bool) -> Any:
    look = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
    bar = tqdm(desc="Starting", disable=quiet or None, leave=False, bar_format=look, total=1)
    with bar, selectors.DefaultSelector() as selector:
        selector.register(channel, selectors.EVENT_READ)
        while True:
            if not selector.select(0.2):
                launcher.check()
                bar.refresh()
                continue
            match channel.receive():
                case message if isinstance(message, kinds):
                    return message
                case Failure() as failure:
                    raise failure.error()
                case Progress(stage, done, total):
                    bar.n, bar.total = done, total
                    bar.set_description_str(stage)
