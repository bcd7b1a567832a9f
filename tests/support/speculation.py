"""Targets with each kind of drafter, and a load whose answers must be the same with and without speculation."""

import shutil
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from hocket import SamplingParams
from hocket.runtime.scheduler.draft_policy import DraftPolicy
from hocket.workers.runners.speculative import SpeculativeRunner
from support.block_drafters import block_drafter
from support.checkpoints import write_tiny
from support.drafters import write_eagle3, write_mtp
from support.oracle import random_prompts

# Answers that keep to a few tokens repeat themselves, which gives n-gram lookup something to find.
FEW_TOKENS = dict.fromkeys([11, 12, 13], 40.0)
SETTINGS = [
    dict(temperature=0, logprobs=2),
    dict(temperature=1.0, seed=1, logit_bias=FEW_TOKENS, logprobs=0),
    dict(temperature=0.8, seed=2, top_k=20, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.4),
    dict(temperature=0, logit_bias=FEW_TOKENS, frequency_penalty=1.5, presence_penalty=0.5),
    dict(temperature=2.0, seed=3, logit_bias=FEW_TOKENS, stop_token_ids=[12], min_tokens=9, n=2),
]


def write_ngram(folder, family, **changes):
    return write_tiny(folder, family, **changes), dict(method="ngram", prompt_lookup_min=1, prompt_lookup_max=3)


def write_draft_model(folder, family, **changes):
    """The drafter is the target with noise on its weights."""
    target = write_tiny(folder / "target", family, **changes)
    drafter = shutil.copytree(target, folder / "drafter")
    tensors = load_file(drafter / "model.safetensors")
    generator = torch.Generator().manual_seed(3)
    for tensor in tensors.values():
        tensor *= 1 + 0.04 * torch.randn(tensor.shape, generator=generator)
    save_file(tensors, drafter / "model.safetensors", {"format": "pt"})
    return target, dict(method="draft_model", model=str(drafter))


WRITERS = dict(
    ngram=write_ngram,
    draft_model=write_draft_model,
    eagle3=write_eagle3,
    mtp=write_mtp,
    dflash=lambda folder, _: block_drafter("dflash", folder),
    dspark=lambda folder, _: block_drafter("dspark", folder),
)
# With these limits, `answers` has chunked prefill, prefix hits and preemption.
SMALL = dict(dtype="float32", page_size=16, kv_cache_tokens=112, max_num_batched_tokens=32, max_num_seqs=8)


def answers(llm, max_tokens=30):
    long, *short = random_prompts(70, 5, 16, 14, 31)
    calls = [
        ([long], SETTINGS[:1]),
        ([long, long[:48] + short[0]], SETTINGS[1:3]),
        ([long[:32], *short], SETTINGS),
    ]
    results = []
    for prompts, settings in calls:
        params = [SamplingParams(max_tokens=max_tokens, ignore_eos=True, **each) for each in settings]
        results += llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return results


def assert_same_answers(results, expected_results, tolerance=2e-4):
    for result, expected_result in zip(results, expected_results, strict=True):
        for output, expected in zip(result.outputs, expected_result.outputs, strict=True):
            assert output.token_ids == expected.token_ids
            assert output.finish_reason == expected.finish_reason
            for entry, expected_entry in zip(output.logprobs or (), expected.logprobs or (), strict=True):
                assert entry.keys() == expected_entry.keys()
                assert all(abs(entry[token].logprob - expected_entry[token].logprob) < tolerance for token in entry)


def poisoning_caches():
    """For an engine whose workers are threads. Whatever reads a cache slot that was never written gets a NaN."""
    allocate = SpeculativeRunner.allocate_cache

    def poisoned(runner, num_pages):
        allocate(runner, num_pages)
        for tensor in runner._paged_tensors():
            tensor.view(torch.uint8).fill_(255)

    return mock.patch.object(SpeculativeRunner, "allocate_cache", poisoned)


def recording_acceptance():
    """For an engine whose controller is a thread. The mock's calls hold every step's `Acceptance`."""
    return mock.patch.object(DraftPolicy, "record", autospec=True, side_effect=DraftPolicy.record)


def assert_accepted_and_rejected(record):
    steps = [call.args[1] for call in record.call_args_list]
    assert sum(step.accepted[0] for step in steps) > 3
    assert sum(step.drafted[0] - step.accepted[0] for step in steps) > 3
    assert any(step.accepted[-1] for step in steps), "no request had all its drafts accepted"
