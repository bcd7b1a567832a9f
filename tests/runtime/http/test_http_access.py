"""Which callers the HTTP server lets in, and how much it takes from a connection before it knows."""

import contextlib
import http.client
import json
import logging
import re
import select
import socket
from unittest import mock

import pytest

from hocket.runtime.http import connection, uploads
from support.http import KEY, http_server
from support.processes import wait_for
from support.threads import threaded_llm, wait_until_idle

TEXT = "/v1/completions"
BODY = json.dumps({"prompt": "a", "max_tokens": 1})
APP = "https://app.example"
BROWSER = {"User-Agent": "Mozilla/5.0"}
BEARER = {"Authorization": f"Bearer {KEY}"}
KEY_LINE = f"Authorization: Bearer {KEY}\r\n".encode()
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
POST = b"POST /v1/completions HTTP/1.1\r\n"
CHUNKED = POST + KEY_LINE + b"Transfer-Encoding: chunked\r\n\r\n"
MIB = 2**20


@pytest.fixture(scope="module")
def llm(tiny):
    with threaded_llm(tiny(max_position_embeddings=100_000), max_num_seqs=8, max_num_batched_tokens=64) as llm:
        yield llm


@pytest.fixture(scope="module")
def keyless(llm):
    with http_server(llm, api_keys=()) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(llm):
    with http_server(llm, api_keys=("other", KEY)) as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def call(server, headers, method="POST", path=TEXT, body=BODY):
    with contextlib.closing(http.client.HTTPConnection(*server.address, timeout=60)) as client:
        client.request(method, path, body if method == "POST" else None, headers)
        reply = client.getresponse()
        reply.read()
        return reply


def connected(server):
    return socket.create_connection(server.address, timeout=60)


def statuses(client):
    """Of the replies that come before the server ends the connection."""
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := client.recv(MIB):
            received += piece
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", received)]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://evil.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "http://evil.example:8000", "Host": "evil.example:8000"},
        {"Origin": "http://localhost.evil.example", "Host": "localhost.evil.example"},
        {"Origin": "https://evil.example", "Authorization": "Bearer any"},
    ],
    ids=str,
)
def test_a_foreign_page_cannot_post_to_a_server_without_a_key(keyless, headers):
    reply = call(keyless, headers)
    assert reply.status == 403
    assert "access-control-allow-origin" not in reply.headers


def test_a_page_that_points_its_own_name_at_the_server_cannot_read_it(keyless):
    for path in ("/v1/models", "/metrics"):
        assert call(keyless, BROWSER | {"Host": "evil.example"}, "GET", path).status == 403
        assert call(keyless, BROWSER, "GET", path).status == 200


def test_programs_and_reverse_proxies_are_served_without_a_key(keyless):
    proxied = {"Host": "llm.example", "X-Forwarded-For": "192.0.2.7"}
    assert call(keyless, {"Content-Type": "application/x-www-form-urlencoded"}).status == 200
    assert call(keyless, proxied).status == 200
    assert call(keyless, proxied, "GET", "/v1/models").status == 200
    assert call(keyless, proxied | BROWSER, "GET", "/health").status == 200
    assert call(keyless, {"Host": "localhost:3000", "Origin": "http://localhost:3000"}).status == 200


def test_each_key_opens_the_server_also_to_an_application_that_sends_an_origin(keyed):
    for key, status in (("other", 200), (KEY, 200), ("guess", 401)):
        assert call(keyed, {"Authorization": f"Bearer {key}"}).status == status
    assert call(keyed, BEARER | {"Origin": "app://notes"}).status == 200


@pytest.mark.parametrize(("allowed", "foreign_status"), [(APP, 403), ("*", 200)])
def test_an_allowed_origin_passes_the_preflight_and_can_read_answers_and_errors(llm, allowed, foreign_status):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    with http_server(llm, allowed_origins=[allowed]) as server:
        preflight = call(server, asking | {"Origin": APP}, "OPTIONS")
        assert "POST" in preflight.headers["access-control-allow-methods"]
        assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
        replies = [preflight, call(server, BEARER | {"Origin": APP}), call(server, {"Origin": APP})]
        assert [reply.status for reply in replies] == [200, 200, 401]
        assert {reply.headers["access-control-allow-origin"] for reply in replies} == {allowed}
        assert call(server, asking | {"Origin": APP + ".evil.example"}, "OPTIONS").status == foreign_status
        assert call(server, BEARER | {"Origin": "null"}).status == foreign_status


@pytest.mark.parametrize(
    ("start", "filler", "status", "most_mib"),
    [
        pytest.param(POST, b"a: b\r\n", 431, 16, id="header lines"),
        pytest.param(POST + b"a: ", b"b", 431, 16, id="header value"),
        pytest.param(POST, b"a", 431, 16, id="header name"),
        pytest.param(b"GET /", b"a", 431, 16, id="URL"),
        pytest.param(b"", b"\r\n", 431, 16, id="empty lines"),
        pytest.param(CHUNKED + b"1;", b"a", 413, 16, id="chunk extension"),
        pytest.param(CHUNKED, b"1\r\n \r\n", 413, 16, id="tiny chunks"),
        pytest.param(CHUNKED + b"0\r\n", b"a: b\r\n", 431, 16, id="trailers"),
        pytest.param(CHUNKED + b"0\r\na: ", b"b", 413, 16, id="trailer value"),
        pytest.param(POST + b"Content-Length: 99999999999\r\n\r\n", b"a", 401, 48, id="body without a key"),
        pytest.param(b"", b"\x00", 400, 16, id="not HTTP"),
    ],
)
def test_input_without_end_is_refused_and_the_connection_closed(keyed, start, filler, status, most_mib):
    """`most_mib` allows for the buffers of the two sockets."""
    with connected(keyed) as client:
        client.sendall(start)
        with pytest.raises(ConnectionError):
            client.sendall(filler * (most_mib * MIB // len(filler)))
        assert statuses(client) == [status]


def test_a_head_may_have_exactly_the_stated_size_in_each_request_of_a_connection(keyed):
    start = b"GET /health HTTP/1.1\r\nCookie: "
    with connected(keyed) as client:
        for size, status in ((2**16, b"200"), (2**16, b"200"), (2**16 + 1, b"431")):
            client.sendall(start.ljust(size - 4, b"a") + b"\r\n\r\n")
            assert client.recv(MIB).split()[1] == status


def test_a_client_that_sends_its_whole_body_before_it_reads_still_sees_the_refusal(keyed):
    assert call(keyed, {}, body=b" " * 20 * MIB).status == 401
    assert call(keyed, BEARER, body=b" " * 64 * MIB).status == 413


def test_a_trailer_cannot_give_the_key(keyed):
    with connected(keyed) as client:
        client.sendall(POST + b"Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n" + KEY_LINE + b"\r\n")
        assert statuses(client) == [401]


@pytest.mark.parametrize(
    ("start", "drip", "expected"),
    [
        pytest.param(b"", b"", [], id="silence"),
        pytest.param(POST + b"a: ", b"b", [408], id="slow head"),
        pytest.param(POST + KEY_LINE + b"Content-Length: 9999\r\n\r\n", b" ", [408], id="slow body"),
        pytest.param(POST + b"Content-Length: 9999\r\n\r\n", b" ", [401], id="slow body without a key"),
        pytest.param(HEALTH, b"\r\n", [200], id="empty lines after a request"),
    ],
)
def test_a_slow_or_silent_client_is_cut_off_however_long_it_drips(keyed, start, drip, expected):
    received = bytearray()

    def has_ended():
        with contextlib.suppress(BlockingIOError):
            while piece := client.recv(MIB):
                received.extend(piece)
            return True
        client.send(drip)
        return False

    limits = dict(READ_SECONDS=0.5, IDLE_SECONDS=0.5, LINGER_SECONDS=0.5)
    with mock.patch.multiple(connection, **limits), connected(keyed) as client:
        client.sendall(start)
        client.setblocking(False)
        with contextlib.suppress(ConnectionError):
            wait_for(has_ended)
    assert [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", received)] == expected


def test_pipelined_requests_are_answered_up_to_the_limit_and_then_the_connection_closes(keyed):
    with connected(keyed) as client:
        client.sendall(HEALTH * 10 + b"GET /v1/models HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert statuses(client) == [200] * 10 + [401]
    with connected(keyed) as client:
        client.sendall(HEALTH * 1000)
        assert statuses(client) == [200] * 64


def test_a_long_answer_outlasts_the_time_limits_and_is_freed_though_a_request_waits_behind_it(keyed, llm):
    body = json.dumps({"prompt": "a", "max_tokens": None, "ignore_eos": True, "stream": True}).encode()
    request = POST + KEY_LINE + b"Content-Length: %d\r\n\r\n" % len(body) + body
    with mock.patch.multiple(connection, READ_SECONDS=0.5, IDLE_SECONDS=0.1), connected(keyed) as client:
        client.sendall(request + HEALTH)
        wait_for(lambda: llm._frontend.stats.running)
        for _ in range(2):
            with connected(keyed) as silent:
                assert statuses(silent) == []
        assert llm._frontend.stats.running
    wait_until_idle(llm)


def test_past_the_limit_on_waiting_connections_the_oldest_makes_room(llm):
    with (
        mock.patch.multiple(connection, MAX_WAITING_CONNECTIONS=3, READ_SECONDS=600),
        http_server(llm) as server,
        contextlib.ExitStack() as stack,
    ):
        oldest, *_, newest = (stack.enter_context(connected(server)) for _ in range(4))
        assert statuses(oldest) == []
        newest.sendall(HEALTH)
        assert newest.recv(MIB).startswith(b"HTTP/1.1 200")


def test_unfinished_bodies_share_one_limit_which_holds_up_no_small_request(keyed):
    unfinished = POST + KEY_LINE + b"Content-Length: 9999999\r\n\r\n" + b" " * 2 * MIB
    with mock.patch.object(uploads, "MAX_TOTAL_BYTES", 3 * MIB):
        with connected(keyed) as first, connected(keyed) as second:
            first.sendall(unfinished)
            second.sendall(unfinished)
            (refused, *_), _, _ = select.select([first, second], [], [], 60)
            assert refused.recv(MIB).startswith(b"HTTP/1.1 429")
        wait_for(lambda: call(keyed, BEARER, body=BODY.ljust(3 * MIB)).status == 200)
    with mock.patch.object(uploads, "MAX_TOTAL_BYTES", 0):
        assert call(keyed, BEARER).status == 200
