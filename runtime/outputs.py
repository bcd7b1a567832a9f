"""What a request gives back: deltas while it runs, and their sum in vLLM's shape."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str | None = None


# By token id: the token that was chosen, first, and then the likeliest ones.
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


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None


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
    result = RequestOutput(request_id, prompt)
    choices: dict[int, list[Delta]] = {}
    for delta in deltas:
        choices.setdefault(delta.index, []).append(delta)
    for index, parts in sorted(choices.items()):
        first, last = parts[0], parts[-1]
        text, ids = "".join(part.text for part in parts), [token for part in parts for token in part.token_ids]
        output = CompletionOutput(index, text, ids, finish_reason=last.finish_reason, stop_reason=last.stop_reason)
        if first.logprobs is not None:
            output.logprobs = [entry for part in parts for entry in part.logprobs or ()]
            output.cumulative_logprob = sum(entry[t].logprob for entry, t in zip(output.logprobs, ids, strict=True))
        if index == 0:
            result.prompt_token_ids = first.prompt_token_ids or []
            result.prompt_logprobs = None if first.prompt_logprobs is None else list(first.prompt_logprobs)
            result.num_cached_tokens = last.usage.cached_tokens if last.usage else 0
        result.outputs.append(output)
    return result
