"""One running choice of a request: from the controller's tokens to the deltas that the user sees."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hocket.runtime.engine.frontend_messages import Outputs
from hocket.runtime.engine.worker_messages import Scores
from hocket.runtime.errors import HocketError
from hocket.runtime.frontend.detokenizer import Detokenizer, StopStrings
from hocket.runtime.frontend.intake import Accepted
from hocket.runtime.frontend.text import Text
from hocket.runtime.outputs import Delta, Logprob, TokenLogprobs, Usage

# Called on the front end's reader thread, so it must not block.
Sink = Callable[[Delta | HocketError], None]


@dataclass(eq=False)
class Stream:
    """What a request's choices share."""

    request: Accepted
    sink: Sink
    ids: list[int] = field(default_factory=list)
    completion_tokens: int = 0
    cached_tokens: int = 0


class Choice:
    def __init__(self, stream: Stream, index: int, text: Text | None) -> None:
        self.stream, self._index, self._count = stream, index, 0
        self.prompt_scores: list[Scores] = []
        self._params = params = stream.request.params
        self._text = text if params.detokenize else None
        self._stops = StopStrings(params.stop) if params.stop else None
        self._detokenizer = None
        if self._text:
            self._detokenizer = Detokenizer(self._text.backend, stream.request.token_ids, params.skip_special_tokens)

    def advance(self, request_id: int, token: int, outputs: Outputs) -> Delta:
        stream, params = self.stream, self._params
        self._count += 1
        stream.completion_tokens += 1
        delta = Delta(self._index, "", [token], finish_reason=outputs.finished.get(request_id))
        if params.logprobs is not None:
            delta.logprobs = [self._logprobs(outputs.logprobs[request_id])]
        if self._count == 1 and self._index == 0:
            delta.prompt_token_ids, stream.cached_tokens = (
                stream.request.token_ids,
                outputs.cached_tokens[request_id],
            )
            if params.prompt_logprobs is not None:
                delta.prompt_logprobs = [None, *map(self._logprobs, self.prompt_scores)]
        if delta.finish_reason == "stop" and token in (params.stop_token_ids or ()):
            delta.stop_reason = token
        if self._detokenizer:
            delta.text = "" if delta.finish_reason == "stop" else self._detokenizer.add(token)
            delta.text += self._detokenizer.flush() if delta.finish_reason else ""
        if self._stops:
            delta.text, stop = self._stops.add(delta.text, self._count > params.min_tokens)
            if stop is not None:
                delta.finish_reason, delta.stop_reason = "stop", stop
            delta.text += self._stops.held if delta.finish_reason else ""
        if delta.finish_reason:
            delta.usage = Usage(len(stream.request.token_ids), stream.completion_tokens, stream.cached_tokens)
        return delta

    def _logprobs(self, scores: Scores) -> TokenLogprobs:
        return {
            token: Logprob(logprob, rank or scores.rank, self._text.token_text(token) if self._text else None)
            for rank, (token, logprob) in enumerate(zip(scores.token_ids, scores.logprobs, strict=True))
        }
