"""The messages between the controller and its workers, in the order in which they are first sent."""

from typing import Any

from msgspec import Struct

from hocket.runtime.disks import explain_full_disk
from hocket.runtime.errors import ConfigError, EngineError, HocketError
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.inputs import Inputs
from hocket.runtime.protocol.network import Endpoint

NewPage = tuple[int, int, int, int]  # slot, table, page index, page


class Message(Struct, tag=True, array_like=True, gc=False):
    """A message travels as a msgpack array that starts with the name of its class."""


class Failure(Message):
    """Carries an error, as one line of text, to the process that shows it to the user."""

    message: str
    users_fault: bool = False

    @classmethod
    def of(cls, error: Exception, who: str) -> "Failure":
        text = str(error) if isinstance(error, HocketError) else f"{who} failed: {type(error).__name__}: {error}"
        text = explain_full_disk(error, text)
        return cls(message=" ".join(text.split()), users_fault=isinstance(error, ConfigError))

    def error(self) -> HocketError:
        return ConfigError(self.message) if self.users_fault else EngineError(self.message)


class Hello(Message):
    """A worker's first message, sent once it has opened its device."""

    rank: int
    hardware: Hardware
    device_id: str  # Ranks that share a GPU, or a host's memory, have the same id.
    store_port: int  # Rank 0 waits for the other ranks at this port.
    endpoint: Endpoint
    pid: int
    neighbours: int = 0  # This many ranks of other replicas use the same device.


class Join(Message):
    """Tells a worker to connect to the other ranks."""

    store_port: int
    endpoints: list[Endpoint]  # by rank
    ranks_on_device: int  # This counts the ranks of all replicas.
    replica_ranks_on_device: int
    dtype: str
    peer_tokens: int  # The symmetric buffer of the tp ranks needs room for this many tokens.


class Joined(Message):
    unmapped: str | None  # If the tp ranks could not map each other's memory, this says why.
    transports: list[str] = []  # The transports that NCCL chose for its connections.


class LoadWeights(Message):
    plan: EnginePlan


class Progress(Message):
    stage: str
    done: int
    total: int


class Loaded(Message):
    room: int  # The memory that is still free holds this many tokens of KV cache.
    weight_bytes: int
    drafter_error: str | None = None  # Why an automatic drafter cannot be read. Nothing has been loaded then.


class Allocate(Message):
    """Tells the workers how many pages the KV cache has."""

    pages: int


class Allocated(Message):
    graphs: int  # The number of CUDA graphs that were captured.
    tile_tokens: int = 1  # A tile of prefill attention has this many tokens, in a step that runs as a graph.


class Sampling(Struct, array_like=True, gc=False):
    """A request's sampling settings, already validated, in the form in which the kernels read them."""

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
    constrained: bool = False  # Each token is sampled under a grammar mask.
    prompt_states: bool = False  # The prompt's final hidden states are returned in place of its logprobs.


class NewSlot(Struct, array_like=True, gc=False):
    """Gives a slot to a request that starts, or that resumes after a preemption."""

    slot: int
    token_ids: list[int]  # The prompt, followed by the answer so far.
    prompt_length: int
    sampling: Sampling
    pages: list[list[int]] = []  # The contents of each of its page tables.
    num_encoder_tokens: int = 0


class PromptSpan(Struct, array_like=True, gc=False):
    """Prompt positions of this step that return the logprobs of their next tokens, or their final hidden states."""

    index: int  # The request's index in the step's lists.
    start: int
    stop: int
    top: int | None  # The number of alternatives for each token, or None for hidden states.


class Copies(Struct, array_like=True, gc=False):
    """Copies between the device and host memory, as pairs of a device page and a host page.

    They run beside their step, with the saves first. The next step waits for them.
    """

    saves: list[tuple[int, int]]
    loads: list[tuple[int, int]]
    awaited: bool  # Their own step uses some of these pages, so it must wait too.


class JointStep(Struct, array_like=True, gc=False):
    """The maxima of a step over all dp ranks. Ranks that share collectives choose their CUDA graph from these alone."""

    tokens: int
    tiles: int  # The number of tiles of prefill attention.
    shares_pages: bool  # Whether the step may use cascade attention.
    samples: int = 0  # The number of requests that sample, which a drafter then runs on.


class StepPlan(Message):
    """One step of one dp rank. The request in `slots[i]` computes `counts[i]` tokens, from position `starts[i]` on."""

    slots: list[int]
    starts: list[int]
    counts: list[int]
    samples: list[int]  # The indices of the requests that reach their last token, and so sample a new one.
    new_slots: list[NewSlot] = []
    new_pages: list[NewPage] = []
    logprobs: dict[int, int] = {}  # Maps an index in `samples` to the number of alternatives that it wants.
    prompt_spans: list[PromptSpan] = []
    number: int = 0  # Steps are numbered from 1.
    needs_tokens_through: int = 0  # This step may need the tokens that the steps up to this number sampled.
    joint: JointStep | None = None  # None where a pipeline stage has only one rank.
    masked: list[int] = []  # These slots can sample only after the step's StepMasks have arrived.
    copies: Copies | None = None
    # Copies of recurrent state, as (target slot, source slot). Restores run before the step, and saves after it.
    restores: list[tuple[int, int]] = []
    saves: list[tuple[int, int]] = []
    bundles: list[Inputs] = []  # A pooling model keeps nothing between steps, so each step carries its inputs.
    # With a drafter, the `starts` of decoding requests are lower bounds, and only workers know their true positions.
    num_drafts: int = 0  # Each request also verifies this many drafts. If it is above 0, every request decodes.
    num_proposals: int = 0  # After sampling, the drafter proposes this many drafts for the next step.


class StepMasks(Message):
    """The grammar masks for a step's `masked` slots.

    A mask has one bit for each token, lowest first, which is set if the token is allowed. A request has a mask for its
    next token, and then one after each draft that its grammar allows. A request that has ended has none.
    """

    masks: list[list[bytes]]


class LogprobRows(Struct, array_like=True, gc=False):
    """The logprobs of consecutive positions, packed so that passing them on takes no work for each position.

    A position has `width` tokens: the one that stands there, and then the likeliest ones in order. Its row holds the
    first token's rank (int32), the tokens' ids (int32), and their logprobs (float32).
    """

    width: int
    rows: bytes


# The codes that `StepResult.token_ids` may hold in place of a token.
NOT_FINITE = -1  # The logits held a NaN or an infinity.
REJECTED = -2  # This draft, or an earlier one, was not what the target sampled.
NO_DRAFT = -3  # The drafter had no draft for this position.


class StepResult(Message):
    # For each of the step's samples, 1 + num_drafts entries: its new tokens, and then codes for the drafts that were
    # not accepted.
    token_ids: list[int]
    logprobs: dict[int, LogprobRows] = {}  # by index in `samples`
    prompt_logprobs: list[LogprobRows] = []  # One for each of the step's prompt spans.
    # By prompt span, [positions, hidden_size] in the model's dtype. Or by bundle, its pooled vectors in float32.
    prompt_states: dict[int, bytes] = {}
    drafts: dict[int, list[int]] = {}  # The new drafts of the requests that need masks, by index in `samples`.


class Heartbeat(Message):
    """Each worker sends these from its Hello on, whatever else it is doing."""

    used_bytes: int  # The device memory that is in use.
    progressed: bool  # Whether the worker got anything done since its last heartbeat.


class ControlCall(Message):
    """Runs an operation of `workers/control.py` on every rank, between two steps. The controller only passes it on."""

    id: int
    operation: str
    arguments: dict[str, Any] = {}


class ControlReply(Message):
    """One rank's answer to a ControlCall."""

    id: int
    rank: int
    result: Any = None
    error: Failure | None = None


class JobResult(Message):
    """The outcome of a job other than serving, such as a benchmark. Only that job knows how to decode it."""

    payload: bytes


ToWorker = Join | LoadWeights | Allocate | StepPlan | StepMasks | ControlCall
FromWorker = (
    Hello | Joined | Progress | Loaded | Allocated | StepResult | Heartbeat | ControlReply | JobResult | Failure
)
