"""How much one call to a server may generate, over all its prompts and choices. The server holds it in memory."""

from collections.abc import Sequence

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.input_processor import TokenizedRequest

MAX_ANSWER_TOKENS = 2**26
MAX_ANSWER_LOGPROBS = 2**25  # A packed logprob takes 8 bytes.
# A token and a logprob take roughly this many bytes in a response, as JSON.
_ENCODED_TOKEN_BYTES = 8
_ENCODED_LOGPROB_BYTES = 64


class AnswerSize:
    """Counts the tokens of one call, and raises a RequestError when they pass a limit.

    Most answers end long before `max_tokens`. So a call is refused at the start only if `ignore_eos` or `min_tokens`
    makes it certain to pass a limit.
    """

    def __init__(self, requests: Sequence[TokenizedRequest]) -> None:
        params = requests[0].params  # The prompts of a call share them.
        self._logprobs_per_token = _logprobs_per_position(params.logprobs)
        self._tokens = 0
        min_lengths = [request.max_tokens if params.ignore_eos else params.min_tokens for request in requests]
        self._check(params.n * sum(min_lengths))

    def add(self, tokens: int) -> None:
        self._tokens += tokens
        self._check(self._tokens)

    def _check(self, tokens: int) -> None:
        if tokens * self._logprobs_per_token > MAX_ANSWER_LOGPROBS:
            raise RequestError(
                f"The answers come to {tokens} tokens with {self._logprobs_per_token} logprobs each, and one request "
                f"may have {MAX_ANSWER_LOGPROBS} in all. Lower max_tokens or n, or ask for fewer."
            )
        if tokens > MAX_ANSWER_TOKENS:
            raise RequestError(
                f"The answers come to {tokens} tokens, and one request may have {MAX_ANSWER_TOKENS}. "
                "Lower max_tokens or n."
            )


def encoded_size(tokens: int, top: int | None) -> int:
    """About how many bytes those tokens take in a response. `top` is `logprobs` or `prompt_logprobs`."""
    return tokens * (_ENCODED_TOKEN_BYTES + _logprobs_per_position(top) * _ENCODED_LOGPROB_BYTES)


def _logprobs_per_position(top: int | None) -> int:
    return 0 if top is None else 1 + top
