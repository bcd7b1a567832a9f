"""Whole engines on a GPU, on the Triton kernels and CUDA graphs."""

import collections
import os
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM
from triton import knobs
from triton.runtime import build

from hocket import LLM, Client, SamplingParams, ops
from hocket.kernels.device.precompile import compile_variants, missing_variants
from hocket.runtime.planning.hardware import detect_gpu
from hocket.workers.runners.batch import BatchLayout
from hocket.workers.runners.decoder import DecoderRunner
from hocket.workers.runners.graphs import Graphs
from hocket.workers.staging import PinnedUploader
from support.accuracy import assert_as_near_as_bfloat16, assert_same_until_rounding_decides, load_references
from support.checkpoints import BEYOND_PLAIN, SMOLLM2
from support.oracle import PRESSURE, assert_matches_under_pressure, generate, random_prompts
from support.processes import ranks, serving
from support.threads import threaded_llm

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

REAL = os.environ.get("SMOLLM2_FOLDER", SMOLLM2)  # for a host that cannot reach the hub
WIDTHS = {
    "qwen3": dict(hidden_size=4096, intermediate_size=12288, num_key_value_heads=8),
    "qwen3_moe": dict(
        hidden_size=2048, num_key_value_heads=4, num_experts=128, moe_intermediate_size=768, norm_topk_prob=True
    ),
}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "granitemoe", *BEYOND_PLAIN])
def test_float32_matches_transformers_with_every_step_replayed_and_nothing_compiled(tiny, family):
    replay, replayed, compiled = Graphs.replay, collections.Counter(), []

    def counting(self, key):
        replayed[type(key).__name__] += 1
        return replay(self, key)

    with (
        threaded_llm(tiny(family), device="cuda", **PRESSURE) as llm,
        mock.patch.object(Graphs, "replay", counting),
        mock.patch.object(DecoderRunner, "_forward", side_effect=AssertionError("a step ran outside its graph")),
        knobs.runtime.scope(),
    ):
        knobs.runtime.jit_cache_hook = lambda **launch: compiled.append(launch["repr"])
        assert_matches_under_pressure(llm, tiny(family))
    assert replayed[BatchLayout.__name__] > 50 and replayed["int"] > 50 and not compiled


def test_sampling_and_prompt_logprobs_are_the_cpus(tiny):
    settings = dict(n=3, temperature=0.8, top_k=30, top_p=0.9, seed=1, repetition_penalty=1.2, frequency_penalty=0.5)
    results = []
    for device in ("cuda", "cpu"):
        with threaded_llm(tiny(), device=device, **PRESSURE) as llm:
            results.append(generate(llm, random_prompts(70), max_tokens=30, prompt_logprobs=0, **settings)[0])
    assert results[0].outputs == results[1].outputs
    gpu, cpu = ([v.logprob for entry in r.prompt_logprobs[1:] for v in entry.values()] for r in results)
    assert gpu == pytest.approx(cpu, abs=2e-4)


@pytest.mark.parametrize("family", WIDTHS)
def test_full_width_logprobs_are_as_near_to_float32_as_transformers_bfloat16(tmp_path, family):
    settings = dict(num_hidden_layers=4, num_attention_heads=32, head_dim=128, max_position_embeddings=40960)
    config = AutoConfig.for_model(family, rope_theta=1e6, **settings, **WIDTHS[family])
    with torch.device("cuda"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            if "norm" in name:  # Sharper attention than at initialization, so that a wrong key shows.
                parameter.normal_(1.5 if "q_norm" in name or "k_norm" in name else 1, 0.1)
    model.save_pretrained(tmp_path)
    del model
    loads = {
        "batch 1": ([128], 256),
        "batch 16": (range(200, 1000, 50), 32),
        "batch 256": ([20 + i % 100 for i in range(256)], 16),
        "32k": ([32768], 256),
    }
    with LLM(tmp_path, skip_tokenizer_init=True, kv_cache_tokens=65536) as llm:
        assert llm._frontend.ready.plan.dtype == "bfloat16" and llm._frontend.ready.workers[0].graphs
        results = {
            label: generate(llm, random_prompts(*lengths, seed=label, vocabulary=151936), max_tokens=count, logprobs=5)
            for label, (lengths, count) in loads.items()
        }
    references = load_references(tmp_path)
    for label, answers in results.items():
        assert_as_near_as_bfloat16(references, answers, f"{family}, {label}")
    del references
    torch.cuda.empty_cache()


def test_smollm2_answers_on_one_rank_and_on_two_ray_actors(tmp_path):
    questions = [
        "What is the capital of France?",
        "Write a Python function that reverses a list.",
        "Why is the sky blue?",
    ]
    chats = [[{"role": "user", "content": question}] for question in questions]
    params = SamplingParams(temperature=0, max_tokens=48, ignore_eos=True, logprobs=5)
    options = dict(kv_cache_tokens=8192, max_num_seqs=8, max_num_batched_tokens=256)
    with LLM(REAL, **options) as llm:
        one = [llm.chat(chat, params)[0] for chat in chats]
        together = llm.chat(chats, params)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with serving(tmp_path, REAL, "--tp", 2, *flags) as server, Client(server.address) as client:
        assert [process.cmdline()[0].split(".")[0] for process in ranks(server)] == ["ray::HocketWorker"] * 2
        assert f"2 ranks on {detect_gpu().name}, bfloat16" in server.log.read_text()
        two = [client.chat(chat, params) for chat in chats]
        streamed = list(client.stream({"messages": chats[0]}, SamplingParams(temperature=0)))
    text = "".join(delta.text for delta in streamed)
    print(f"\none rank: {one[0].outputs[0].text!r}\ntwo ranks: {text!r}")
    assert len(streamed) > 3 and streamed[-1].finish_reason == "stop"
    assert "Paris" in text and one[0].outputs[0].text.startswith(text)

    references = load_references(REAL)
    for label, results in {"one rank": one, "one rank, batched": together, "two ranks": two}.items():
        assert_as_near_as_bfloat16(references, results, f"SmolLM2, {label}")
    assert_same_until_rounding_decides(one, two)


def test_looking_for_kernels_to_compile_launches_none_that_is_compiled():
    x = ops.fill(torch.empty(64, device="cuda"), 1)
    assert missing_variants(lambda: ops.fill(x, 2)) == [] and x.tolist() == [1] * 64


def test_kernels_that_are_compiled_at_once_each_get_their_own_launcher():
    def run(x):
        rows = [x[:, : 2**power].contiguous() for power in range(5, 9)]
        return [(ops.softmax(each), ops.rms_norm(each), ops.silu_and_mul(each), each) for each in rows]

    def slowly(*arguments, load=build._load_module_from_path):
        module = load(*arguments)
        time.sleep(0.2)  # for another thread to load its own
        return module

    x = torch.randn(19, 256, device="cuda", dtype=torch.float16)
    with mock.patch.object(build, "_load_module_from_path", slowly):
        compile_variants(missing_variants(lambda: run(x)), x.device, lambda *_: None)
    for shares, normed, gated, each in run(x):
        gates, ups = each.chunk(2, 1)
        expected = each.softmax(1), F.rms_norm(each, each.shape[1:], eps=1e-6), F.silu(gates) * ups
        torch.testing.assert_close((shares, normed, gated), expected, atol=2e-3, rtol=2e-3)


def test_the_conveyor_moves_strided_tensors_that_outgrow_its_buffers():
    whole, conveyor = torch.randn(3, 70, 500), PinnedUploader(torch.bfloat16, buffer_bytes=600)
    sources = [whole[1:, 5:, 30:], whole[:1, :, :7], whole[0, 0, :9], whole[:, 3, 3]]
    outs = [torch.empty(source.shape, dtype=torch.bfloat16, device="cuda") for source in sources]
    torch.cuda._sleep(10**8)  # Uploads lag, so a buffer that is refilled too early shows.
    for source, out in zip(sources, outs, strict=True):
        conveyor.move(source, out)
    assert all(torch.equal(out.cpu(), source.bfloat16()) for source, out in zip(sources, outs, strict=True))
