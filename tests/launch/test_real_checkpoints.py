import pytest
from transformers import AutoTokenizer

from hocket import LLM, SamplingParams
from support.checkpoints import GRANITE, SMOLLM2
from support.oracle import PRESSURE, assert_matches, greedy

pytestmark = pytest.mark.slow

STORY = (
    "In medieval music, a hocket is a single melody that is shared between two or more voices, so that one sings while "
    "the other rests. The technique was popular in the thirteenth and fourteenth centuries, and it is also found in"
)


@pytest.mark.parametrize(
    ("model", "ranks", "by_expert"),
    [(SMOLLM2, 1, False), (SMOLLM2, 3, False), (GRANITE, 1, False), (GRANITE, 2, False), (GRANITE, 2, True)],
)
def test_greedy_tokens_are_transformers_also_with_chunks_prefix_hits_and_preemption(model, ranks, by_expert):
    tokenizer, messages = AutoTokenizer.from_pretrained(model), [{"role": "user", "content": "Name three rivers. 🌊"}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    story, *short = tokenizer([STORY, "def fibonacci(n):", "Once upon a time", "The capital of France is"]).input_ids
    options = PRESSURE | dict(kv_cache_tokens=96, tensor_parallel_size=ranks, enable_expert_parallel=by_expert)
    with LLM(model, device="cpu", **options) as llm:
        assert_matches(llm, model, [story], 8, tolerance=2e-3)
        assert assert_matches(llm, model, [story], 8, tolerance=2e-3)[0].num_cached_tokens >= 32
        assert_matches(llm, model, short, 34, tolerance=2e-3)
        assert llm._frontend.stats.preemptions > 0
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=10, ignore_eos=True))
    assert result.prompt_token_ids == chat and result.outputs[0].token_ids == greedy(model, chat, 10)
    assert result.outputs[0].text == tokenizer.decode(greedy(model, chat, 10), skip_special_tokens=True)
