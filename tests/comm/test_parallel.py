"""Several ranks, as processes, against transformers in float32."""

import pytest

from hocket import LLM
from support.oracle import PRESSURE, assert_matches_under_pressure, generate, random_prompts
from support.threads import threaded_llm


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "ranks", "by_expert"),
    [
        ("llama", 2, False),  # 9 query and 3 KV heads, and biases on the summed layers
        ("llama", 3, False),
        ("llama", 4, False),  # more ranks than KV heads
        ("qwen3_moe", 2, False),
        ("granitemoe", 3, True),
        *(slow(family, 2, False) for family in ("mistral", "qwen2", "qwen3", "mixtral", "granitemoe")),
        slow("qwen3_moe", 2, True),
        slow("mixtral", 4, True),
    ],
)
def test_sharded_models_match_and_sample_as_one_rank_does(tiny, family, ranks, by_expert):
    # So hot that any padding of the vocabulary would be drawn.
    settings, prompts = dict(temperature=50, seed=1, n=4, max_tokens=20), random_prompts(5)
    sharding = dict(tensor_parallel_size=ranks, enable_expert_parallel=by_expert, launcher="local")
    with LLM(tiny(family), device="cpu", skip_tokenizer_init=True, **sharding, **PRESSURE) as llm:
        assert_matches_under_pressure(llm, tiny(family))
        sharded = generate(llm, prompts, **settings)[0].outputs
    with threaded_llm(tiny(family), skip_tokenizer_init=True) as llm:
        assert sharded == generate(llm, prompts, **settings)[0].outputs
