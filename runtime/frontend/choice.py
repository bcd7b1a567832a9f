"""A running request in the front end: a `Stream` for its prompt, with a `Choice` for each of its `n` answers."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hocket.runtime.errors import HocketError
from hocket.runtime.frontend.crash_record import CrashRecord
from hocket.runtime.frontend.input_processor import TokenizedRequest
from hocket.runtime.frontend.packed_logprobs import PackedLogprobs, PackedPromptLogprobs
from hocket.runtime.frontend.text.detokenizer import Detokenizer, StopStrings
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.outputs import Delta, Usage
from hocket.runtime.protocol.frontend_messages import Generate, NewRequest, Pool
from hocket.runtime.protocol.inputs import Inputs
from hocket.runtime.protocol.worker_messages import LogprobRows

# A sink takes a stream's outputs. It is called on the front end's threads, under its lock, so it must not block.
Sink = Callable[[Delta | HocketError], None]


@dataclass(eq=False)
class Stream:
    """One prompt of a call, with the state that its choices share."""

    request: TokenizedRequest
    sink: Sink
    number: int = 0  # unique among the streams of a front end
    group: int = 0  # The streams of one call form a group.
    choices: dict[int, "Choice"] = field(default_factory=dict)  # the unfinished ones, by index
    replica: int | None = None  # None while the stream is held or paused
    crash_record: CrashRecord = field(default_factory=CrashRecord)
    completion_tokens: int = 0
    cached_tokens: int = 0
    # A bundle's vectors, or the prompt's hidden states if they were asked for. They are complete at the first delta.
    prompt_states: bytearray = field(default_factory=bytearray)

    @property
    def progress(self) -> int:
        """The mean length of the answers so far, in tokens."""
        return self.completion_tokens // self.request.params.n

    @property
    def is_suspect(self) -> bool:
        """Whether it may be the cause of recent crashes."""
        return self.crash_record.is_suspect(self.progress)


@dataclass(slots=True)
class MaskCost:
    """What `MaskScheduler` learned from the last mask of a constrained choice."""

    seconds: float = 0.0  # on one core, as the mean of its chunk
    max_chunk_size: int | None = None  # This is set if its chunk was slow.
    is_slow: bool = False  # It was slow in a chunk of its own.
    draft_pause: int = 0  # For this many steps, its drafts get no masks.


class Choice:
    """One answer. To the controller it is a request of its own, which has a new id each time that it is submitted."""

    def __init__(self, stream: Stream, index: int, tokenizer: Tokenizer | None) -> None:
        request = stream.request
        params = request.params
        self.stream = stream
        self.index = index
        self.id = -1
        self.answer: list[int] = []
        self.extra_keys = request.extra_keys
        self.grammar = request.grammar.copy() if request.grammar else None
        self.mask_cost = MaskCost()
        # Logprobs wait here for the next call of `advance`.
        self.pending_logprobs: list[LogprobRows] = []
        self.pending_prompt_logprobs: list[LogprobRows] = []

        self._params = params
        self._tokenizer = tokenizer if params.detokenize else None
        self._stop_strings = StopStrings(params.stop) if params.stop else None
        self._detokenizer = None
        if self._tokenizer:
            preceding_tokens = request.token_ids if request.continues_text else []
            self._detokenizer = Detokenizer(self._tokenizer.backend, preceding_tokens, params.skip_special_tokens)

    def to_engine_request(self, request_id: int) -> NewRequest:
        """Returns a request that starts the answer, or goes on from its last token. An earlier id becomes void."""
        request = self.stream.request
        self.id = request_id
        self.pending_prompt_logprobs = []
        if self.index == 0 and not self.answer:
            self.stream.prompt_states.clear()
        inputs = Inputs(
            token_ids=[*request.token_ids, *request.decoder_start_ids, *self.answer],
            num_encoder_tokens=len(request.token_ids) if request.decoder_start_ids else 0,
            texts=request.texts,
            extra_keys=self.extra_keys,
        )
        if request.texts:
            return NewRequest(id=self.id, inputs=inputs, task=Pool(), group=self.stream.group)
        task = Generate(
            max_tokens=request.max_tokens - len(self.answer),
            sampling=request.choices[self.index],
            num_answered=len(self.answer),
            mask=self.grammar.mask if self.grammar else None,
        )
        return NewRequest(id=self.id, inputs=inputs, task=task, group=self.stream.group)

    def advance(self, tokens: list[int], finish_reason: str | None, drafted: Sequence[int] = ()) -> Delta:
        """Adds new tokens to the answer. `finish_reason` is set if the controller ended the request after them.

        `drafted` has the indices of the tokens that accepted drafts have added to their steps, in rising order.
        """
        stream = self.stream
        delta = Delta(index=self.index, text="", token_ids=tokens, finish_reason=finish_reason)
        stop_token_ids = self._params.stop_token_ids
        if finish_reason == "stop" and stop_token_ids and tokens[-1] in stop_token_ids:
            delta.stop_reason = tokens[-1]
        if self._detokenizer and self._stop_strings:
            self._write_text_until_stop(delta, self._detokenizer, self._stop_strings)
        elif self._detokenizer:
            _write_text(delta, self._detokenizer, self._params.include_stop_str_in_output)
        # From here on, a stop string may have cut `delta.token_ids` short.
        if drafted:
            delta.num_accepted_draft_tokens = bisect.bisect_left(drafted, len(delta.token_ids))
        if self.pending_logprobs:
            logprobs = PackedLogprobs(self.pending_logprobs, self._tokenizer)
            logprobs.truncate(len(delta.token_ids))
            delta.logprobs = logprobs
            self.pending_logprobs = []
        if not self.answer and self.index == 0:
            self._describe_prompt(delta)

        self.answer += delta.token_ids
        stream.completion_tokens += len(delta.token_ids)
        if delta.finish_reason:
            delta.usage = Usage(
                prompt_tokens=len(stream.request.token_ids),
                completion_tokens=stream.completion_tokens,
                cached_tokens=stream.cached_tokens,
            )
        return delta

    def _describe_prompt(self, delta: Delta) -> None:
        delta.prompt_token_ids = self.stream.request.token_ids
        if self._params.prompt_logprobs is not None:
            delta.prompt_logprobs = PackedPromptLogprobs(self.pending_prompt_logprobs, self._tokenizer)
            self.pending_prompt_logprobs = []

    def _write_text_until_stop(self, delta: Delta, detokenizer: Detokenizer, stop_strings: StopStrings) -> None:
        """Fills in the text a token at a time. A stop string ends the choice, and drops the tokens after its own."""
        tokens = delta.token_ids
        include_stop = self._params.include_stop_str_in_output
        for count, token in enumerate(tokens, 1):
            is_last = count == len(tokens)
            is_stop_token = is_last and delta.finish_reason == "stop"
            text = "" if is_stop_token and not include_stop else detokenizer.add(token)
            if is_last and delta.finish_reason:
                text += detokenizer.flush()
            may_stop = len(self.answer) + count > self._params.min_tokens
            safe_text, stop_string = stop_strings.add(text, may_stop)
            delta.text += safe_text
            if stop_string is not None:
                delta.finish_reason = "stop"
                delta.stop_reason = stop_string
                if include_stop:
                    delta.text += stop_string
                del tokens[count:]
                break
        if delta.finish_reason:
            delta.text += stop_strings.held


def _write_text(delta: Delta, detokenizer: Detokenizer, include_stop: bool) -> None:
    """Fills in the text. A stop token adds none, unless `include_stop` is set."""
    drops_stop_token = delta.finish_reason == "stop" and not include_stop
    tokens = delta.token_ids[:-1] if drops_stop_token else delta.token_ids
    if tokens:
        delta.text = detokenizer.add(*tokens)
    if delta.finish_reason:
        delta.text += detokenizer.flush()
