import collections
import contextlib
import json
import threading

import jsonschema
import psutil
import pytest
from transformers import AutoTokenizer

from hocket import LLM, SamplingParams
from support.checkpoints import GRANITE, SMOLLM2
from support.encoders import FLAN_T5, MARCO, MINILM, answer, vectors
from support.layouts import assert_weights_are_as_planned, layout
from support.oracle import PRESSURE, assert_matches, greedy
from support.threads import threaded_llm

pytestmark = pytest.mark.slow

STORY = (
    "In medieval music, a hocket is a single melody that is shared between two or more voices, so that one sings while "
    "the other rests. The technique was popular in the thirteenth and fourteenth centuries, and it is also found in"
)


@pytest.mark.parametrize(("model", "name"), [(SMOLLM2, "tp1"), (SMOLLM2, "tp3"), (GRANITE, "tp1")])
def test_greedy_tokens_are_transformers_also_with_chunks_prefix_hits_and_preemption(model, name):
    tokenizer, messages = AutoTokenizer.from_pretrained(model), [{"role": "user", "content": "Name three rivers. 🌊"}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    story, *short = tokenizer([STORY, "def fibonacci(n):", "Once upon a time", "The capital of France is"]).input_ids
    options = PRESSURE | dict(kv_cache_tokens=96) | layout(name)
    start = LLM if model == GRANITE else threaded_llm  # A process is sure to give its gigabytes back.
    with start(model, device="cpu", launcher="local", **options) as llm:
        assert_matches(llm, model, [story], 8, tolerance=2e-3)
        assert assert_matches(llm, model, [story], 8, tolerance=2e-3)[0].num_cached_tokens >= 32
        assert_matches(llm, model, short, 34, tolerance=2e-3)
        assert llm._frontend.stats.preemptions > 0
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=10, ignore_eos=True))
    assert result.prompt_token_ids == chat and result.outputs[0].token_ids == greedy(model, chat, 10)
    assert result.outputs[0].text == tokenizer.decode(greedy(model, chat, 10), skip_special_tokens=True)


def test_constraints_hold_with_a_real_vocabulary():
    fields = {"city": {"type": "string", "maxLength": 20}, "coastal": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with threaded_llm(SMOLLM2, device="cpu", kv_cache_tokens=512) as llm:
        record, chosen = (
            llm.chat(messages, SamplingParams(temperature=0, max_tokens=60, structured_outputs=form))[0].outputs[0].text
            for form in ({"json": schema}, {"choice": ["Rome", "Paris", "東京"]})
        )
    jsonschema.validate(json.loads(record), schema)
    assert chosen == "Paris"


@pytest.mark.parametrize("name", ["tp3 off", "pp2", "dp2 ep on"])
def test_granite_matches_while_each_rank_holds_its_own_weights_and_no_process_the_whole_model(name):
    """Memory of a process's own, as the system counts it: pages of the mapped checkpoint belong to the file cache."""
    peaks, loaded = collections.defaultdict(int), threading.Event()

    def watch():
        while not loaded.wait(0.02):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if process.cmdline() == psutil.Process().cmdline():  # Until its exec, a child shows our memory.
                        continue
                    memory = process.memory_info()
                    peaks[process.pid] = max(peaks[process.pid], memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    try:
        with LLM(GRANITE, device="cpu", launcher="local", skip_tokenizer_init=True, **PRESSURE, **layout(name)) as llm:
            loaded.set()
            workers = llm._frontend.ready.workers
            assert_weights_are_as_planned(llm, GRANITE, name)
            prompts = AutoTokenizer.from_pretrained(GRANITE)([STORY[:150], "def fibonacci(n):", "Rivers"]).input_ids
            assert_matches(llm, GRANITE, prompts, 12, tolerance=2e-3)
    finally:
        loaded.set()
    whole, python = 4 * 1_334_628_352, 400e6  # its parameters in float32; and torch, imported
    for worker in workers:
        assert worker.weight_bytes < peaks[worker.pid] < 1.05 * worker.weight_bytes + python
    assert max(peaks.values()) < 0.7 * whole


@pytest.mark.parametrize("name", ["tp1", "tp2"])
def test_embeddings_scores_and_t5s_tokens_are_those_of_the_models_own_libraries(name):
    from sentence_transformers import CrossEncoder, SentenceTransformer  # At the top, it would slow every collection.

    texts, query = [STORY, "Paris", "A hocket is a way to sing. 🌊", STORY * 20], "What is a hocket?"
    options = dict(device="cpu", launcher="local") | layout(name)
    with threaded_llm(MINILM, **options) as llm:
        got = vectors(llm.embed(texts, truncate_prompt_tokens=-1))
    assert (got - SentenceTransformer(MINILM).encode(texts, convert_to_tensor=True)).abs().max() < 1e-4
    with threaded_llm(MARCO, **options) as llm:
        got = [result.outputs.score for result in llm.score(query, texts, truncate_prompt_tokens=-1)]
    assert got == pytest.approx(CrossEncoder(MARCO).predict([(query, text) for text in texts]).tolist(), abs=1e-4)
    tokenizer, prompts = (
        AutoTokenizer.from_pretrained(FLAN_T5),
        ["Translate to German: " + STORY, "Summarize: " + STORY * 4],
    )
    with threaded_llm(FLAN_T5, kv_cache_tokens=1024, **options) as llm:
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=48))
    for result, ids in zip(results, tokenizer(prompts).input_ids, strict=True):
        tokens, _ = answer(FLAN_T5, ids, 48, eos_token_id=1)
        assert (result.prompt_token_ids, result.outputs[0].token_ids) == (ids, tokens)
        assert result.outputs[0].text == tokenizer.decode(tokens, skip_special_tokens=True)
