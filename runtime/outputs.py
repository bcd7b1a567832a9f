"""What a request gives back: deltas while it runs, and their sum in vLLM's shape."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str | None = None


# The logprobs at one position, by token id. The sampled token comes first, and then the likeliest ones.
TokenLogprobs = dict[int, Logprob]


@dataclass(frozen=True)
class Usage:
    """`completion_tokens` counts all of the request's choices so far."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(slots=True)
class Delta:
    """What one choice gained. Its first delta describes the prompt; its last has `finish_reason` and `usage`."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: Sequence[TokenLogprobs] | None = None
    finish_reason: str | None = None  # "stop" or "length"
    stop_reason: str | int | None = None  # which of `stop` or `stop_token_ids` ended it
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: Sequence[TokenLogprobs | None] | None = None
    num_accepted_draft_tokens: int = 0  # Thanks to a drafter, this many of `token_ids` took no step of their own.


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    # This many of `token_ids` took no step of their own. It depends on the load, so equal answers may differ in it.
    num_accepted_draft_tokens: int = field(default=0, compare=False)


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    outputs: list[CompletionOutput] = field(default_factory=list)
    finished: bool = True
    num_cached_tokens: int = 0


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    finished: bool = True


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    finished: bool = True


@dataclass(frozen=True)
class RerankResult:
    index: int  # of the document
    relevance_score: float


def join_deltas(request_id: str, prompt: str | None, deltas: list[Delta]) -> RequestOutput:
    """Adds up all the deltas of a finished request."""
    deltas_by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        deltas_by_choice.setdefault(delta.index, []).append(delta)

    result = RequestOutput(request_id=request_id, prompt=prompt)
    result.outputs = [_join_choice(deltas_by_choice[index]) for index in sorted(deltas_by_choice)]
    if 0 in deltas_by_choice:  # Only choice 0 describes the prompt.
        first = deltas_by_choice[0][0]
        last = deltas_by_choice[0][-1]
        result.prompt_token_ids = first.prompt_token_ids or []
        if first.prompt_logprobs is not None:
            result.prompt_logprobs = list(first.prompt_logprobs)
        if last.usage:
            result.num_cached_tokens = last.usage.cached_tokens
    return result


def _join_choice(deltas: list[Delta]) -> CompletionOutput:
    last = deltas[-1]
    output = CompletionOutput(
        index=last.index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        num_accepted_draft_tokens=sum(delta.num_accepted_draft_tokens for delta in deltas),
    )
    if deltas[0].logprobs is not None:
        output.logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
        positions = zip(output.logprobs, output.token_ids, strict=True)
        output.cumulative_logprob = sum(entry[token].logprob for entry, token in positions)
    return output
