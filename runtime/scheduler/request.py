"""A request as the schedulers see it, and the states that it goes through."""

import enum
from dataclasses import dataclass

from hocket.runtime.protocol.frontend_messages import Generate, NewRequest
from hocket.runtime.protocol.inputs import Inputs
from hocket.runtime.protocol.worker_messages import Sampling
from hocket.runtime.scheduler.page_tables import RequestPages
from hocket.runtime.scheduler.snapshots import SnapshotOwner


class RequestState(enum.Enum):
    """A request in one of the WAITING_FOR states cannot start yet, so the requests behind it may go first."""

    WAITING = enum.auto()  # It is new or was preempted, and needs its turn, a slot and pages.
    WAITING_FOR_LAST_TOKEN = enum.auto()  # It was preempted, and a step in flight still samples a token for it.
    WAITING_FOR_PREFIX = enum.auto()  # Its prefix is on its way from host memory, or is about to get a snapshot.
    RUNNING = enum.auto()  # It has a slot and pages.
    FINISHED = enum.auto()  # It has stopped, has failed, or was cancelled.


@dataclass(slots=True, eq=False)
class Request:
    id: int
    group: int
    inputs: Inputs
    token_ids: list[int]  # The prompt, and the sampled tokens that have reached the controller.
    pages: RequestPages
    sampling: Sampling
    num_prompt_tokens: int
    max_num_tokens: int  # The request ends when the prompt and the answer have this many tokens.
    num_tokens: int  # It also counts the tokens that steps in flight will sample.
    state: RequestState = RequestState.WAITING
    slot: int = -1  # Its index in the workers' RequestStates. It is valid only while the request is RUNNING.
    # This is stored in place of `num_computed_tokens` because it stays 1 during decoding, and so costs nothing there.
    num_uncomputed_tokens: int = 0
    num_cached_tokens: int = 0  # The prompt tokens that were found in the prefix cache.
    num_to_score: int = 0  # The prompt positions whose logprobs or hidden states are wanted.
    num_scored: int = 0  # Those of them that have been scheduled.
    # While `num_tokens` is below this, a step needs no new page, no logprobs and no mask, and takes the bulk path.
    steady_until: int = 0
    # While `token_ids` is shorter than this, a new token that is not a stop token only needs to be appended.
    review_at: int = 0
    last_sampled_step: int = 0  # The number of the last step that sampled for it. Only pipelines keep track of it.
    masks: list[bytes] | None = None  # The grammar masks for its next step, until they are sent to the workers.
    snapshot_owner: SnapshotOwner | None = None  # Only a model with recurrent layers needs one.

    @classmethod
    def of(cls, new: NewRequest) -> "Request":
        token_ids = new.inputs.token_ids
        request = cls(
            id=new.id,
            group=new.group,
            inputs=new.inputs,
            token_ids=token_ids,
            pages=RequestPages(token_ids, new.inputs.extra_keys),
            sampling=Sampling(),
            num_prompt_tokens=len(token_ids),
            max_num_tokens=len(token_ids),
            num_tokens=len(token_ids),
        )
        if isinstance(new.task, Generate):
            request.sampling = new.task.sampling
            request.masks = [new.task.mask] if new.task.mask else None
            request.num_prompt_tokens -= new.task.num_answered
            request.max_num_tokens += new.task.max_tokens
            request.num_to_score = _num_to_score(new.task, request.num_prompt_tokens)
        return request

    @property
    def num_computed_tokens(self) -> int:
        """The tokens that are in the KV cache, or will be once the steps in flight have run."""
        return self.num_tokens - self.num_uncomputed_tokens

    @property
    def num_tokens_in_flight(self) -> int:
        return self.num_tokens - len(self.token_ids)

    @property
    def num_skippable_tokens(self) -> int:
        """Logits are not cached. So the last token is always computed, and so is any that is still to be scored."""
        if self.num_scored < self.num_to_score:
            return self.num_scored
        return min(self.num_tokens - 1, len(self.token_ids))

    @property
    def is_fully_scheduled(self) -> bool:
        """Whether the step that samples its last allowed token has been scheduled."""
        return self.num_tokens == self.max_num_tokens

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.num_scored < self.num_to_score and not self.sampling.prompt_states


def _num_to_score(task: Generate, num_prompt_tokens: int) -> int:
    if task.num_answered:
        return 0  # The prompt's results went out with the first token.
    if task.sampling.prompt_states:
        return num_prompt_tokens
    if task.sampling.prompt_logprobs is not None:
        return num_prompt_tokens - 1  # The logprobs at the last position belong to the answer.
    return 0
