"""A prompt that is far too long is refused after work in proportion to the context, and not to the prompt."""

from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import models, pre_tokenizers
from transformers import AutoTokenizer

from hocket import RequestError, SamplingParams
from hocket.runtime.frontend.bundles import Bundler
from hocket.runtime.frontend.input_processor import InputProcessor
from hocket.runtime.frontend.text.prompt_length import sufficient_prefix
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.options import parse_options
from support.chats import call, turn
from support.checkpoints import byte_level_tokenizer

CONTEXT = 8192
LONG = "abc de " * (CONTEXT * 16)  # fewer than 128 characters for each token of the context
OVERFLOW = f"maximum context length is {CONTEXT} tokens"


class Counting:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.calls = []

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode_batch_fast(self, texts, **options):
        self.calls.append(sum(len("".join(text)) for text in texts))
        return self._tokenizer.encode_batch_fast(texts, **options)


def counted_text(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer._tokenizer = Counting(tokenizer.backend_tokenizer)
    with mock.patch("hocket.runtime.frontend.text.tokenizer.load_tokenizer", return_value=tokenizer):
        return Tokenizer(folder)


@pytest.fixture
def generator(tiny):
    text = counted_text(tiny())
    input_processor = InputProcessor(open_checkpoint(parse_options(tiny())), text, CONTEXT, CONTEXT)
    return SimpleNamespace(text=text, accept=lambda prompt: input_processor.accept(prompt, SamplingParams()))


def chat(*messages, **variables):
    return {"messages": messages, "chat_template_kwargs": variables}


@pytest.mark.parametrize(
    "prompt",
    [
        LONG,
        "🎉" * len(LONG),
        "a" * len(LONG),
        chat(turn("user", LONG)),
        chat(*[turn("user", LONG[:1000])] * 900),
        chat(turn("user", "</s>" * 4000 + "a" * 1000)),
    ],
    ids=["words", "emoji", "one-word", "chat", "many-turns", "forged-tokens"],
)
def test_tokenizing_stops_once_a_prompt_is_surely_too_long(generator, prompt):
    with pytest.raises(RequestError, match=OVERFLOW):
        generator.accept(prompt)
    assert 0 < sum(generator.text.backend.calls) <= 8 * CONTEXT


@pytest.mark.parametrize(
    "prompt",
    [
        chat(*[turn("user", "")] * 5000),
        chat(*[turn("system", "abc de " * 20)] * 2000),
        chat(turn("user", "a"), tools=[1] * 100_000),
        chat(turn("user", "<" * 1_100_000)),
        chat(turn("user", "a" * 6_000_000)),
        chat(turn("assistant", "", tool_calls=[call("a", "f", '{"a": [' + "1," * 100_000 + "1]}")])),
    ],
    ids=["turns", "contents", "values", "brackets", "characters", "arguments"],
)
def test_a_huge_chat_is_refused_before_it_is_rendered(generator, prompt):
    with mock.patch.object(generator.text.tokenizer, "apply_chat_template") as render:
        with pytest.raises(RequestError, match=OVERFLOW):
            generator.accept(prompt)
        render.assert_not_called()


def test_a_prompt_that_just_fits_keeps_its_ids(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    expected = tokenizer.encode(LONG[:200_000])
    assert Tokenizer(tiny()).encode(LONG[:200_000], len(expected), True) == expected


def word_piece_tokenizer():
    tokenizer = BackendTokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2, "b": 3}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


RUNS = st.tuples(st.sampled_from(["a", " ", "abc ", "é", "b ", "</s>", "a" * 190 + " "]), st.integers(1, 400))


@pytest.mark.parametrize("tokenizer", [byte_level_tokenizer().backend_tokenizer, word_piece_tokenizer()])
@settings(max_examples=30)
@given(runs=st.lists(RUNS, max_size=5), num_tokens=st.integers(1, 300))
def test_a_shortened_text_has_enough_of_the_whole_texts_tokens(tokenizer, runs, num_tokens):
    text = "".join(piece * count for piece, count in runs)[:20_000]
    prefix = sufficient_prefix(tokenizer, text, num_tokens)
    start, whole = (tokenizer.encode(each, add_special_tokens=False).ids for each in (prefix, text))
    assert start[:num_tokens] == whole[:num_tokens]
    assert prefix == text or len(whole) > num_tokens


def pooler(folder, limit=512):
    text = counted_text(folder)
    plan = SimpleNamespace(max_model_len=limit, num_slots=4, step_tokens=4 * limit)
    return text.backend.calls, Bundler(open_checkpoint(parse_options(folder)).shape, text, plan)


POOLERS = pytest.mark.parametrize(("kind", "task"), [("bert", "embed"), ("bert reranker", "rerank")])
DOCUMENT = LONG[:60_000]


def inputs_of(task, documents):
    return documents if task == "embed" else [("abc", document) for document in documents]


@POOLERS
def test_a_long_text_at_the_end_of_a_batch_is_refused_before_the_others_are_tokenized(encoder, kind, task):
    calls, bundler = pooler(encoder(kind))
    with pytest.raises(RequestError, match=r"maximum context length is 512 tokens.* input 600"):
        list(bundler.bundles(task, inputs_of(task, ["abc de " * 20] * 600 + [DOCUMENT]), None))
    assert sum(calls) < len(DOCUMENT) / 4


@POOLERS
def test_only_the_start_of_a_text_that_is_truncated_is_tokenized(encoder, kind, task):
    calls, bundler = pooler(encoder(kind))
    (bundle,) = bundler.bundles(task, inputs_of(task, [DOCUMENT]), -1)
    (given,) = inputs_of(task, [(DOCUMENT,)] if task == "embed" else [DOCUMENT])
    expected = AutoTokenizer.from_pretrained(encoder(kind))(*given, truncation=True, max_length=512)["input_ids"]
    assert bundle.token_ids == expected
    assert sum(calls) < len(DOCUMENT) / 3
