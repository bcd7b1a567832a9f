"""An HTTP server on a thread of the test's process, and answers that a test dictates."""

import asyncio
import contextlib
import json
import socket
import threading
from types import SimpleNamespace
from unittest import mock

import openai
import pytest
import uvloop

from hocket import Delta, Usage
from hocket.runtime.http.server import HttpServer
from hocket.runtime.service.service import Service

MODEL, KEY = "org/tiny", "sesame"
LEGACY_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # from OpenAI's client


@contextlib.contextmanager
def http_server(llm, max_queued=1024, api_keys=(KEY,), other_names=(), **options):
    loop, listener = uvloop.new_event_loop(), socket.create_server(("127.0.0.1", 0))
    thread, address = threading.Thread(target=loop.run_forever, daemon=True), listener.getsockname()
    url = f"http://127.0.0.1:{address[1]}"

    async def start():
        service = Service(llm._frontend, MODEL, api_keys, max_queued, other_names)
        server = HttpServer(service, **options)
        await server.start(listener)
        return service, server

    def stop(grace):
        return asyncio.run_coroutine_threadsafe(server.stop(grace), loop)

    thread.start()
    with contextlib.ExitStack() as stack:
        for step in (listener.close, loop.close, thread.join, lambda: loop.call_soon_threadsafe(loop.stop)):
            stack.callback(step)
        service, server = asyncio.run_coroutine_threadsafe(start(), loop).result()
        stack.callback(lambda: stop(0).result())
        client = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0))
        yield SimpleNamespace(address=address, url=url, service=service, client=client, stop=stop)


def posted(server, body, path="/v1/completions", receive_buffer=None):
    """A socket on which the request has been sent, and nothing read."""
    connection, data = socket.socket(), json.dumps(body)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(60)
    connection.connect(server.address)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(data)}"
    connection.sendall(f"{head}\r\n\r\n{data}".encode())
    return connection


class Dictated(contextlib.nullcontext):
    """Stands in for OutputStream. Each of `turns` is a list of (prompt, delta), or an error to raise."""

    def __init__(self, requests, turns):
        super().__init__(self)
        self.requests, self._turns = requests, turns

    async def __aiter__(self):
        for turn in self._turns:
            if isinstance(turn, Exception):
                raise turn
            yield turn


def dictating(server, turns):
    """Requests are checked and tokenized as ever, and `turns()` is their answer."""
    accept = server.service.accept

    async def dictate(*arguments):
        return Dictated((await accept(*arguments)).requests, turns())

    return mock.patch.object(server.service, "accept", side_effect=dictate)


def saying(server, pieces, reason="stop"):
    def turns():
        yield from ([(0, Delta(0, piece, [5]))] for piece in pieces)
        yield [(0, Delta(0, "", [1], finish_reason=reason, usage=Usage(1, len(pieces) + 1, 0)))]

    return dictating(server, turns)
