"""Whole engines with quantized caches, windows, shared pages and host memory."""

import random
from unittest import mock

import pytest
import torch
from triton import knobs

from hocket import LLM, ConfigError
from hocket.workers.runners.decoder import DecoderRunner
from hocket.workers.runners.graphs import Graphs
from support import oracle
from support.cache import logprobs_through
from support.compiles import compiling_nothing
from support.engines import cpu_llm
from support.layouts import DEVICES, layout, slow
from support.oracle import PRESSURE, assert_matches, generate, random_prompts
from support.threads import threaded_llm, wait_until_idle
from support.traced import kernels_of, tracing

HYBRID = dict(
    num_hidden_layers=3,
    use_sliding_window=True,
    layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    sliding_window=21,
)
ROOMY = dict(dtype="float32", page_size=16, kv_cache_tokens=16384, max_num_seqs=32, max_num_batched_tokens=64)
EXPERTS = dict(head_dim=64, num_hidden_layers=3)


def poisoned_caches():
    allocate = DecoderRunner.allocate_cache

    def poisoned(self, pages):
        allocate(self, pages)
        for tensor in self.cache.tensors:
            tensor.view(torch.uint8).fill_(255)

    return mock.patch.object(DecoderRunner, "allocate_cache", poisoned)


def assert_reads_through(llm, model, codes, group, rotated):
    """With chunks, a prefix hit and preemption. Near ties round either way, which is little beside the format."""
    draw, (first, *short) = random.Random(0).random, random_prompts(70, 5, 9, 14, 3)
    calibration = [int(1003 ** draw()) - 1 for _ in range(12)] if rotated else None
    results = generate(llm, [first], max_tokens=6, logprobs=20) + generate(llm, [first], max_tokens=6, logprobs=20)
    results += generate(llm, short * llm._frontend.ready.parallel.dp_size, max_tokens=36, logprobs=20)
    assert results[1].num_cached_tokens == 64 and llm._frontend.stats.preemptions > 0
    errors, costs = [], []
    for result in results[:6]:
        ids, start = result.prompt_token_ids + result.outputs[0].token_ids, len(result.prompt_token_ids) - 1
        expected, exact = logprobs_through(model, ids, codes, group, calibration), oracle.logprobs(model, ids)
        for at, entry in enumerate(result.outputs[0].logprobs, start):
            got = torch.tensor([value.logprob for value in entry.values()])
            errors.append((got - expected[at, list(entry)]).abs().mean())
            costs.append((exact[at, list(entry)] - expected[at, list(entry)]).abs().mean())
    assert sum(errors) < 0.2 * sum(costs), (sum(errors), sum(costs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("options", "size", "codes", "group", "rotated"),
    [
        (dict(kv_cache_dtype="fp8"), 64, ["fp8 fp8"] * 3, 64, True),
        slow(dict(kv_cache_dtype="int8", kv_cache_group_size=32), 64, ["int8 int8"] * 2, 32, True),
        (dict(kv_cache_dtype="k8v4"), 256, ["int8 int4"] * 3, 128, True),
        (dict(kv_cache_dtype="int4", kv_cache_8bit_layers=[-1]), 128, ["int4 int4"] * 2 + ["int8 int8"], 128, True),
        slow(dict(key_cache_dtype="int4", rotate_keys=False), 64, ["int4 auto"] * 3, 64, False),
        slow(dict(kv_cache_dtype="fp8", rotate_keys=False), 64, ["fp8 fp8"] * 3, 64, False),
    ],
    ids=["fp8", "int8", "k8v4", "int4", "unrotated", "unrotated fp8"],
)
def test_each_format_gives_what_transformers_does_through_it(tiny, device, options, size, codes, group, rotated):
    """At 8 bits a tie that flips in one layer flips many in the next, so that case has fewer layers."""
    layers = dict(num_hidden_layers=len(codes), layer_types=HYBRID["layer_types"][: len(codes)])
    model = tiny("qwen2", head_dim=size, **HYBRID | layers)
    with poisoned_caches(), threaded_llm(model, device=device, **PRESSURE, **options) as llm, compiling_nothing(device):
        assert_reads_through(llm, model, codes, group, rotated)


def assert_returns_from_the_host(llm, run):
    """The cache holds one of these prompts at a time."""
    prompts = random_prompts(97, 98, 99, 100, seed=5)
    cold, warm = ([run(prompt) for prompt in prompts] for _ in "ab")
    assert [result.num_cached_tokens for result in cold + warm] == [0] * 4 + [96] * 4
    for before, after in zip(cold, warm, strict=True):
        assert after.outputs[0].token_ids == before.outputs[0].token_ids
        assert after.outputs[0].cumulative_logprob == pytest.approx(before.outputs[0].cumulative_logprob, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["tp2 pp2", "dp2 ep on"])
def test_several_ranks_give_the_same_and_each_brings_its_pages_back(tiny, device, name):
    model, options = tiny("qwen3_moe", **EXPERTS), dict(kv_cache_dtype="int4", host_cache_gib=0.01, launcher="local")
    start = cpu_llm if device == "cpu" else LLM
    with start(model, device=device, skip_tokenizer_init=True, **PRESSURE, **options, **layout(name)) as llm:
        assert_reads_through(llm, model, ["int4 int4"] * 3, 64, True)
        assert_returns_from_the_host(llm, lambda prompt: generate(llm, [prompt], max_tokens=4, logprobs=0)[0])


@pytest.mark.parametrize("device", DEVICES)
def test_evicted_prefixes_return_from_the_host_alone_and_beside_other_requests(tiny, device):
    model = tiny("qwen2", **HYBRID)
    with threaded_llm(model, device=device, host_cache_gib=0.001, **PRESSURE) as llm:
        assert_returns_from_the_host(llm, lambda prompt: assert_matches(llm, model, [prompt], 4)[0])
        prompts = random_prompts(3) + [prompt[:50] for prompt in random_prompts(97, 98, seed=5)]
        assert [result.num_cached_tokens for result in assert_matches(llm, model, prompts, 20)] == [0, 48, 48]


def test_a_prefix_is_reused_only_where_its_windows_pages_are_left(tiny):
    """While it is read, its first pages must make room for its last."""
    model, (prefix, other) = tiny("qwen2", **HYBRID), random_prompts(180, 10)
    with poisoned_caches(), threaded_llm(model, **PRESSURE) as llm:
        prompts = prefix, prefix + other, prefix[:40]
        assert [assert_matches(llm, model, [prompt], 4)[0].num_cached_tokens for prompt in prompts] == [0, 176, 0]


@pytest.mark.parametrize(("family", "changes", "longest"), [("mistral", {}, 512), ("qwen2", HYBRID, 208)])
def test_windows_let_a_request_outgrow_the_cache(tiny, family, changes, longest):
    """Of 21 pages in three tables, each window needs 4."""
    model = tiny(family, **changes)
    with poisoned_caches(), threaded_llm(model, **PRESSURE | dict(max_num_batched_tokens=24)) as llm:
        assert llm._frontend.ready.plan.max_model_len == longest
        assert_matches(llm, model, random_prompts(longest - 20), 20)
        wait_until_idle(llm)


def sharing_prompts(count):
    (prefix,), tails = random_prompts(400), random_prompts(*(1 + i % 9 for i in range(count)), seed=1)
    return [prefix[: 400 if i % 3 else 200] + tail for i, tail in enumerate(tails)]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("enabled", [True, False])
def test_requests_that_share_pages_match_transformers_from_graphs_of_their_own(tiny, enabled):
    model, replay, shared, compiled = tiny("qwen2", **HYBRID), Graphs.replay, [], []

    def noting(self, key):
        shared.append(getattr(key, "prefix_tiles", 0) > 0)
        return replay(self, key)

    with (
        threaded_llm(model, device="cuda", enable_shared_attention=enabled, **ROOMY) as llm,
        mock.patch.object(Graphs, "replay", noting),
        knobs.runtime.scope(),
    ):
        knobs.runtime.jit_cache_hook = lambda **launch: compiled.append(launch["repr"])
        assert_matches(llm, model, sharing_prompts(24), 16)
    assert any(shared) == enabled and not compiled


@pytest.mark.gpu
@pytest.mark.slow
def test_ranks_and_lanes_share_pages_too(tiny, tmp_path):
    model, options = tiny("qwen3_moe", **EXPERTS), dict(device="cuda", launcher="local", skip_tokenizer_init=True)
    with tracing(tmp_path, steps=30), LLM(model, **options, **ROOMY, **layout("tp2 dp2")) as llm:
        assert_matches(llm, model, sharing_prompts(48), 24)
    assert any(kernel.name == "_decode_prefixes" and kernel.replayed for kernel in kernels_of(tmp_path, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(kv_cache_dtype="int4"), "heads of 64, 128 or 256 channels, and this model's have 8"),
        (dict(kv_cache_8bit_layers="0,2"), "names layer 2, and the last is 1"),
        (dict(kv_cache_8bit_layers="first"), "numbers with commas"),
        (dict(kv_cache_group_size=48), "kv_cache_group_size"),
        (dict(host_cache_gib=1, enable_prefix_caching=False), "needs prefix caching"),
        (dict(host_cache_gib=1e-9), "one page takes"),
        (dict(host_cache_gib=2**20), "Lower --host-cache-gib"),
    ],
)
def test_a_cache_that_cannot_be_is_refused_by_name(tiny, options, message):
    with pytest.raises(ConfigError, match=message):
        threaded_llm(tiny(), **options)
