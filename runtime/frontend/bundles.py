"""Texts to embed, and pairs to score. They travel in bundles, since one text is less work than a request's upkeep."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hocket.runtime.engine.worker_messages import Sampling
from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.intake import Accepted, checked_ids, prompt_form
from hocket.runtime.frontend.text import CHARACTERS_PER_TOKEN, Text, check_unicode
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.outputs import RerankResult
from hocket.runtime.planning.planner import Plan
from hocket.runtime.sampling_params import SamplingParams

Task = Literal["embed", "rerank"]
Tokenized = tuple[list[int], int]  # with the number that belong to the first of a pair
TOKENIZED_AT_ONCE = 512  # while the engine runs those before
BUNDLES_A_STEP = 4
_NO_ANSWER = SamplingParams(max_tokens=1, detokenize=False)
_ADVICE = "Shorten it, or set truncate_prompt_tokens to -1."


class Bundler:
    def __init__(self, shape: ModelShape, text: Text | None, plan: Plan) -> None:
        self._shape, self._text, self._limit = shape, text, plan.max_model_len
        self._most_texts, self._most_tokens = plan.rows // BUNDLES_A_STEP, plan.step_tokens // BUNDLES_A_STEP

    def bundles(self, task: Task, inputs: Sequence[Any], truncate: int | None) -> Iterator[Accepted]:
        """`inputs` are prompts to embed, or pairs of a query and a document. Whatever passes, the engine can run."""
        if task != self._shape.task:
            raise RequestError(f"This model cannot {task}. It can only {self._shape.task}.")
        if truncate is not None and not (type(truncate) is int and (truncate == -1 or 0 < truncate <= self._limit)):
            raise RequestError(f"truncate_prompt_tokens must be -1, or from 1 to {self._limit} (max_model_len).")
        held, tokens = list[Tokenized](), 0
        for first in range(0, len(inputs), TOKENIZED_AT_ONCE):
            some = inputs[first : first + TOKENIZED_AT_ONCE]
            for one in self._tokenize(task, some, first, self._limit if truncate == -1 else truncate):
                if held and (len(held) >= self._most_texts or tokens + len(one[0]) > self._most_tokens):
                    yield self._bundle(held)
                    held, tokens = [], 0
                held.append(one)
                tokens += len(one[0])
        if held:
            yield self._bundle(held)

    def _bundle(self, texts: list[Tokenized]) -> Accepted:
        token_ids = list(itertools.chain.from_iterable(ids for ids, _ in texts))
        if max(token_ids) >= self._shape.vocabulary:  # A tokenizer may know more than its model.
            checked_ids("The tokenized input", token_ids, self._shape.vocabulary)
        sampling = Sampling(texts=[(len(ids), first) for ids, first in texts])
        return Accepted(None, token_ids, _NO_ANSWER, 0, [sampling], None, len(token_ids))

    def _tokenize(self, task: Task, inputs: Sequence[Any], first: int, cut: int | None) -> Iterator[Tokenized]:
        forms = [("pair", one) if task == "rerank" else prompt_form(one) for one in inputs]
        strings = [
            tuple(self._prepared(part, f"input {at}", cut, not i) for i, part in enumerate(content))
            if form == "pair"
            else self._prepared(content, f"input {at}", cut)
            for at, (form, content) in enumerate(forms, first)
            if form != "prompt_token_ids"
        ]
        encodings = iter(self._text.backend.encode_batch_fast(strings) if self._text else ())
        for at, (form, content) in enumerate(forms, first):
            if form == "prompt_token_ids":
                ids, types = checked_ids(f"input {at}", content, self._shape.vocabulary)[:cut], list[int]()
            else:
                encoding = next(encodings)
                ids, types = encoding.ids, encoding.type_ids if form == "pair" else []
                if cut and len(ids) > cut:
                    kept = _kept(encoding.sequence_ids, cut)
                    ids, types = list(itertools.compress(ids, kept)), list(itertools.compress(types, kept))
            if not ids:
                raise RequestError(f"input {at} is empty.")
            if len(ids) > self._limit:
                raise RequestError(f"input {at} has {len(ids)} tokens, and max_model_len is {self._limit}. {_ADVICE}")
            yield ids, types.count(0) if types else len(ids)

    def _prepared(self, text: object, name: str, cut: int | None, prompted: bool = True) -> str:
        pooler, most = self._shape.pooler, self._limit * CHARACTERS_PER_TOKEN
        assert pooler
        if not isinstance(text, str):
            raise RequestError(f"{name} must be text, not {type(text).__name__}.")
        if not self._text:
            raise RequestError(f"{name} is text, and the tokenizer was skipped.")
        if len(text) > most and not cut:
            raise RequestError(f"{name} has {len(text)} characters, too many for {self._limit} tokens. {_ADVICE}")
        check_unicode(name, text := pooler.prompt * prompted + text[:most])
        return text.lower() if pooler.lowercase else text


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
    return np.frombuffer(stream.prompt_states, np.float32).reshape(len(stream.request.choices[0].texts), -1)


def pooled(streams: Iterable[Stream]) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
    """For each text of those finished bundles: its ids, and its vector or its one score."""
    for stream in streams:
        token_ids, lengths = stream.request.token_ids, [length for length, _ in stream.request.choices[0].texts]
        for length, end, vector in zip(lengths, itertools.accumulate(lengths), vectors_of(stream), strict=True):
            yield token_ids[end - length : end], vector


def ranked(streams: Iterable[Stream], top_n: int | None) -> list[RerankResult]:
    """The best first. A `top_n` of 0 takes all, too."""
    results = [RerankResult(index, float(vector[0])) for index, (_, vector) in enumerate(pooled(streams))]
    return sorted(results, key=operator.attrgetter("relevance_score"), reverse=True)[: top_n or None]
