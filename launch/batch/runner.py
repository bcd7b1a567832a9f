"""Answers the lines of a batch by calling the HTTP routes inside this process, with no socket."""

import asyncio
import collections
import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec
from starlette.types import ASGIApp, Message

from hocket.launch.batch.files import MAX_LINE_CHARACTERS, InputLine
from hocket.runtime.errors import EngineError, RequestError
from hocket.runtime.frontend.callers import ANYONE
from hocket.runtime.frontend.frontend import Frontend

log = logging.getLogger("hocket")

MAX_CONCURRENT_REQUESTS = 2048
# Results are written in order. Reading goes this far ahead, so that one long answer does not leave the engine idle.
READ_AHEAD_FACTOR = 8
READ_AHEAD_BYTES = 2**27
RETRY_SECONDS = 0.5

Result = dict[str, Any]
T = TypeVar("T")


class _Identity(msgspec.Struct):
    custom_id: str


class _Request(msgspec.Struct):
    url: str
    body: msgspec.Raw
    method: Literal["POST"] = "POST"


class _Streaming(msgspec.Struct):
    stream: Any = None


@dataclass
class _Response:
    status: int = 500
    body: bytes = b""
    is_json: bool = False


class BatchRunner:
    """Make it and use it on the running event loop."""

    def __init__(self, frontend: Frontend, routes: ASGIApp) -> None:
        self._frontend = frontend
        self._routes = routes
        num_slots = sum(replica.num_slots for replica in frontend.replicas)
        # With twice as many requests as slots, one is always ready when a slot comes free.
        concurrency = min(2 * num_slots, MAX_CONCURRENT_REQUESTS)
        self._running = asyncio.Semaphore(concurrency)
        self._max_unwritten = READ_AHEAD_FACTOR * concurrency

    async def run(self, lines: Iterable[InputLine], write: Callable[[Result], None]) -> None:
        """Writes each line's result, in order. If the engine fails for good, the remaining lines get none."""
        unwritten: collections.deque[tuple[asyncio.Task[Result], int]] = collections.deque()
        unwritten_bytes = 0
        try:
            for line in lines:
                size = len(line.content or b"")
                unwritten.append((asyncio.create_task(self._answer(line)), size))
                unwritten_bytes += size
                while len(unwritten) >= self._max_unwritten or unwritten_bytes > READ_AHEAD_BYTES:
                    oldest, size = unwritten.popleft()
                    unwritten_bytes -= size
                    write(await oldest)
            while unwritten:
                oldest, _ = unwritten.popleft()
                write(await oldest)
        finally:
            for task, _ in unwritten:
                task.cancel()
            await asyncio.gather(*(task for task, _ in unwritten), return_exceptions=True)

    async def _answer(self, line: InputLine) -> Result:
        # `OutputFile` relies on the id coming first.
        result: Result = {"id": line.result_id, "custom_id": None, "response": None, "error": None}
        try:
            result["custom_id"] = _decode(line.content, _Identity).custom_id
            request = _decode(line.content, _Request)
            if _decode(bytes(request.body), _Streaming, "body").stream:
                raise RequestError("A batch cannot stream. Leave out stream.")
            async with self._running:
                response = await self._post_until_served(request)
            if not response.is_json:
                raise RequestError("url is not a route that answers with JSON.")
        except RequestError as error:
            result["error"] = {"code": "invalid_request", "message": f"Line {line.number}: {error}"}
            return result

        result["response"] = {
            "status_code": response.status,
            "request_id": line.result_id.removeprefix("batch_"),
            "body": msgspec.Raw(response.body),
        }
        if response.status != 200:
            details = json.loads(response.body)["error"]  # Unlike msgspec, json reads a lone surrogate.
            code = details.get("code") or details["type"]
            message = details["message"].encode(errors="replace").decode()
            result["error"] = {"code": code, "message": f"Line {line.number}: {message}"}
        return result

    async def _post_until_served(self, request: _Request) -> _Response:
        """A full queue or an outage is not the line's fault, so it must not become the line's result."""
        has_failed_before = False
        while True:
            response = await self._post(request)
            if response.status == 429:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if response.status != 503:
                return response
            await self._wait_for_engine()
            if has_failed_before:  # The request itself may be what makes replicas fail.
                return response
            has_failed_before = True

    async def _wait_for_engine(self) -> None:
        while not self._frontend.healthy:
            if self._frontend.failure:
                raise EngineError(self._frontend.failure)
            await asyncio.sleep(RETRY_SECONDS)

    async def _post(self, request: _Request) -> _Response:
        scope = {
            "type": "http",
            "method": "POST",
            "path": request.url,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
            "user": ANYONE,
        }
        incoming = asyncio.Queue[Message]()  # After the body it stays empty, since this client never disconnects.
        incoming.put_nowait({"type": "http.request", "body": bytes(request.body)})
        response = _Response()
        pieces = []

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                response.status = message["status"]
                response.is_json = (b"content-type", b"application/json") in message["headers"]
            else:
                pieces.append(message.get("body", b""))

        try:
            await self._routes(scope, incoming.get, send)
        except Exception:
            log.exception("A request to %s failed.", request.url)
            body = b'{"error":{"message":"The server failed on this request.","type":"server_error"}}'
            return _Response(status=500, body=body, is_json=True)
        response.body = b"".join(pieces)
        return response


def _decode(content: bytes | None, kind: type[T], subject: str = "The line") -> T:
    if content is None:
        raise RequestError(f"A line must have fewer than {MAX_LINE_CHARACTERS} characters.")
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"{subject} is invalid: {error}.") from None
