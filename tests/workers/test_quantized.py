"""Whole engines on quantized weights."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from hocket import LLM, ConfigError
from hocket.runtime.planning import planner
from hocket.runtime.planning.hardware import PROFILES
from support.oracle import generate
from support.quantized import FIXTURES, expected
from support.tensors import GPU
from support.threads import threaded_llm

SMALL = dict(skip_tokenizer_init=True, max_num_seqs=2, max_num_batched_tokens=32, kv_cache_tokens=128)


def assert_gives_the_tools_logprobs(llm, name, tolerance=2e-3):
    """The whole prompt at once, and then its last token alone, which takes the kernels for one token."""
    prompt, logprobs = expected(name)
    (result,) = generate(llm, [prompt], max_tokens=1, prompt_logprobs=5, logprobs=5)
    (again,) = generate(llm, [prompt[:17]], max_tokens=1, logprobs=5)
    entries = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs, *again.outputs[0].logprobs]
    assert again.num_cached_tokens == 16
    for entry, row in zip(entries, [*logprobs, logprobs[16]], strict=True):
        assert [value.logprob for value in entry.values()] == pytest.approx(row[list(entry)].tolist(), abs=tolerance)


@pytest.mark.parametrize("name", FIXTURES)
def test_a_tools_checkpoint_gives_the_logprobs_of_transformers_on_its_values(name):
    with threaded_llm(FIXTURES[name], **SMALL) as llm:
        assert_gives_the_tools_logprobs(llm, name)
