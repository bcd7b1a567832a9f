"""What one call to a server may hold, and that small calls do not wait for large ones."""

import asyncio
import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest

from hocket import AsyncClient, Client, RequestError, SamplingParams
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.frontend.grammar.masks import Grammar, Grammars
from hocket.runtime.frontend.packed_logprobs import PackedLogprobs
from hocket.runtime.http.lazy_json import PIECE_BYTES, LazyEncoder, LazyList
from hocket.runtime.service import answer_size
from support.http import LEGACY_COMPLETIONS, MODEL, http_server, posted
from support.oracle import greedy, logprobs, random_prompts
from support.processes import wait_for
from support.rpc import grpc_server
from support.threads import threaded_llm, wait_until_idle

pytestmark = LEGACY_COMPLETIONS
MESSAGES = [{"role": "user", "content": "Hello"}]
(PROMPT,) = random_prompts(9)
ENDS_AT_ONCE = {"1": 100}  # a logit bias for the end-of-sequence token


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(max_position_embeddings=131_072)


@pytest.fixture(scope="module")
def llm(model):
    with threaded_llm(model, max_num_seqs=8) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    with http_server(llm, max_queued=1016) as server:
        yield server


@pytest.fixture(scope="module")
def rpc(llm):
    with grpc_server(llm) as server, Client(server.address) as client:
        server.client = client
        yield server


@pytest.fixture
def assert_served(server, model):
    """Fails unless a small request gets its answer now."""

    def check(**fields):
        reply = server.client.with_options(timeout=30).completions.create(
            model=MODEL, prompt=PROMPT, max_tokens=1, temperature=0, extra_body={"return_token_ids": True}, **fields
        )
        assert reply.choices[0].token_ids == greedy(model, PROMPT, 1)

    return check


@contextlib.contextmanager
def blocked(owner, name, when=lambda *arguments: True):
    """Calls of that method wait until the block ends. Yields the list of the calls so far."""
    method = getattr(owner, name)
    release = threading.Event()
    calls = []

    def waiting(*arguments, **keywords):
        if when(*arguments):
            calls.append(arguments)
            release.wait()
        return method(*arguments, **keywords)

    with mock.patch.object(owner, name, waiting):
        try:
            yield calls
        finally:
            release.set()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "fields",
    [
        dict(n=128, logprobs=True, top_logprobs=128, ignore_eos=True),
        dict(n=128, logprobs=True, top_logprobs=128, min_tokens=3000),
        dict(n=1024, ignore_eos=True),
    ],
    ids=["logprobs", "min_tokens", "tokens"],
)
def test_a_chat_that_is_set_to_outgrow_the_limits_is_refused(server, fields, stream):
    with pytest.raises(openai.BadRequestError, match="Lower max_tokens or n"):
        server.client.chat.completions.create(model=MODEL, messages=MESSAGES, stream=stream, extra_body=fields)


def test_the_limits_count_all_prompts_and_hold_over_grpc(server, rpc):
    with pytest.raises(openai.BadRequestError, match="Lower max_tokens or n"):
        server.client.completions.create(
            model=MODEL, prompt=["a"] * 128, logprobs=128, max_tokens=3000, extra_body={"ignore_eos": True}
        )
    with pytest.raises(RequestError, match="Lower max_tokens or n"):
        rpc.client.generate("a", {"n": 128, "logprobs": 128, "ignore_eos": True})


def test_requests_without_max_tokens_are_served_on_a_long_context(server, llm):
    asked = dict(model=MODEL, messages=MESSAGES, logprobs=True)
    reply = server.client.chat.completions.create(**asked, top_logprobs=20, n=32, logit_bias=ENDS_AT_ONCE)
    assert [len(choice.logprobs.content[0].top_logprobs) for choice in reply.choices] == [20] * 32
    endless = dict(top_logprobs=128, stream=True, extra_body={"ignore_eos": True})
    with server.client.chat.completions.create(**asked, **endless) as stream:
        assert len(next(stream).choices[0].logprobs.content[0].top_logprobs) == 128
    wait_until_idle(llm)


@pytest.mark.parametrize("limit", ["MAX_ANSWER_TOKENS", "MAX_ANSWER_LOGPROBS"])
def test_answers_that_do_outgrow_a_limit_fail_and_free_the_engine(server, llm, monkeypatch, limit):
    monkeypatch.setattr(answer_size, limit, 40)
    asked = dict(model=MODEL, prompt="a", n=4, max_tokens=None, logprobs=1, logit_bias={"1": -100})
    with pytest.raises(openai.BadRequestError, match="may have 40"):
        server.client.completions.create(**asked)
    with pytest.raises(openai.APIError, match="may have 40"):
        list(server.client.completions.create(**asked, stream=True))
    wait_until_idle(llm)


@pytest.mark.parametrize("large", [dict(prompt="a", n=1024), dict(prompt=["a"] * 1024)], ids=["n", "prompts"])
def test_a_call_that_fills_the_rows_and_the_queue_keeps_out_only_its_like(server, llm, assert_served, large):
    body = large | dict(max_tokens=30_000, ignore_eos=True)
    with posted(server, body):
        wait_for(lambda: llm._frontend.stats.running == 8)
        assert_served()
        assert_served(n=3)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model=MODEL, **large)
    wait_until_idle(llm)


def test_threads_that_share_an_llm_take_turns(llm):
    def generate(**settings):
        return llm.generate("a", SamplingParams(ignore_eos=True, **settings), use_tqdm=False)

    with ThreadPoolExecutor() as pool:
        large = pool.submit(generate, n=64, max_tokens=12)
        wait_for(lambda: llm._frontend.load)
        generate(max_tokens=1)
        assert llm._frontend.load > 0
        assert [len(choice.token_ids) for choice in large.result()[0].outputs] == [12] * 64


def test_a_small_request_waits_for_no_large_check(server, llm, assert_served):
    def is_large(prompt, params):
        return len(prompt.get("prompt") or "") > 1000

    with blocked(llm._frontend.input_processor, "accept", is_large) as calls, contextlib.ExitStack() as connections:
        for _ in range(40):  # more than Python's default pool has threads on any machine
            connections.enter_context(posted(server, dict(prompt="a" * 2**20)))
        wait_for(lambda: server.service._num_arriving == 40)
        assert_served()
        assert len(calls) == 2  # So many at once bounds their memory.


def test_a_small_request_waits_for_no_grammar(server, llm, assert_served):
    with blocked(Grammars, "compile"), contextlib.ExitStack() as connections:
        for _ in range(40):
            connections.enter_context(posted(server, dict(prompt="a", guided_regex="a+")))
        wait_for(lambda: server.service._num_arriving == 40)
        assert_served()


def test_timed_out_calls_for_the_expert_load_hold_one_thread_and_no_request(rpc):
    async def time_out():
        async with AsyncClient(rpc.address) as client:
            await client.get_status()
            calls = [client.get_expert_load(timeout=1) for _ in range(40)]
            return await asyncio.gather(*calls, return_exceptions=True)

    with blocked(Frontend, "expert_load") as calls:
        assert all(isinstance(result, TimeoutError) for result in asyncio.run(time_out()))
        assert rpc.client.generate("a", {"max_tokens": 1}, timeout=30).finished
        assert len(calls) == 1
    assert rpc.client.get_expert_load() == {}


@pytest.mark.parametrize("way", ["whole", "streamed", "grpc"])
def test_others_are_served_while_many_logprobs_are_unpacked_which_are_those_of_transformers(
    server, rpc, model, assert_served, way
):
    (prompt,) = random_prompts(600)  # They are scored in several steps.

    def top_logprobs():
        if way == "grpc":
            result = rpc.client.generate({"prompt_token_ids": prompt}, {"max_tokens": 1, "prompt_logprobs": 32})
            return [[each.logprob for each in entry.values()] for entry in result.prompt_logprobs[1:]]
        fields = dict(prompt=prompt, max_tokens=0, echo=True, logprobs=32, stream=way == "streamed")
        reply = server.client.completions.create(model=MODEL, **fields)
        (whole,) = list(reply) if way == "streamed" else [reply]
        return [list(top.values()) for top in whole.choices[0].logprobs.top_logprobs[1:]]

    with ThreadPoolExecutor() as pool:
        with blocked(PackedLogprobs, "_unpack", lambda packed, position: len(packed) > 1) as calls:
            large = pool.submit(top_logprobs)
            wait_for(lambda: calls)
            assert_served(logprobs=2)
            assert rpc.client.generate("a", {"max_tokens": 1, "logprobs": 2}, timeout=30).finished
        expected = logprobs(model, prompt)[:-1].topk(32).values.tolist()
        for got, row in zip(large.result(), expected, strict=True):
            assert sorted(got, reverse=True)[:32] == pytest.approx(row, abs=1e-3)


def test_requests_in_one_step_each_get_as_many_logprobs_as_they_asked_for(llm, model):
    each = [SamplingParams(max_tokens=1, temperature=0, logprobs=top) for top in (2, 128, 0)]
    results = llm.generate([{"prompt_token_ids": PROMPT}] * 3, each, use_tqdm=False)
    for result, count in zip(results, (2, 128, 1), strict=True):
        (entry,) = result.outputs[0].logprobs
        expected = logprobs(model, PROMPT)[-1].topk(count).values.tolist()
        assert [score.logprob for score in entry.values()] == pytest.approx(expected, abs=2e-4)


def test_lazy_json_is_plain_json_and_is_made_no_sooner_than_it_is_sent():
    made = []

    def rows():
        for number in range(5000):
            made.append(number)
            yield {"text": "\0" * 20, "numbers": LazyList(range(number % 3))}

    encoder = LazyEncoder()
    pieces = encoder.pieces(encoder.outline({"rows": LazyList(rows()), "after": LazyList("ab")}))
    first = next(pieces)
    assert len(first) < 2 * PIECE_BYTES and len(made) < 1000
    expected = [{"text": "\0" * 20, "numbers": list(range(number % 3))} for number in range(5000)]
    assert json.loads(first + b"".join(pieces)) == {"rows": expected, "after": ["a", "b"]}


@pytest.mark.parametrize(
    ("prompts", "fields"),
    [
        (["a", "b", "", "c"], {}),
        ([[5], [6], [1003], [7]], {}),
        (["a", "b", "c " * 300_000, "d"], {}),
        (["a", "b", "c " * 300_000, "d"], {"add_special_tokens": False}),
    ],
    ids=["empty", "unknown id", "too long", "too long, without special tokens"],
)
def test_an_error_in_a_batch_names_the_prompt(server, llm, prompts, fields):
    with pytest.raises(openai.BadRequestError, match="prompt at index 2"):
        server.client.completions.create(model=MODEL, prompt=prompts, extra_body=fields)
    with pytest.raises(RequestError, match="prompt at index 2"):
        llm.generate([one if isinstance(one, str) else {"prompt_token_ids": one} for one in prompts])


def test_a_prompt_that_fails_in_mid_answer_is_named_too(server):
    def error(grammar):
        """The second grammar to advance stays broken, since an error that passes is recovered from."""
        nonlocal broken
        if grammar.tokens and next(advanced) == 1:
            broken = grammar
        return RequestError("The test broke a grammar.") if grammar is broken else None

    broken = None
    advanced = itertools.count()
    with mock.patch.object(Grammar, "error", property(error)), pytest.raises(openai.BadRequestError) as caught:
        server.client.completions.create(model=MODEL, prompt=["a", "b", "c"], extra_body={"guided_regex": "a{40}"})
    assert "The test broke a grammar. This concerns the prompt at index 1." in caught.value.message
