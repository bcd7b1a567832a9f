"""The traffic between pipeline stages: hidden states go forward, and sampled tokens from the last to the first."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hocket.comm.groups import Groups
from hocket.comm.process_group import Group, Wait
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.runners.request_states import RequestStates
from hocket.workers.staging import upload


@dataclass(slots=True)
class _AwaitedTokens:
    """The tokens of one step, on their way from the last stage."""

    step_number: int
    wait: Wait
    tokens: Tensor  # These are rows of `RequestStates.newest_tokens`.
    targets: NDArray[np.int64]  # [2, n]: for each row that is still wanted, its index in `tokens` and its slot


class Pipeline:
    """With only one stage, every method does nothing."""

    def __init__(self, groups: Groups, max_steps_in_flight: int) -> None:
        self._groups = groups
        self._max_steps_in_flight = max_steps_in_flight
        self._sends: deque[list[Wait]] = deque()  # by step
        self._awaited: deque[_AwaitedTokens] = deque()

    def receive_hidden(self, *outs: Tensor) -> None:
        """Receives what the stage before passed to `send_hidden`."""
        if self._groups.pp_prev.size > 1:
            for out in outs:
                wait = self._groups.pp_prev.start_receive(out)
                wait()

    def send_hidden(self, *tensors: Tensor) -> None:
        self._send(self._groups.pp_next, *tensors)

    def send_tokens(self, requests: RequestStates, slots: Tensor) -> None:
        """The last stage calls this for the slots that have sampled."""
        if self._groups.pp_ends.size > 1:
            self._send(self._groups.pp_ends, requests.newest_tokens(slots))

    def expect_tokens(self, step: StepPlan, requests: RequestStates) -> None:
        """The first stage calls this after it has sent a step on. The tokens arrive while later steps run."""
        if not step.samples:
            return
        tokens = requests.empty_newest_tokens(len(step.samples))
        slots = np.array(step.slots, np.int64)[step.samples]
        targets = np.stack([np.arange(len(slots)), slots])
        wait = self._groups.pp_ends.start_receive(tokens)
        self._awaited.append(_AwaitedTokens(step_number=step.number, wait=wait, tokens=tokens, targets=targets))

    def take_tokens(self, step: StepPlan, requests: RequestStates) -> None:
        """Writes the sampled tokens and the drafts that a step may need into their slots."""
        if self._awaited and step.new_slots:
            self._drop_tokens_for([new.slot for new in step.new_slots])
        while self._awaited and self._awaited[0].step_number <= step.needs_tokens_through:
            awaited = self._awaited.popleft()
            indices, slots = upload(np.ascontiguousarray(awaited.targets), np.int64, awaited.tokens.device)
            awaited.wait()
            requests.set_newest_tokens(slots, awaited.tokens[indices])

    def _drop_tokens_for(self, reused_slots: list[int]) -> None:
        """A token must not be written into a slot that has gone to another request."""
        for awaited in self._awaited:
            _, slots = awaited.targets
            awaited.targets = awaited.targets[:, ~np.isin(slots, reused_slots)]

    def _send(self, pair: Group, *tensors: Tensor) -> None:
        """Sends copies, since the next step reuses the tensors. It waits only for sends of steps that have retired."""
        if pair.size == 1:
            return
        self._sends.append([pair.start_send(x.clone()) for x in tensors])
        if len(self._sends) > self._max_steps_in_flight:
            for wait in self._sends.popleft():
                wait()
