"""`hocket bench serve`: its arithmetic on given times, and its counts against servers that the tests script."""

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import logging
import re
import signal
import socket
import statistics
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from hocket import ConfigError, EngineError
from hocket.launch.bench.engine.offline import WORKLOADS
from hocket.launch.bench.report.plot import plot
from hocket.launch.bench.report.report import read_report
from hocket.launch.bench.serving import serve
from hocket.launch.bench.serving.datasets import Dataset
from hocket.launch.bench.serving.exchange import Outcome, Request, Target
from hocket.launch.bench.serving.generator import Generator, deal
from hocket.launch.bench.serving.openai_sender import OpenAiSender
from hocket.launch.bench.serving.points import summarize
from hocket.launch.bench.serving.sweep import Load, Sweep
from hocket.runtime.rpc import inference_pb2 as pb
from support import http
from support.commands import hocket_in_process
from support.processes import HOCKET, ROOT, hocket, serving, wait_for
from support.rpc import grpc_server
from support.threads import threaded_llm

SMALL = "--random-input-len=12", "--random-output-len=6"
CONVERSATIONS = (
    "--multi-turn-num-turns=3",
    "--multi-turn-system-len=64",
    "--multi-turn-input-len=24",
    "--multi-turn-range-ratio=0",
    "--multi-turn-output-len=9",
)
CHAT = "--endpoint=/v1/chat/completions"
KEY = "sk-never-to-be-seen"


def parsed(*flags):
    serve.add_flags(parser := argparse.ArgumentParser())
    return parser.parse_args(list(map(str, flags)), argparse.Namespace(benchmark="serve"))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs in this process, without the plot, and gives the saved points."""
    monkeypatch.setattr("hocket.launch.bench.report.plot.plot", lambda reports, path: None)
    monkeypatch.setattr(logging.getLogger("hocket"), "propagate", True)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(url, *flags):
        serve.run(parsed("--base-url", url, "--output", tmp_path / "run", *flags))
        return json.loads((tmp_path / "run.json").read_text())["points"]

    return run


def text(piece="", finish_reason=None):
    return {"choices": [{"index": 0, "text": piece, "finish_reason": finish_reason}]}


def usage(tokens):
    counts = {"prompt_tokens": 12, "completion_tokens": tokens, "prompt_tokens_details": {"cached_tokens": 3}}
    return {"choices": [], "usage": counts}


def answer(body):
    """Two messages with no text, whatever the number of tokens."""
    return [text(), text("", "length"), usage(body["max_tokens"]), b"data: [DONE]\n\n"]


@pytest.fixture
def mock():
    """`script(body)` lists what to do: send an event or bytes, sleep for a float, refuse with an int, or hang up."""
    state = SimpleNamespace(script=answer, bodies=[], keys=set(), running=0, most=0)

    async def models(request):
        return web.json_response({"data": [{"id": "mocked", "owned_by": "mock"}]})

    async def complete(request):
        state.bodies.append(body := await request.json() | {"path": request.path})
        state.keys.add(request.headers.get("Authorization"))
        if isinstance((steps := state.script(body))[0], int):
            return web.json_response({"error": {"message": f"No.\n{steps[1]}"}}, status=steps[0])
        state.running += 1
        state.most = max(state.most, state.running)
        await (response := web.StreamResponse()).prepare(request)
        for step in steps:
            if step is None:
                request.transport.close()
            elif isinstance(step, float):
                await asyncio.sleep(step)
            elif callable(step):
                while not step():
                    await asyncio.sleep(0.005)
            else:
                await response.write(step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode())
        state.running -= 1
        return response

    app, loop = web.Application(), asyncio.new_event_loop()
    app.add_routes([web.get("/v1/models", models), web.post(r"/v1/{_:(chat/)?}completions", complete)])
    loop.run_until_complete((runner := web.AppRunner(app, handler_cancellation=True)).setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    state.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield state
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_figures_come_from_completed_requests_and_goodput_from_those_within_every_limit():
    outcomes = [
        Outcome(0.0, 5, [0.1, 0.2, 0.5], 0.5, 5, 100, 64),  # five tokens in three messages
        Outcome(1.0, 3, [1.3, 1.4], 1.4, 3, 100, None),  # late for its first token
        Outcome(1.0, 2, [1.1, 1.4], 1.4, 2, 100, 0),  # slow after it
        Outcome(1.5, 1, [1.6], 1.6, 1, 100, 32),  # has no time per token
        Outcome(1.5, 9, [1.51], 2.0, 7, 100, 100, ("broken stream", "")),
    ]
    point = summarize(outcomes, 2.0, None, {"ttft": 200, "tpot": 150}, 0)
    assert (point.completed, point.failures, point.duration) == (4, {"broken stream": 1}, 2.0)
    assert (point.request_throughput, point.output_throughput, point.request_goodput) == (2.0, 5.5, 1.0)
    assert (point.prompt_tokens, point.cached_tokens) == (400, 96)
    assert point.latency_ms["ttft"] == pytest.approx(dict(mean=150, p50=100, p90=240, p95=270, p99=294, max=300))
    medians = {name: spread["p50"] for name, spread in point.latency_ms.items()}
    assert medians == pytest.approx(dict(ttft=100, tpot=100, itl=200, e2el=400))


def test_tokens_a_step_count_the_decode_steps_of_a_server_with_a_drafter():
    def tokens_per_step(*accepted):
        outcomes = [Outcome(0.0, 7, [0.1], 0.5, 7, accepted_draft_tokens=count) for count in accepted]
        return summarize(outcomes, None, None, {}, 0).tokens_per_step

    assert tokens_per_step(3, 4) == 12 / 5  # After their first tokens, the answers took three steps and two.
    assert tokens_per_step(0, 0) == 1
    assert tokens_per_step(None, None) is None


def test_arrivals_are_poisson_and_the_same_however_many_generators_share_them():
    def times(generators):
        return sorted(due for share in deal(5000 * [None], generators, 50, None, 0) for due, _ in share.requests)

    gaps = [b - a for a, b in itertools.pairwise(times(1))]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((1 / 50, 1 / 50), rel=0.06)
    assert times(3) == times(1)


@given(st.integers(1, 40), st.integers(1, 6), st.none() | st.integers(1, 50))
def test_generators_share_every_request_and_exactly_the_concurrency(count, generators, concurrency):
    shares = deal(range(count), generators, None, concurrency, 0)
    assert sorted(request for share in shares for _, request in share.requests) == list(range(count))
    assert sum(min(share.concurrency, len(share.requests)) for share in shares) == min(count, concurrency or count)
    assert all(share.concurrency for share in shares if share.requests)


def test_loads_have_the_same_lengths_and_only_a_seed_repeats_tokens():
    def loads(*flags):
        dataset = Dataset(parsed("--random-input-len=40", "--random-range-ratio=0.5", *flags), 2, False)
        return [[request.prompt["prompt_token_ids"] for request in dataset.requests(load)] for load in (0, 1)]

    first, second = loads()
    assert list(map(len, first)) == list(map(len, second)) == list(map(len, loads()[0]))
    assert (min(map(len, first)), max(map(len, first))) == (20, 60)
    assert len({tuple(prompt[:8]) for prompt in first + second + loads()[0]}) == 600
    assert loads("--seed=1") == loads("--seed=1") != loads("--seed=2")


def test_prefixes_are_shared_evenly_within_a_load_and_never_across_loads():
    sizes = "--prefix-repetition-num-prefixes=3", "--prefix-repetition-prefix-len=9", "--prefix-repetition-suffix-len=7"
    dataset = Dataset(parsed(*sizes, "--num-prompts=12"), 2, False)
    prompts = [tuple(r.prompt["prompt_token_ids"]) for r in dataset.requests(0) + dataset.requests(1)]
    starts = [prompt[:9] for prompt in prompts]
    assert set(map(len, prompts)) == {16} and len(set(prompts)) == 24
    assert len(set(starts)) == 6 and set(map(starts.count, starts)) == {4}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_opens_as_editors_save_it_and_its_lines_are_dealt_among_the_loads(tmp_path, encoding):
    turns = [{"role": "user", "content": "b"}]
    lines = [{"prompt": "é\u2028", "id": 1}, {"messages": turns}, {"prompt_token_ids": [5], "output_tokens": 2}]
    rows = [json.dumps(line, ensure_ascii=False) for line in [*lines, {"prompt": "d"}]]
    (path := tmp_path / "a.jsonl").write_text("\n \n".join(rows), encoding, newline="\r\n")
    dataset = Dataset(parsed("--dataset-path", path, "--custom-output-len=7"), 2, False)
    assert dataset.requests(0) == [Request({"prompt": "é\u2028"}, 7), Request({"prompt_token_ids": [5]}, 2)]
    assert dataset.requests(1) == [Request({"messages": turns}, 7), Request({"prompt": "d"}, 7)]


@pytest.mark.parametrize(
    "line",
    [b"{", b"[1]", b'{"text": "a"}', b'{"prompt": ""}', b'{"prompt": "\xe9"}', b'{"prompt": "a", "output_tokens": 0}'],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line):
    (path := tmp_path / "a.jsonl").write_bytes(b'\xef\xbb\xbf{"prompt": "a"}\r\n\r\n' + line)
    with pytest.raises(ConfigError, match=r"a\.jsonl, line 3: [^\n]*$"):
        Dataset(parsed("--dataset-path", path), 1, False)


def test_a_file_that_is_too_short_repeats_with_a_warning(bench, mock, tmp_path, caplog):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    bench(mock.url, "--dataset-path", path, "--num-prompts=3", "--max-concurrency=1")
    assert [body["prompt"] for body in mock.bodies[1:]] == ["a", "b", "a"] and "prompts repeat" in caplog.text
    assert not {"ignore_eos", "top_k"} & mock.bodies[1].keys()


def test_mixed_is_the_offline_workload_with_all_of_it_in_flight_at_once(bench, mock):
    mock.script = lambda body: [lambda: len(mock.bodies) == 256, *answer(body)]
    (point,) = bench(mock.url, "--dataset-name=mixed", "--num-warmups=0", "--request-timeout=60")
    assert sorted((len(body["prompt"]), body["max_tokens"]) for body in mock.bodies) == sorted(WORKLOADS["mixed"])
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in mock.bodies)
    assert point["output_throughput"] * point["duration"] == pytest.approx(sum(n for _, n in WORKLOADS["mixed"]))


def test_arrivals_do_not_wait_for_answers(bench, mock):
    mock.script = lambda body: [lambda: len(mock.bodies) == 9, *answer(body)]
    (point,) = bench(mock.url, *SMALL, "--num-prompts=9", "--num-warmups=0", "--request-rate=50", "--request-timeout=9")
    ((*_, (last, _)), _), *_ = deal(range(9), 1, 50, None, 0)
    assert point["completed"] == mock.most == 9 and point["duration"] >= last > 0.1


def test_a_wait_for_room_counts_as_latency_of_a_request_that_was_due(bench, mock):
    mock.script = lambda body: [0.05, *answer(body)]
    (point,) = bench(mock.url, *SMALL, "--num-prompts=8", "--request-rate=1e6", "--max-concurrency=2")
    assert mock.most == 2 and point["latency_ms"]["ttft"]["max"] >= 195


def test_a_chat_is_timed_from_its_first_content_however_its_events_are_cut(bench, mock):
    def delta(finish_reason=None, **fields):
        return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}

    event = f": ping\r\n\r\ndata:{json.dumps(delta(content='é'), ensure_ascii=False)}\r\n\r\n".encode()
    cut = event.index("é".encode()) + 1
    mock.script = lambda _: [
        delta(role="assistant", content=""),
        event[:cut],
        0.1,
        event[cut:],
        delta("stop"),
        usage(6),
    ]
    (point,) = bench(mock.url + "/v1/", *SMALL, "--num-prompts=2", "--endpoint=/v1/chat/completions")
    assert point["latency_ms"]["ttft"]["p50"] >= 100 and "itl" not in point["latency_ms"]
    body = mock.bodies[-1]
    assert (body["path"], body["model"]) == ("/v1/chat/completions", "mocked")
    assert len(body["messages"][0]["content"].split()) == 12 and point["output_tokens"] == 12


def test_every_way_to_fail_over_http_is_counted_by_name(bench, mock, caplog):
    failures = {
        "HTTP 429": [[429, "The queue is full."]],
        "error event": [[text(), {"error": {"message": "It died."}}], [{"object": "error", "message": "It died."}]],
        "broken stream": [[text(), None], [text(), usage(6), b"data: [DONE]\n\n"]],
        "finish_reason abort": [[text("", "abort"), usage(6)]],
        "unreadable event": [[b"data: <html>\n\n"]],
        "timeout": [[text(), 60.0]],
    }
    scripts = itertools.chain(*failures.values())
    mock.script = lambda body: next(scripts, None) or answer(body)
    (point,) = bench(mock.url, *SMALL, "--num-prompts=10", "--num-warmups=0", "--request-timeout=2")
    assert point["failures"] == {kind: len(ways) for kind, ways in failures.items()}
    assert (point["completed"], point["output_tokens"]) == (2, 12)
    assert "(HTTP 429): No. The queue is full." in caplog.text and "(error event): It died." in caplog.text


@pytest.mark.parametrize(
    ("script", "tokens", "warning"),
    [([text("a"), text("b", "length")], 2, "no usage"), ([text("", "length"), usage(4)], 4, "cut short")],
)
def test_counts_that_are_not_what_was_asked_for_come_with_a_warning(bench, mock, caplog, script, tokens, warning):
    mock.script = lambda body: script
    assert bench(mock.url, *SMALL, "--num-prompts=1")[0]["output_tokens"] == tokens and warning in caplog.text


def test_a_run_in_which_all_fails_is_saved_and_is_an_error(bench, mock, tmp_path):
    mock.script = lambda body: [503, ""]
    with pytest.raises(EngineError, match="Every request failed"):
        bench(mock.url, *SMALL, "--num-prompts=3", "--num-warmups=0")
    report = read_report(tmp_path / "run.json")
    assert report.points[0].failures == {"HTTP 503": 3}
    plot([report], tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_over_grpc_tokens_are_not_messages_and_failures_have_their_status(bench):
    endings = iter([grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE, "early"])

    def generate(request, context):
        yield pb.GenerateResponse(token_ids=[1, 2, 3, 4])
        if isinstance(ending := next(endings, None), grpc.StatusCode):
            context.abort(ending, "No.")
        if not ending:
            counts = pb.Usage(prompt_tokens=12, completion_tokens=6, cached_tokens=8)
            yield pb.GenerateResponse(token_ids=[5, 6], finish_reason="length", usage=counts)

    methods = {
        "Generate": grpc.unary_stream_rpc_method_handler(generate, None, pb.GenerateResponse.SerializeToString),
        "GetModel": grpc.unary_unary_rpc_method_handler(lambda *_: pb.Model(name="mocked").SerializeToString()),
    }
    server = grpc.server(ThreadPoolExecutor(5), [grpc.method_handlers_generic_handler("hocket.v1.Inference", methods)])
    url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    with contextlib.ExitStack() as stack:
        server.start()
        stack.callback(server.stop, 0)
        (point,) = bench(url, *SMALL, "--num-prompts=5", "--num-warmups=0")
        with pytest.raises(ConfigError, match="only model is mocked"):
            bench(url, "--model=other")
    assert point["failures"] == {"RESOURCE_EXHAUSTED": 1, "UNAVAILABLE": 1, "broken stream": 1}
    assert (point["completed"], point["output_tokens"], point["cached_tokens"]) == (2, 12, 16)


def test_hockets_http_server_reports_its_prefix_cache_and_takes_chats(bench, tiny):
    flags = *SMALL, "--random-prefix-len=64", "--num-prompts=4", "--max-concurrency=1", "--api-key", http.KEY
    with threaded_llm(tiny()) as llm, http.http_server(llm) as server:
        (ids,), (chat,) = bench(server.url, *flags), bench(server.url, *flags, "--endpoint=/v1/chat/completions")
    assert (ids["prompt_tokens"], ids["cached_tokens"]) == (4 * 76, 3 * 64) and chat["cached_tokens"] >= 3 * 64
    assert ids["output_tokens"] == chat["output_tokens"] == 4 * 6


def answer_with_ids(body):
    """The answer depends on the prompt, so that no conversation can pass with another's."""
    first, second = text("a"), text("b", "length")
    first["choices"][0]["token_ids"] = [len(body["prompt"])]
    second["choices"][0]["token_ids"] = body["prompt"][-8:]
    return [first, 0.02, second, usage(9)]


def test_a_turn_follows_the_last_answer_and_contains_it(bench, mock, tmp_path, capsys):
    mock.script = answer_with_ids
    (point,) = bench(mock.url, *CONVERSATIONS, "--num-prompts=4", "--max-concurrency=2", "--num-warmups=0")
    prompts = [body["prompt"] for body in mock.bodies]
    assert sorted(map(len, prompts)) == 4 * [88] + 4 * [121] + 4 * [154]
    assert len({tuple(prompt[:64]) for prompt in prompts}) == 1
    assert len({tuple(prompt[:88]) for prompt in prompts}) == 4
    for index, prompt in enumerate(prompts):
        if len(prompt) > 88:
            earlier = prompt[:-33]
            assert earlier in prompts[:index]
            assert prompt[-33:-24] == [len(earlier), *earlier[-8:]]
    # The third conversation starts only when one of the first two has sent all its turns.
    third_start = [index for index, prompt in enumerate(prompts) if len(prompt) == 88][2]
    assert 154 in map(len, prompts[:third_start]) and mock.most <= 2

    counts = [(turn["completed"], turn["prompt_tokens"], turn["cached_tokens"]) for turn in point["turns"]]
    assert counts == 3 * [(4, 48, 12)] and point["completed"] == 12
    assert re.search(r"\n +2 at once +3 +4 +25\.0% +\d", capsys.readouterr().out)

    saved = json.loads((tmp_path / "run.json").read_text())
    del saved["points"][0]["turns"]
    (tmp_path / "old.json").write_text(json.dumps(saved))
    assert saved["version"] == 1 and read_report(tmp_path / "old.json").points[0].completed == 12


def test_several_generators_keep_each_conversation_whole(mock):
    mock.script = answer_with_ids
    target = Target(url=mock.url, model=None, api_key=None, ca_file=None, sampling={}, timeout=60)
    sweep = Sweep(target, Dataset(parsed(*CONVERSATIONS, "--num-prompts=5"), 1, False), slo={}, seed=0)
    asyncio.run(sweep.run([("", Generator()), ("", Generator())], [Load(rate=1000, concurrency=3)], num_warmups=0))
    assert [turn.completed for turn in sweep.points[0].turns] == [5, 5, 5]
    assert len({tuple(body["prompt"][:64]) for body in mock.bodies}) == 1 and mock.most <= 3


def test_a_chat_goes_on_with_all_the_text_of_its_answer(bench, mock):
    deltas = [{"role": "assistant", "content": None}, {"reasoning": "a", "reasoning_content": "a"}, {"content": " é"}]
    mock.script = lambda body: [*({"choices": [{"delta": delta}]} for delta in deltas), text("", "length"), usage(9)]
    bench(mock.url, *CONVERSATIONS, CHAT, "--num-prompts=1", "--num-warmups=0")
    first, second, third = (body["messages"] for body in mock.bodies)
    assert [message["role"] for message in third] == ["system", "user", "assistant", "user", "assistant", "user"]
    assert [len(message["content"].split()) for message in third] == [64, 24, 2, 24, 2, 24]
    assert (third[:2], third[:4], third[4]["content"]) == (first, second, "a é")
    assert not any("return_token_ids" in body for body in mock.bodies)


def test_a_failed_turn_ends_only_its_conversation_and_the_unsent_turns_count(bench, mock):
    mock.script = lambda body: [429, ""] if len(mock.bodies) == 2 else answer_with_ids(body)
    (point,) = bench(mock.url, *CONVERSATIONS, "--num-prompts=2", "--max-concurrency=1", "--num-warmups=0")
    assert point["failures"] == {"HTTP 429": 1, "not sent": 1}
    assert [turn["completed"] for turn in point["turns"]] == [2, 1, 1]


def test_each_turn_has_its_own_time_to_the_first_token():
    outcomes = [
        Outcome(0.0, 1, [0.4], 0.4, 1, 100, 0),
        Outcome(0.4, 1, [0.5], 0.5, 1, 130, 96, turn=1),
        Outcome(0.5, 1, [], 0.6, failure=("timeout", ""), turn=2),
    ]
    turns = summarize(outcomes, None, None, {}, 0).turns
    assert [turn.ttft_ms.get("p50") for turn in turns] == [pytest.approx(400), pytest.approx(100), None]
    assert [turn.cached_tokens for turn in turns] == [0, 96, None]
    assert summarize(outcomes[:1], None, None, {}, 0).turns == []


def test_conversations_in_ids_need_a_server_that_returns_ids(bench, mock):
    with pytest.raises(ConfigError, match=r"ignores return_token_ids.* Try --endpoint /v1/chat/completions\.$"):
        bench(mock.url, *CONVERSATIONS)
    assert [body["return_token_ids"] for body in mock.bodies] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_later_turns_find_their_history_and_its_answer_in_hockets_cache(bench, tiny, has_tokenizer):
    flags = *CONVERSATIONS, "--num-prompts=2", "--max-concurrency=1", "--num-warmups=0", "--vocab-size=100"
    with (
        threaded_llm(tiny(), skip_tokenizer_init=not has_tokenizer) as llm,
        http.http_server(llm, api_keys=()) as http_server,
        grpc_server(llm) as rpc_server,
    ):
        for url in (http_server.url, f"grpc://{rpc_server.address}"):
            (point,) = bench(url, *flags)
            assert [turn["prompt_tokens"] for turn in point["turns"]] == [2 * 88, 2 * 121, 2 * 154]
            # The pages that end at 96 and at 128 tokens end inside an answer.
            assert [turn["cached_tokens"] for turn in point["turns"]] == [64, 2 * 96, 2 * 128]
            if has_tokenizer:
                (chat,) = bench(url, *flags, CHAT, "--multi-turn-system-len=16", "--multi-turn-input-len=8")
                first, second, third = (turn["cached_tokens"] for turn in chat["turns"])
                assert chat["completed"] == 6 and first < second < third


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_a_server_that_is_not_there_is_named(bench, scheme):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match=r"^A first request to .* Check the server and --base-url\.$"):
            bench(f"{scheme}://127.0.0.1:{deaf.getsockname()[1]}", "--model=a", "--num-warmups=0")


def test_a_key_is_sent_and_shown_nowhere_even_if_the_server_repeats_it(mock, tmp_path):
    flags = "bench", "serve", "--base-url", mock.url, *SMALL, "--num-prompts=3", "--output", tmp_path / "run"
    mock.script = lambda body: answer(body) if len(mock.bodies) < 4 else [401, f"{KEY} is wrong."]
    done, refused = hocket(*flags, "--api-key", KEY), hocket(*flags, on=["env", f"OPENAI_API_KEY={KEY}"])
    assert mock.keys == {f"Bearer {KEY}"} and done.returncode == 0 and "1 of 3 failed (HTTP 401)" in done.stderr
    assert refused.returncode == 2 and re.fullmatch(r"hocket: .*is wrong\. Check --api-key\.\n", refused.stderr)
    assert KEY not in done.stdout + done.stderr + refused.stderr + (tmp_path / "run.json").read_text()


def test_an_interrupted_sweep_keeps_its_finished_loads_and_is_shown_beside_other_runs(mock, tmp_path):
    mock.script = lambda body: answer(body) if len(mock.bodies) <= 9 else [60.0]
    flags = "--num-prompts=4", "--request-rate", "100", "inf", "200", "--goodput", "e2el:1e6", "--label=$mine$"
    command = [*HOCKET, "bench", "serve", "--base-url", mock.url, *SMALL, *flags, "--output", tmp_path / "run"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: len(mock.bodies) == 13)
        process.terminate()
        table, errors = process.communicate()
    assert process.returncode == 128 + signal.SIGTERM and "Traceback" not in errors, errors
    assert re.search(r"100/s +4 +0 .* 100\.0% .* 25\.0%\n +all at once +4 ", table) and "200/s" not in table
    others = tmp_path / "run.json", ROOT / "docs/results/vllm-qwen3-8b.json"
    shown = hocket("bench", "show", tmp_path / "run.json", *others, "--output", tmp_path / "all")
    assert shown.stdout.count(table) == 2 and "batch16" in shown.stdout, shown.stderr
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("run.png", "all.png"))


def sigterm_in_a_task():
    signal.raise_signal(signal.SIGTERM)


def sigterm_in_a_finalizer():
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)


@pytest.mark.parametrize("interrupt", [sigterm_in_a_task, sigterm_in_a_finalizer])
def test_sigterm_ends_a_sweep_quietly_whatever_code_it_interrupts(mock, tmp_path, monkeypatch, caplog, interrupt):
    send = OpenAiSender.send

    async def interrupting_send(*arguments):
        if len(mock.bodies) == 1:
            interrupt()
            await asyncio.sleep(10)
        await send(*arguments)

    monkeypatch.setattr(OpenAiSender, "send", interrupting_send)
    monkeypatch.setattr("hocket.launch.bench.report.plot.plot", lambda reports, path: None)
    flags = "--num-prompts=1", "--num-warmups=0", "--max-concurrency", 1, 2, "--output", tmp_path / "run"
    done = hocket_in_process("bench", "serve", "--base-url", mock.url, *SMALL, *flags)
    gc.collect()  # asyncio logs a task's lost exception when the task is freed.
    assert done.returncode == 128 + signal.SIGTERM
    assert "Traceback" not in caplog.text
    assert len(read_report(tmp_path / "run.json").points) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--base-url=127.0.0.1", "must be like"),
        ("--base-url={url}x", "must be like"),
        ("--base-url={url}/?key=secret", "no password or query"),
        ("--base-url={url}/v1/completions", "as --endpoint"),
        ("--base-url={url}/elsewhere", "HTTP 404.*Check --model and --base-url"),
        ("--api-key=secrét", "ASCII"),
        ("--ssl-ca-certs=ca.pem", "grpcs or https"),
        ("--dataset-name=custom", "needs --dataset-path"),
        ("--dataset-path=/nonexistent", "Cannot read"),
        ("--dataset-path=/dev/null", "has no requests"),
        ("--dataset-name=mixed --random-input-len=9", "is for --dataset-name random"),
        ("--dataset-name=mixed --num-prompts=9", "always has 256"),
    ],
)
def test_a_mistake_is_named_before_any_load(bench, mock, flags, message):
    with pytest.raises(ConfigError, match=message) as error:
        bench(mock.url, *flags.format(url=mock.url).split())
    assert not mock.bodies and "secr" not in str(error.value)


@pytest.mark.parametrize("flag", ["--request-rate=0", "--request-rate=nan", "--num-prompts=0", "--goodput=itl:5"])
def test_a_number_out_of_range_is_named(flag, capsys):
    with pytest.raises(SystemExit):
        parsed(flag)
    assert f"{flag.split('=')[0]}: must be" in capsys.readouterr().err


def test_other_commands_start_without_its_libraries():
    program = "import sys, hocket.launch.cli.main; print(*{'aiohttp', 'grpc', 'matplotlib', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == ""


@pytest.mark.slow
def test_generators_on_this_machine_see_the_prefix_cache_of_a_server_without_a_tokenizer(tiny, tmp_path):
    sizes = dict(num_prefixes=1, prefix_len=64, suffix_len=16, output_len=4)
    flags = [f"--prefix-repetition-{name.replace('_', '-')}={size}" for name, size in sizes.items()]
    flags += "--num-prompts=6", "--max-concurrency", 1, 4, "--generators=2", "--output", tmp_path / "run"
    with serving(tmp_path, tiny(), "--device=cpu", "--skip-tokenizer-init", "--page-size=16") as server:
        done = hocket("bench", "serve", "--base-url", f"grpc://{server.address}", *flags)
    assert done.returncode == 0, done.stderr
    alone, together = json.loads((tmp_path / "run.json").read_text())["points"]
    assert (alone["prompt_tokens"], alone["cached_tokens"], alone["output_tokens"]) == (6 * 80, 5 * 64, 6 * 4)
    assert together["completed"] == 6 and 2 * 64 <= together["cached_tokens"] <= 5 * 64
