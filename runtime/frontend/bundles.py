"""Texts to embed, and pairs to score. They travel in bundles, since one text is less work than a request's upkeep."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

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
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.outputs import RerankResult
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.sampling_params import SamplingParams

Task = Literal["embed", "rerank"]
Tokenized = tuple[list[int], int]  # with the number that belong to the first of a pair
Prepared = str | tuple[str, str] | list[int]  # a text, a pair or token ids
TOKENIZED_AT_ONCE = 512  # while the engine runs those before
CHARACTERS_AT_ONCE = 2**19  # The tokenizer takes about a hundred bytes of memory for each.
BUNDLES_A_STEP = 4
_NO_ANSWER = SamplingParams(max_tokens=1, detokenize=False)
_ADVICE = "Shorten it, or set truncate_prompt_tokens to -1."


class Bundler:
    def __init__(self, shape: ModelShape, text: Tokenizer | None, plan: EnginePlan) -> None:
        self._shape, self._text, self._limit = shape, text, plan.max_model_len
        self._most_texts, self._most_tokens = plan.rows // BUNDLES_A_STEP, plan.step_tokens // BUNDLES_A_STEP
        self._usual_characters = USUAL_BYTES_PER_TOKEN * self._limit

    def bundles(self, task: Task, inputs: Sequence[Any], truncate: int | None) -> Iterator[TokenizedRequest]:
        """`inputs` are prompts to embed, or pairs of a query and a document. Whatever passes, the engine can run."""
        if task != self._shape.task:
            raise RequestError(f"This model cannot {task}. It can only {self._shape.task}.")
        if truncate is not None and not (type(truncate) is int and (truncate == -1 or 0 < truncate <= self._limit)):
            raise RequestError(f"truncate_prompt_tokens must be -1, or from 1 to {self._limit} (max_model_len).")
        held, tokens = list[Tokenized](), 0
        for one in self._tokenize(task, inputs, self._limit if truncate == -1 else truncate):
            if held and (len(held) >= self._most_texts or tokens + len(one[0]) > self._most_tokens):
                yield self._bundle(held)
                held, tokens = [], 0
            held.append(one)
            tokens += len(one[0])
        if held:
            yield self._bundle(held)

    def _bundle(self, texts: list[Tokenized]) -> TokenizedRequest:
        token_ids = list(itertools.chain.from_iterable(ids for ids, _ in texts))
        lengths = [(len(ids), first) for ids, first in texts]
        return TokenizedRequest(None, token_ids, _NO_ANSWER, 0, [], None, len(token_ids), texts=lengths)

    def _tokenize(self, task: Task, inputs: Sequence[Any], cut: int | None) -> Iterator[Tokenized]:
        if inputs and not cut:  # An input that is far too long should not wait for all those before it.
            sizes = list(map(_num_characters, inputs))
            if max(sizes) > self._usual_characters:
                longest = sizes.index(max(sizes))
                self._prepare(task, inputs[longest], f"input {longest}", cut)
        batch: list[Prepared] = []
        characters = 0
        for index, one in enumerate(inputs):
            batch.append(self._prepare(task, one, f"input {index}", cut))
            characters += _num_characters(batch[-1])
            if len(batch) == TOKENIZED_AT_ONCE or characters >= CHARACTERS_AT_ONCE or index + 1 == len(inputs):
                yield from self._encode(batch, index + 1 - len(batch), cut)
                batch = []
                characters = 0

    def _encode(self, batch: list[Prepared], first_index: int, cut: int | None) -> Iterator[Tokenized]:
        texts = [one for one in batch if not isinstance(one, list)]
        encodings = iter(self._text.backend.encode_batch_fast(texts) if self._text else ())
        for index, one in enumerate(batch, first_index):
            types: list[int] = []
            if isinstance(one, list):
                ids = one
            else:
                encoding = next(encodings)
                ids = encoding.ids
                if isinstance(one, tuple):
                    types = encoding.type_ids
                if cut and len(ids) > cut:
                    kept = _kept(encoding.sequence_ids, cut)
                    ids = list(itertools.compress(ids, kept))
                    types = list(itertools.compress(types, kept))
            if not ids:
                raise RequestError(f"input {index} is empty.")
            if len(ids) > self._limit:
                raise too_long(self._limit, f"input {index}", f"{len(ids)} tokens", _ADVICE)
            if max(ids) >= self._shape.vocab_size:  # A tokenizer may know more than its model.
                checked_ids(f"The tokenized input {index}", ids, self._shape.vocab_size)
            yield ids, types.count(0) if types else len(ids)

    def _prepare(self, task: Task, one: Any, name: str, cut: int | None) -> Prepared:
        """What the tokenizer needs of an input. That is only its start, if the rest would be cut off."""
        if task == "rerank":
            return self._prepare_pair(one, name, cut)
        try:
            form, content = prompt_form(one)
        except RequestError:
            raise RequestError(f"{name} needs exactly one of prompt and prompt_token_ids.") from None
        if form != "prompt_token_ids":
            text = self._prepare_text(content, name, cut)
            return self._shortened(text, cut) if cut else text
        num_tokens = operator.length_hint(content)
        if num_tokens > self._limit and not cut:
            raise too_long(self._limit, name, f"{num_tokens} tokens", _ADVICE)
        kept = itertools.islice(content, cut) if isinstance(content, Iterable) else content
        return checked_ids(name, kept, self._shape.vocab_size)

    def _prepare_pair(self, pair: tuple[Any, Any], name: str, cut: int | None) -> tuple[str, str]:
        query = self._prepare_text(pair[0], name, cut)
        document = self._prepare_text(pair[1], name, cut, prompted=False)
        if not cut:
            return query, document
        # The longer of the two loses tokens first, so it must stay the longer. A token holds at least one byte.
        if len(query) > len(document):
            return self._shortened(query, max(cut, len(document.encode()))), document
        return query, self._shortened(document, max(cut, len(query.encode())))

    def _prepare_text(self, text: object, name: str, cut: int | None, prompted: bool = True) -> str:
        pooler = self._shape.pooler
        assert pooler
        if not isinstance(text, str):
            raise RequestError(f"{name} must be text, not {type(text).__name__}.")
        if not self._text:
            raise RequestError(f"{name} is text, and the tokenizer was skipped.")
        if cut:
            text = text[: self._limit * CHARACTERS_PER_TOKEN]
        if prompted:
            text = pooler.prompt + text
        if pooler.lowercase:
            text = text.lower()
        if len(text) > self._usual_characters and not cut:
            check_length(self._text.backend, text, self._limit, name, _ADVICE)
        as_utf8(text, name)
        return text

    def _shortened(self, text: str, num_tokens: int) -> str:
        assert self._text
        if len(text) <= self._usual_characters:
            return text
        return sufficient_prefix(self._text.backend, text, num_tokens)


def _num_characters(one: Any) -> int:
    """Of an input as it was given, or as it was prepared."""
    if isinstance(one, str):
        return len(one)
    if isinstance(one, tuple):
        return sum(map(_num_characters, one))
    return _num_characters(one.get("prompt")) if isinstance(one, Mapping) else 0


def _kept(owners: list[int | None], most: int) -> list[bool]:
    """The special tokens, which no text owns, and each text's start. The longer of a pair loses first."""
    room, lengths = most - owners.count(None), [owners.count(0), owners.count(1)]
    if room < 1:
        raise RequestError(f"truncate_prompt_tokens must leave room beside the {most - room} special tokens.")
    shorter = int(lengths[1] < lengths[0])
    lengths[shorter] = min(lengths[shorter], room // 2)
    lengths[1 - shorter] = room - lengths[shorter]
    counts = itertools.count(), itertools.count()
    return [owner is None or next(counts[owner]) < lengths[owner] for owner in owners]


def vectors_of(stream: Stream) -> NDArray[np.float32]:
    """A finished bundle's, with a row for each text."""
    return np.frombuffer(stream.prompt_states, np.float32).reshape(len(stream.request.texts), -1)


def pooled(streams: Iterable[Stream]) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
    """For each text of those finished bundles: its ids, and its vector or its one score."""
    for stream in streams:
        token_ids, lengths = stream.request.token_ids, [length for length, _ in stream.request.texts]
        for length, end, vector in zip(lengths, itertools.accumulate(lengths), vectors_of(stream), strict=True):
            yield token_ids[end - length : end], vector


def ranked(streams: Iterable[Stream], top_n: int | None) -> list[RerankResult]:
    """The best first. A `top_n` of 0 takes all, too."""
    results = [RerankResult(index, float(vector[0])) for index, (_, vector) in enumerate(pooled(streams))]
    return sorted(results, key=operator.attrgetter("relevance_score"), reverse=True)[: top_n or None]
