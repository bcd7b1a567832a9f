"""One running choice of a request: from the controller's tokens to the deltas that the user sees."""

from collections.abc import Callable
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

# Called on the front end's threads, under its lock, so it must not block.
Sink = Callable[[Delta | HocketError], None]


@dataclass(eq=False)
class Stream:
    """What a request's choices share."""

    request: TokenizedRequest
    sink: Sink
    number: int = 0
    group: int = 0  # The streams of one call have the same.
    choices: dict[int, "Choice"] = field(default_factory=dict)  # the unfinished, by index
    replica: int | None = None  # where they are now
    crash_record: CrashRecord = field(default_factory=CrashRecord)
    completion_tokens: int = 0
    cached_tokens: int = 0
    prompt_states: bytearray = field(default_factory=bytearray)  # if asked for; whole from the first delta on

    @property
    def progress(self) -> int:
        """Tokens for each choice."""
        return self.completion_tokens // self.request.params.n


class Choice:
    def __init__(self, stream: Stream, index: int, text: Tokenizer | None) -> None:
        self.stream, self.index, self.id = stream, index, -1
        self.answer: list[int] = []
        self.extra_keys = stream.request.extra_keys
        self.scores: list[LogprobRows] = []  # of the tokens that `advance` gets next
        self.prompt_scores: list[LogprobRows] = []
        self.grammar = stream.request.grammar.copy() if stream.request.grammar else None
        self._params = params = stream.request.params
        self._text = text if params.detokenize else None
        self._stops = StopStrings(params.stop) if params.stop else None
        self._detokenizer = None
        if self._text:
            before = stream.request.token_ids if stream.request.continues_text else []
            self._detokenizer = Detokenizer(self._text.backend, before, params.skip_special_tokens)

    def restart(self, request_id: int) -> NewRequest:
        """From its last token on. Under a new id, so that whatever an earlier run still sends is dropped."""
        request, answered = self.stream.request, len(self.answer)
        self.id, self.prompt_scores = request_id, []
        if self.index == 0 and not answered:
            self.stream.prompt_states.clear()
        inputs = Inputs(
            token_ids=[*request.token_ids, *request.opening, *self.answer],
            num_encoder_tokens=len(request.token_ids) if request.opening else 0,
            texts=request.texts,
            extra_keys=self.extra_keys,
        )
        if request.texts:
            return NewRequest(id=self.id, inputs=inputs, task=Pool(), group=self.stream.group)
        task = Generate(
            max_tokens=request.max_tokens - answered,
            sampling=request.choices[self.index],
            num_answered=answered,
            mask=self.grammar.mask if self.grammar else None,
        )
        return NewRequest(id=self.id, inputs=inputs, task=task, group=self.stream.group)

    def advance(self, tokens: list[int], reason: str | None) -> Delta:
        """`reason` is why the controller ended it after these tokens, if it did."""
        stream, params, answer = self.stream, self._params, self.answer
        delta = Delta(self.index, "", tokens, None, reason)
        if reason == "stop" and params.stop_token_ids and tokens[-1] in params.stop_token_ids:
            delta.stop_reason = tokens[-1]
        if self._detokenizer:
            self._write(delta, self._detokenizer)
        if self.scores:
            delta.logprobs = PackedLogprobs(self.scores[: len(tokens)], self._text)
            self.scores = []
        if not answer and self.index == 0:
            delta.prompt_token_ids = stream.request.token_ids
            if params.prompt_logprobs is not None:
                delta.prompt_logprobs = PackedPromptLogprobs(self.prompt_scores, self._text)
                self.prompt_scores = []
        answer += tokens
        stream.completion_tokens += len(tokens)
        if delta.finish_reason:
            delta.usage = Usage(len(stream.request.token_ids), stream.completion_tokens, stream.cached_tokens)
        return delta

    def _write(self, delta: Delta, detokenizer: Detokenizer) -> None:
        """Fills in the text. A stop string ends the delta, and drops the tokens after its own."""
        tokens, reason = delta.token_ids, delta.finish_reason
        spoken = tokens[:-1] if reason == "stop" else tokens
        if not self._stops:
            delta.text = (detokenizer.add(*spoken) if spoken else "") + (detokenizer.flush() if reason else "")
            return
        for count, token in enumerate(tokens, 1):
            text = detokenizer.add(token) if count <= len(spoken) else ""
            text += detokenizer.flush() if reason and count == len(tokens) else ""
            text, stop = self._stops.add(text, len(self.answer) + count > self._params.min_tokens)
            delta.text += text
            if stop is not None:
                delta.finish_reason, delta.stop_reason, tokens[count:] = "stop", stop, []
        delta.text += self._stops.held if delta.finish_reason else ""
