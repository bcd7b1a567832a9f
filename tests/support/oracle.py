"""What transformers says, and comparisons with it."""

import functools
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from hocket import SamplingParams


@functools.lru_cache(1)
def reference(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def logprobs(model, token_ids):
    with torch.no_grad():
        return reference(model)(torch.tensor([token_ids])).logits[0].log_softmax(-1)


@functools.cache
def _generate(model, prompt, count, settings):
    ids = torch.tensor([prompt])
    out = reference(model).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **dict(settings)
    )
    return out[0, len(prompt) :].tolist()


def greedy(model, prompt, count, **settings):
    return _generate(model, tuple(prompt), count, tuple(({"eos_token_id": None} | settings).items()))


def random_prompts(*lengths, seed=0, vocabulary=1003):
    """Each ends in the highest id, which a padded shard of the vocabulary would get wrong."""
    rng = random.Random(seed)
    return [[*(rng.randrange(2, vocabulary) for _ in range(length - 1)), vocabulary - 1] for length in lengths]


def generate(llm, prompts, **settings):
    params = SamplingParams(**{"temperature": 0, "ignore_eos": True} | settings)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def assert_greedy(model, prompt, answer, count):
    """The same as `answer == greedy(model, prompt, count)`, in one pass. Returns the logprobs of the answer's tokens.

    An answer is the greedy one if each of its tokens is the likeliest after those before it.
    """
    assert len(answer) == count
    likeliest = logprobs(model, prompt + answer)[len(prompt) - 1 : -1].max(-1)
    assert answer == likeliest.indices.tolist()
    return likeliest.values.tolist()


def assert_matches(llm, model, prompts, count, tolerance=2e-4):
    """Greedy tokens are transformers', and so are their logprobs."""
    results = generate(llm, prompts, max_tokens=count, logprobs=0)
    for prompt, result in zip(prompts, results, strict=True):
        answer = result.outputs[0]
        expected = assert_greedy(model, prompt, answer.token_ids, count)
        got = [entry[token].logprob for entry, token in zip(answer.logprobs, answer.token_ids, strict=True)]
        assert got == pytest.approx(expected, abs=tolerance)
    return results


def assert_matches_under_pressure(llm, model, vocabulary=1003, tolerance=2e-4):
    """For an engine started with PRESSURE: chunked prefill, then prefix hits, then preemption."""
    first, *short = random_prompts(70, 5, 9, 14, 3, vocabulary=vocabulary)
    assert_matches(llm, model, [first], 6, tolerance)
    hits = assert_matches(llm, model, [first, first[:40] + short[1]], 6, tolerance)
    if llm._frontend.ready.plan.snapshots:  # A state is kept at a fork once a request has left a prefix there.
        assert hits.pop().num_cached_tokens == 0
        hits += assert_matches(llm, model, [first[:40] + short[2]], 6, tolerance)
    assert [result.num_cached_tokens for result in hits] == [64, 32]
    assert_matches(llm, model, short * llm._frontend.ready.parallel.dp_size, 36, tolerance)
    assert llm._frontend.stats.preemptions > 0


# With fewer rows than tokens in a step, lanes exchange both padded and counted buffers.
PRESSURE = dict(dtype="float32", page_size=16, kv_cache_tokens=112, max_num_batched_tokens=12, max_num_seqs=8)
