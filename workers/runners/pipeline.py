"""The traffic between pipeline stages: hidden states go forward, and sampled tokens from the last to the first."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hocket.comm.groups import Groups
from hocket.comm.process_group import Group, Wait
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.staging import upload


@dataclass(slots=True)
class _AwaitedTokens:
    """The tokens of one step, on their way from the last stage."""

    step_number: int
    wait: Wait
    tokens: Tensor
    targets: NDArray[np.int64]  # [3, n]: for each token that is still wanted, its index in `tokens`, slot and position


class Pipeline:
    """With only one stage, every method does nothing."""

    def __init__(self, groups: Groups, max_steps_in_flight: int) -> None:
        self._groups = groups
        self._max_steps_in_flight = max_steps_in_flight
        self._sends: deque[Wait] = deque()
        self._awaited: deque[_AwaitedTokens] = deque()

    def receive_hidden(self, out: Tensor) -> None:
        if self._groups.pp_prev.size > 1:
            wait = self._groups.pp_prev.start_receive(out)
            wait()

    def send_hidden(self, states: Tensor) -> None:
        self._send(self._groups.pp_next, states)

    def send_tokens(self, tokens: Tensor) -> None:
        self._send(self._groups.pp_ends, tokens)

    def expect_tokens(self, step: StepPlan, device: torch.device) -> None:
        """The first stage calls this after it has sent a step on. The tokens arrive while later steps run."""
        if not step.samples:
            return
        tokens = torch.empty(len(step.samples), dtype=torch.int32, device=device)
        slots, starts, counts = np.array([step.slots, step.starts, step.counts], np.int64)[:, step.samples]
        targets = np.stack([np.arange(len(slots)), slots, starts + counts])
        wait = self._groups.pp_ends.start_receive(tokens)
        self._awaited.append(_AwaitedTokens(step_number=step.number, wait=wait, tokens=tokens, targets=targets))

    def take_tokens(self, step: StepPlan, ids: Tensor) -> None:
        """Writes the sampled tokens that a step may need into `ids`, which is [slots, positions]."""
        if self._awaited and step.new_slots:
            self._drop_tokens_for([new.slot for new in step.new_slots])
        while self._awaited and self._awaited[0].step_number <= step.needs_tokens_through:
            awaited = self._awaited.popleft()
            indices, slots, positions = upload(np.ascontiguousarray(awaited.targets), np.int64, ids.device)
            awaited.wait()
            ids[slots, positions] = awaited.tokens[indices]

    def _drop_tokens_for(self, reused_slots: list[int]) -> None:
        """A token must not be written into a slot that has gone to another request."""
        for awaited in self._awaited:
            _, slots, _ = awaited.targets
            awaited.targets = awaited.targets[:, ~np.isin(slots, reused_slots)]

    def _send(self, pair: Group, x: Tensor) -> None:
        """Sends a copy, since the next step reuses `x`. It waits only for sends whose steps have already retired."""
        if pair.size == 1:
            return
        self._sends.append(pair.start_send(x.clone()))
        if len(self._sends) > self._max_steps_in_flight:
            wait = self._sends.popleft()
            wait()
