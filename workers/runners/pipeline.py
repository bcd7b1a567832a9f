"""What crosses between stages: hidden states forward, and drawn tokens from the last stage back to the first."""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hocket.comm.groups import Groups
from hocket.comm.process_group import Group, Wait
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.staging import upload


class _Awaited(NamedTuple):
    step: int
    wait: Wait
    tokens: Tensor
    places: NDArray[np.int64]  # [3, n]: index in `tokens`, row, position


class Pipeline:
    """With one stage, nothing here does anything."""

    def __init__(self, groups: Groups, steps_in_flight: int) -> None:
        self._groups, self._steps_in_flight = groups, steps_in_flight
        self._sent: deque[Wait] = deque()
        self._awaited: deque[_Awaited] = deque()

    def receive_states(self, out: Tensor) -> None:
        if self._groups.pp_prev.size > 1:
            self._groups.pp_prev.start_receive(out)()

    def send_states(self, states: Tensor) -> None:
        self._send(self._groups.pp_next, states)

    def send_tokens(self, tokens: Tensor) -> None:
        self._send(self._groups.pp_ends, tokens)

    def expect_tokens(self, plan: StepPlan, device: torch.device) -> None:
        """On the first stage, after it has sent the step on. The tokens arrive beside the steps that follow."""
        if plan.samples:
            tokens = torch.empty(len(plan.samples), dtype=torch.int32, device=device)
            rows, starts, counts = np.array([plan.slots, plan.starts, plan.counts], np.int64)[:, plan.samples]
            places = np.stack([np.arange(len(rows)), rows, starts + counts])
            self._awaited.append(_Awaited(plan.number, self._groups.pp_ends.start_receive(tokens), tokens, places))

    def take_tokens(self, plan: StepPlan, ids: Tensor) -> None:
        """Writes those that the step may need into `ids`. A token whose row has gone to another request is dropped."""
        if self._awaited and (taken := [new.slot for new in plan.new_slots]):
            self._awaited = deque(a._replace(places=a.places[:, ~np.isin(a.places[1], taken)]) for a in self._awaited)
        while self._awaited and self._awaited[0].step <= plan.ready:
            awaited = self._awaited.popleft()
            index, rows, positions = upload(np.ascontiguousarray(awaited.places), np.int64, ids.device)
            awaited.wait()
            ids[rows, positions] = awaited.tokens[index]

    def _send(self, pair: Group, x: Tensor) -> None:
        """Sends a copy, since the next step reuses `x`, and lets go only of those whose steps have retired."""
        if pair.size > 1:
            self._sent.append(pair.start_send(x.clone()))
            if len(self._sent) > self._steps_in_flight:
                self._sent.popleft()()
