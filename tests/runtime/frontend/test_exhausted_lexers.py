"""An answer that exceeds the lexer's limits does not change the other answers with its grammar."""

import threading
from unittest import mock

import llguidance
import numpy as np
import pytest

from hocket import SamplingParams, StructuredOutputsParams
from hocket.runtime.frontend.grammar import masks, trial
from hocket.runtime.frontend.grammar.framing import Framing
from hocket.runtime.frontend.grammar.masks import advance_grammars, follow_drafts
from support.grammars import Vocabulary, advance, allowed_tokens
from support.threads import threaded_llm

# An answer is cheap after "01", and exceeds the lowered limit after "02".
REGEX = r"0(1[a-k]{30}|2([^\n!]{1,20} ?){1,10}!)"


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(trial, "STEP_LEXER_FUEL", 20_000)


@pytest.fixture
def vocabulary(tmp_path):
    vocabulary = Vocabulary(tmp_path, with_drafts=True)
    yield vocabulary
    vocabulary.grammars.close()


def tokens_of(vocabulary, text):
    return [vocabulary.tokenizer.backend.token_to_id(character) for character in text]


def long_token(vocabulary):
    """The longer a token, the more of the lexer's states its mask is the first to reach."""
    return max(range(1000), key=lambda token: len(vocabulary.tokenizer.decode([token]).strip("<>/s")))


def answer(vocabulary, text):
    """A new request's grammar, after `text`."""
    grammar = vocabulary.grammars.compile(StructuredOutputsParams(regex=REGEX), Framing()).copy()
    for token in tokens_of(vocabulary, text):
        advance(grammar, token)
    return grammar


def bytewise_answer(vocabulary):
    grammar = answer(vocabulary, "02")
    token = long_token(vocabulary)
    while not grammar.bytewise:
        advance(grammar, token)
    return grammar


def test_later_requests_share_one_new_lexer(vocabulary):
    expected = answer(vocabulary, "01a").mask
    bytewise_answer(vocabulary)
    with mock.patch.object(llguidance, "LLMatcher", wraps=llguidance.LLMatcher) as build:
        for _ in range(3):
            later = answer(vocabulary, "")
            for token in tokens_of(vocabulary, "01a"):
                advance_grammars([(later, token)])  # It must need no recovery.
            assert not later.error and not later.bytewise and later.mask == expected
    assert build.call_count == 1


def test_an_answer_under_way_keeps_its_masks(vocabulary):
    expected = answer(vocabulary, "01ab").mask
    under_way = answer(vocabulary, "01a")
    bytewise_answer(vocabulary)
    advance(under_way, *tokens_of(vocabulary, "b"))
    assert not under_way.bytewise and under_way.mask == expected


def test_a_bytewise_answer_outlasts_its_lexers(vocabulary, monkeypatch):
    monkeypatch.setattr(masks, "_OWN_LEXER_FUEL", 100_000)
    grammar = bytewise_answer(vocabulary)
    expected = allowed_tokens(grammar)
    with mock.patch.object(llguidance, "LLMatcher", wraps=llguidance.LLMatcher) as build:
        while not build.called:
            advance(grammar, *tokens_of(vocabulary, "a"))
            assert np.array_equal(allowed_tokens(grammar), expected)


def test_a_later_request_has_masks_after_drafts_again(vocabulary):
    expected = answer(vocabulary, "01a").mask
    costly = answer(vocabulary, "02")
    draft = long_token(vocabulary)
    while costly.can_follow(draft):
        follow_drafts([(costly, draft)])
    assert costly.draft_masks.has_failed
    later = answer(vocabulary, "01")
    follow_drafts([(later, *tokens_of(vocabulary, "a"))])
    assert later.masks[1:] == [expected]


def test_the_engine_recovers_in_the_background_and_repeats_an_earlier_answer(tiny, vocabulary, monkeypatch):
    threads = set()
    recover = masks.Grammar.recover

    def noted_recover(grammar):
        threads.add(threading.current_thread().name)
        recover(grammar)

    def generate(branch):
        bias = dict.fromkeys(tokens_of(vocabulary, "0" + branch), 50) | {long_token(vocabulary): 100}
        params = SamplingParams(seed=5, max_tokens=60, logit_bias=bias, structured_outputs={"regex": REGEX})
        return llm.generate("a", params)[0].outputs[0]

    monkeypatch.setattr(masks.Grammar, "recover", noted_recover)
    with threaded_llm(tiny()) as llm:
        expected = generate("1")
        assert len(generate("2").token_ids) == 60
        assert generate("1") == expected
    assert threads == {"hocket-masks"}
