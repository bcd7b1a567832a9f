"""One request of a load, the server that it goes to, and what came of it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec

Clock = Callable[[], float]


class Request(NamedTuple):
    prompt: dict[str, Any]  # one of prompt, prompt_token_ids and messages
    max_tokens: int


class Target(msgspec.Struct, frozen=True):
    url: str
    model: str | None
    api_key: str | None
    ca_file: str | None
    sampling: dict[str, Any]
    timeout: float


class Outcome(msgspec.Struct):
    """Times are seconds from the start of the load, by the clock of the generator that sent the request."""

    due: float
    max_tokens: int
    arrivals: list[float] = []  # of the messages that carried tokens
    end: float = 0.0
    output_tokens: int | None = None  # None where the server does not tell
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    failure: tuple[str, str] | None = None  # its kind, and what the server said


class Failed(Exception):
    """With the two parts of an outcome's failure."""


class Sender(Protocol):
    async def identify(self) -> tuple[str, str]:
        """The engine's name, and the model's."""

    async def send(self, request: Request, outcome: Outcome, clock: Clock) -> None:
        """Fills in arrivals and counts of tokens, or raises Failed."""

    async def close(self) -> None: ...
