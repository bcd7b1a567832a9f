"""A worker's job: it loads its shard of the model, and then runs whatever steps the controller sends."""

import functools
import gc
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from hocket.kernels.device.info import enter_device
from hocket.kernels.device.precompile import warm_up
from hocket.runtime.errors import ConfigError, EngineError
from hocket.runtime.model.drafters.speculation import Speculation
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.planning.memory import GRAPH_BYTES_A_LAYER
from hocket.runtime.planning.planner import EnginePlan, check_weights_fit
from hocket.runtime.protocol.channel import Channel
from hocket.runtime.protocol.worker_messages import (
    Allocate,
    Allocated,
    ControlCall,
    Loaded,
    LoadWeights,
    Message,
    StepMasks,
    StepPlan,
)
from hocket.workers.context import WorkerContext
from hocket.workers.control import ControlTarget, run_control_call
from hocket.workers.device import free_bytes
from hocket.workers.drafters.loading import UnreadableDrafterError, open_drafter
from hocket.workers.drafters.protocol import Drafter
from hocket.workers.kv_cache.host import check_host_cache_fits
from hocket.workers.loading.weights import SafetensorsSource, Weights, open_source
from hocket.workers.models.decoder import Decoder
from hocket.workers.models.protocol import Model
from hocket.workers.runners.results import PendingResult
from hocket.workers.runners.runner import Runner
from hocket.workers.runners.table import AnyModel, model_class_for, runner_for

MARGIN_BYTES = 256 * 2**20  # This much memory is left free for the kernels that cuBLAS and torch load late.


class _LoadedShard(NamedTuple):
    model: AnyModel
    drafter: Drafter | None  # Only the last stage has one.
    weight_bytes: int  # Those of both.


class _Inbox:
    """Hands out the controller's messages in order, except that a step's grammar masks overtake the others."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._overtaken: deque[Message] = deque()

    def receive(self) -> Message:
        message: Message = self._overtaken.popleft() if self._overtaken else self._channel.receive()
        return message

    def await_masks(self) -> list[list[bytes]]:
        while True:
            message = self._channel.receive()
            if isinstance(message, StepMasks):
                return message.masks
            self._overtaken.append(message)


def work(worker: WorkerContext) -> None:
    """Runs until the controller leaves, which raises ConnectionError."""
    inbox = _Inbox(worker.channel)
    model, runner = _start(worker, inbox)
    control_target = ControlTarget(rank=worker.rank, groups=worker.groups, model=model)
    # All tp ranks of the last stage sample the same tokens, so the first one reports them.
    reports_results = model.shard.last and worker.groups.tp.rank == 0
    # Another thread waits for the device, while this one launches the next step. A single one keeps results in order.
    with ThreadPoolExecutor(1, "hocket-results", enter_device, (worker.device,)) as sender:
        while True:
            message = inbox.receive()
            match message:
                case StepPlan():
                    _check_peers(worker)
                    pending = runner.run(message)
                    if reports_results:
                        sender.submit(_send_result, worker, pending)
                case ControlCall():
                    sender.submit(worker.channel.send, run_control_call(message, control_target))


def _send_result(worker: WorkerContext, pending: PendingResult) -> None:
    try:
        result = pending.wait()
        _check_peers(worker)
        worker.channel.send(result)
    except ConnectionError:
        pass  # The main thread also notices that the controller has left.
    except Exception as error:
        worker.report(error)


def _check_peers(worker: WorkerContext) -> None:
    """Raises if the fused all-reduce has given up on another rank, since the results are wrong from then on."""
    buffer = worker.groups.tp.symmetric_buffer
    if buffer and buffer.stalled:
        seconds = buffer.patience / 1000
        raise EngineError(f"Rank {worker.rank} waited over {seconds:g} s for another: a rank is stuck.")


def _start(worker: WorkerContext, inbox: _Inbox) -> tuple[Model, Runner]:
    """Answers the controller's LoadWeights and Allocate. A second LoadWeights has a plan without the drafter."""
    options = worker.deployment.options
    message: LoadWeights | Allocate = worker.channel.receive()
    try:
        while isinstance(message, LoadWeights):
            started = _load_and_warm_up(worker, inbox, message.plan)
            message = worker.channel.receive()
            if isinstance(message, LoadWeights):
                started = None
                gc.collect()
                torch.cuda.empty_cache()
        assert started
        model, runner = started
        capturing = functools.partial(worker.progress, "Capturing graphs")
        num_graphs = runner.prepare(message.pages, worker.barrier, capturing)
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"{options.model} does not fit in the free memory of {worker.hardware.name}. Try a larger --tp, or a lower "
            "--max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization."
        ) from None
    worker.channel.send(Allocated(graphs=num_graphs, tile_tokens=runner.tile_tokens))
    return model, runner


def _load_and_warm_up(worker: WorkerContext, inbox: _Inbox, plan: EnginePlan) -> tuple[Model, Runner] | None:
    """Answers one LoadWeights. It returns None if a drafter that nobody asked for cannot be read."""
    options = worker.deployment.options
    speculation = worker.deployment.speculation if plan.drafter else None
    _check_memory(worker, plan)
    try:
        model, drafter, weight_bytes = _load_shard(worker, plan, speculation)
    except UnreadableDrafterError as error:
        if not (speculation and speculation.automatic):
            raise ConfigError(f"The drafter cannot be loaded. {error}") from None
        worker.channel.send(Loaded(room=0, weight_bytes=0, drafter_error=str(error)))
        return None
    runner = runner_for(model, plan, options, worker.groups, inbox.await_masks, speculation, drafter)
    if worker.device.type == "cuda":
        compiling = functools.partial(worker.progress, "Compiling kernels")
        warm_up(runner.warm_up_steps, worker.device, compiling, worker.barrier)
        torch.cuda.empty_cache()
    worker.barrier()  # Ranks that share memory must measure it at the same time.
    room = _room_for_cache(worker, plan, num_layers=len(model.shard.layers))
    worker.channel.send(Loaded(room=room, weight_bytes=weight_bytes))
    return model, runner


def _check_memory(worker: WorkerContext, plan: EnginePlan) -> None:
    """Fails before any time goes into loading, if the weights or the host cache cannot fit."""
    memory = plan.memory[worker.rank]
    free = free_bytes(worker.device, worker.hardware)
    check_weights_fit(memory, free, worker.hardware.name, worker.deployment.options)
    nodes = [endpoint.node for endpoint in worker.join.endpoints]
    check_host_cache_fits(bytes_per_rank=plan.host_tokens * memory.token, num_ranks=nodes.count(nodes[worker.rank]))


def _room_for_cache(worker: WorkerContext, plan: EnginePlan, num_layers: int) -> int:
    """Returns how many tokens of KV cache fit in this rank's fraction of the memory that is free now."""
    memory = plan.memory[worker.rank]
    spare_bytes = free_bytes(worker.device, worker.hardware) // worker.join.ranks_on_device
    spare_bytes -= memory.activations + memory.graphs + MARGIN_BYTES
    if plan.shares_pages and plan.graph_tokens:
        spare_bytes -= GRAPH_BYTES_A_LAYER * num_layers  # The graphs with cascade attention are captured later.
    return spare_bytes // memory.token - plan.spare_tokens


def _load_shard(worker: WorkerContext, plan: EnginePlan, speculation: Speculation | None) -> _LoadedShard:
    """Loads this rank's slices of the model and of the drafter."""
    shape = worker.deployment.shape
    dtype = getattr(torch, plan.dtype)
    model_class = model_class_for(shape)
    parallel = worker.deployment.options.parallel
    shard = shard_model(shape, parallel)[worker.rank]
    positions = plan.max_model_len + plan.lookahead
    total_bytes = plan.memory[worker.rank].weights

    def progress(loaded_bytes: int) -> None:
        worker.progress("Loading weights", min(loaded_bytes, total_bytes), total_bytes)

    # Every rank checks an automatic drafter, so that all of them agree on whether to go on.
    opens_drafter = shard.last or (speculation and speculation.automatic)
    with (
        open_source(worker.deployment.weights, shape) as source,
        open_drafter(speculation if opens_drafter else None, shape) as drafter_loader,
    ):
        if isinstance(source, SafetensorsSource):
            # A dry run of the whole model checks every name and shape, before any time goes into reading.
            (whole_model,) = shard_model(shape, ParallelLayout())
            meta_weights = Weights(source, torch.device("meta"), dtype)
            meta_model = model_class(meta_weights, shape, whole_model, 0)
            source.check_all_used()
            if drafter_loader:
                assert isinstance(meta_model, Decoder)
                drafter_loader.check(meta_model, meta_weights)
            source.start_reading_ahead(shard.layers)
        weights = Weights(source, worker.device, dtype, progress, plan.eight_bit)
        model = model_class(weights, shape, shard, positions)
        if not (drafter_loader and shard.last):
            return _LoadedShard(model=model, drafter=None, weight_bytes=weights.bytes)

        assert isinstance(model, Decoder)
        drafter, drafter_bytes = drafter_loader.load(
            model, weights, parallel, worker.rank, positions, lambda done: progress(weights.bytes + done)
        )
    return _LoadedShard(model=model, drafter=drafter, weight_bytes=weights.bytes + drafter_bytes)
