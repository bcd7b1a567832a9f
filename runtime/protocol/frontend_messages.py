"""The messages between the front end and a controller. Here a request is one choice of one prompt, in token ids."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import astuple, replace

from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.channel import Address
from hocket.runtime.protocol.inputs import Inputs
from hocket.runtime.protocol.worker_messages import (
    ControlCall,
    ControlReply,
    Failure,
    JobResult,
    LogprobRows,
    Message,
    Progress,
    Sampling,
)


class Attach(Message):
    """The first message of the front end that starts the replica."""


class WorkerInfo(Struct, frozen=True):
    rank: int
    node: str
    pid: int
    kind: str
    device: str
    ranks_on_device: int
    graphs: int
    weight_bytes: int
    memory_bytes: int


class Ready(Message):
    """The replica has started, and takes requests."""

    plan: EnginePlan
    workers: list[WorkerInfo]
    parallel: ParallelLayout
    unmapped: str | None  # If NCCL's all-reduce had to replace the fused one, this says why.
    pid: int
    transports: list[str] = []  # The transports that NCCL chose for its connections.
    grpc_address: Address | None = None  # Clients open their sessions here, if the deployment uses gRPC.


class Generate(Struct, tag=True, array_like=True, gc=False):
    """The task of sampling an answer, one token after another."""

    max_tokens: int  # At most this many tokens are still to be sampled.
    sampling: Sampling
    num_answered: int = 0  # This many of the input tokens were sampled before the request was submitted again.
    mask: bytes | None = None  # The grammar mask for the next token.


class Pool(Struct, tag=True, array_like=True, gc=False):
    """The task of returning one vector for each text of the inputs."""


class NewRequest(Struct, array_like=True, gc=False):
    id: int
    inputs: Inputs
    task: Generate | Pool
    group: int = 0  # The requests of one call form a group, and groups take turns.


class Submit(Message):
    """New requests. The choices of one prompt have the same long lists, which would take seconds to send n times."""

    # The choices of each prompt. Only the first carries the prompt, the logit bias and the stop token ids.
    prompts: list[list[NewRequest]]

    @classmethod
    def of(cls, prompts: Iterable[list[NewRequest]]) -> "Submit":
        return cls([[first, *map(_without_shared_lists, others)] for first, *others in prompts])

    @property
    def requests(self) -> Iterator[NewRequest]:
        """Yields every request, with the shared lists put back."""
        for first, *others in self.prompts:
            yield first
            for other in others:
                yield _with_shared_lists(other, first)


def _without_shared_lists(request: NewRequest) -> NewRequest:
    task = request.task
    assert isinstance(task, Generate), "only a prompt to generate from has several choices"
    token_ids = request.inputs.token_ids
    answer = token_ids[len(token_ids) - task.num_answered :]
    sampling = replace(task.sampling, logit_bias={}, stop_token_ids=frozenset())
    return replace(request, inputs=replace(request.inputs, token_ids=answer), task=replace(task, sampling=sampling))


def _with_shared_lists(request: NewRequest, first: NewRequest) -> NewRequest:
    task = request.task
    assert isinstance(task, Generate) and isinstance(first.task, Generate)
    prompt_length = len(first.inputs.token_ids) - first.task.num_answered
    token_ids = first.inputs.token_ids[:prompt_length]
    token_ids += request.inputs.token_ids
    shared = first.task.sampling
    sampling = replace(task.sampling, logit_bias=shared.logit_bias, stop_token_ids=shared.stop_token_ids)
    return replace(request, inputs=replace(request.inputs, token_ids=token_ids), task=replace(task, sampling=sampling))


class Cancel(Message):
    ids: list[int]


class Masks(Message):
    """By request id: the grammar mask for its next token, and then one after each draft that the grammar allows."""

    masks: dict[int, list[bytes]]


class ControllerHeartbeat(Message):
    """Shows the front end that the controller is alive."""

    used_bytes: list[int]  # by rank
    progressed: bool  # Whether any worker got something done since the last heartbeat.


class Stats(Struct, array_like=True, frozen=True):
    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    preemptions: int = 0

    @staticmethod
    def total(each: "list[Stats]") -> "Stats":
        if len(each) == 1:
            return each[0]
        columns = zip(*map(astuple, each), strict=True)
        return Stats(*map(sum, columns))


class Acceptance(Struct, array_like=True, gc=False):
    """How the drafts of one step fared. Entry i of each list is for the i-th draft of a request."""

    drafted: list[int]  # How many requests had such a draft.
    accepted: list[int]  # How many of those drafts were accepted.
    num_requests: int = 0  # This includes those for which the drafter had found no draft.


class Outputs(Message):
    """What one step produced: request `ids[i]` gained `token_ids[i]`. The dicts are keyed by request id.

    An id is repeated once for each accepted draft.
    """

    ids: list[int] = []
    token_ids: list[int] = []
    finished: dict[int, str] = {}  # The values are finish reasons.
    logprobs: dict[int, LogprobRows] = {}
    prompt_logprobs: dict[int, LogprobRows] = {}
    cached_tokens: dict[int, int] = {}  # It comes with a request's first token.
    stats: Stats = Stats()
    prompt_states: dict[int, bytes] = {}
    non_finite: list[int] = []  # These requests have ended, because the model gave a NaN or an infinity for them.
    drafts: dict[int, list[int]] = {}  # The drafts that a constrained request will verify next.
    acceptance: Acceptance | None = None  # None if the step verified no drafts.


# These travel on the channel of the front end that starts the replica. controller_service.py lists those of gRPC.
FromFrontend = Attach | Submit | Cancel | Masks | ControlCall
ToFrontend = Progress | Ready | Outputs | ControllerHeartbeat | ControlReply | JobResult | Failure
