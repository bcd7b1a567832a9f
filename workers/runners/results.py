"""A step's results on their way to the host, which reads them while the next step runs."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hocket.runtime.protocol.worker_messages import LogprobRows, StepResult


def download(x: Tensor) -> Tensor:
    """Starts a copy to the host. It may be read only after `PendingResult.wait` has waited for the device."""
    return x.to("cpu", non_blocking=True, copy=True)


class PendingLogprobs(NamedTuple):
    token_ids: Tensor  # [n, 1 + top]: the chosen token, and then the likeliest ones
    logprobs: Tensor  # [n, 1 + top]
    ranks: Tensor  # [n]: the chosen token's rank, which is 1 for the likeliest

    @classmethod
    def of(cls, logits: Tensor, chosen: Tensor, top: int) -> "PendingLogprobs":
        """Logprobs are those of the model's own distribution, before any penalty, temperature or filter."""
        likeliest = logits.topk(min(top, logits.shape[1])).indices
        token_ids = torch.cat([chosen[:, None].long(), likeliest], 1)
        picked = logits.gather(1, token_ids)
        ranks = (logits > picked[:, :1]).sum(1, dtype=torch.int32) + 1
        logprobs = picked - logits.logsumexp(1, keepdim=True)
        return cls(token_ids=download(token_ids), logprobs=download(logprobs), ranks=download(ranks))

    def read(self) -> NDArray[np.int32]:
        """Returns rows in the layout of LogprobRows."""
        logprob_bits = self.logprobs.float().numpy().view(np.int32)
        columns = [self.ranks.numpy()[:, None], self.token_ids.numpy(), logprob_bits]
        return np.concatenate(columns, 1, dtype=np.int32)


@dataclass
class PendingResult:
    token_ids: Tensor | None = None
    num_alternatives: dict[int, int] = field(default_factory=dict)  # This is the step's `logprobs`.
    logprobs: list[PendingLogprobs] = field(default_factory=list)  # in chunks
    prompt_logprobs: list[list[PendingLogprobs]] = field(default_factory=list)  # by prompt span, in chunks
    prompt_states: dict[int, Tensor] = field(default_factory=dict)  # by prompt span, or by bundle
    rows_per_sample: int = 1  # A step that verifies drafts has logprobs for each of a request's positions.
    newest_tokens: Tensor | None = None  # From `RequestStates.newest_tokens`, for the samples in `with_drafts`.
    with_drafts: list[int] = field(default_factory=list)
    done: torch.cuda.Event | None = None

    def mark(self, device: torch.device) -> None:
        """Records the event that `wait` waits for. Call it after the last download has been started."""
        if device.type == "cuda":
            self.done = torch.cuda.Event()
            self.done.record()

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        result = StepResult(token_ids=[] if self.token_ids is None else self.token_ids.tolist())
        rows = (row for chunk in self.logprobs for row in chunk.read())
        for index, top in self.num_alternatives.items():
            result.logprobs[index] = _narrowed(list(itertools.islice(rows, self.rows_per_sample)), 1 + top)
        if self.newest_tokens is not None:
            for index, (_, _, *drafts) in zip(self.with_drafts, self.newest_tokens.tolist(), strict=True):
                result.drafts[index] = [draft for draft in drafts if draft >= 0]
        result.prompt_logprobs = [_joined(chunks) for chunks in self.prompt_logprobs]
        for index, states in self.prompt_states.items():
            result.prompt_states[index] = states.view(torch.uint8).numpy().tobytes()
        return result


def _narrowed(rows: list[NDArray[np.int32]], width: int) -> LogprobRows:
    """Cuts rows down to `width` tokens. A step's rows are all as wide as its most demanding request wants them."""
    full_width = len(rows[0]) // 2
    width = min(width, full_width)
    packed = b""
    for row in rows:
        rank_and_ids = row[: 1 + width]
        logprobs = row[1 + full_width : 1 + full_width + width]
        packed += rank_and_ids.tobytes() + logprobs.tobytes()
    return LogprobRows(width=width, rows=packed)


def _joined(chunks: list[PendingLogprobs]) -> LogprobRows:
    """A span that wants hidden states has no chunks, and gives no rows."""
    width = chunks[0].token_ids.shape[1] if chunks else 0
    return LogprobRows(width=width, rows=b"".join(chunk.read().tobytes() for chunk in chunks))
