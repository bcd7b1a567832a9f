"""One client's HTTP connection: uvicorn's protocol, with limits on the size and the time of all that a client sends.

uvicorn has none of its own, and all of this is read before the key is checked.
"""

import asyncio
import enum
import resource
from collections import deque
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from hocket.runtime.http.failures import failure
from hocket.runtime.service.service import MAX_REQUEST_BYTES

MAX_HEAD_BYTES = 2**16  # of the request line and the headers
MAX_HEADER_FIELDS = 256  # with the trailers
MAX_FRAMING_BYTES = 2**20  # of a chunked body's sizes, extensions and trailers
MAX_PIPELINED = 64  # requests of one connection that have no answer yet
MAX_WAITING_CONNECTIONS = 8192

READ_SECONDS = 20  # for a whole head, and for a pause in a body
MIN_BODY_BYTES_PER_SECOND = 1024
# Longer than clients and load balancers keep a connection, or they would send on one that is just being closed.
IDLE_SECONDS = 120

# Many clients read nothing before they have sent everything. To close at once would hide the refusal from them, so
# input is dropped for a while.
LINGER_SECONDS = 5
LINGER_BYTES_AFTER_ERROR = 2**21
LINGER_BYTES_WITHOUT_KEY = MAX_REQUEST_BYTES
LINGER_BYTES_WITH_KEY = 8 * MAX_REQUEST_BYTES


class Reading(enum.Enum):
    """What a connection takes its next bytes for."""

    IDLE = enum.auto()  # the start of another request
    HEAD = enum.auto()
    BODY = enum.auto()
    UNWANTED_BODY = enum.auto()  # the rest of a request that was answered early, as with 401 or 413
    NOTHING = enum.auto()  # The connection closes after its open answers.


class WaitingConnections:
    """The connections that wait for a request's head. Past their limit, the one that has waited longest is closed."""

    def __init__(self) -> None:
        most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._limit = min(MAX_WAITING_CONNECTIONS, most_files // 2)
        self._transports: dict[asyncio.Transport, None] = {}

    def add(self, transport: asyncio.Transport) -> None:
        self._transports[transport] = None
        if len(self._transports) > self._limit:
            oldest = next(iter(self._transports))
            self.remove(oldest)
            oldest.close()

    def remove(self, transport: asyncio.Transport) -> None:
        self._transports.pop(transport, None)


class _StopParsing(Exception):
    """Raised in a callback of the parser, to leave the rest of the input unparsed."""


class Connection(HttpToolsProtocol):
    """uvicorn calls a request and its answer a cycle. `self.cycle` is that of the last head that was read."""

    def __init__(self, waiting: WaitingConnections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._waiting = waiting
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._reading = Reading.IDLE
        self._room = 0  # bytes that may still come in this state, apart from a body's content
        self._unwanted_room = 0  # bytes of content that may still come in UNWANTED_BODY
        self._fields = 0
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None

    # Events of the transport.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._waiting.add(transport)
        self._enter(Reading.IDLE, MAX_HEAD_BYTES, READ_SECONDS)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._waiting.remove(self.transport)
        self._abandon_requests()  # uvicorn tells only the last of several pipelined requests.
        if self._timer:
            self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        # Java's client offers HTTP/2 with every request. httptools then skips the body, and has no way to decline the
        # offer. h11 declines it, but doubles the cost of sending a streamed message. So the header is renamed before
        # the parser sees it. No JSON body can hold this line.
        data = data.replace(b"\r\nUpgrade: h2c\r\n", b"\r\nIgnored: h2c\r\n")
        while data and not self.transport.is_closing():
            # The parser gathers a line of any length before it calls back, so it gets no more than may come.
            piece = data[: self._room]
            data = data[self._room :]
            self._room -= len(piece)
            if self._reading is not Reading.NOTHING:
                super().data_received(piece)
            if self._room <= 0 or self._unwanted_room < 0:
                self._on_excess()

    # Callbacks of the parser.

    def on_message_begin(self) -> None:
        if len(self._unanswered) >= MAX_PIPELINED:
            raise _StopParsing
        super().on_message_begin()
        self._fields = 0
        self._enter(Reading.HEAD, self._room, READ_SECONDS)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields += 1
        if self._fields > MAX_HEADER_FIELDS:
            self._refuse(431, f"A request may have up to {MAX_HEADER_FIELDS} header fields.")
            raise _StopParsing
        if self._reading is Reading.HEAD:  # A trailer must not pass for a header.
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._waiting.remove(self.transport)
        self._enter(Reading.BODY, MAX_FRAMING_BYTES, READ_SECONDS)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._room += len(body)
        if self._reading is Reading.BODY:
            earned = self._deadline + len(body) / MIN_BODY_BYTES_PER_SECOND
            self._deadline = min(earned, self.loop.time() + READ_SECONDS)
        else:
            self._unwanted_room -= len(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._unwanted_room = 0
        self._enter(Reading.IDLE, MAX_HEAD_BYTES, IDLE_SECONDS)

    # Calls from uvicorn.

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if self._unanswered or self.transport.is_closing():
            return
        self._waiting.add(self.transport)
        if self._reading is Reading.IDLE:
            self._enter(Reading.IDLE, self._room, IDLE_SECONDS)
        elif self._reading is Reading.BODY:
            self._unwanted_room = LINGER_BYTES_WITH_KEY if _has_caller(self.cycle) else LINGER_BYTES_WITHOUT_KEY
            self._enter(Reading.UNWANTED_BODY, self._room, LINGER_SECONDS)

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this whenever the parser has failed, or was stopped."""
        if self._reading is not Reading.NOTHING:
            self._refuse(400, "The request is not valid HTTP/1.1.")

    # The limits.

    def _enter(self, reading: Reading, room: int, seconds: float) -> None:
        self._reading = reading
        self._room = room
        self._set_deadline(seconds)

    def _set_deadline(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._deadline = self.loop.time() + seconds
        self._timer = self.loop.call_later(seconds, self._on_timer, self._deadline)

    def _on_timer(self, deadline: float) -> None:
        if self._deadline > deadline:  # The body has come on meanwhile.
            self._set_deadline(self._deadline - self.loop.time())
        elif self._owes_earlier_answer() and _has_caller(self._unanswered[0]):
            self._set_deadline(READ_SECONDS)  # The client waits for the server, which may also have stopped reading.
        elif self._reading is Reading.HEAD:
            self._refuse(408, f"The request line and headers must arrive within {READ_SECONDS} s.")
        elif self._reading is Reading.BODY:
            self._refuse(408, f"The body must arrive at {MIN_BODY_BYTES_PER_SECOND} bytes a second or more.")
        elif self.cycle and _has_caller(self.cycle):
            self.transport.close()  # This still sends what a slow reader has not taken.
        else:
            self.transport.abort()

    def _on_excess(self) -> None:
        if self._reading in (Reading.IDLE, Reading.HEAD):
            self._refuse(431, f"The request line and headers may have up to {MAX_HEAD_BYTES} bytes.")
        elif self._reading is Reading.BODY:
            self._refuse(413, f"A body's chunk sizes, extensions and trailers may have {MAX_FRAMING_BYTES} bytes.")
        else:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        """Refuses the request that is being read, and ends the connection."""
        if self._owes_earlier_answer():
            # The refusal cannot pass those answers. A client sends again what a closed connection left unanswered.
            last_whole = self._unanswered[-2] if self._reading is Reading.BODY else self._unanswered[-1]
            last_whole.keep_alive = False
        else:
            in_body = self._reading in (Reading.BODY, Reading.UNWANTED_BODY)
            if not (in_body and self.cycle.response_started) and not self.transport.is_closing():
                self.transport.write(_last_response(status, message))
            self._abandon_requests()
            if self.transport.can_write_eof():
                self.transport.write_eof()
        self._enter(Reading.NOTHING, LINGER_BYTES_AFTER_ERROR, LINGER_SECONDS)
        self.flow.resume_reading()

    def _owes_earlier_answer(self) -> bool:
        """Whether a request that has been read whole still waits for its answer."""
        being_read = 1 if self._reading is Reading.BODY else 0
        return len(self._unanswered) > being_read

    def _abandon_requests(self) -> None:
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.waiting_for_100_continue = False
            cycle.message_event.set()
        self._unanswered.clear()


def _has_caller(cycle: RequestResponseCycle) -> bool:
    """Whether the request gave a valid key, or the server needs none."""
    return cycle.scope.get("user") is not None


def _last_response(status: int, message: str) -> bytes:
    response = failure(HTTPException(status, message, {"connection": "close"}))
    status_line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()
    fields = [name + b": " + value for name, value in response.raw_headers]
    return b"\r\n".join([status_line, *fields, b"", response.body])
