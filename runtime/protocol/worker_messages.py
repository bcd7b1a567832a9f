"""What the controller and its workers say to each other, in the order in which they say it."""

from typing import NamedTuple

from msgspec import Struct

from hocket.runtime.disks import explain_full_disk
from hocket.runtime.errors import ConfigError, EngineError, HocketError
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.network import Endpoint


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Failure(Message):
    message: str
    users_fault: bool = False

    @classmethod
    def of(cls, error: Exception, who: str) -> "Failure":
        text = str(error) if isinstance(error, HocketError) else f"{who} failed: {type(error).__name__}: {error}"
        text = explain_full_disk(error, text)
        return cls(" ".join(text.split()), isinstance(error, ConfigError))

    def error(self) -> HocketError:
        return (ConfigError if self.users_fault else EngineError)(self.message)


class Hello(Message):
    rank: int
    hardware: Hardware
    device_id: str  # equal for ranks that share a GPU, or a host's memory
    store_port: int  # where rank 0 waits for the others
    endpoint: Endpoint
    pid: int
    neighbours: int = 0  # other replicas' ranks on its device


class Join(Message):
    store_port: int
    endpoints: list[Endpoint]  # by rank
    sharers: int  # how many ranks of all replicas use this rank's device
    own_sharers: int  # how many of those belong to this replica
    dtype: str
    peer_tokens: int  # to make room for in the memory that the parts share


class Joined(Message):
    unmapped: str | None  # why the parts share no memory
    transports: list[str] = []  # of NCCL's connections


class LoadWeights(Message):
    plan: EnginePlan


class Progress(Message):
    stage: str
    done: int
    total: int


class Loaded(Message):
    room: int  # for this many tokens of cache
    weight_bytes: int


class Allocate(Message):
    pages: int


class Allocated(Message):
    graphs: int
    tile_tokens: int = 1  # in a tile of prefill attention, in a graph


class Sampling(Struct, array_like=True, gc=False):
    """A request's sampling settings, checked, and in the form in which the kernels read them."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    top_k: int = 0
    noise_key: tuple[int, int] = (0, 0)
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    constrained: bool = False  # each token is drawn under a mask
    prompt_states: bool = False  # in place of prompt logprobs: what the head would get, at each prompt position
    encoded: int = 0  # the first tokens, which an encoder reads all at once
    texts: list[tuple[int, int]] = []  # in a bundle to pool: each one's tokens, and how many are of the first type


class NewSlot(Struct, array_like=True, gc=False):
    row: int
    token_ids: list[int]  # after a preemption, the prompt and the answer so far
    prompt_length: int
    sampling: Sampling
    pages: list[list[int]] = []  # for each table


class PromptSpan(Struct, array_like=True, gc=False):
    """Prompt positions in this step whose following tokens want logprobs, or whose final states are wanted."""

    index: int  # in the plan's lists
    start: int
    stop: int
    top: int | None  # None for states


class Copies(Struct, array_like=True, gc=False):
    """Pairs of a page and a slot in host memory. They run beside their step, saves first, and the next step waits."""

    saves: list[tuple[int, int]]
    loads: list[tuple[int, int]]
    awaited: bool  # whether their own step must wait too


class JointStep(Struct, array_like=True, gc=False):
    """The maxima over all lanes. For ranks that share collectives, these alone decide a step's graph."""

    tokens: int
    tiles: int  # of prefill attention
    shares_pages: bool


class StepPlan(Message):
    """Row `rows[i]` computes `counts[i]` tokens from position `starts[i]`."""

    rows: list[int]
    starts: list[int]
    counts: list[int]
    samples: list[int]  # the indices that reach their request's end, and draw a token
    new_slots: list[NewSlot] = []
    new_pages: list[tuple[int, int, int, int]] = []  # row, table, place, page
    logprobs: dict[int, int] = {}  # index in `samples`: how many alternatives
    prompt_spans: list[PromptSpan] = []
    number: int = 0
    ready: int = 0  # the last step whose tokens this one may need
    joint: JointStep | None = None  # None where a stage has one rank
    masked: list[int] = []  # rows that draw only once the step's masks have come
    copies: Copies | None = None
    restores: list[tuple[int, int]] = []  # slots of recurrent state, to and from, that are copied before the step
    saves: list[tuple[int, int]] = []  # and after it


class StepMasks(Message):
    """For each of the plan's `masked`: a bit for each token, lowest first, set if it may be drawn. Empty if none is
    needed, because the request has ended."""

    masks: list[bytes]


class LogprobRows(Struct, array_like=True, gc=False):
    """Logprobs at consecutive positions, packed, so that passing them on takes no work for each.

    A position has `width` tokens: the one that stands there, and then the likeliest ones in order. Its row is the first
    token's rank (int32), the tokens' ids (int32), and their logprobs (float32).
    """

    width: int
    rows: bytes


class StepResult(Message):
    token_ids: list[int]  # one for each of the plan's samples; negative where the logits were not finite
    logprobs: dict[int, LogprobRows] = {}
    prompt_logprobs: list[LogprobRows] = []  # for each of the plan's spans
    prompt_states: dict[int, bytes] = {}  # by span: [positions, hidden] in the model's dtype; by bundle: float32


class Heartbeat(Message):
    """Each worker sends these from its Hello on, whatever else it does."""

    used_bytes: int  # of the device's memory
    progressed: bool  # since the last heartbeat


class AskLoad(Message):
    id: int


class ExpertLoad(Message):
    """From each stage of each lane: the tokens that it has routed to each expert, by layer."""

    id: int
    layers: dict[int, list[int]]


class Timing(NamedTuple):
    subject: str
    workload: str
    value: float
    unit: str
    size: int
    size_unit: str


class Measured(Message):
    """A benchmark's ranks say this in place of all that follows Joined."""

    hardware: Hardware
    figures: list[Timing]
    notes: list[str]
    checks: int  # results that were compared with the right ones
    transports: list[str]  # of NCCL's connections


ToWorker = Join | LoadWeights | Allocate | StepPlan | StepMasks | AskLoad
FromWorker = Hello | Joined | Progress | Loaded | Allocated | StepResult | Heartbeat | ExpertLoad | Measured | Failure
