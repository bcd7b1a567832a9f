"""A worker's job: load a shard, then run whatever steps the controller sends."""

import functools
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from hocket.kernels.device.info import enter_device
from hocket.kernels.device.precompile import warm_up
from hocket.runtime.errors import ConfigError, EngineError
from hocket.runtime.model.parallel_layout import Grid
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.planning.memory import GRAPH_BYTES_A_LAYER
from hocket.runtime.planning.planner import Plan, check_weights_fit
from hocket.runtime.protocol.worker_messages import Allocated, AskLoad, ExpertLoad, Loaded, StepMasks
from hocket.workers.context import Member
from hocket.workers.device import free_bytes
from hocket.workers.kv_cache.host import check_host_cache_fits
from hocket.workers.loading.weights import SafetensorsSource, Weights, open_source
from hocket.workers.models.decoder import Decoder
from hocket.workers.models.encoder import Encoder
from hocket.workers.models.encoder_decoder import EncoderDecoder
from hocket.workers.runners.decoder import Runner
from hocket.workers.runners.encoder_decoder import EncodingRunner
from hocket.workers.runners.pooling import PoolingRunner
from hocket.workers.runners.results import PendingResult

MARGIN_BYTES = 256 * 2**20  # for kernels that cuBLAS and torch load late


def work(member: Member) -> None:
    model, runner = _start(member)
    reports = model.shard.last and member.links.parts.rank == 0
    early: deque[Any] = deque()  # messages that came before a step's masks

    def await_masks() -> list[bytes]:
        while not isinstance(message := member.channel.receive(), StepMasks):
            early.append(message)
        return message.masks

    if isinstance(runner, Runner):
        runner.await_masks = await_masks
    # One thread sends the results, so that they stay in order.
    with ThreadPoolExecutor(1, "hocket-results", enter_device, (member.device,)) as results:
        while True:
            match message := early.popleft() if early else member.channel.receive():
                case AskLoad():
                    loads = {layer: load.tolist() for layer, load in model.expert_loads().items()}
                    results.submit(member.channel.send, ExpertLoad(message.id, loads))
                case _:
                    _check_peers(member)
                    pending = runner.run(message)
                    if reports:
                        results.submit(_deliver, member, pending)


def _deliver(member: Member, pending: PendingResult) -> None:
    try:
        result = pending.wait()
        _check_peers(member)
        member.channel.send(result)
    except ConnectionError:
        pass
    except Exception as error:
        member.report(error)


def _check_peers(member: Member) -> None:
    if (box := member.links.parts.mailbox) and box.stalled:
        raise EngineError(f"Rank {member.rank} waited over {box.patience / 1000:g} s for another: a rank is stuck.")


def _start(member: Member) -> tuple[Decoder | Encoder, Runner | PoolingRunner]:
    options, device, hardware = member.deployment.options, member.device, member.hardware
    plan: Plan = member.channel.receive().plan
    memory = plan.memory[member.rank]
    check_weights_fit(memory, free_bytes(device, hardware), hardware.name, options)
    nodes = [endpoint.node for endpoint in member.join.endpoints]
    check_host_cache_fits(plan.host_tokens * memory.token, nodes.count(nodes[member.rank]))
    try:
        model, weight_bytes = _load_model(member, plan)
        runner: Runner | PoolingRunner = classes_for(model.shape)[1](model, plan, options, member.links)
        if device.type == "cuda":
            warm_up(runner.rehearse, device, functools.partial(member.progress, "Compiling kernels"), member.barrier)
            torch.cuda.empty_cache()
        member.barrier()  # Ranks that share memory measure it together.
        spare = free_bytes(device, hardware) // member.join.sharers - memory.activations - memory.graphs - MARGIN_BYTES
        if plan.shares_pages and plan.graph_tokens:  # Such steps' graphs come late too.
            spare -= GRAPH_BYTES_A_LAYER * len(model.shard.layers)
        member.channel.send(Loaded(spare // memory.token, weight_bytes))

        pages = member.channel.receive().pages
        if isinstance(runner, Runner):
            runner.allocate_cache(pages)
            if plan.cache.rotated:
                member.barrier()
                runner.calibrate()
        progress = functools.partial(member.progress, "Capturing graphs")
        graphs = runner.capture_graphs(progress) if plan.graph_tokens else 0
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"{options.model} does not fit in the free memory of {hardware.name}. Try a larger --tp, or a lower "
            "--max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization."
        ) from None
    member.channel.send(Allocated(graphs, runner.tile_tokens))
    return model, runner


def classes_for(shape: ModelShape) -> tuple[type[Decoder | Encoder], Any]:
    """The model's, and its runner's."""
    if shape.pooler:
        return Encoder, PoolingRunner
    return (EncoderDecoder, EncodingRunner) if shape.encoder else (Decoder, Runner)


def _load_model(member: Member, plan: Plan) -> tuple[Decoder | Encoder, int]:
    shape = member.deployment.shape
    dtype = getattr(torch, plan.dtype)
    model_class = classes_for(shape)[0]
    shard = shard_model(shape, member.deployment.options.grid)[member.rank]
    total = plan.memory[member.rank].weights

    def progress(loaded: int) -> None:
        member.progress("Loading weights", min(loaded, total), total)

    with open_source(member.deployment.weights, shape) as source:
        if isinstance(source, SafetensorsSource):
            # A dry run checks every name and shape before any time goes into reading.
            model_class(Weights(source, torch.device("meta"), dtype), shape, shard_model(shape, Grid())[0], 0)
            source.check_all_used()
            source.start_reading_ahead(shard.layers)
        weights = Weights(source, member.device, dtype, progress, plan.eight_bit)
        model = model_class(weights, shape, shard, plan.max_model_len)
    return model, weights.bytes
