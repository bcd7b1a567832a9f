"""What the routes answer, through OpenAI's client."""

import itertools
import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from openai import BadRequestError
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from hocket import Delta, Logprob, Usage
from support.checkpoints import BOS
from support.http import LEGACY_COMPLETIONS, MODEL, dictating, http_server
from support.oracle import greedy, logprobs, random_prompts
from support.threads import threaded_llm

pytestmark = LEGACY_COMPLETIONS
GREEDY = dict(model=MODEL, temperature=0, max_tokens=9)
IDS = dict(return_token_ids=True, ignore_eos=True)
MESSAGES = [{"role": "user", "content": "abc 漢 de"}]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny())


@pytest.fixture(scope="module")
def server(tiny):
    with threaded_llm(tiny(), dtype="float32") as llm, http_server(llm) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.client


def by_choice(chunks):
    parts = sorted((choice for chunk in chunks for choice in chunk.choices), key=lambda choice: choice.index)
    return [list(group) for _, group in itertools.groupby(parts, lambda choice: choice.index)]


def test_a_completion_is_transformers_text_with_its_usage(client, tiny, tokenizer):
    prompt = "abc def ghi " * 6
    ids = tokenizer.encode(prompt)
    cold, warm = (client.completions.create(prompt=prompt, **GREEDY, extra_body=IDS) for _ in range(2))
    (choice,), expected = Completion.model_validate(cold.to_dict()).choices, greedy(tiny(), ids, 9)
    assert (choice.text, choice.token_ids, choice.prompt_token_ids) == (tokenizer.decode(expected), expected, ids)
    assert (choice.finish_reason, cold.model, cold.id != warm.id) == ("length", MODEL, True)
    assert (warm.usage.prompt_tokens, warm.usage.completion_tokens) == (len(ids), 9)
    assert warm.usage.total_tokens == len(ids) + 9
    assert [r.usage.prompt_tokens_details.cached_tokens for r in (cold, warm)] == [0, (len(ids) - 1) // 16 * 16]


def test_a_completion_has_16_tokens_unless_told_and_a_null_lifts_that(client):
    asked = dict(model=MODEL, prompt=[5] * 490, extra_body=IDS)
    assert client.completions.create(**asked).usage.completion_tokens == 16
    assert client.completions.create(**asked, max_tokens=None, n=None, stop=None, stream=None).usage.total_tokens == 512


@pytest.mark.parametrize("form", ["text", "ids"])
def test_a_batch_numbers_its_choices_by_prompt_and_then_by_n(client, tiny, tokenizer, form):
    texts = ["abc", "de fg hi"]
    ids = tokenizer(texts)["input_ids"]
    asked = dict(prompt=texts if form == "text" else ids, n=2, **GREEDY, extra_body=IDS)
    whole, expected = client.completions.create(**asked), [greedy(tiny(), p, 9) for p in ids for _ in range(2)]
    assert [(choice.index, choice.token_ids) for choice in whole.choices] == list(enumerate(expected))
    *chunks, last = client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert [[t for part in parts for t in part.token_ids] for parts in by_choice(chunks)] == expected
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], sum(map(len, ids)), 36)
    assert all(chunk.to_dict()["usage"] is None for chunk in chunks)


def test_seeded_choices_differ_repeat_and_each_stream_to_their_own_end(client):
    asked = dict(model=MODEL, messages=MESSAGES, n=4, seed=3, max_completion_tokens=40, stop=["ab", "l"])
    whole = ChatCompletion.model_validate(client.chat.completions.create(**asked).to_dict())
    chunks = list(client.chat.completions.create(**asked, stream=True))
    streams = by_choice(ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in chunks)
    texts = [choice.message.content for choice in whole.choices]
    assert ["".join(part.delta.content or "" for part in parts) for parts in streams] == texts
    assert len(set(texts)) == 4 and not any("ab" in text or "l" in text for text in texts)
    for parts, choice in zip(streams, whole.choices, strict=True):
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert {choice.stop_reason for choice in whole.choices} <= {"ab", "l"}
    assert len({chunk.id for chunk in chunks}) == 1 and not any(chunk.usage for chunk in chunks)


def test_continuous_usage_counts_the_tokens_so_far(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = client.completions.create(prompt="a", **GREEDY, stream=True, stream_options=options, extra_body=IDS)
    counts = list(itertools.accumulate(len(chunk.choices[0].token_ids) for chunk in chunks))
    assert [chunk.usage.completion_tokens for chunk in chunks] == counts and counts[-1] == 9


@pytest.mark.parametrize(
    ("extra", "settings"),
    [
        ({}, dict(add_generation_prompt=True)),
        (dict(chat_template_kwargs={"name": "bob"}), dict(add_generation_prompt=True, name="bob")),
        (dict(add_generation_prompt=False), {}),
        (dict(continue_final_message=True), dict(continue_final_message=True)),
    ],
    ids=["plain", "variables", "no-opening", "continued"],
)
def test_a_chat_of_content_parts_has_transformers_prompt_and_answer(client, tiny, tokenizer, extra, settings):
    parts = [{"role": "developer", "content": [{"type": "text", "text": text} for text in ("ab", "cd")]}, *MESSAGES]
    ids = tokenizer.apply_chat_template([{"role": "system", "content": "ab\ncd"}, *MESSAGES], **settings)["input_ids"]
    asked = dict(messages=parts, **GREEDY, extra_body=IDS | extra, user="u", store=False, metadata={"a": "b"})
    whole = client.chat.completions.create(**asked)
    assert (whole.prompt_token_ids, whole.choices[0].message.content) == (ids, tokenizer.decode(greedy(tiny(), ids, 9)))
    assert next(iter(list(client.chat.completions.create(**asked, stream=True)))).prompt_token_ids == ids
    assert (
        client.post(f"{client.base_url}../tokenize", body={"messages": parts} | extra, cast_to=object)["tokens"] == ids
    )


def test_vllms_sampling_fields_reach_the_sampler(client, tiny):
    (prompt,) = random_prompts(12)

    def tokens(**extra):
        return client.completions.create(model=MODEL, prompt=prompt, extra_body=IDS | extra).choices[0].token_ids

    likeliest = greedy(tiny(), prompt, 16)
    assert tokens(top_k=1) == tokens(min_p=1) == tokens(top_p=1e-4) == tokens(temperature=1e-30) == likeliest
    assert tokens(temperature=0, repetition_penalty=9) == greedy(tiny(), prompt, 16, repetition_penalty=9.0)
    assert tokens(logit_bias={"7": 100}, top_k=10**9) == [7] * 16
    assert len(tokens(logit_bias={"7": 100}, stop_token_ids=[7], min_tokens=3)) == 4


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_chat_logprobs_are_transformers_and_their_bytes_spell_the_answer(client, tiny, stream):
    asked = dict(model=MODEL, messages=MESSAGES, seed=1, max_tokens=30, logprobs=True, top_logprobs=3, extra_body=IDS)
    replies = client.chat.completions.create(**asked, stream=stream)
    (parts,) = by_choice(replies := list(replies) if stream else [replies])
    prompt, ids = replies[0].prompt_token_ids, [token for part in parts for token in part.token_ids]
    entries = [entry for part in parts for entry in part.logprobs.content]
    for entry, token, row in zip(entries, ids, logprobs(tiny(), prompt + ids)[len(prompt) - 1 : -1], strict=True):
        got = [entry.logprob, *(top.logprob for top in entry.top_logprobs)]
        assert got == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=2e-4)
    text = "".join((part.delta if stream else part.message).content or "" for part in parts)
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == text
    assert any(entry.token.startswith("bytes:") for entry in entries)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("count", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does_for_every_choice(client, tiny, tokenizer, stream, count):
    prompt = "abc 漢 def ghi jkl " * 3
    ids = tokenizer.encode(prompt)
    answer = greedy(tiny(), ids, 3)[:count]
    rows = logprobs(tiny(), ids + answer)[:-1]
    asked = GREEDY | dict(prompt=prompt, max_tokens=count, echo=True, logprobs=2, n=2)
    replies = client.completions.create(**asked, stream=stream, stream_options={"include_usage": True})
    first, second = by_choice(replies := list(replies) if stream else [replies])
    for parts in (first, second):
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        tokens, scores, tops, offsets = ([x for p in parts for x in getattr(p.logprobs, name)] for name in columns)
        text = "".join(part.text for part in parts)
        assert (text, parts[-1].finish_reason) == (prompt + tokenizer.decode(answer), "length")
        assert (tokens[0], scores[0], tops[0]) == ("<s>", None, None)
        assert scores[1:] == pytest.approx(rows[range(len(rows)), (ids + answer)[1:]].tolist(), abs=2e-4)
        for top, row, token, score, offset in zip(tops[1:], rows, tokens[1:], scores[1:], offsets[1:], strict=True):
            assert sorted(top.values())[:-3:-1] == pytest.approx(row.topk(2).values.tolist(), abs=2e-4)
            assert top[token] == score and (token.startswith("bytes:") or text.startswith(token, offset))
    assert replies[-1].usage.completion_tokens == 2 * count


def test_a_choice_that_overtakes_the_first_still_echoes_the_prompts_scores(server):
    def turns():
        for index, scores in ((1, None), (0, [None, {6: Logprob(float("-inf"), 9)}])):
            yield [(0, Delta(index, "", [7], [{7: Logprob(-index, 1)}], "length", None, Usage(2, 2, 0), None, scores))]

    with dictating(server, turns):
        chunks = list(
            server.client.completions.create(**GREEDY, prompt=[5, 6], n=2, echo=True, logprobs=0, stream=True)
        )
    assert [part.logprobs.token_logprobs for (part,) in by_choice(chunks)] == [[None, -9999, 0], [None, -9999, -1]]


def test_prompt_logprobs_have_vllms_shape(client, tiny):
    extra = dict(**GREEDY, extra_body=IDS | {"prompt_logprobs": 1})
    completion = client.completions.create(prompt="abc de", **extra).choices[0]
    for holder in (completion, client.chat.completions.create(messages=MESSAGES, **extra)):
        (first, *entries), ids = holder.prompt_logprobs, holder.prompt_token_ids
        assert first is None
        for entry, token, row in zip(entries, ids[1:], logprobs(tiny(), ids)[:-1], strict=True):
            assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=2e-4)
            assert entry[str(row.argmax().item())]["rank"] == 1


SCHEMA = {"type": "array", "items": {"enum": [1, "漢", None]}, "minItems": 2, "maxItems": 3}
CONSTRAINTS = {
    "json": (SCHEMA, lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))),
    "regex": (r"[0-9]{3}-[a-c]", re.compile(r"[0-9]{3}-[a-c]").fullmatch),
    "choice": (["yes", "no"], ["yes", "no"].__contains__),
}


@pytest.mark.parametrize("form", CONSTRAINTS)
def test_a_constraint_is_obeyed_under_both_of_vllms_names(client, form):
    value, obeys = CONSTRAINTS[form]
    asked = dict(model=MODEL, n=2, seed=0, max_tokens=60)
    chat = client.chat.completions.create(messages=MESSAGES, **asked, extra_body={"structured_outputs": {form: value}})
    streams = by_choice(
        client.completions.create(prompt="a", **asked, stream=True, extra_body={f"guided_{form}": value})
    )
    texts = [choice.message.content for choice in chat.choices] + ["".join(p.text for p in parts) for parts in streams]
    assert len(texts) == 4 and all(map(obeys, texts))


def test_a_broken_constraint_gets_400_and_a_response_format_sent_next_is_obeyed(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    class Case(pydantic.BaseModel):
        court: Literal["high", "low"]
        verdict: Verdict

    asked = dict(model=MODEL, messages=MESSAGES, seed=0, max_tokens=80)
    for broken in ({"json": {"type": "wizard"}}, {"json": {"$ref": "#/$defs/gone"}}, {"json": "{"}, {"regex": "(a"}):
        with pytest.raises(BadRequestError):
            client.chat.completions.create(**asked, stream=True, extra_body={"structured_outputs": broken})
    assert isinstance(client.chat.completions.parse(**asked, response_format=Case).choices[0].message.parsed, Case)
    free = client.chat.completions.create(**asked | {"max_tokens": 2}, response_format={"type": "json_object"})
    assert re.match(r'{["}]', free.choices[0].message.content)


def test_tokenize_and_detokenize_are_transformers(client, tokenizer):
    def post(path, **body):
        return client.post(f"{client.base_url}../{path}", body=body, cast_to=object)

    ids = tokenizer.encode("abc 漢")
    expected = dict(count=len(ids), max_model_len=512, tokens=ids, token_strs=tokenizer.convert_ids_to_tokens(ids))
    assert post("tokenize", prompt="abc 漢", return_token_strs=True) == expected and ids[0] == BOS
    assert post("tokenize", prompt="abc 漢", add_special_tokens=False)["tokens"] == ids[1:]
    assert post("detokenize", tokens=ids) == {"prompt": tokenizer.decode(ids)}
    bare = client.completions.create(prompt="abc 漢", **GREEDY, extra_body=IDS | {"add_special_tokens": False})
    assert bare.choices[0].prompt_token_ids == ids[1:]


def test_the_model_is_listed_and_found_by_its_name(client):
    assert list(client.models.list()) == [card := client.models.retrieve(MODEL)]
    assert (card.id, card.max_model_len) == (MODEL, 512)


def test_without_a_tokenizer_completions_work_in_token_ids(tiny):
    (prompt,) = random_prompts(7)
    with threaded_llm(tiny(), dtype="float32", skip_tokenizer_init=True) as llm, http_server(llm) as server:
        (choice,) = server.client.completions.create(prompt=prompt, **GREEDY, echo=True, logprobs=1).choices
        assert (choice.text, choice.token_ids) == ("", greedy(tiny(), prompt, 9))
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in prompt + choice.token_ids]
        with pytest.raises(BadRequestError, match="needs the tokenizer"):
            server.client.chat.completions.create(messages=MESSAGES, **GREEDY)
