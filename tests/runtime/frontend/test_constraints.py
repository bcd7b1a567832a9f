"""Answers that follow a JSON schema, a regex or a list of choices."""

import functools
import json
import re

import jsonschema
import pytest
from transformers import AutoTokenizer

from hocket import LLM, RequestError, SamplingParams, StructuredOutputsParams
from support import oracle
from support.checkpoints import EOS, VOCABULARY
from support.layouts import DEVICES, layout, slow
from support.oracle import PRESSURE, assert_greedy, random_prompts
from support.threads import threaded_llm

PROMPTS = [{"prompt_token_ids": prompt} for prompt in random_prompts(40, 7, 3, 18)]
CHOICES = ["abcd efgh", "abc", "kji lak bab", 'a "b" (c|d)* \\ \n é 日本', "", "badge"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "dog", None]}},
}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen3_moe")


@pytest.fixture(scope="module")
def llm(model):
    with threaded_llm(model) as llm:
        yield llm


def constrained(constraint, **settings):
    return SamplingParams(**{"max_tokens": 200, "seed": 0, "structured_outputs": constraint} | settings)


@functools.cache
def letter_tokens(model):
    texts = AutoTokenizer.from_pretrained(model).batch_decode([[token] for token in range(VOCABULARY)])
    return {token: text for token, text in enumerate(texts) if re.fullmatch("[a-f]+", text)}


def are_likeliest_letters(model, prompt, answer, count, bias=()):
    """Whether the answer is transformers' greedy one, among the tokens that keep it within [a-f]{count}."""
    texts = letter_tokens(model)
    prompt_ids = prompt["prompt_token_ids"]
    *letters, last = answer
    rows = oracle.logprobs(model, prompt_ids + letters)[len(prompt_ids) - 1 : -1].tolist()
    left = count
    for chosen, row in zip(letters, rows, strict=True):
        scores = {token: row[token] + dict(bias).get(token, 0) for token, text in texts.items() if len(text) <= left}
        if chosen != max(scores, key=scores.get):
            return False
        left -= len(texts[chosen])
    return left == 0 and last == EOS


def assert_constrained_and_free_requests_match(llm, model):
    free = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    letters = constrained({"regex": "[a-f]{90}"}, temperature=0)
    results = llm.generate(PROMPTS * 2, [letters, free, letters, letters, free, letters, letters, free])
    for prompt, result in zip(PROMPTS * 2, results, strict=True):
        answer = result.outputs[0]
        if answer.finish_reason == "stop":
            assert are_likeliest_letters(model, prompt, answer.token_ids, 90)
        else:
            assert_greedy(model, prompt["prompt_token_ids"], answer.token_ids, 30)
    assert sum(result.outputs[0].finish_reason == "stop" for result in results) == 5
    assert llm._frontend.stats.preemptions > 0


@pytest.mark.parametrize("device", DEVICES)
def test_greedy_answers_are_transformers_among_allowed_tokens_beside_free_requests_and_under_preemption(model, device):
    with threaded_llm(model, device=device, **PRESSURE) as llm:
        assert_constrained_and_free_requests_match(llm, model)


@pytest.mark.parametrize("name", [slow("tp2 pp2"), slow("dp2 ep")])
def test_masks_reach_the_ranks_that_draw(model, name):
    with LLM(model, launcher="local", device="cpu", **layout(name), **PRESSURE) as llm:
        assert_constrained_and_free_requests_match(llm, model)


def test_logit_bias_counts_among_the_allowed_tokens_and_frees_no_other(llm, model):
    fitting, other = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(["c", "z"])
    bias = {fitting: 3.0, other: 100.0}
    answer = llm.generate(PROMPTS[0], constrained({"regex": "[a-f]{40}"}, temperature=0, logit_bias=bias))[0]
    tokens = answer.outputs[0].token_ids
    assert are_likeliest_letters(model, PROMPTS[0], tokens, 40, bias)
    assert not are_likeliest_letters(model, PROMPTS[0], tokens, 40)


@pytest.mark.parametrize(
    ("schema", "settings"),
    [(SCHEMA, dict(temperature=2)), (json.dumps(SCHEMA), dict(top_k=5, top_p=0.9, min_p=0.01, logprobs=2))],
    ids=["dict", "text"],
)
def test_each_of_several_sampled_choices_fits_the_schema(llm, schema, settings):
    answers = llm.generate(PROMPTS[1], constrained({"json": schema}, n=6, **settings))[0].outputs
    for answer in answers:
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert len({answer.text for answer in answers}) > 1 and {answer.finish_reason for answer in answers} == {"stop"}


def test_choices_are_taken_literally(llm):
    for choice in CHOICES:
        assert llm.generate(PROMPTS[1], constrained({"choice": [choice]}))[0].outputs[0].text == choice
    answers = llm.generate(PROMPTS[1], constrained(StructuredOutputsParams(choice=CHOICES), n=24, temperature=9))[0]
    assert len(texts := {answer.text for answer in answers.outputs}) > 1 and texts <= set(CHOICES)


def test_json_object_starts_an_object_and_max_tokens_and_stop_strings_still_end_it(llm):
    answer = llm.generate(PROMPTS[1], constrained({"json_object": True}, max_tokens=2))[0].outputs[0]
    assert answer.text[:2] in ('{"', "{}") and answer.finish_reason == "length"
    answer = llm.generate(PROMPTS[1], constrained({"regex": "ab-cd[a-f]+"}, stop="-"))[0].outputs[0]
    assert (answer.text, answer.stop_reason) == ("ab", "-")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json": {"type": "text"}}, "text"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": {"$ref": "file:///nonexistent/schema.json"}}, "schema.json"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[" * 100_000}, "100 levels"),
        ({"json": nested(101)}, "100 levels"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "\ud800"}, "structured_outputs"),
        ({"regex": "a" * (2**20 + 1)}, "up to 1048576"),
        ({"choice": []}, "at least one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"grammar": "a"}, "exactly one"),
    ],
    ids=range(13),
)
def test_a_broken_constraint_is_refused_and_the_next_is_obeyed(llm, constraint, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(PROMPTS[1], constrained(constraint))
    assert re.fullmatch(r"\d{3}", llm.generate(PROMPTS[1], constrained({"regex": "[0-9]{3}"}))[0].outputs[0].text)


def test_the_deepest_schema_that_is_allowed_compiles(llm):
    assert llm.generate(PROMPTS[1], constrained({"json": nested(99)}, max_tokens=1))[0].outputs[0].text[0] == "["


@pytest.mark.parametrize("vocabulary", [992, 1024, 1100])
def test_the_models_vocabulary_may_be_smaller_or_larger_than_the_tokenizers(tiny, vocabulary):
    with threaded_llm(tiny(vocab_size=vocabulary)) as llm:
        answers = llm.generate("abc", constrained({"regex": "[a-l ]{30}"}, n=8, temperature=9))[0].outputs
    assert all(re.fullmatch("[a-l ]{30}", answer.text) for answer in answers)


def test_without_a_tokenizer_constraints_are_refused(model):
    with threaded_llm(model, skip_tokenizer_init=True) as llm, pytest.raises(RequestError, match="tokenizer"):
        llm.generate(PROMPTS[1], constrained({"regex": "a"}))
