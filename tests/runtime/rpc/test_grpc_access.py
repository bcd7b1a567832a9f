"""How much the gRPC server takes from a caller that gives no key."""

import contextlib
import logging
import socket
import threading
from unittest import mock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from hocket.runtime.rpc import guard
from support.rpc import grpc_server
from support.threads import threaded_llm

CHECK = "/grpc.health.v1.Health/Check"
ANY_SERVICE = health_pb2.HealthCheckRequest()
SERVING = health_pb2.HealthCheckResponse.SERVING


@pytest.fixture(scope="module")
def llm(tiny):
    with threaded_llm(tiny()) as llm:
        yield llm


@pytest.fixture
def channel(llm, caplog):
    with grpc_server(llm, api_keys=["sesame"]) as server, grpc.insecure_channel(server.address) as channel:
        yield channel
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def code_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as refusal:
        call(*arguments, timeout=60, **options)
    return refusal.value.code()


def test_health_and_reflection_answer_without_a_key_also_in_a_burst(channel):
    health = health_pb2_grpc.HealthStub(channel)
    burst = [health.Check.future(ANY_SERVICE, timeout=60) for _ in range(50)]
    assert {reply.result().status for reply in burst} == {SERVING}
    assert next(health.Watch(ANY_SERVICE, timeout=60)).status == SERVING
    assert "hocket.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()
    assert code_of(health.Check, health_pb2.HealthCheckRequest(service="other")) == grpc.StatusCode.NOT_FOUND


def test_metadata_and_keyless_messages_have_a_stated_size(channel):
    check = channel.unary_unary(CHECK)
    assert check(b"", metadata=[("cookie", "a" * 60_000)], timeout=60)
    assert code_of(check, b"", metadata=[("cookie", "a" * 2**16)]) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert code_of(check, b"a" * 2**20) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert code_of(check, b"\xff") == grpc.StatusCode.INVALID_ARGUMENT
    assert code_of(channel.stream_unary(CHECK), iter([])) == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("limits", "calls", "refusals"),
    [
        pytest.param(dict(READ_SECONDS=0.2), 1, 1, id="time"),
        pytest.param(dict(READ_SECONDS=600, TURN_SECONDS=0.2), 10, 6, id="reads"),
        pytest.param(dict(READ_SECONDS=600, MAX_KEYLESS_CALLS=2), 3, 1, id="calls"),
    ],
)
def test_keyless_calls_whose_messages_do_not_come_are_bounded(channel, limits, calls, refusals):
    over = threading.Event()
    ended = threading.Semaphore(0)

    def never():
        over.wait()
        yield from ()

    with mock.patch.multiple(guard, **limits), contextlib.ExitStack() as stack:
        stack.callback(over.set)
        replies = [channel.stream_unary(CHECK).future(never()) for _ in range(calls)]
        for reply in replies:
            reply.add_done_callback(lambda _: ended.release())
        assert all(ended.acquire(timeout=30) for _ in range(refusals))
        assert channel.unary_unary(CHECK)(b"", metadata=[("authorization", "Bearer sesame")], timeout=60)
        assert [reply.code() for reply in replies if reply.done()] == [grpc.StatusCode.RESOURCE_EXHAUSTED] * refusals


@pytest.mark.parametrize("start", [b"", b"PRI * HTTP/2.0\r\n"])
def test_a_connection_that_does_not_finish_its_handshake_is_closed(llm, start):
    with mock.patch.object(guard, "READ_SECONDS", 0.3), grpc_server(llm) as server:
        host, _, port = server.address.partition(":")
        with socket.create_connection((host, int(port)), timeout=30) as client:
            client.sendall(start)
            with contextlib.suppress(ConnectionResetError):
                while client.recv(2**16):  # A connection that stays open fails here, with a time-out.
                    pass
