"""What the front end and the controller say to each other. Here a request is one choice, in token ids."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import astuple, replace

from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.worker_messages import (
    AskLoad,
    ExpertLoad,
    Failure,
    LogprobRows,
    Measured,
    Message,
    Progress,
    Sampling,
)


class Attach(Message):
    """The front end's first word."""


class Moved(Message):
    """The answer of a controller that is one of several: go on over gRPC, at this port."""

    port: int


class WorkerInfo(Struct, frozen=True):
    rank: int
    node: str
    pid: int
    kind: str
    device: str
    sharers: int
    graphs: int
    weight_bytes: int
    memory_bytes: int


class Ready(Message):
    plan: EnginePlan
    workers: list[WorkerInfo]
    parallel: ParallelLayout
    unmapped: str | None  # why the plan's own all-reduce gave way to NCCL's
    pid: int
    transports: list[str] = []  # of NCCL's connections


class NewRequest(Struct, array_like=True, gc=False):
    id: int
    token_ids: list[int]
    max_tokens: int  # still to draw
    sampling: Sampling
    answered: int = 0  # how many of `token_ids` were drawn before it was paused, or lost its replica
    mask: bytes | None = None  # for its next token
    salt: bytes = b""  # Only requests with the same salt share pages.
    group: int = 0  # The requests of one call have the same, and groups take turns.


class Submit(Message):
    """New requests. The choices of one prompt have the same long lists, which would take seconds to send n times."""

    # For each prompt, its choices. Only the first has the prompt, the logit bias and the stop token ids.
    prompts: list[list[NewRequest]]

    @classmethod
    def of(cls, prompts: Iterable[list[NewRequest]]) -> "Submit":
        return cls([[first, *map(_without_shared_lists, others)] for first, *others in prompts])

    @property
    def requests(self) -> Iterator[NewRequest]:
        """Each of them whole again."""
        for first, *others in self.prompts:
            prompt = first.token_ids[: len(first.token_ids) - first.answered] if others else []
            shared = first.sampling
            yield first
            for other in others:
                sampling = replace(other.sampling, logit_bias=shared.logit_bias, stop_token_ids=shared.stop_token_ids)
                yield replace(other, token_ids=prompt + other.token_ids, sampling=sampling)


def _without_shared_lists(request: NewRequest) -> NewRequest:
    answer = request.token_ids[len(request.token_ids) - request.answered :]
    sampling = replace(request.sampling, logit_bias={}, stop_token_ids=frozenset())
    return replace(request, token_ids=answer, sampling=sampling)


class Cancel(Message):
    ids: list[int]


class Masks(Message):
    """For the next token of each of these constrained requests."""

    masks: dict[int, bytes]


class ControllerHeartbeat(Message):
    """The controller is alive."""

    used_bytes: list[int]  # by rank
    progressed: bool  # whether any worker got something done since the last beat


class Stats(Struct, array_like=True, frozen=True):
    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    preemptions: int = 0

    @staticmethod
    def total(each: "list[Stats]") -> "Stats":
        return each[0] if len(each) == 1 else Stats(*map(sum, zip(*map(astuple, each), strict=True)))


class Outputs(Message):
    """One step's news: request `ids[i]` gained `token_ids[i]`. The rest is by request id, where there is any."""

    ids: list[int] = []
    token_ids: list[int] = []
    finished: dict[int, str] = {}
    logprobs: dict[int, LogprobRows] = {}
    prompt_logprobs: dict[int, LogprobRows] = {}
    cached_tokens: dict[int, int] = {}
    stats: Stats = Stats()
    prompt_states: dict[int, bytes] = {}
    non_finite: list[int] = []  # These have ended, because the model gave a NaN or an infinity for them.


FromFrontend = Attach | Submit | Cancel | Masks | AskLoad
ToFrontend = Moved | Progress | Ready | Outputs | ControllerHeartbeat | ExpertLoad | Measured | Failure
