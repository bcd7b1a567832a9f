"""Several ranks against transformers in float32.

Most ranks here are threads, since a process spends seconds on its imports. The layouts in IN_PROCESSES use real ones.
"""

import contextlib
import functools
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from hocket import LLM, Client, SamplingParams
from support.engines import cpu_llm
from support.layouts import assert_weights_are_as_planned, flags, layout, slow
from support.oracle import (
    PRESSURE,
    assert_matches,
    assert_matches_under_pressure,
    generate,
    greedy,
    logprobs,
    random_prompts,
    reference,
)
from support.processes import serving
from support.threads import threaded_llm

CPU = dict(device="cpu", launcher="local", skip_tokenizer_init=True)
SERVER_FLAGS = "--device=cpu", "--launcher=local", "--skip-tokenizer-init"
# Qwen3-MoE has a dense layer between its two sparse ones.
BOTH_WAYS = {
    "tp2": "llama",  # 9 query and 3 KV heads, and biases on the summed layers
    "tp3": "llama",
    "pp2": "qwen2",  # a tied head, and a window in the second stage only
    "tp2 pp2": "qwen3_moe",
    "dp2 ep": "qwen3_moe",
    "dp3 ep": "granitemoe",  # 5 experts
}
QUICK = {"tp2 off", "tp3 on", "pp2 off", "tp2 pp2 on", "dp2 ep off", "dp3 ep on"}
IN_PROCESSES = {"pp2 off", "tp2 dp2 pp2 on"}


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(
            (family, name) if (name := f"{ranks} {overlap}") in QUICK else slow(family, name)
            for ranks, family in BOTH_WAYS.items()
            for overlap in ("on", "off")
        ),
        ("granitemoe", "tp3 ep"),
        *(slow(family, "tp2") for family in ("mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "granitemoe")),
        slow("llama", "tp4 off"),  # more ranks than KV heads
        slow("mixtral", "tp4 ep on"),
        slow("qwen3_moe", "pp3"),
        slow("granitemoe", "tp2 dp2 on"),
        slow("qwen3_moe", "tp2 dp2 pp2 on"),
        slow("llama", "dp2"),
        slow("qwen3_next", "pp3"),  # Two stages have no pages.
        slow("deepseek_v3", "tp2 dp2 on"),
    ],
)
def test_sharded_models_match_and_sample_as_one_rank_does(tiny, family, name):
    check(tiny(family), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tp5 on", "tp6 ep", "tp7", "dp5", "dp7 on", "pp5", "tp2 pp3", "tp3 dp2"])
def test_any_number_of_ranks_works_where_nothing_divides(tiny, name):
    sizes = dict(num_attention_heads=8, head_dim=8, num_hidden_layers=7 if "pp" in name else 2, num_local_experts=11)
    check(tiny("mixtral", **sizes), name, pressure=False)


def sample(llm):
    # So hot that any padding of the vocabulary would be drawn.
    settings = dict(temperature=50, seed=1, n=4, max_tokens=20, prompt_logprobs=0, frequency_penalty=2)
    (result,) = generate(llm, random_prompts(15), **settings)
    return result


@functools.cache
def sample_on_one_rank(model):
    with threaded_llm(model, skip_tokenizer_init=True) as llm:
        return sample(llm)


def check(model, name, pressure=True):
    start = LLM if name in IN_PROCESSES else cpu_llm
    with start(model, **CPU, **layout(name), **PRESSURE) as llm:
        assert_weights_are_as_planned(llm, model, name)
        if pressure:
            assert_matches_under_pressure(llm, model)
        else:
            assert_matches(llm, model, random_prompts(20, 3, 7), 6)
        sharded = sample(llm)
    assert sharded.outputs == sample_on_one_rank(model).outputs
    prompt = sharded.prompt_token_ids
    by_transformers = logprobs(model, prompt)
    for position in range(1, len(prompt)):
        token = prompt[position]
        expected = by_transformers[position - 1, token].item()
        assert sharded.prompt_logprobs[position][token].logprob == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dp2 pp2 on", "pp3"])
def test_streams_that_stop_early_or_are_dropped_leave_their_slots_to_others_unharmed(tiny, tmp_path, name):
    model, rng = tiny("qwen3_moe"), random.Random(0)
    prompts = random_prompts(*(rng.randint(1, 40) for _ in range(40)))
    expected = [greedy(model, prompt, 12) for prompt in prompts]
    endings = [(rng.choice(["length", "stop", "drop"]), rng.randrange(12)) for _ in prompts]
    sizes = "--page-size=16", "--kv-cache-tokens=112", "--max-num-batched-tokens=12", "--max-num-seqs=4"

    def ask(prompt, wanted, ending):
        (how, at), got = ending, []
        stops = [wanted[at]] if how == "stop" else []
        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, stop_token_ids=stops)
        with contextlib.closing(client.stream({"prompt_token_ids": prompt}, params)) as stream:
            for delta in stream:
                got += delta.token_ids
                if how == "drop" and len(got) > at:
                    break
        assert got == wanted[: {"length": 12, "stop": wanted.index(wanted[at]) + 1, "drop": max(at + 1, len(got))}[how]]

    with (
        serving(tmp_path, model, *SERVER_FLAGS, *sizes, *flags(name)) as server,
        Client(server.address) as client,
        ThreadPoolExecutor(12) as pool,
    ):
        list(pool.map(ask, prompts, expected, endings))


def routed_by_transformers(model, token_ids):
    """By sparse layer, in order: the tokens of each expert."""
    with torch.no_grad():
        layers = reference(model)(torch.tensor([token_ids]), output_router_logits=True).router_logits
    top_k = reference(model).config.num_experts_per_tok
    return [logits.topk(top_k).indices.flatten().bincount(minlength=logits.shape[1]) for logits in layers]


def assert_load_is_transformers(load, model, prompts):
    first, second = (routed_by_transformers(model, prompt) for prompt in prompts)
    assert load == {layer: (a + b).tolist() for layer, a, b in zip((0, 2), first, second, strict=True)}


@pytest.mark.parametrize("name", ["dp2 pp2", "tp2 ep"])
def test_each_experts_load_is_what_transformers_routes_to_it(tiny, name):
    model = tiny("qwen3_moe")
    prompts = random_prompts(30, 11)
    with cpu_llm(model, **CPU, **layout(name)) as llm:
        generate(llm, prompts, max_tokens=1)
        assert_load_is_transformers(llm.get_expert_load(), model, prompts)


def test_a_client_gets_each_experts_load(tiny, tmp_path):
    model = tiny("qwen3_moe")
    prompts = random_prompts(30, 11)
    with serving(tmp_path, model, *SERVER_FLAGS) as server, Client(server.address) as client:
        assert client.get_expert_load() == {0: [0] * 6, 2: [0] * 6}
        streams = [client.stream({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1)) for prompt in prompts]
        assert [len(list(stream)) for stream in streams] == [1, 1]
        assert_load_is_transformers(client.get_expert_load(), model, prompts)


@pytest.mark.parametrize("name", ["dp3 on", slow("dp2 off")])
def test_no_token_is_dropped_when_all_go_to_one_expert_and_dp_ranks_stand_idle(tiny, tmp_path, name):
    model = shutil.copytree(tiny("mixtral", num_experts_per_tok=1), tmp_path / "model")
    tensors = {key: tensor.clone() for key, tensor in load_file(model / "model.safetensors").items()}
    for key, tensor in tensors.items():  # A channel that is always large, and that only the last expert's score reads.
        if key.endswith(("embed_tokens.weight", ".gate.weight")):
            tensor[-1 if "gate" in key else ..., 0] = 15
    save_file(tensors, model / "model.safetensors")
    with cpu_llm(model, **CPU, **layout(name), **PRESSURE) as llm:
        assert_matches(llm, model, random_prompts(40), 4)
        assert_matches(llm, model, random_prompts(30, 20, 25, seed=1), 4)
        load = llm.get_expert_load()
    assert list(load.values()) == [[0, 0, 0, 40 + 30 + 20 + 25 + 4 * 3]] * 2
