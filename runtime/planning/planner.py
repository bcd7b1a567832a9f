"""Makes an engine's plan from a model, the hardware and the options.

Planning is pure: it needs no GPU and no weights. The workers then run what the plan says.
"""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.cache_layout import CacheLayout, cache_layout, context_length
from hocket.runtime.model.drafters.speculation import Speculation, check_layout
from hocket.runtime.model.quantization.schemes import Code
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.model.specs.protocols import KernelChoices
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning import drafting, traffic
from hocket.runtime.planning.hardware import GIB, Hardware, eight_bit_codes
from hocket.runtime.planning.kernel_choice import choose_kernels, choose_page_copy
from hocket.runtime.planning.memory import (
    FORK_SNAPSHOTS,
    GRAPH_TOKENS,
    ITEMSIZES,
    EngineSizes,
    RankMemory,
    rank_memory,
    request_state_bytes,
)

# Snapshots beyond the fewest that a plan has may take this fraction of the memory that the KV cache would get.
SNAPSHOT_CACHE_FRACTION = 0.25


class DrafterPlan(Struct, frozen=True):
    """What speculative decoding adds to a plan."""

    max_drafts: int
    lookahead: int  # Page tables, token ids and RoPE tables have room for this many positions beyond max_model_len.
    verified_tokens: int  # The most tokens, with padding, in a step that verifies drafts or in a pass of the drafter.
    kernels: KernelChoices  # For the drafter's own passes.
    cache: CacheLayout  # For the drafter's own layers, which all use the first page table.


class EnginePlan(Struct, frozen=True):
    """What a replica runs. Counts of requests and of tokens are for each dp rank."""

    dtype: str
    max_model_len: int
    num_slots: int  # The most requests that run at once.
    step_tokens: int
    cache_tokens: int
    graph_tokens: int  # The longest step with prompts that replays from a CUDA graph, or 0 without graphs.
    peer_tokens: int  # The longest step that is all-reduced through symmetric memory.
    padded_tokens: int  # The longest step whose all-to-all has buffers of a fixed size.
    overlap_tokens: int | None  # The shortest step that runs as two micro-batches.
    kernels: KernelChoices
    memory: list[RankMemory]  # One for each rank.
    cache: CacheLayout
    host_tokens: int  # The tokens of evicted prefixes that host memory holds.
    shares_pages: bool  # Whether decoding uses cascade attention, which reads a shared page once for all its requests.
    eight_bit: frozenset[Code] = frozenset()  # The codes that W8A8 formats multiply by 8-bit activations.
    snapshots: int = 0  # How many saved recurrent states there is room for. A cached prefix resumes from one.
    prefix_caching: bool = True
    drafter: DrafterPlan | None = None
    no_drafter_reason: str | None = None  # Why the checkpoint's own MTP layers are not used.

    @property
    def max_drafts(self) -> int:
        return self.drafter.max_drafts if self.drafter else 0

    @property
    def lookahead(self) -> int:
        return self.drafter.lookahead if self.drafter else 0

    @property
    def spare_tokens(self) -> int:
        """What the cache holds beyond `cache_tokens`, for the drafts of a request that fills it."""
        return drafting.spare_tokens(self.lookahead, self.cache.page_size)

    @property
    def pages(self) -> int:
        return (self.cache_tokens + self.spare_tokens) // self.cache.page_size * len(self.cache.windows)

    @property
    def host_pages(self) -> int:
        return self.host_tokens // self.cache.page_size * len(self.cache.windows)

    def kernel(self, role: str, tokens: float) -> str:
        """The name of the kernel that has that role in a step of that many tokens."""
        return next(choice.kernel for choice in self.kernels[role] if tokens <= (choice.most_tokens or tokens))

    def uses_micro_batches(self, tokens: float) -> bool:
        """Whether a step of that many tokens runs as two micro-batches."""
        return self.overlap_tokens is not None and tokens >= self.overlap_tokens


def make_plan(
    shape: ModelShape,
    hardware: Sequence[Hardware],
    options: EngineOptions,
    mapped: bool = True,
    speculation: Speculation | None = None,
) -> EnginePlan:
    """`hardware` has an entry for each rank, with that rank's share of the memory.

    `mapped` is whether the GPUs of each tp group can map each other's memory. A drafter that nobody asked for is left
    out unless the model can take as many requests with it, and as long ones.
    """
    _check_devices(hardware)
    plan = _plan_with_drafter_if_it_fits(shape, hardware, options, mapped, speculation)
    return _with_more_snapshots(plan, shape, hardware, options) if plan.snapshots else plan


def _plan_with_drafter_if_it_fits(
    shape: ModelShape,
    hardware: Sequence[Hardware],
    options: EngineOptions,
    mapped: bool,
    speculation: Speculation | None,
) -> EnginePlan:
    if not (speculation and speculation.automatic):
        return _fitted_plan(shape, hardware, options, mapped, speculation)
    plain = _fitted_plan(shape, hardware, options, mapped, None)
    try:
        plan = _plan_with_slots(shape, hardware, options, mapped, speculation, plain.num_slots)
    except ConfigError as error:
        return replace(plain, no_drafter_reason=f"They do not fit: {error}")
    plan = replace(plan, max_model_len=plain.max_model_len)
    if reason := lack_of_room(plan, options, plan.cache_tokens):
        return replace(plain, no_drafter_reason=reason)
    return fit_cache(plan, options, plan.cache_tokens)


def lack_of_room(plan: EnginePlan, options: EngineOptions, room: int) -> str | None:
    """Why an automatic drafter must go, if only `room` tokens of cache fit beside it. None means that it can stay."""
    try:
        longest = fit_cache(plan, options, room).max_model_len
    except ConfigError as error:
        return f"They do not fit: {error}"
    if longest < plan.max_model_len:
        return f"To make room for them, use --max-model-len {longest}."
    return None


def choose_dtype(shape: ModelShape, hardware: Hardware, options: EngineOptions) -> str:
    if options.dtype != "auto":
        return options.dtype
    if hardware.kind == "cpu":
        return "float32"
    return "float16" if shape.dtype == "float16" else "bfloat16"


def check_weights_fit(rank: RankMemory, available: int, device: str, options: EngineOptions) -> None:
    if rank.weights > available:
        smaller = "a smaller model" if rank.quantized else "--quantization fp8"
        raise ConfigError(
            f"{options.model} needs {rank.weights / GIB:.1f} GiB of weights on each rank, and {device} has "
            f"{available / GIB:.1f} GiB free. Try a larger --tp or --pp on more devices, or {smaller}."
        )


def fit_cache(plan: EnginePlan, options: EngineOptions, room: int) -> EnginePlan:
    """The plan with a cache of whole pages and at most `room` tokens, and with no request longer than fits in that."""
    if not plan.cache.windows:
        return replace(plan, cache_tokens=0)
    page_size = options.page_size
    room = max(0, room)
    if options.kv_cache_tokens:
        tokens = math.ceil(options.kv_cache_tokens / page_size) * page_size
        if tokens > room:
            raise ConfigError(f"--kv-cache-tokens is {options.kv_cache_tokens}, and the free memory holds only {room}.")
    else:
        tokens = max(0, min(room, plan.cache_tokens)) // page_size * page_size
    longest = plan.cache.longest(tokens, plan.max_model_len)
    if longest < (options.max_model_len or 1):
        raise ConfigError(
            f"Beside the weights there is room for {tokens} tokens of cache, too few for one request. "
            "Raise --gpu-memory-utilization or --tp, or lower --max-model-len or --max-num-batched-tokens."
        )
    return replace(plan, cache_tokens=tokens, max_model_len=longest)


def _check_devices(hardware: Sequence[Hardware]) -> None:
    for device in hardware:
        if device.kind != hardware[0].kind:
            raise ConfigError("Some ranks have a GPU and some have none. Choose with --device.")
        if device.kind == "cuda" and device.capability < 80:
            raise ConfigError(f"{device.name} is sm_{device.capability}, and the kernels need sm_80. Try --device cpu.")


def _fitted_plan(
    shape: ModelShape,
    hardware: Sequence[Hardware],
    options: EngineOptions,
    mapped: bool,
    speculation: Speculation | None,
) -> EnginePlan:
    """The plan with as many slots as leave room for a cache."""
    slots = min(options.max_num_seqs, options.max_num_batched_tokens)
    while True:
        plan = _plan_with_slots(shape, hardware, options, mapped, speculation, slots)
        if slots == 1 or not _states_crowd_cache(plan, hardware, options):
            return fit_cache(plan, options, plan.cache_tokens)
        slots = slots * 3 // 4


def _plan_with_slots(
    shape: ModelShape,
    hardware: Sequence[Hardware],
    options: EngineOptions,
    mapped: bool,
    speculation: Speculation | None,
    slots: int,
) -> EnginePlan:
    """A plan whose cache takes all the memory that is left, which may be less than none."""
    device = hardware[0]
    gpu = device.kind == "cuda"
    parallel = options.parallel
    dtype = choose_dtype(shape, device, options)
    max_model_len = context_length(shape, options)
    all_to_all = traffic.exchanges(shape, options)

    step_tokens = min(options.max_num_batched_tokens, slots * max_model_len)
    graphs = gpu and not options.enforce_eager
    padded_tokens = traffic.padded_tokens(options, slots, graphs) if all_to_all else step_tokens
    longest_graph = step_tokens if shape.kind.graphs_every_step else GRAPH_TOKENS
    symmetric_memory = mapped and gpu and device.link != "PCIe"  # PCIe has no atomics between GPUs.
    # What an encoder makes of a token depends on the whole prompt, so a common prefix saves nothing.
    prefix_caching = options.enable_prefix_caching and not shape.has_encoder
    sizes = EngineSizes(
        max_model_len=max_model_len + (speculation.lookahead if speculation else 0),
        slots=slots,
        step_tokens=step_tokens,
        graph_tokens=min(longest_graph, padded_tokens) if graphs else 0,
        peer_tokens=traffic.peer_tokens(shape, options, symmetric_memory),
        cache=cache_layout(shape, options),
        snapshots=max(FORK_SNAPSHOTS, slots // 4) if prefix_caching and shape.recurrent_layers else 0,
    )

    eight_bit = eight_bit_codes(device, options.quantize_activations)
    shards = shard_model(shape, parallel)
    memory = [rank_memory(shape, shard, parallel, dtype, sizes, gpu, eight_bit) for shard in shards]
    drafter = None
    if speculation:
        check_layout(speculation.spec, shape, parallel)
        drafter = DrafterPlan(
            max_drafts=speculation.max_drafts,
            lookahead=speculation.lookahead,
            verified_tokens=drafting.verified_tokens(speculation, sizes),
            kernels=drafting.drafter_kernels(speculation, shape, device, options, dtype, sizes.peer_tokens),
            cache=drafting.drafter_cache(speculation, sizes.cache),
        )
        more_memory = drafting.SpeculationMemory(speculation, shape, parallel, dtype, sizes, gpu)
        memory = [more_memory.add_to(memory[rank], rank, shard) for rank, shard in enumerate(shards)]
    tokens_that_fit = []
    for rank, rank_device in zip(memory, hardware, strict=True):
        check_weights_fit(rank, rank_device.memory_bytes, rank_device.name, options)
        tokens_that_fit.append(_cache_bytes(rank, rank_device, options) // rank.token)
    host_tokens = _host_tokens(options, max(rank.token for rank in memory))

    kernels = choose_kernels(shape, device, dtype, all_to_all, options.quantize_activations)
    if parallel.tp_size > 1:
        kernels["all_reduce"] = traffic.choose_all_reduce(shape, options, dtype, sizes.peer_tokens)
    if host_tokens:
        kernels["copy_pages"] = [choose_page_copy(device)]
    if speculation:
        kernels |= drafting.verification_kernels(shape, device)

    wants_cascade = gpu and options.enable_shared_attention and prefix_caching and slots > 1
    if speculation and speculation.spec.runs_whole_steps:
        wants_cascade = False  # Its work lists suit only the target's heads.
    has_full_attention = None in sizes.cache.windows
    return EnginePlan(
        dtype=dtype,
        max_model_len=max_model_len,
        num_slots=slots,
        step_tokens=step_tokens,
        cache_tokens=min(tokens_that_fit),
        graph_tokens=sizes.graph_tokens,
        peer_tokens=sizes.peer_tokens,
        padded_tokens=padded_tokens,
        overlap_tokens=traffic.overlap_tokens(shape, options),
        kernels=kernels,
        memory=memory,
        cache=sizes.cache,
        host_tokens=host_tokens,
        shares_pages=wants_cascade and has_full_attention and shape.pages.supports_cascade,
        eight_bit=eight_bit,
        snapshots=sizes.snapshots,
        prefix_caching=prefix_caching,
        drafter=drafter,
    )


def _with_more_snapshots(
    plan: EnginePlan, shape: ModelShape, hardware: Sequence[Hardware], options: EngineOptions
) -> EnginePlan:
    """Gives each slot's conversation a snapshot for its prompt and one for its answer, as far as the cache can pay.

    This comes last, so that it changes neither the slots, nor the longest request, nor the choice of a drafter.
    """
    itemsize = ITEMSIZES[plan.dtype]
    state_sizes = [request_state_bytes(shape, shard, itemsize) for shard in shard_model(shape, options.parallel)]
    needed_tokens = max(plan.max_model_len, options.kv_cache_tokens or 0) + options.page_size
    num_added = 2 * plan.num_slots + FORK_SNAPSHOTS - plan.snapshots
    for rank, device, state_size in zip(plan.memory, hardware, state_sizes, strict=True):
        cache_bytes = _cache_bytes(rank, device, options)
        # Half of the surplus stays, in case the workers measure less free memory than was planned.
        surplus = max(0, cache_bytes - needed_tokens * rank.token)
        budget = min(int(cache_bytes * SNAPSHOT_CACHE_FRACTION), surplus // 2)
        if state_size:
            num_added = min(num_added, budget // state_size)

    memory = [
        replace(rank, rows=rank.rows + num_added * state_size, states=rank.states + num_added * state_size)
        for rank, state_size in zip(plan.memory, state_sizes, strict=True)
    ]
    room = min(_cache_bytes(rank, device, options) // rank.token for rank, device in zip(memory, hardware, strict=True))
    return fit_cache(replace(plan, memory=memory, snapshots=plan.snapshots + num_added), options, room)


def _cache_bytes(rank: RankMemory, device: Hardware, options: EngineOptions) -> int:
    """The bytes that a rank has left for its KV cache."""
    utilization = options.gpu_memory_utilization if device.kind == "cuda" else 1
    left = device.memory_bytes * utilization - rank.fixed
    if device.shares_host_memory:  # The host keeps half of what the model leaves.
        left /= 2
    return int(left)


def _states_crowd_cache(plan: EnginePlan, hardware: Sequence[Hardware], options: EngineOptions) -> bool:
    """Whether the slots' recurrent states take more memory than the KV cache gets, on any rank."""
    ranks = zip(plan.memory, hardware, strict=True)
    return any(rank.states > max(0, _cache_bytes(rank, device, options)) for rank, device in ranks)


def _host_tokens(options: EngineOptions, token_bytes: int) -> int:
    page_gib = token_bytes * options.page_size / GIB
    if 0 < options.host_cache_gib < page_gib:
        raise ConfigError(f"--host-cache-gib is {options.host_cache_gib:g}, and one page takes {page_gib:.3g}.")
    return int(options.host_cache_gib / page_gib) * options.page_size
