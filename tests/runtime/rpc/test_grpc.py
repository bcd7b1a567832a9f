import asyncio
import contextlib
import subprocess
import sys
import threading
from unittest import mock

import grpc
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from hocket import AsyncClient, Client, EngineError, RequestError, SamplingParams, Usage
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.workers.runners.decoder import DecoderRunner
from support.oracle import greedy, random_prompts
from support.processes import ROOT, wait_for
from support.rpc import grpc_server
from support.threads import threaded_llm, wait_until_idle

PROMPT = {"prompt_token_ids": random_prompts(40)[0]}
TOO_MANY = 2**19 + 1
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
GENERATE = ("/hocket.v1.Inference/Generate", pb.GenerateRequest.SerializeToString, pb.GenerateResponse.FromString)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(max_position_embeddings=100_000)


@pytest.fixture(scope="module")
def llm(model):
    # One test stands for a long step by sleeping, which would otherwise count as a hang.
    with threaded_llm(model, max_num_seqs=8, max_num_batched_tokens=64, step_timeout=600) as llm:
        yield llm


@pytest.fixture(scope="module")
def address(llm):
    with grpc_server(llm) as server:
        yield server.address


def test_a_stream_has_transformers_tokens_and_ends_with_reason_and_usage(address, model):
    with Client(address) as client:
        client.generate(PROMPT, SamplingParams(max_tokens=1))
        *early, last = deltas = list(client.stream(PROMPT, SamplingParams(temperature=0, max_tokens=9)))
    assert [token for delta in deltas for token in delta.token_ids] == greedy(model, PROMPT["prompt_token_ids"], 9)
    assert early and not any(delta.finish_reason or delta.usage for delta in early)
    assert (last.finish_reason, last.usage) == ("length", Usage(40, 9, 32))


@pytest.mark.parametrize(
    "settings",
    [
        dict(n=3, temperature=0.9, top_k=40, top_p=0.9, min_p=0.01, logprobs=2, prompt_logprobs=1, stop=["a"]),
        dict(presence_penalty=1, frequency_penalty=1, repetition_penalty=1.3, logit_bias={7: 5}, stop_token_ids=[7]),
        dict(min_tokens=3, logit_bias={1: 50}, detokenize=False, logprobs=0),
    ],
    ids=["choices", "penalties", "ids"],
)
def test_both_clients_give_what_llm_gives(address, llm, settings):
    params, messages = SamplingParams(seed=2**64 - 1, **settings), [{"role": "user", "content": "a"}]
    variables = dict(chat_template_kwargs={"name": ""})

    async def ask():
        async with AsyncClient(address) as client:
            return await client.generate("abc", params), await client.chat(messages, params, **variables)

    def gist(result):
        def rounded(entries):
            return [
                {t: (round(v.logprob, 2), v.rank, v.decoded_token) for t, v in (e or {}).items()} for e in entries or ()
            ]

        choices = [(c.text, c.token_ids, c.finish_reason, c.stop_reason, rounded(c.logprobs)) for c in result.outputs]
        return result.prompt_token_ids, rounded(result.prompt_logprobs), choices

    expected = [gist(llm.generate("abc", params)[0]), gist(llm.chat(messages, params, **variables)[0])]
    with Client(address) as client:
        assert [gist(client.generate("abc", params)), gist(client.chat(messages, params, **variables))] == expected
    assert list(map(gist, asyncio.run(ask()))) == expected


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        (dict(), "INVALID_ARGUMENT", "exactly one"),
        (dict(prompt="a", prompt_token_ids=[1]), "INVALID_ARGUMENT", "exactly one"),
        (dict(prompt_token_ids=[-1]), "INVALID_ARGUMENT", "prompt_token_ids"),
        (dict(prompt="a", sampling=dict(max_tokens=0)), "INVALID_ARGUMENT", "max_tokens"),
        (dict(prompt="a", sampling=dict(temperature=float("nan"))), "INVALID_ARGUMENT", "temperature"),
        (dict(prompt="a", sampling=dict(logit_bias={1003: 1})), "INVALID_ARGUMENT", "logit_bias"),
        (dict(prompt="a", sampling=dict(stop_token_ids=[1003])), "INVALID_ARGUMENT", "stop_token_ids"),
        (dict(prompt_token_ids=[5] * 9000, sampling=dict(n=1000)), "INVALID_ARGUMENT", "Lower n"),
        (dict(prompt_token_ids=[5] * 30000, sampling=dict(prompt_logprobs=99)), "INVALID_ARGUMENT", "prompt_logprobs"),
        (dict(messages=[dict(content="a")]), "INVALID_ARGUMENT", "role"),
        (dict(messages=[{}] * TOO_MANY), "INVALID_ARGUMENT", "messages has 524289 entries"),
        (dict(prompt="a", sampling=dict(stop=[""] * TOO_MANY)), "INVALID_ARGUMENT", "stop has 524289 entries"),
        (dict(prompt="a", chat_template_kwargs={"a": "a" * 2**23}), "INVALID_ARGUMENT", "8388608 bytes"),
        (dict(prompt_token_ids=[-1] * TOO_MANY), "INVALID_ARGUMENT", "max_model_len"),  # before any id is read
        (dict(prompt="a", model="other"), "NOT_FOUND", "tiny"),
        (dict(prompt="a" * 2**25), "RESOURCE_EXHAUSTED", "larger than max"),
    ],
    ids=range(16),
)
def test_errors_have_canonical_codes(address, fields, code, message):
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.unary_stream(*GENERATE)(pb.GenerateRequest(**fields)))
    assert caught.value.code().name == code and message in caught.value.details()


def test_bytes_that_are_no_request_are_an_invalid_argument(address):
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.unary_stream(GENERATE[0])(b'{"prompt": "a"}'))
    assert caught.value.code().name == "INVALID_ARGUMENT" and "not a GenerateRequest" in caught.value.details()


def test_clients_raise_hockets_errors_and_a_deadline_frees_the_request(address, llm):
    with Client(address) as client:
        with pytest.raises(RequestError, match="outside the vocabulary"):
            client.generate({"prompt_token_ids": [1003]})
        with pytest.raises(RequestError, match="prompt_token_ids"):
            client.generate({"prompt_token_ids": [2**40]})
        with pytest.raises(TimeoutError):
            client.generate(PROMPT, ENDLESS, timeout=0.5)
    wait_until_idle(llm)
    with Client("unix:///nonexistent/hocket.sock") as client, pytest.raises(EngineError, match="UNAVAILABLE"):
        client.generate("a")


def test_300_dropped_streams_free_their_pages_whether_queued_in_prefill_or_decoding(address, llm):
    async def drop():
        async with AsyncClient(address) as client:
            first = client.stream(PROMPT, ENDLESS)
            await anext(first)
            prompts = random_prompts(*[2000] * 299)
            tasks = [asyncio.create_task(client.generate({"prompt_token_ids": p}, ENDLESS)) for p in prompts]
            await asyncio.to_thread(wait_for, lambda: llm._frontend.stats.waiting > 200)
            for task in tasks:
                task.cancel()
            await first.aclose()
            await asyncio.to_thread(wait_until_idle, llm)

    asyncio.run(drop())
    assert not llm._frontend.load


@pytest.mark.parametrize(("silence", "period"), [(6, 1), pytest.param(60, 10, marks=pytest.mark.slow)])
def test_a_silent_call_survives_its_clients_pings(address, silence, period):
    run, pause = DecoderRunner.run, threading.Event()

    def slow(self, plan):
        pause.wait(silence)
        return run(self, plan)

    pings = [("grpc.keepalive_time_ms", 1000 * period), ("grpc.http2.max_pings_without_data", 0)]
    with mock.patch.object(DecoderRunner, "run", slow), grpc.insecure_channel(address, pings) as channel:
        call = channel.unary_stream(*GENERATE)(pb.GenerateRequest(prompt="a", sampling=dict(max_tokens=1)))
        assert [response.finish_reason for response in call] == ["length"]


def test_health_reflection_and_the_models_description(address):
    with contextlib.closing(grpc.insecure_channel(address)) as channel:
        for service in ("", "hocket.v1.Inference"):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == reply.SERVING
        assert "hocket.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()
        described = pb.Model.FromString(channel.unary_unary("/hocket.v1.Inference/GetModel")(b""))
        assert (described.name, described.max_model_len, described.vocab_size) == ("tiny", 100_000, 1003)


def test_the_stub_is_what_protoc_makes_of_the_proto(tmp_path):
    pytest.importorskip("grpc_tools")
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path}/set", pb.DESCRIPTOR.name]
    subprocess.run(command, cwd=ROOT, check=True)
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in compiled.message_type:
        for field in (*message.field, *(field for nested in message.nested_type for field in nested.field)):
            field.ClearField("json_name")
    assert compiled == descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
