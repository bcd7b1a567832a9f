"""A worker's job: load a shard, then run whatever steps the controller sends."""

import functools
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from hocket.kernels.device.info import enter_device
from hocket.kernels.device.precompile import warm_up
from hocket.runtime.errors import ConfigError, EngineError
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.planning.memory import GRAPH_BYTES_A_LAYER
from hocket.runtime.planning.planner import EnginePlan, check_weights_fit
from hocket.runtime.protocol.worker_messages import Allocated, ControlCall, Loaded, StepMasks
from hocket.workers.context import WorkerContext
from hocket.workers.control import ControlTarget, run_control_call
from hocket.workers.device import free_bytes
from hocket.workers.kv_cache.host import check_host_cache_fits
from hocket.workers.loading.weights import SafetensorsSource, Weights, open_source
from hocket.workers.models.decoder import Decoder
from hocket.workers.models.encoder import Encoder
from hocket.workers.models.encoder_decoder import EncoderDecoder
from hocket.workers.runners.decoder import DecoderRunner
from hocket.workers.runners.encoder_decoder import EncoderDecoderRunner
from hocket.workers.runners.pooling import PoolingRunner
from hocket.workers.runners.results import PendingResult

MARGIN_BYTES = 256 * 2**20  # for kernels that cuBLAS and torch load late


def work(worker: WorkerContext) -> None:
    model, runner = _start(worker)
    reports = model.shard.last and worker.groups.tp.rank == 0
    early: deque[Any] = deque()  # messages that came before a step's masks

    def await_masks() -> list[bytes]:
        while not isinstance(message := worker.channel.receive(), StepMasks):
            early.append(message)
        return message.masks

    if isinstance(runner, DecoderRunner):
        runner.await_masks = await_masks
    # One thread sends the results, so that they stay in order.
    with ThreadPoolExecutor(1, "hocket-results", enter_device, (worker.device,)) as results:
        while True:
            match message := early.popleft() if early else worker.channel.receive():
                case ControlCall():
                    reply = run_control_call(message, ControlTarget(worker.rank, worker.groups, model))
                    results.submit(worker.channel.send, reply)
                case _:
                    _check_peers(worker)
                    pending = runner.run(message)
                    if reports:
                        results.submit(_deliver, worker, pending)


def _deliver(worker: WorkerContext, pending: PendingResult) -> None:
    try:
        result = pending.wait()
        _check_peers(worker)
        worker.channel.send(result)
    except ConnectionError:
        pass
    except Exception as error:
        worker.report(error)


def _check_peers(worker: WorkerContext) -> None:
    if (box := worker.groups.tp.symmetric_buffer) and box.stalled:
        raise EngineError(f"Rank {worker.rank} waited over {box.patience / 1000:g} s for another: a rank is stuck.")


def _start(worker: WorkerContext) -> tuple[Decoder | Encoder, DecoderRunner | PoolingRunner]:
    options, device, hardware = worker.deployment.options, worker.device, worker.hardware
    plan: EnginePlan = worker.channel.receive().plan
    memory = plan.memory[worker.rank]
    check_weights_fit(memory, free_bytes(device, hardware), hardware.name, options)
    nodes = [endpoint.node for endpoint in worker.join.endpoints]
    check_host_cache_fits(plan.host_tokens * memory.token, nodes.count(nodes[worker.rank]))
    try:
        model, weight_bytes = _load_model(worker, plan)
        runner: DecoderRunner | PoolingRunner = classes_for(model.shape)[1](model, plan, options, worker.groups)
        if device.type == "cuda":
            warm_up(
                runner.warm_up_steps, device, functools.partial(worker.progress, "Compiling kernels"), worker.barrier
            )
            torch.cuda.empty_cache()
        worker.barrier()  # Ranks that share memory measure it together.
        spare = free_bytes(device, hardware) // worker.join.sharers - memory.activations - memory.graphs - MARGIN_BYTES
        if plan.shares_pages and plan.graph_tokens:  # Such steps' graphs come late too.
            spare -= GRAPH_BYTES_A_LAYER * len(model.shard.layers)
        worker.channel.send(Loaded(spare // memory.token, weight_bytes))

        pages = worker.channel.receive().pages
        if isinstance(runner, DecoderRunner):
            runner.allocate_cache(pages)
            if plan.cache.rotated:
                worker.barrier()
                runner.calibrate()
        progress = functools.partial(worker.progress, "Capturing graphs")
        graphs = runner.capture_graphs(progress) if plan.graph_tokens else 0
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"{options.model} does not fit in the free memory of {hardware.name}. Try a larger --tp, or a lower "
            "--max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization."
        ) from None
    worker.channel.send(Allocated(graphs, runner.tile_tokens))
    return model, runner


def classes_for(shape: ModelShape) -> tuple[type[Decoder | Encoder], Any]:
    """The model's, and its runner's."""
    if shape.pooler:
        return Encoder, PoolingRunner
    return (EncoderDecoder, EncoderDecoderRunner) if shape.encoder else (Decoder, DecoderRunner)


def _load_model(worker: WorkerContext, plan: EnginePlan) -> tuple[Decoder | Encoder, int]:
    shape = worker.deployment.shape
    dtype = getattr(torch, plan.dtype)
    model_class = classes_for(shape)[0]
    shard = shard_model(shape, worker.deployment.options.parallel)[worker.rank]
    total = plan.memory[worker.rank].weights

    def progress(loaded: int) -> None:
        worker.progress("Loading weights", min(loaded, total), total)

    with open_source(worker.deployment.weights, shape) as source:
        if isinstance(source, SafetensorsSource):
            # A dry run checks every name and shape before any time goes into reading.
            model_class(Weights(source, torch.device("meta"), dtype), shape, shard_model(shape, ParallelLayout())[0], 0)
            source.check_all_used()
            source.start_reading_ahead(shard.layers)
        weights = Weights(source, worker.device, dtype, progress, plan.eight_bit)
        model = model_class(weights, shape, shard, plan.max_model_len)
    return model, weights.bytes
