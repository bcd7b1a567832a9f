"""Which tokens may come next in a constrained answer, by llguidance.

Copies of a matcher share its lexer, even those from `deep_copy`. That makes a copy cheap, and each answer finds the
states that earlier ones have built. But a lexer that has once exceeded its limits is *exhausted*: it fails in every
copy, for good. Only a matcher that is built from the grammar's source has a new lexer.
"""

import functools
import os
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.grammar.answer_grammar import Content
from hocket.runtime.frontend.grammar.framing import Framing
from hocket.runtime.frontend.grammar.trial import GrammarTrials, one_line, parser_limits
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# What an answer's own lexer may spend outside masks: on the answer so far, and on trying single bytes.
_OWN_LEXER_FUEL = 50_000_000


@dataclass(frozen=True, kw_only=True)
class _Vocabulary:
    tokenizer: "LLTokenizer"
    special_tokens: dict[str, int]  # those that the model can sample, and that do not end an answer
    byte_tokens: list[int]  # those of a single byte

    @property
    def mask_bytes(self) -> int:
        """A bit for each token, in whole 32-bit words. llguidance's own mask may have a spare word."""
        return (self.tokenizer.vocab_size + 31) // 32 * 4


class _Compiled:
    """A grammar at its start. Requests share it, and advance only copies of its matchers."""

    def __init__(self, content: Content | None, source: str, vocabulary: _Vocabulary, with_drafts: bool) -> None:
        self.content = content
        self.vocabulary = vocabulary
        self._source = source
        self._renewing = threading.Lock()
        self.matcher = self._shared_matcher()
        self.mask = self.matcher.compute_bitmask()[: vocabulary.mask_bytes]
        self.draft_matcher = self._shared_matcher() if with_drafts else None  # See `DraftMasks`.
        self._first_token = _first_text_token(self.mask, vocabulary)

    def start(self) -> "Grammar":
        """The grammar for a new request. An exhausted lexer is replaced first, which takes as long as compiling."""
        with self._renewing:
            if self.is_exhausted(self.matcher):
                self.matcher = self._shared_matcher()
            if self.draft_matcher and self.is_exhausted(self.draft_matcher):
                self.draft_matcher = self._shared_matcher()
            return Grammar(compiled=self, matcher=self.matcher, mask=self.mask)

    def is_exhausted(self, start: "LLMatcher") -> bool:
        """`start` stands before the first token. A matcher notices an exhausted lexer only when it takes a token."""
        if self._first_token is None:
            return False
        probe = start.deep_copy()
        probe.consume_token(self._first_token)
        return probe.is_error()

    def own_matcher(self) -> "LLMatcher":
        """A matcher with a new lexer, for one answer alone."""
        return self._matcher(initial_lexer_fuel=_OWN_LEXER_FUEL)

    def _shared_matcher(self) -> "LLMatcher":
        matcher = self._matcher()
        matcher.compute_bitmask()  # A lexer's first mask takes too long to be left to a step.
        return matcher

    def _matcher(self, **limits: int) -> "LLMatcher":
        from llguidance import LLMatcher

        grammar = LLMatcher.grammar_from_lark(self._source)
        return LLMatcher(self.vocabulary.tokenizer, grammar, log_level=0, limits=parser_limits(**limits))


class DraftMasks:
    """The masks after one answer's drafts.

    A draft that is never accepted must not exhaust the answers' lexer, so drafts are tried on a matcher that was built
    apart. An error there only ends the drafts' masks of the answers under way, whose drafts are then rejected.
    """

    def __init__(self, start: "LLMatcher") -> None:
        self.masks: list[bytes] = []
        self._behind = start.deep_copy()  # It takes only the answer's tokens.
        self._num_consumed = 0
        self._ahead = self._behind  # While there are masks, this is a copy that has also taken their drafts.

    @property
    def has_failed(self) -> bool:
        return self._ahead.is_error()

    def consume(self, answer: list[int], draft: int) -> "LLMatcher":
        """Returns a matcher that stands after `draft`, which follows the answer and the drafts that have masks."""
        if not self.masks:
            self._behind.consume_tokens(answer[self._num_consumed :])
            self._num_consumed = len(answer)
            self._ahead = self._behind.deep_copy()
        self._ahead.consume_token(draft)
        return self._ahead


@dataclass(kw_only=True)
class Grammar:
    """One answer's place in its grammar.

    A mask takes a walk over the whole vocabulary, which can exceed llguidance's limits in mid-answer. The answer then
    goes on `bytewise`, in tokens of a single byte, which are few enough to be tried one by one.
    """

    compiled: _Compiled
    matcher: "LLMatcher"
    mask: bytes  # for the next token, as in StepMasks
    tokens: list[int] = field(default_factory=list)
    bytewise: bool = False
    own_start: "LLMatcher | None" = None  # After `recover`, this has the lexer of `matcher`, before the first token.
    draft_masks: DraftMasks | None = None  # It is made for the first draft.

    def copy(self) -> "Grammar":
        return Grammar(
            compiled=self.compiled,
            matcher=self.matcher.deep_copy(),
            mask=self.mask,
            tokens=list(self.tokens),
            bytewise=self.bytewise,
            own_start=self.own_start,
        )

    @property
    def error(self) -> RequestError | None:
        """Why there is no valid mask. It is final only right after `recover`."""
        if self.matcher.is_error():
            return RequestError(f"structured_outputs cannot be followed: {one_line(self.matcher.get_error())}")
        # When single bytes are tried, an exhausted lexer refuses them and reports nothing.
        if self.bytewise and self.own_start and self.compiled.is_exhausted(self.own_start):
            return RequestError("structured_outputs is too complex to follow in an answer this long. Simplify it.")
        return None

    @property
    def masks(self) -> list[bytes]:
        """The mask of the next token, and then the one after each draft."""
        return [self.mask, *self.draft_masks.masks] if self.draft_masks else [self.mask]

    def can_follow(self, draft: int) -> bool:
        """Whether `draft` may come after the drafts that have masks, and can get a mask of its own."""
        if self.bytewise or (self.draft_masks and self.draft_masks.has_failed):
            return False
        mask = self.masks[-1]
        if not 0 <= draft < 8 * len(mask) or draft in self.compiled.vocabulary.tokenizer.eos_tokens:
            return False
        return bool(mask[draft // 8] >> draft % 8 & 1)

    def accept_drafts(self, tokens: list[int]) -> None:
        """Moves past the drafts that a step accepted, and forgets the others. `advance_grammars` must follow."""
        if self.draft_masks:
            self.draft_masks.masks.clear()
        if tokens:
            self.tokens += tokens
            self.matcher.consume_tokens(tokens)

    def recover(self) -> None:
        """Finds the mask after an `error`, with a new lexer. This takes as long as compiling, or longer.

        The old lexer may have been exhausted by another answer, or by the states that it had gathered.
        """
        if not self.bytewise:
            self._replay()
            self.mask = self.matcher.compute_bitmask()[: len(self.mask)]
            self.bytewise = self.matcher.is_error()
        if self.bytewise:
            self._replay()
            self.find_bytewise_mask()

    def find_bytewise_mask(self) -> None:
        vocabulary = self.compiled.vocabulary
        candidates = [*vocabulary.byte_tokens, *vocabulary.special_tokens.values()]
        allowed = [token for token in candidates if self.matcher.validate_tokens([token])]
        if self.matcher.is_accepting():
            allowed += vocabulary.tokenizer.eos_tokens
        mask = bytearray(vocabulary.mask_bytes)
        for token in allowed:
            mask[token // 8] |= 1 << token % 8
        self.mask = bytes(mask)

    def _replay(self) -> None:
        self.own_start = self.compiled.own_matcher()
        self.matcher = self.own_start.deep_copy()
        self.matcher.consume_tokens(self.tokens)


class Grammars:
    """Compiles constraints for one model. Most requests have none, so nothing is loaded before the first that does."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos: Collection[int], with_drafts: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos = sorted(eos)
        self._with_drafts = with_drafts
        self._loading = threading.Lock()
        self._trials = GrammarTrials()
        self._compiled = functools.lru_cache(64)(self._compile)

    def compile(
        self, constraint: StructuredOutputsParams | None, framing: Framing, known: Grammar | None = None
    ) -> Grammar:
        """The result is shared: advance only its copies. `known` is a grammar of this constraint, in any framing."""
        if known:
            return self._compiled(known.compiled.content, framing).start()
        return self._compiled(Content.of(constraint) if constraint else None, framing).start()

    def close(self) -> None:
        self._trials.close()

    def _compile(self, content: Content | None, framing: Framing) -> _Compiled:
        with self._loading:
            vocabulary = self._vocabulary
        source = self._trials.source(content, framing, vocabulary.special_tokens)
        compiled = _Compiled(content, source, vocabulary, self._with_drafts)
        if error := Grammar(compiled=compiled, matcher=compiled.matcher, mask=compiled.mask).error:
            raise error
        return compiled

    @functools.cached_property
    def _vocabulary(self) -> _Vocabulary:
        from llguidance import LLTokenizer

        if not self._tokenizer or not self._eos:
            raise RequestError("structured_outputs needs the tokenizer, and a token that ends an answer.")
        backend = self._tokenizer.backend
        size = max(self._vocab_size, backend.get_vocab_size())  # Either may be the larger.
        tokenizer = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self._eos)
        sampleable = [token for token in range(self._vocab_size) if token not in self._eos]
        special = set(filter(tokenizer.is_special_token, sampleable))
        added = backend.get_added_tokens_decoder()
        return _Vocabulary(
            tokenizer=tokenizer,
            special_tokens={added[token].content: token for token in special & added.keys()},
            byte_tokens=[token for token in sampleable if len(tokenizer.decode_bytes([token])) == 1],
        )


def advance_grammars(moves: Sequence[tuple[Grammar, int]]) -> None:
    """Gives each grammar its token and finds its next mask. One that then has an `error` must `recover`."""
    for grammar, token in moves:
        grammar.tokens.append(token)
        grammar.matcher.consume_token(token)
        if grammar.bytewise:
            grammar.find_bytewise_mask()
    usual = [grammar for grammar, _ in moves if not grammar.bytewise]
    if usual:
        masks = _find_masks([grammar.matcher for grammar in usual], len(usual[0].mask))
        for grammar, mask in zip(usual, masks, strict=True):
            grammar.mask = mask


def follow_drafts(moves: Sequence[tuple[Grammar, int]]) -> None:
    """Gives each grammar one more draft that it `can_follow`. A draft whose mask exceeds the limits is left out."""
    followers = []
    matchers = []
    for grammar, draft in moves:
        if grammar.draft_masks is None:
            assert grammar.compiled.draft_matcher
            grammar.draft_masks = DraftMasks(grammar.compiled.draft_matcher)
        followers.append(grammar.draft_masks)
        matchers.append(grammar.draft_masks.consume(grammar.tokens, draft))
    first_grammar, _ = moves[0]
    masks = _find_masks(matchers, len(first_grammar.mask))
    for follower, mask in zip(followers, masks, strict=True):
        if not follower.has_failed:
            follower.masks.append(mask)


def num_mask_threads() -> int:
    return min(8, len(os.sched_getaffinity(0)))


def _first_text_token(mask: bytes, vocabulary: _Vocabulary) -> int | None:
    """The lowest token that the mask allows, and that does not end an answer."""
    bits = int.from_bytes(mask, "little")
    for token in vocabulary.tokenizer.eos_tokens:
        bits &= ~(1 << token)
    lowest_bit = bits & -bits
    return lowest_bit.bit_length() - 1 if bits else None


def _find_masks(matchers: Sequence["LLMatcher"], mask_bytes: int) -> list[bytes]:
    """Several masks are computed on several cores, and a single one on the calling thread. Both release the GIL."""
    import numpy as np
    from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

    masks = np.empty((len(matchers), mask_bytes // 4), np.int32)
    if len(matchers) == 1:
        fill_next_token_bitmask(matchers[0], masks)
    else:
        with_rows = [(matcher, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(_executor(), with_rows, masks)
    return [mask.tobytes() for mask in masks]


@functools.cache
def _executor() -> Any:
    from llguidance import LLExecutor

    return LLExecutor(num_mask_threads())
