"""What a server lets in, how it treats slow readers, and what it reports."""

import asyncio
import contextlib
import threading
from unittest import mock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from hocket import AsyncClient, Client, ConfigError, OverloadedError, RequestError, SamplingParams
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.runtime.service import output_stream
from hocket.workers.runners.decoder import DecoderRunner
from support.oracle import assert_greedy, greedy, random_prompts
from support.processes import wait_for
from support.rpc import grpc_server
from support.threads import threaded_llm

(IDS,) = random_prompts(40)
PROMPT, ENDLESS = {"prompt_token_ids": IDS}, SamplingParams(max_tokens=None, ignore_eos=True)
SHORT = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(max_position_embeddings=100_000)


@pytest.fixture
def llm(model):
    with threaded_llm(model, max_num_seqs=4) as llm:
        yield llm


@contextlib.contextmanager
def stalled():
    run, go = DecoderRunner.run, threading.Event()
    with mock.patch.object(DecoderRunner, "run", lambda self, plan: go.wait() and run(self, plan)):
        try:
            yield go
        finally:
            go.set()


def samples(server):
    families = text_string_to_metric_families(server.service.metrics().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_a_burst_fills_the_queue_and_the_rest_is_refused_without_waiting_for_a_step(llm, model):
    async def burst(server, go):
        async with AsyncClient(server.address) as client:
            calls = [asyncio.create_task(client.generate(PROMPT, SHORT)) for _ in range(50)]
            await asyncio.to_thread(wait_for, lambda: sum(call.done() for call in calls) == 40)
            go.set()
            return await asyncio.gather(*calls, return_exceptions=True)

    with grpc_server(llm, max_queued=6) as server, stalled() as go, Client(server.address) as client:
        results = asyncio.run(burst(server, go))
        refused = [result.__cause__.code() for result in results if isinstance(result, OverloadedError)]
        served = [result.outputs[0].token_ids for result in results if not isinstance(result, Exception)]
        assert refused == [grpc.StatusCode.RESOURCE_EXHAUSTED] * 40 and served == [greedy(model, IDS, 9)] * 10
        assert samples(server)["hocket_requests_total", "overloaded"] == 40
        assert len(client.generate(PROMPT, {"n": 10, "max_tokens": 1}).outputs) == 10
        with pytest.raises(RequestError, match="at most 10") as caught:
            client.generate(PROMPT, {"n": 11})
        assert not isinstance(caught.value, OverloadedError)


def test_a_reader_that_stops_loses_its_row_holds_up_no_one_and_later_misses_nothing(llm, model, monkeypatch):
    monkeypatch.setattr(output_stream, "MAX_UNREAD_DELTAS", 10)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    sampling = dict(temperature=0, max_tokens=400, ignore_eos=True, logprobs=128)
    with grpc_server(llm) as server, grpc.insecure_channel(server.address, small_window) as channel:
        generate = channel.unary_stream("/hocket.v1.Inference/Generate", None, pb.GenerateResponse.FromString)
        request = pb.GenerateRequest(prompt_token_ids=IDS, sampling=sampling).SerializeToString()
        calls, (replica,) = [generate(request) for _ in range(4)], llm._frontend.replicas
        wait_for(lambda: replica.generated_tokens and llm._frontend.load == llm._frontend.stats.used_pages == 0, 120)
        assert replica.generated_tokens < 4 * 300
        with Client(server.address) as client:
            assert client.generate(PROMPT, SHORT).outputs[0].token_ids == greedy(model, IDS, 9)
        for call in calls[1:]:
            call.cancel()
        assert_greedy(model, IDS, [token for response in calls[0] for token in response.token_ids], 400)
        wait_for(lambda: not llm._frontend._dispatcher._paused)


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_an_ended_call_runs_for_at_most_the_steps_in_flight(llm, ending):
    with grpc_server(llm) as server, Client(server.address) as client:
        with stalled():
            if ending == "deadline":
                with pytest.raises(TimeoutError):
                    client.generate(PROMPT, ENDLESS, timeout=1)
            else:
                call = client._generate(pb.GenerateRequest(prompt_token_ids=IDS, sampling=dict(ignore_eos=True)))
                wait_for(lambda: llm._frontend.load)
                call.cancel()
            wait_for(lambda: not llm._frontend.load)
        client.generate(PROMPT, SHORT)
        assert llm._frontend.replicas[0].generated_tokens <= 9 + 2
        assert samples(server)["hocket_requests_total", "abort"] == 1


def test_the_key_guards_every_call_but_health(llm):
    with grpc_server(llm, api_keys=["sesame"]) as server, grpc.insecure_channel(server.address) as channel:
        for method in pb.DESCRIPTOR.services_by_name["Inference"].methods:
            for header in ("", "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame"):
                call = channel.unary_stream(f"/hocket.v1.Inference/{method.name}")
                with pytest.raises(grpc.RpcError) as caught:
                    list(call(b"", metadata=[("authorization", header)] if header else []))
                assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING
        with Client(server.address, api_key="sesame") as client:
            assert client.generate(PROMPT, SHORT).finished and client.get_status()["healthy"]
        with Client(server.address) as client, pytest.raises(ConfigError, match="API key"):
            client.generate(PROMPT, SHORT)


def test_metrics_and_status_count_what_happened(llm):
    with grpc_server(llm) as server, Client(server.address) as client:
        for _ in range(3):
            client.generate(PROMPT, SHORT)
        wait_for(lambda: samples(server)["hocket_device_memory_used_bytes", "0", "0"] > 2**20)
        expected = {
            ("hocket_requests_total", "length"): 3,
            ("hocket_time_to_first_token_seconds_count",): 3,
            ("hocket_time_between_tokens_seconds_count",): 24,
            ("hocket_request_duration_seconds_count",): 3,
            ("hocket_prompt_tokens_total", "0"): 120,
            ("hocket_cached_tokens_total", "0"): 64,
            ("hocket_generated_tokens_total", "0"): 27,
            ("hocket_preemptions_total", "0"): 0,
            ("hocket_restarts_total", "0"): 0,
            ("hocket_replica_up", "0"): 1,
            ("vllm:kv_cache_usage_perc", "tiny"): 0,
        }
        seen = samples(server)
        assert {name: seen[name] for name in expected} == expected
        first, gaps, whole = (
            seen[f"hocket_{name}_seconds_sum",]
            for name in ("time_to_first_token", "time_between_tokens", "request_duration")
        )
        assert first > 0 and gaps > 0 and first + gaps == pytest.approx(whole)

        next(stream := client.stream(PROMPT, {"n": 7, "ignore_eos": True}))
        wait_for(lambda: samples(server)["vllm:num_requests_running", "tiny"] == 4)
        seen, (replica,) = samples(server), client.get_status()["replicas"]
        assert seen["vllm:num_requests_waiting", "tiny"] == replica["waiting"] == 3 and replica["running"] == 4
        assert 0 < seen["vllm:kv_cache_usage_perc", "tiny"] < 1
        assert seen["vllm:cache_config_info", "16", "tiny", str(replica["pages"])] == 1
        stream.close()


def test_constraints_travel_over_grpc(llm):
    with grpc_server(llm) as server, Client(server.address) as client:

        def answer(**constraint):
            return client.generate(PROMPT, {"structured_outputs": constraint, "max_tokens": 30}).outputs[0].text

        assert answer(json={"const": [1]}) == "[1]" and answer(json_object=True).startswith("{")
        assert answer(regex="a{3}") == "aaa" and answer(choice=["yes", "no"]) in ("yes", "no")
        with pytest.raises(RequestError, match="unclosed"):
            answer(regex="(")
