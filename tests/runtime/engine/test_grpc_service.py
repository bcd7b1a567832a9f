"""Several clients of one controller's gRPC service."""

import contextlib
import functools
import itertools
import queue
import selectors
import socket
import time
from unittest import mock

import pytest
from msgspec.structs import replace

from hocket.launch.supervisor import Supervisor
from hocket.runtime.engine.clients import Client, Clients
from hocket.runtime.engine.grpc_service import ControllerService
from hocket.runtime.frontend import grpc_link
from hocket.runtime.frontend.grpc_link import GrpcLink
from hocket.runtime.protocol.frontend_messages import Cancel, Generate, Masks, NewRequest, Outputs, Submit
from hocket.runtime.protocol.inputs import Inputs
from hocket.runtime.protocol.worker_messages import ControlCall, ControlReply, Failure, LogprobRows, Sampling
from support.oracle import generate, greedy
from support.threads import threaded_llm, wait_until_idle

KEY = b"k" * 32
WAIT_SECONDS = 60


def submit(request_id, prompt, max_tokens, **sampling):
    task = Generate(max_tokens=max_tokens, sampling=Sampling(temperature=0, **sampling))
    return Submit([[NewRequest(id=request_id, inputs=Inputs(prompt), task=task)]])


def messages_of(link):
    deadline = time.monotonic() + WAIT_SECONDS  # Heartbeats would keep a failing test waiting forever.
    for batch in link.batches(WAIT_SECONDS):
        assert time.monotonic() < deadline
        yield from batch


def next_of(kind, messages):
    return next(message for message in messages if isinstance(message, kind))


def tokens_until_finished(messages):
    """Returns every (request id, token) that comes until a request finishes."""
    tokens = []
    while True:
        outputs = next_of(Outputs, messages)
        tokens += zip(outputs.ids, outputs.token_ids, strict=True)
        if outputs.finished:
            return tokens


@pytest.fixture(scope="module")
def llm(tiny):
    """A lone replica, whose own front end is the first client of the service."""

    def supervisor(deployment):
        return Supervisor(replace(deployment, key=KEY, uses_grpc=True))

    with mock.patch("hocket.launch.engine.Supervisor", supervisor), threaded_llm(tiny()) as llm:
        yield llm


@pytest.fixture
def connect():
    with contextlib.ExitStack() as links:

        def connect(address, key=KEY):
            link = GrpcLink(address, key)
            links.callback(link.hang_up)
            return link

        yield connect


@pytest.fixture
def service():
    """A service with no engine loop behind it."""
    with contextlib.closing(ControllerService("127.0.0.1", KEY)) as service:
        yield service


def receive(service):
    """Plays the engine loop until a client's messages have come."""
    with selectors.DefaultSelector() as selector:
        selector.register(service, selectors.EVENT_READ)
        while selector.select(WAIT_SECONDS):
            if messages := service.receive():
                return messages
    raise TimeoutError


def test_clients_that_use_the_same_ids_get_only_their_own_tokens_and_replies(llm, tiny, connect):
    prompts = [[5, 6], [7, 8, 9]]
    links = [connect(llm._frontend.ready.grpc_address) for _ in prompts]
    for link, prompt in zip(links, prompts, strict=True):
        link.send(submit(1, prompt, max_tokens=6))
    assert generate(llm, [[3, 4]], max_tokens=6)[0].outputs[0].token_ids == greedy(tiny(), [3, 4], 6)
    inboxes = [messages_of(link) for link in links]
    for inbox, prompt in zip(inboxes, prompts, strict=True):
        assert tokens_until_finished(inbox) == [(1, token) for token in greedy(tiny(), prompt, 6)]

    for link, inbox, operation in zip(links, inboxes, ["first", "second"], strict=True):
        link.send(ControlCall(id=7, operation=operation))
        reply = next_of(ControlReply, inbox)
        assert reply.id == 7 and f"no operation '{operation}'" in reply.error.message


def test_a_client_that_leaves_has_its_requests_cancelled_and_holds_up_no_other(llm, tiny, connect):
    leaver, stayer = (connect(llm._frontend.ready.grpc_address) for _ in range(2))
    # The engine waits for this request's grammar mask, which never comes.
    leaver.send(submit(1, [5, 6], max_tokens=6, constrained=True))
    stayer.send(Cancel([1]))  # This is not the leaver's request.
    inbox = messages_of(stayer)
    while not next_of(Outputs, inbox).stats.running:
        pass
    stayer.send(submit(1, [7, 8], max_tokens=6))
    leaver.hang_up()
    assert tokens_until_finished(inbox) == [(1, token) for token in greedy(tiny(), [7, 8], 6)]
    wait_until_idle(llm)


def test_a_wrong_key_and_a_replayed_proof_are_refused(service, connect):
    refusal = [Failure("The controller did not accept the session: The client did not prove that it has the key.")]
    stranger = connect(service.address, key=b"guess")
    stranger.send(Cancel([1]))
    assert list(messages_of(stranger)) == refusal
    with mock.patch.object(grpc_link.secrets, "token_bytes", return_value=b"nonce"):
        connect(service.address).send(Cancel([2]))
        assert receive(service) == [Cancel([2])]
        assert list(messages_of(connect(service.address))) == refusal


def test_a_controller_without_the_key_is_sent_nothing(service, connect):
    with mock.patch.object(service, "_authenticate", return_value=b"another nonce"):
        connect(service.address).send(submit(1, [5, 6], max_tokens=1))
        assert receive(service) == [Cancel([])]  # The client has left, and there is nothing to cancel.


def test_long_messages_pass_no_proxy_and_wait_for_no_reader(service, connect, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{silent_proxy.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        link = connect(service.address)
        masks = Masks({1: [bytes(2**23)]})  # gRPC's default limit is half of this.
        link.send(masks)
        assert receive(service) == [masks]
    sent = [Outputs(prompt_states={1: bytes(2**23)}), *(Outputs([1], [token]) for token in range(1000))]
    for outputs in sent:
        service.send(outputs)
    assert list(itertools.islice(messages_of(link), len(sent))) == sent


def test_a_silent_controller_is_noticed_and_a_failure_reaches_a_client_that_comes_later(service, connect):
    with socket.create_server(("127.0.0.1", 0)) as frozen, pytest.raises(TimeoutError):
        next(connect(frozen.getsockname()).batches(0.1))
    service.send(Failure("A worker died."))
    link = connect(service.address)
    link.send(Cancel([1]))
    receive(service)
    assert next(messages_of(link)) == Failure("A worker died.")


def test_every_field_of_a_step_is_split_by_client():
    clients, first, second = Clients(), Client(), Client()
    clients.join(first)
    clients.join(second)
    (request,) = clients.translate(second, submit(3, [5], max_tokens=9)).requests
    assert request.group != 0 and clients.translate(second, Masks({3: b"m"})) == Masks({request.id: b"m"})

    def outputs_for(request_id):
        by_id = functools.partial(dict.fromkeys, [request_id])
        return dict(
            finished=by_id("stop"),
            logprobs=by_id(LogprobRows(1, b"a")),
            prompt_logprobs=by_id(LogprobRows(1, b"b")),
            cached_tokens=by_id(16),
            prompt_states=by_id(b"c"),
            non_finite=[request_id],
        )

    clients.send(Outputs([request.id, 3, request.id], [10, 11, 12], **outputs_for(request.id)))
    assert first.outbox.get_nowait() == Outputs([3], [11])
    assert second.outbox.get_nowait() == Outputs([3, 3], [10, 12], **outputs_for(3))
    with pytest.raises(queue.Empty):
        first.outbox.get_nowait()
    assert clients.leave(second) == Cancel([])
