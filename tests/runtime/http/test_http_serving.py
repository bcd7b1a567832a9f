"""Refusals, the key, TLS, and clients that leave or do not read."""

import concurrent.futures
import contextlib
import datetime
import http.client
import itertools
import json
import logging
import socket
import ssl
from unittest import mock

import openai
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from hocket import ConfigError, Delta, EngineError
from hocket.runtime.errors import OverloadedError
from hocket.runtime.frontend.grammar.trial import GrammarTrials
from hocket.runtime.service.output_stream import OutputStream
from hocket.runtime.service.service import MAX_REQUEST_BYTES, MAX_TEXTS, Service
from support.http import KEY, LEGACY_COMPLETIONS, MODEL, dictating, http_server, posted
from support.oracle import random_prompts
from support.processes import wait_for
from support.threads import threaded_llm, wait_until_idle

pytestmark = LEGACY_COMPLETIONS
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SECRET = "my private words"
BODIES = {TEXT: {"prompt": SECRET}, CHAT: {"messages": [{"role": "user", "content": SECRET}]}}
ENDLESS = dict(max_tokens=None, ignore_eos=True)
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def llm(tiny):
    with threaded_llm(tiny(max_position_embeddings=100_000), max_num_seqs=8, max_num_batched_tokens=64) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    with http_server(llm) as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_is_logged_but_faults_and_never_a_prompt(caplog, request):
    caplog.set_level(logging.INFO)
    yield
    records = caplog.get_records("call")
    assert not any(SECRET in caplog.handler.format(record) for record in records)
    assert any(record.levelno >= logging.ERROR for record in records) == ("fault" in request.node.name)


def call(server, path, body=None, method="POST", **headers):
    """The status, and the error or the body."""
    with contextlib.closing(http.client.HTTPConnection(*server.address, timeout=60)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, {"authorization": f"Bearer {KEY}"} | headers)
        content = (response := connection.getresponse()).read()
    if response.status == 200:
        return 200, content
    error = json.loads(content)["error"]
    assert error.keys() == {"message", "type", "param", "code"} and SECRET not in error["message"]
    return response.status, error


INVALID = [
    (TEXT, "prompt", [None, "", [], [[]], 5, [-1], [1003], [[5, 2**70]], [5, "a"], ["a", 5], ["a"] * 1025]),
    (TEXT, "logit_bias", [{"-1": 1}, {"1003": 1}, {"a": 1}, {"5": 101}]),
    (TEXT, "stop_token_ids", [[-1], [1003]]),
    (TEXT, "n", [0, 1025, "2", True]),
    (TEXT, "temperature", [-1, 10**400]),
    (TEXT, "max_tokens", [0, 1.5]),
    (TEXT, "stop", [["a"] * 257, "a" * 1025, [""]]),
    (TEXT, "logprobs", [129, True]),
    (TEXT, "suffix", ["a"]),
    (TEXT, "best_of", [2]),
    (TEXT, "response_format", [{"type": "xml"}, {"type": "json_schema"}]),
    (TEXT, "structured_outputs", [{"grammar": "a"}, {"regex": "a", "choice": ["a"]}]),
    (CHAT, "messages", [None, [], [{}], [{"role": "user"}], [{"role": "user", "content": [{"type": "image_url"}]}]]),
    (
        CHAT,
        "messages",
        [[{"role": "assistant", "tool_calls": c}] for c in (5, [{}], [{"function": {"arguments": "{"}}])],
    ),
    (CHAT, "top_logprobs", [1, 129]),
    (CHAT, "max_completion_tokens", [0]),
    (CHAT, "tools", [[{"type": "web_search"}], [{"type": "function", "function": {}}], [TOOL] * 1025]),
    (CHAT, "tool_choice", ["any", "required", TOOL]),
    (CHAT, "chat_template", ["{{ 1 }}"]),
    (CHAT, "chat_template_kwargs", [{"chat_template": "{{ 1 }}"}]),
    (CHAT, "modalities", [["audio"]]),
    (CHAT, "echo", [True]),
]


@pytest.mark.parametrize(("path", "field", "values"), INVALID, ids=[field for _, field, _ in INVALID])
def test_an_invalid_field_gets_400_and_is_named_streamed_or_not(server, path, field, values):
    for value, stream in itertools.product(values, (False, True)):
        status, error = call(server, path, BODIES[path] | {field: value, "stream": stream})
        assert (status, error["param"], error["type"]) == (400, field, "invalid_request_error"), error


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (TEXT, b"", 400, "JSON"),
        (TEXT, b"[]", 400, "object"),
        (TEXT, f'{{"prompt": "{SECRET}",}}', 400, "JSON"),
        (TEXT, b'{"prompt": "\xff"}', 400, "Unicode"),
        (TEXT, r'{"prompt": "a\ud800b"}', 400, "Unicode"),
        (TEXT, '{"prompt": "a", "top_p": NaN}', 400, "finite"),
        (TEXT, '{"prompt": "a", "top_p": 1e999}', 400, "finite"),
        (TEXT, '{"prompt": ' + "[" * 100_000, 400, "deep"),
        (TEXT, '{"prompt": [' + "[]," * 2**19 + "[]]}", 400, "brackets"),
        (TEXT, "{" + '"n": 1,' * 2**20 + '"prompt": "a"}', 400, "colons"),
        (TEXT, {"prompt": "a", "stop_token_ids": [5] * (2**19 + 1)}, 400, "stop_token_ids has 524289 entries"),
        (TEXT, {"prompt": "a", "logit_bias": dict.fromkeys(range(2**19 + 1), 1)}, 400, "logit_bias has 524289 entries"),
        (TEXT, {"prompt": "a", "guided_choice": [""] * (2**19 + 1)}, 400, "choice has 524289 entries"),
        (TEXT, '{"prompt": "a", "guided_json": ' + '{"items":' * 101 + "{}" + "}" * 102, 400, "100 levels"),
        (TEXT, {"prompt": [5] * 100_000}, 400, "max_model_len"),
        (TEXT, {"prompt": [5] * 2000, "n": 20, "echo": True, "logprobs": 99}, 400, "repeats"),
        (TEXT, {"prompt": "a", "stream": True, "prompt_logprobs": 0}, 400, "prompt_logprobs"),
        (TEXT, {"prompt": "a", "model": "other"}, 404, MODEL),
        ("/tokenize", {}, 400, "prompt"),
        ("/detokenize", {"tokens": [1003]}, 400, "tokens"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/docs", {}, 404, "Not Found"),
        ("/v1/models", {}, 405, "Not Allowed"),
    ],
    ids=range(23),
)
def test_other_refusals_have_openais_shape(server, path, body, status, words):
    got, error = call(server, path, body)
    assert got == status and words in error["message"]


def test_a_batch_of_prompts_compiles_its_constraint_once(server):
    body = {"prompt": ["a", "b", "c"], "guided_choice": ["cab"]}
    with mock.patch.object(GrammarTrials, "source", autospec=True, side_effect=GrammarTrials.source) as compiling:
        _, content = call(server, TEXT, body)
    assert [choice["text"] for choice in json.loads(content)["choices"]] == ["cab"] * 3 and compiling.call_count == 1


def test_too_many_inputs_to_embed_are_refused_before_a_prompt_is_made_of_each(server):
    with mock.patch.object(Service, "embed", autospec=True, side_effect=Service.embed) as embed:
        status, error = call(server, "/v1/embeddings", {"input": ["a", *[5] * 3 * MAX_TEXTS]})
    assert (status, error["param"]) == (400, "input") and "1 to 8192" in error["message"]
    assert len(embed.call_args.args[1]) == MAX_TEXTS + 1


def test_a_body_beyond_the_limit_gets_413_before_it_is_sent_if_its_length_is_declared(server):
    assert call(server, TEXT, **{"content-length": MAX_REQUEST_BYTES + 1})[0] == 413
    assert call(server, TEXT, iter([b" " * MAX_REQUEST_BYTES, b"{}"]))[0] == 413


def test_the_key_guards_all_but_health_and_metrics_and_is_checked_before_the_body(server):
    routes = TEXT, CHAT, "/tokenize", "/detokenize", "/v1/models", "/v1/models/a"
    for path in (*routes, "/nowhere", "/health/../tokenize"):
        for key in ("", KEY, f"Bearer {KEY}x", "Bearer é"):
            assert call(server, path, authorization=key, **{"content-length": 9})[0] == 401
    assert [call(server, path, method="GET", authorization="")[0] for path in ("/health", "/metrics")] == [200, 200]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="other").models.list()


def test_a_client_that_offers_http_2_is_answered_in_http_1(server):
    assert call(server, TEXT, BODIES[TEXT], Connection="Upgrade, HTTP2-Settings", Upgrade="h2c")[0] == 200


def test_health_and_metrics_are_the_services(server):
    with mock.patch.object(Service, "healthy", False), mock.patch.object(Service, "metrics", return_value=b"up 0\n"):
        assert call(server, "/health", method="GET")[0] == 503
        assert call(server, "/metrics", method="GET") == (200, b"up 0\n")


@pytest.mark.parametrize(("error", "status"), [(OverloadedError, 429), (EngineError, 503)])
@pytest.mark.parametrize("place", [(Service, "accept"), (OutputStream, "__enter__")], ids=["accept", "submit"])
def test_a_full_queue_or_a_lost_engine_is_a_status_even_for_a_stream(server, error, status, place):
    for stream in (False, True):
        with mock.patch.object(*place, side_effect=error("No.")), pytest.raises(openai.APIStatusError) as caught:
            server.client.chat.completions.create(model=MODEL, **BODIES[CHAT], stream=stream)
        assert caught.value.status_code == status
        assert ("retry-after" in caught.value.response.headers) == (status == 429)


def test_past_the_queues_limit_a_request_gets_429_until_one_leaves(llm):
    with http_server(llm, max_queued=2) as server:
        with contextlib.ExitStack() as connections:
            for _ in range(10):
                connections.enter_context(posted(server, BODIES[TEXT] | ENDLESS))
            wait_for(lambda: llm._frontend.load == 10)
            with pytest.raises(openai.RateLimitError):
                server.client.completions.create(model=MODEL, prompt="a", stream=True)
        wait_until_idle(llm)
        assert call(server, TEXT, BODIES[TEXT])[0] == 200


def test_an_engine_lost_midway_ends_a_stream_with_an_error_event_and_a_whole_reply_with_503(server):
    with dictating(server, lambda: [[(0, Delta(0, "a", [5]))], EngineError("Rank 1 died.")]):
        stream = server.client.completions.create(model=MODEL, prompt="a", stream=True)
        assert next(stream).choices[0].text == "a"
        with pytest.raises(openai.APIError, match="Rank 1 died"):
            next(stream)
        assert call(server, TEXT, BODIES[TEXT])[0] == 503


def test_a_fault_is_logged_and_gets_500_without_its_details(server):
    with dictating(server, lambda: [KeyError("inner")]):
        status, error = call(server, TEXT, BODIES[TEXT])
    assert status == 500 and "inner" not in error["message"]
    assert call(server, TEXT, BODIES[TEXT])[0] == 200


@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_closing_the_socket_of_an_unstreamed_request_frees_it(server, llm, path):
    with posted(server, BODIES[path] | ENDLESS, path):
        wait_for(lambda: llm._frontend.stats.running)
    wait_until_idle(llm)


def test_a_client_that_leaves_in_the_middle_of_its_body_is_no_error(server):
    with socket.create_connection(server.address) as connection:
        connection.sendall(
            f"POST {TEXT} HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9\r\n\r\n{{".encode()
        )
        assert call(server, TEXT, BODIES[TEXT])[0] == 200
    assert call(server, TEXT, BODIES[TEXT])[0] == 200


def test_300_dropped_streams_free_their_pages_whether_queued_in_prefill_or_decoding(server, llm):
    with contextlib.ExitStack() as stack:
        first = server.client.completions.create(model=MODEL, prompt="a", stream=True, extra_body=ENDLESS)
        next(stack.enter_context(first))
        for prompt in random_prompts(*[2000] * 299):
            stack.enter_context(posted(server, dict(prompt=prompt, stream=True, **ENDLESS)))
        wait_for(lambda: (stats := llm._frontend.stats).running + stats.waiting == 300)
    wait_until_idle(llm)


def test_a_client_that_does_not_read_is_read_no_further_for_and_holds_up_no_one(server):
    taken = []

    def turns():
        for turn in range(1000):
            taken.append(turn)
            yield [(0, Delta(0, "a" * 2**18, [5]))]

    with dictating(server, turns):
        stalled = posted(server, dict(prompt="a", stream=True), receive_buffer=4096)
        wait_for(lambda: taken)
    with stalled:
        assert call(server, TEXT, BODIES[TEXT])[0] == 200
        before = len(taken)
        assert before < 100
        while len(taken) == before:
            assert stalled.recv(2**16)


def test_stopping_refuses_new_calls_and_lets_an_open_one_finish(llm):
    with http_server(llm) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        reply = pool.submit(call, server, TEXT, dict(prompt="a", max_tokens=150, ignore_eos=True))
        wait_for(lambda: llm._frontend.stats.running or reply.done())
        server.stop(60).result()
        assert json.loads(reply.result()[1])["usage"]["completion_tokens"] == 150
        with pytest.raises(ConnectionRefusedError):
            call(server, "/health")


def test_calls_that_outlast_the_grace_are_cut_and_freed(llm):
    with http_server(llm) as server, posted(server, BODIES[TEXT] | ENDLESS):
        stream = server.client.completions.create(model=MODEL, prompt="a", stream=True, extra_body=ENDLESS)
        wait_for(lambda: llm._frontend.stats.running == 2)
        server.stop(0.1).result()
        with pytest.raises(openai.APIConnectionError):
            list(stream)
        wait_until_idle(llm)


def test_tls_serves_with_the_given_certificate_and_a_bad_one_is_named(llm, tmp_path):
    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=localhost")
    days = (datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1))
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *days).sign(key, None)
    pem, files = serialization.Encoding.PEM, dict(certfile=str(tmp_path / "cert"), keyfile=str(tmp_path / "key"))
    (tmp_path / "cert").write_bytes(certificate.public_bytes(pem))
    with pytest.raises(ConfigError, match=files["keyfile"]), http_server(llm, **files):
        pass
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(files["certfile"])
    with http_server(llm, **files) as server, openai.DefaultHttpxClient(verify=trust) as transport:
        client = server.client.with_options(base_url=f"https://localhost:{server.address[1]}/v1", http_client=transport)
        assert client.completions.create(model=MODEL, prompt="a", max_tokens=1).usage.completion_tokens == 1
        with pytest.raises(openai.APIConnectionError):
            server.client.models.list()
