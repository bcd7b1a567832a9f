"""Texts to embed, and pairs of texts to score.

One such text takes the model less time than a request takes the scheduler. So several texts travel end to end as one
request, which is called a bundle.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.input_processor import TokenizedRequest, checked_ids, prompt_form
from hocket.runtime.frontend.text.prompt_length import (
    CHARACTERS_PER_TOKEN,
    USUAL_BYTES_PER_TOKEN,
    as_utf8,
    check_length,
    sufficient_prefix,
    too_long,
)
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.model.kinds.pooling import PoolingKind
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.outputs import RerankResult
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.sampling_params import SamplingParams

Task = Literal["embed", "rerank"]
Prepared = str | tuple[str, str] | list[int]  # An input that has been checked: a text, a pair of texts, or token ids.
TOKENIZED_AT_ONCE = 512  # The engine runs one such batch while the next is tokenized.
CHARACTERS_AT_ONCE = 2**19  # The tokenizer takes about a hundred bytes of memory for each character.
BUNDLES_PER_STEP = 4
_NO_ANSWER = SamplingParams(max_tokens=1, detokenize=False)
_ADVICE = "Shorten it, or set truncate_prompt_tokens to -1."


class _Tokenized(NamedTuple):
    token_ids: list[int]
    num_first_type: int  # The tokens of type 0: those of the query in a pair, and otherwise all.


class Bundler:
    """In its methods, `truncate` is the number of tokens to cut an input to. With None, a long input is refused."""

    def __init__(self, shape: ModelShape, tokenizer: Tokenizer | None, plan: EnginePlan) -> None:
        self._shape = shape
        self._tokenizer = tokenizer
        self._max_model_len = plan.max_model_len
        self._max_bundle_texts = plan.num_slots // BUNDLES_PER_STEP
        self._max_bundle_tokens = plan.step_tokens // BUNDLES_PER_STEP
        # A text up to this length is cheap enough to tokenize without a look at its size first.
        self._usual_characters = USUAL_BYTES_PER_TOKEN * plan.max_model_len

    def bundles(self, task: Task, inputs: Sequence[Any], truncate: int | None) -> Iterator[TokenizedRequest]:
        """`inputs` are prompts to embed, or pairs of a query and a document. Whatever passes, the engine can run."""
        if task != self._shape.task:
            raise RequestError(f"This model cannot {task}. It can only {self._shape.task}.")
        texts: list[_Tokenized] = []
        num_tokens = 0
        for text in self._tokenize(task, inputs, self._checked_truncation(truncate)):
            is_full = len(texts) >= self._max_bundle_texts or num_tokens + len(text.token_ids) > self._max_bundle_tokens
            if texts and is_full:
                yield _bundle(texts)
                texts = []
                num_tokens = 0
            texts.append(text)
            num_tokens += len(text.token_ids)
        if texts:
            yield _bundle(texts)

    def _checked_truncation(self, truncate: int | None) -> int | None:
        limit = self._max_model_len
        if truncate is None:
            return None
        if type(truncate) is int and truncate == -1:
            return limit
        if type(truncate) is int and 0 < truncate <= limit:
            return truncate
        raise RequestError(f"truncate_prompt_tokens must be -1, or from 1 to {limit} (max_model_len).")

    def _tokenize(self, task: Task, inputs: Sequence[Any], truncate: int | None) -> Iterator[_Tokenized]:
        if inputs and not truncate:  # The refusal of a far too long input should not wait for all those before it.
            sizes = list(map(_num_characters, inputs))
            if max(sizes) > self._usual_characters:
                longest = sizes.index(max(sizes))
                self._prepare(task, inputs[longest], f"input {longest}", truncate)
        batch: list[Prepared] = []
        num_characters = 0
        for index, given in enumerate(inputs):
            prepared = self._prepare(task, given, f"input {index}", truncate)
            batch.append(prepared)
            num_characters += _num_characters(prepared)
            is_last = index + 1 == len(inputs)
            if is_last or len(batch) == TOKENIZED_AT_ONCE or num_characters >= CHARACTERS_AT_ONCE:
                yield from self._encode(batch, first_index=index + 1 - len(batch), truncate=truncate)
                batch = []
                num_characters = 0

    def _encode(self, batch: list[Prepared], first_index: int, truncate: int | None) -> Iterator[_Tokenized]:
        texts = [prepared for prepared in batch if not isinstance(prepared, list)]
        encodings = iter(self._tokenizer.backend.encode_batch_fast(texts) if self._tokenizer else ())
        for index, prepared in enumerate(batch, first_index):
            type_ids: list[int] = []
            if isinstance(prepared, list):
                token_ids = prepared
            else:
                encoding = next(encodings)
                token_ids = encoding.ids
                if isinstance(prepared, tuple):
                    type_ids = encoding.type_ids
                if truncate and len(token_ids) > truncate:
                    is_kept = _kept_tokens(encoding.sequence_ids, truncate)
                    token_ids = list(itertools.compress(token_ids, is_kept))
                    type_ids = list(itertools.compress(type_ids, is_kept))
            if not token_ids:
                raise RequestError(f"input {index} is empty.")
            if len(token_ids) > self._max_model_len:
                raise too_long(self._max_model_len, f"input {index}", f"{len(token_ids)} tokens", _ADVICE)
            if max(token_ids) >= self._shape.vocab_size:  # A tokenizer may know more tokens than its model.
                checked_ids(f"The tokenized input {index}", token_ids, self._shape.vocab_size)
            yield _Tokenized(token_ids, type_ids.count(0) if type_ids else len(token_ids))

    def _prepare(self, task: Task, given: Any, name: str, truncate: int | None) -> Prepared:
        """Returns what the tokenizer needs of an input. That is only its start, if the rest would be cut off."""
        if task == "rerank":
            return self._prepare_pair(given, name, truncate)
        try:
            form, content = prompt_form(given)
        except RequestError:
            raise RequestError(f"{name} needs exactly one of prompt and prompt_token_ids.") from None
        if form != "prompt_token_ids":
            text = self._prepare_text(content, name, truncate)
            return self._shortened(text, truncate) if truncate else text
        num_tokens = operator.length_hint(content)
        if num_tokens > self._max_model_len and not truncate:
            raise too_long(self._max_model_len, name, f"{num_tokens} tokens", _ADVICE)
        kept = itertools.islice(content, truncate) if isinstance(content, Iterable) else content
        return checked_ids(name, kept, self._shape.vocab_size)

    def _prepare_pair(self, pair: tuple[Any, Any], name: str, truncate: int | None) -> tuple[str, str]:
        query = self._prepare_text(pair[0], name, truncate)
        document = self._prepare_text(pair[1], name, truncate, with_model_prompt=False)
        if not truncate:
            return query, document
        # The longer of the two loses tokens first, so it must stay the longer. A token holds at least one byte.
        if len(query) > len(document):
            query = self._shortened(query, max(truncate, len(document.encode())))
        else:
            document = self._shortened(document, max(truncate, len(query.encode())))
        return query, document

    def _prepare_text(self, text: object, name: str, truncate: int | None, with_model_prompt: bool = True) -> str:
        pooler = self._shape.kind
        assert isinstance(pooler, PoolingKind)
        if not isinstance(text, str):
            raise RequestError(f"{name} must be text, not {type(text).__name__}.")
        if not self._tokenizer:
            raise RequestError(f"{name} is text, and the tokenizer was skipped.")
        if truncate:
            text = text[: self._max_model_len * CHARACTERS_PER_TOKEN]
        if with_model_prompt:
            text = pooler.prompt + text
        if pooler.lowercase:
            text = text.lower()
        if len(text) > self._usual_characters and not truncate:
            check_length(self._tokenizer.backend, text, self._max_model_len, name, _ADVICE)
        as_utf8(text, name)  # This refuses a lone surrogate.
        return text

    def _shortened(self, text: str, num_tokens: int) -> str:
        """Returns a start of the text that holds at least its first `num_tokens` tokens."""
        assert self._tokenizer
        if len(text) <= self._usual_characters:
            return text
        return sufficient_prefix(self._tokenizer.backend, text, num_tokens)


def _bundle(texts: list[_Tokenized]) -> TokenizedRequest:
    token_ids = list(itertools.chain.from_iterable(text.token_ids for text in texts))
    return TokenizedRequest(
        token_ids=token_ids,
        params=_NO_ANSWER,
        copied_ids=len(token_ids),
        texts=[(len(text.token_ids), text.num_first_type) for text in texts],
    )


def _num_characters(given: Any) -> int:
    """Measures an input, before or after it is prepared. Token ids count as no characters."""
    if isinstance(given, str):
        return len(given)
    if isinstance(given, tuple):
        return sum(map(_num_characters, given))
    if isinstance(given, Mapping):
        return _num_characters(given.get("prompt"))
    return 0


def _kept_tokens(sequence_ids: list[int | None], max_tokens: int) -> list[bool]:
    """Says which tokens a truncation keeps: the special ones, and the start of each text. The longer text loses first.

    For each token, `sequence_ids` has 0 or 1 for the text of a pair that it comes from, or None if it is special.
    """
    num_special = sequence_ids.count(None)
    room = max_tokens - num_special
    if room < 1:
        raise RequestError(f"truncate_prompt_tokens must leave room beside the {num_special} special tokens.")
    first_length = sequence_ids.count(0)
    second_length = sequence_ids.count(1)
    if second_length < first_length:
        second_length = min(second_length, room // 2)
        first_length = room - second_length
    else:
        first_length = min(first_length, room // 2)
        second_length = room - first_length
    kept_lengths = (first_length, second_length)
    positions = (itertools.count(), itertools.count())
    return [text is None or next(positions[text]) < kept_lengths[text] for text in sequence_ids]


def vectors_of(stream: Stream) -> NDArray[np.float32]:
    """Returns the vectors of a finished bundle, with a row for each text."""
    return np.frombuffer(stream.prompt_states, np.float32).reshape(len(stream.request.texts), -1)


def pooled(streams: Iterable[Stream]) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
    """Yields the token ids and the vector of each text in these finished bundles. A score is a vector of length 1."""
    for stream in streams:
        token_ids = stream.request.token_ids
        start = 0
        for (length, _), vector in zip(stream.request.texts, vectors_of(stream), strict=True):
            yield token_ids[start : start + length], vector
            start += length


def ranked(streams: Iterable[Stream], top_n: int | None) -> list[RerankResult]:
    """Returns the `top_n` best documents, with the best first. With 0 or None, it returns all."""
    results = [
        RerankResult(index=index, relevance_score=float(vector[0])) for index, (_, vector) in enumerate(pooled(streams))
    ]
    results.sort(key=operator.attrgetter("relevance_score"), reverse=True)
    return results[:top_n] if top_n else results
