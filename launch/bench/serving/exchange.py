"""One request of a load, the server that it goes to, and what came of it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec

Clock = Callable[[], float]


class Request(NamedTuple):
    prompt: dict[str, Any]  # Its one key is "prompt", "prompt_token_ids" or "messages".
    max_tokens: int
    # The further turns of a conversation. Each has only its new input, in the same form as `prompt`.
    later_turns: tuple["Request", ...] = ()


class Answer(msgspec.Struct):
    """What a server has streamed for one turn. It is collected only if a later turn repeats it."""

    token_ids: list[int] = []
    text: str = ""


class Target(msgspec.Struct, frozen=True):
    """The server under load, and the settings of every request to it."""

    url: str
    model: str | None
    api_key: str | None
    ca_file: str | None
    sampling: dict[str, Any]
    timeout: float


class Outcome(msgspec.Struct):
    """What came of one request. Times are seconds from the start of the load, by its generator's clock."""

    due: float  # When the request was to be sent. Its latencies count from then.
    max_tokens: int
    arrivals: list[float] = []  # When each message that carried tokens arrived.
    end: float = 0.0
    output_tokens: int | None = None  # The three counts are None where the server does not report them.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    failure: tuple[str, str] | None = None  # The kind of failure, and the server's message.
    accepted_draft_tokens: int | None = None  # It is None unless the server reports that it has a drafter.
    turn: int = 0  # The request's index in its conversation.


class Failed(Exception):
    """A request failed. The two arguments are the kind of failure, and the server's message."""


class Sender(Protocol):
    """A client for one protocol."""

    async def identify(self) -> tuple[str, str]:
        """Asks the server for the engine's name, and the model's."""

    async def send(self, request: Request, outcome: Outcome, clock: Clock, answer: Answer | None = None) -> None:
        """Streams one request, or raises Failed. Fills in the outcome's arrivals and counts, and any `answer`."""

    async def close(self) -> None: ...
