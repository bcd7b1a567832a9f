"""A step's results on their way to the host, which reads them while the next step runs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hocket.runtime.engine.worker_messages import Scores, StepResult


def download(x: Tensor) -> Tensor:
    return x.to("cpu", non_blocking=True, copy=True)


class PendingScores(NamedTuple):
    token_ids: Tensor  # [n, 1 + top]
    logprobs: Tensor
    ranks: Tensor

    @classmethod
    def of(cls, logits: Tensor, chosen: Tensor, top: int) -> "PendingScores":
        """From the model's own distribution, before any penalty, temperature or filter."""
        token_ids = torch.cat([chosen[:, None].long(), logits.topk(min(top, logits.shape[1])).indices], 1)
        picked = logits.gather(1, token_ids)
        ranks = (logits > picked[:, :1]).sum(1, dtype=torch.int32) + 1
        return cls(download(token_ids), download(picked - logits.logsumexp(1, keepdim=True)), download(ranks))

    def read(self) -> list[Scores]:
        return list(map(Scores, self.token_ids.tolist(), self.logprobs.tolist(), self.ranks.tolist()))


@dataclass
class PendingResult:
    token_ids: Tensor | None = None
    wanted: dict[int, int] = field(default_factory=dict)  # the plan's `logprobs`
    logprobs: list[PendingScores] = field(default_factory=list)
    prompt_logprobs: list[list[PendingScores]] = field(default_factory=list)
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
        for (index, top), scores in zip(self.wanted.items(), _read(self.logprobs), strict=True):
            result.logprobs[index] = Scores(scores.token_ids[: top + 1], scores.logprobs[: top + 1], scores.rank)
        result.prompt_logprobs = [_read(parts) for parts in self.prompt_logprobs]
        result.prompt_states = {i: x.view(torch.uint8).numpy().tobytes() for i, x in self.prompt_states.items()}
        return result


def _read(parts: list[PendingScores]) -> list[Scores]:
    return [scores for part in parts for scores in part.read()]
