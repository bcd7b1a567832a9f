"""A step's results on their way to the host, which reads them while the next step runs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hocket.runtime.protocol.worker_messages import LogprobRows, StepResult


def download(x: Tensor) -> Tensor:
    return x.to("cpu", non_blocking=True, copy=True)


class PendingLogprobs(NamedTuple):
    token_ids: Tensor  # [n, 1 + top]
    logprobs: Tensor
    ranks: Tensor

    @classmethod
    def of(cls, logits: Tensor, chosen: Tensor, top: int) -> "PendingLogprobs":
        """From the model's own distribution, before any penalty, temperature or filter."""
        token_ids = torch.cat([chosen[:, None].long(), logits.topk(min(top, logits.shape[1])).indices], 1)
        picked = logits.gather(1, token_ids)
        ranks = (logits > picked[:, :1]).sum(1, dtype=torch.int32) + 1
        return cls(download(token_ids), download(picked - logits.logsumexp(1, keepdim=True)), download(ranks))

    def read(self) -> NDArray[np.int32]:
        """The rows of a Scores."""
        logprob_bits = self.logprobs.float().numpy().view(np.int32)
        return np.concatenate([self.ranks.numpy()[:, None], self.token_ids.numpy(), logprob_bits], 1, dtype=np.int32)


@dataclass
class PendingResult:
    token_ids: Tensor | None = None
    wanted: dict[int, int] = field(default_factory=dict)  # the plan's `logprobs`
    logprobs: list[PendingLogprobs] = field(default_factory=list)
    prompt_logprobs: list[list[PendingLogprobs]] = field(default_factory=list)
    prompt_states: dict[int, Tensor] = field(default_factory=dict)  # by span
    done: torch.cuda.Event | None = None

    def mark(self, device: torch.device) -> None:
        """After the last of its downloads has been started."""
        if device.type == "cuda":
            self.done = torch.cuda.Event()
            self.done.record()

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        result = StepResult([] if self.token_ids is None else self.token_ids.tolist())
        rows = (row for part in self.logprobs for row in part.read())
        for (index, top), row in zip(self.wanted.items(), rows, strict=True):
            result.logprobs[index] = _narrowed(row, 1 + top)
        result.prompt_logprobs = [_joined(parts) for parts in self.prompt_logprobs]
        result.prompt_states = {i: x.view(torch.uint8).numpy().tobytes() for i, x in self.prompt_states.items()}
        return result


def _narrowed(row: NDArray[np.int32], width: int) -> LogprobRows:
    """A step's rows are all as wide as its most demanding request wants them."""
    full_width = len(row) // 2
    width = min(width, full_width)
    rank_and_ids = row[: 1 + width]
    logprobs = row[1 + full_width : 1 + full_width + width]
    return LogprobRows(width=width, rows=rank_and_ids.tobytes() + logprobs.tobytes())


def _joined(parts: list[PendingLogprobs]) -> LogprobRows:
    """A span that wants states has no parts."""
    width = parts[0].token_ids.shape[1] if parts else 0
    return LogprobRows(width=width, rows=b"".join(part.read().tobytes() for part in parts))
