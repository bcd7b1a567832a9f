"""(model, hardware, options) -> plan. Pure: it needs no GPU and no weights, and the workers run what it says."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.cache_layout import CacheLayout, cache_layout, context_length
from hocket.runtime.model.quantization.schemes import Code
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning import traffic
from hocket.runtime.planning.hardware import GIB, Hardware, eight_bit_codes
from hocket.runtime.planning.kernel_choice import KernelChoice, choose_kernels, choose_page_copy
from hocket.runtime.planning.memory import GRAPH_TOKENS, EngineSizes, RankMemory, rank_memory


class EnginePlan(Struct, frozen=True):
    dtype: str
    max_model_len: int
    rows: int  # This, and the tokens of a step and of the cache, are for each lane.
    step_tokens: int
    cache_tokens: int
    graph_tokens: int  # the longest step with prompts that replays from a graph; 0 without graphs
    peer_tokens: int  # the longest that is summed through the peers' memory
    padded_tokens: int  # the longest whose exchange between lanes has a fixed size
    overlap_tokens: int | None  # the shortest that runs as two halves
    kernels: dict[str, list[KernelChoice]]
    memory: list[RankMemory]
    cache: CacheLayout
    host_tokens: int  # of evicted prefixes
    shares_pages: bool  # whether decoding reads a shared page once for all its requests
    eight_bit: frozenset[Code] = frozenset()  # the codes that W8A8 formats multiply by 8-bit activations
    snapshots: int = 0  # of recurrent layers' states, from which a cached prefix goes on
    prefix_caching: bool = True

    @property
    def pages(self) -> int:
        return self.cache_tokens // self.cache.page_size * len(self.cache.windows)

    @property
    def host_pages(self) -> int:
        return self.host_tokens // self.cache.page_size * len(self.cache.windows)

    def kernel(self, role: str, tokens: float) -> str:
        return next(choice.kernel for choice in self.kernels[role] if tokens <= (choice.most_tokens or tokens))

    def is_halved(self, tokens: float) -> bool:
        return self.overlap_tokens is not None and tokens >= self.overlap_tokens


def choose_dtype(shape: ModelShape, hardware: Hardware, options: EngineOptions) -> str:
    if options.dtype != "auto":
        return options.dtype
    return "float32" if hardware.kind == "cpu" else "float16" if shape.dtype == "float16" else "bfloat16"


def make_plan(
    shape: ModelShape, hardware: Sequence[Hardware], options: EngineOptions, mapped: bool = True
) -> EnginePlan:
    """`hardware` has an entry for each rank, with that rank's share of the memory. `mapped` is whether the GPUs of
    each tensor group can map each other's."""
    rows = min(options.max_num_seqs, options.max_num_batched_tokens)
    while True:  # Requests' states may take half of what the weights leave.
        plan, spare = _plan_rows(shape, hardware, options, mapped, rows)
        crowded = any(rank.states > max(0, left) for rank, left in zip(plan.memory, spare, strict=True))
        if rows == 1 or not crowded:
            return fit_cache(plan, options, plan.cache_tokens)
        rows = rows * 3 // 4


def _plan_rows(
    shape: ModelShape, hardware: Sequence[Hardware], options: EngineOptions, mapped: bool, rows: int
) -> tuple[EnginePlan, list[int]]:
    """Also each rank's bytes that are left for the cache."""
    first = hardware[0]
    for device in hardware:
        if device.kind != first.kind:
            raise ConfigError("Some ranks have a GPU and some have none. Choose with --device.")
        if device.kind == "cuda" and device.capability < 80:
            raise ConfigError(f"{device.name} is sm_{device.capability}, and the kernels need sm_80. Try --device cpu.")
    dtype, length = choose_dtype(shape, first, options), context_length(shape, options)
    parallel, gpu, exchange = options.parallel, first.kind == "cuda", traffic.exchanges(shape, options)
    step_tokens = min(options.max_num_batched_tokens, rows * length)
    graphs = gpu and not options.enforce_eager
    padded = traffic.padded_tokens(options, rows, graphs) if exchange else step_tokens
    graph_tokens = min(step_tokens if shape.pooler else GRAPH_TOKENS, padded) if graphs else 0
    mapped = mapped and gpu and first.link != "PCIe"  # which has no atomics between GPUs
    cache = cache_layout(shape, options)
    caching = options.enable_prefix_caching and not shape.has_encoder  # whose states depend on all of the prompt
    shares = gpu and options.enable_shared_attention and caching and rows > 1
    shares = shares and None in cache.windows and not shape.latent
    snapshots = max(4, rows // 4) if shape.delta and options.enable_prefix_caching else 0
    sizes = EngineSizes(
        length, rows, step_tokens, graph_tokens, traffic.peer_tokens(shape, options, mapped), cache, snapshots
    )
    eight_bit = eight_bit_codes(first, options.quantize_activations)
    memory = [
        rank_memory(shape, shard, parallel, dtype, sizes, gpu, eight_bit) for shard in shard_model(shape, parallel)
    ]
    spare = []
    for rank, device in zip(memory, hardware, strict=True):
        check_weights_fit(rank, device.memory_bytes, device.name, options)
        left = device.memory_bytes * (options.gpu_memory_utilization if device.kind == "cuda" else 1) - rank.fixed
        # Where the host lives in the same memory, it keeps half of what the model leaves.
        spare.append(int(left / (2 if device.shares_host_memory else 1)))
    room = min(left // rank.token for left, rank in zip(spare, memory, strict=True))
    kernels = choose_kernels(shape, first, dtype, exchange, options.quantize_activations)
    if parallel.tp_size > 1:
        kernels["all_reduce"] = traffic.choose_all_reduce(shape, options, dtype, sizes.peer_tokens)
    if host_tokens := _host_tokens(options, max(rank.token for rank in memory)):
        kernels["copy_pages"] = [choose_page_copy(first)]
    plan = EnginePlan(
        dtype, length, rows, step_tokens, room, graph_tokens, sizes.peer_tokens, padded,
        traffic.overlap_tokens(shape, options), kernels, memory, cache, host_tokens, shares, eight_bit, snapshots,
        caching,
    )  # fmt: skip
    return plan, spare


def _host_tokens(options: EngineOptions, token_bytes: int) -> int:
    page_gib = token_bytes * options.page_size / GIB
    if 0 < options.host_cache_gib < page_gib:
        raise ConfigError(f"--host-cache-gib is {options.host_cache_gib:g}, and one page takes {page_gib:.3g}.")
    return int(options.host_cache_gib / page_gib) * options.page_size


def check_weights_fit(rank: RankMemory, available: int, device: str, options: EngineOptions) -> None:
    if rank.weights > available:
        smaller = "a smaller model" if rank.quantized else "--quantization fp8"
        raise ConfigError(
            f"{options.model} needs {rank.weights / GIB:.1f} GiB of weights on each rank, and {device} has "
            f"{available / GIB:.1f} GiB free. Try a larger --tp or --pp on more devices, or {smaller}."
        )


def fit_cache(plan: EnginePlan, options: EngineOptions, room: int) -> EnginePlan:
    """The plan with a cache of whole pages and at most `room` tokens, and no request longer than that."""
    if not plan.cache.windows:
        return replace(plan, cache_tokens=0)
    size, room = options.page_size, max(0, room)
    tokens = max(0, min(room, plan.cache_tokens)) // size * size
    if options.kv_cache_tokens and (tokens := -(-options.kv_cache_tokens // size) * size) > room:
        raise ConfigError(f"--kv-cache-tokens is {options.kv_cache_tokens}, and the free memory holds only {room}.")
    if (longest := plan.cache.longest(tokens, plan.max_model_len)) < (options.max_model_len or 1):
        raise ConfigError(
            f"Beside the weights there is room for {tokens} tokens of cache, too few for one request. "
            "Raise --gpu-memory-utilization or --tp, or lower --max-model-len or --max-num-batched-tokens."
        )
    return replace(plan, cache_tokens=tokens, max_model_len=longest)
