"""Takes a whole GPU of 80 GB or more, so it cannot run beside other tests."""

import json

import pytest
import torch

from hocket import LLM, SamplingParams
from support.configs import QWEN3_30B
from support.oracle import random_prompts
from support.processes import hocket

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_the_30b_runs_its_plan_and_survives_the_heaviest_loads_with_the_card_full(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B))
    planned = json.loads(hocket("plan", tmp_path, "--json", "--gpu-memory-utilization=1").stdout)
    assert planned["hardware"]["name"] in torch.cuda.get_device_name() and not planned["hardware"]["shares_host_memory"]

    with LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True, gpu_memory_utilization=1) as llm:
        plan = llm._frontend.ready.plan
        assert 0.9 * planned["cache_tokens"] < plan.cache_tokens <= planned["cache_tokens"]
        heavy = dict(top_p=0.9, logprobs=128, repetition_penalty=1.1, max_tokens=24, ignore_eos=True)
        loads = [
            ([32] * 300, SamplingParams(**heavy)),
            ([40000], SamplingParams(prompt_logprobs=1, **heavy)),
            ([600] * 300, SamplingParams(prompt_logprobs=0, **heavy)),
            ([100 + 37 * i % 900 for i in range(300)], SamplingParams(**heavy)),
        ]
        for seed, (lengths, params) in enumerate(loads):
            prompts = [{"prompt_token_ids": ids} for ids in random_prompts(*lengths, seed=seed, vocabulary=151936)]
            assert {len(result.outputs[0].token_ids) for result in llm.generate(prompts, params)} == {24}
