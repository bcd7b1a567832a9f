"""The masks after drafts are those that a grammar would give token by token, and they cost no request its place."""

import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from hocket import StructuredOutputsParams
from hocket.runtime.frontend import mask_scheduler
from hocket.runtime.frontend.choice import MaskCost
from hocket.runtime.frontend.grammar import trial
from hocket.runtime.frontend.grammar.framing import Framing
from hocket.runtime.frontend.grammar.masks import advance_grammars, follow_drafts
from hocket.runtime.protocol.worker_messages import NO_DRAFT
from support.checkpoints import EOS
from support.grammars import Vocabulary, allowed_tokens


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    vocabulary = Vocabulary(tmp_path_factory.mktemp("text"), with_drafts=True)
    yield vocabulary
    vocabulary.grammars.close()


class Steps:
    """Plays a replica's steps to a MaskScheduler. Time passes only in drafts' masks, `draft_seconds` for each."""

    def __init__(self, monkeypatch, vocabulary, constraint, num_choices=1):
        grammar = vocabulary.grammars.compile(StructuredOutputsParams(**constraint), Framing())
        self.choices = [
            SimpleNamespace(id=index, grammar=grammar.copy(), answer=[], mask_cost=MaskCost())
            for index in range(num_choices)
        ]
        self.draft_seconds = 0.0
        self._now = 0.0
        clocks = SimpleNamespace(thread_time=lambda: self._now, perf_counter=lambda: self._now)
        monkeypatch.setattr(mask_scheduler, "time", clocks)
        monkeypatch.setattr(mask_scheduler, "follow_drafts", self._follow_drafts)
        # The dispatcher is None, so a test fails if a choice is detached or gets an error.
        self._scheduler = mask_scheduler.MaskScheduler(None, threading.RLock())

    def masks_after(self, tokens, drafts):
        """Gives every choice these tokens and drafts, and returns each one's masks."""
        for choice in self.choices:
            choice.answer += tokens
        replica = mock.Mock()
        self._scheduler.send_masks(replica, self.choices, {choice.id: drafts for choice in self.choices})
        (message,) = replica.send.call_args.args
        return [message.masks[choice.id] for choice in self.choices]

    def _follow_drafts(self, moves):
        self._now += len(moves) * self.draft_seconds
        follow_drafts(moves)


def tokens_of(vocabulary, text):
    return [vocabulary.tokenizer.backend.token_to_id(character) for character in text]


SCHEMA = {
    "type": "array",
    "items": {"properties": {"label": {"type": "string", "maxLength": 9}, "kind": {"enum": ["abcd", "abef", 12]}}}
    | {"type": "object", "required": ["label", "kind"], "additionalProperties": False},
    "minItems": 8,
}


@pytest.mark.parametrize("constraint", [{"regex": "([a-k]{2,9} é){20}"}, {"json": SCHEMA}], ids=["regex", "json"])
def test_masks_equal_those_without_drafts(vocabulary, monkeypatch, constraint):
    steps = Steps(monkeypatch, vocabulary, constraint, num_choices=2)
    generator = np.random.default_rng(0)
    plain = steps.choices[0].grammar.copy()
    expected = []  # The mask after each token.
    while len(expected) < 60:
        advance_grammars([(plain, int(generator.choice(allowed_tokens(plain))))])
        expected.append(plain.mask)
    answer = plain.tokens

    length = 0
    num_accepted = 0
    while length < 50:
        tokens = answer[length : length + 1 + num_accepted]
        length += len(tokens)
        num_accepted = int(generator.integers(4))
        drafts = answer[length : length + num_accepted] + tokens_of(vocabulary, "kj")
        for masks in steps.masks_after(tokens, drafts):
            assert masks[: num_accepted + 1] == expected[length - 1 : length + num_accepted]


def test_a_draft_whose_mask_exceeds_the_limits_leaves_the_grammar_unharmed(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "STEP_LEXER_FUEL", 20_000)
    vocabulary = Vocabulary(tmp_path, with_drafts=True)
    steps = Steps(monkeypatch, vocabulary, {"regex": r"0(1[a-k]+|2([^\n!]{1,20} ?){1,10}!)"})
    vocabulary.grammars.close()
    zero, one, two, a = tokens_of(vocabulary, "012a")
    long_token = max(range(1000), key=lambda token: len(vocabulary.tokenizer.decode([token]).strip("<>/s")))
    drafts = [two, *14 * [long_token]]
    (masks,) = steps.masks_after([zero], drafts)
    grammar = steps.choices[0].grammar
    assert 1 < len(masks) <= len(drafts) and grammar.draft_masks.has_failed

    assert len(steps.masks_after([one], [a])[0]) == 1
    allowed_texts = [vocabulary.tokenizer.decode([token]) for token in allowed_tokens(grammar)]
    assert not grammar.bytewise and max(map(len, allowed_texts)) > 1


@pytest.mark.parametrize("last_draft", [NO_DRAFT, EOS, 10**6, "k"])
def test_masks_end_before_a_draft_that_cannot_be_followed(vocabulary, monkeypatch, last_draft):
    steps = Steps(monkeypatch, vocabulary, {"regex": "[a-c]+"})
    a, b, k = tokens_of(vocabulary, "abk")
    drafts = [b, a, k if last_draft == "k" else last_draft, a]
    assert [len(masks) for masks in steps.masks_after([a], drafts)] == [3]


def test_a_short_budget_goes_to_everyones_first_drafts(vocabulary, monkeypatch):
    steps = Steps(monkeypatch, vocabulary, {"regex": "[a-c]+"}, num_choices=4)
    steps.draft_seconds = mask_scheduler.DRAFT_MASKS_SECONDS / 3
    a, b, c = tokens_of(vocabulary, "abc")
    assert [len(masks) for masks in steps.masks_after([a], [b, c, a])] == [2, 2, 2, 2]


def test_a_choice_goes_without_drafts_for_a_while_after_a_slow_one(vocabulary, monkeypatch):
    steps = Steps(monkeypatch, vocabulary, {"regex": "[a-c]+"})
    a, b = tokens_of(vocabulary, "ab")
    steps.draft_seconds = 1.0
    steps.masks_after([a], [b])
    steps.draft_seconds = 0.0
    pause = mask_scheduler.DRAFT_PAUSE_STEPS
    assert [len(steps.masks_after([a], [b])[0]) for _ in range(pause + 1)] == pause * [1] + [2]
