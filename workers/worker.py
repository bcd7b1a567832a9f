"""A worker's life: meet the controller, load a shard, then run whatever steps it sends."""

import contextlib
import functools
import os
import socket
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from hocket.comm.group import Group, join_group
from hocket.runtime.engine.channel import Address, Channel
from hocket.runtime.engine.worker_messages import Allocated, Deployment, Failure, Hello, Loaded, Progress, ToWorker
from hocket.runtime.errors import ConfigError, HocketError
from hocket.runtime.model.checkpoint import fetch_weights
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.planning.planner import Plan, check_weights_fit
from hocket.workers.device import describe, free_bytes, open_device
from hocket.workers.models.decoder import Decoder
from hocket.workers.results import PendingResult
from hocket.workers.runner import Runner
from hocket.workers.weights import RandomSource, SafetensorsSource, Weights

MARGIN_BYTES = 256 * 2**20  # for kernels that cuBLAS and torch load late


class Worker:
    def __init__(self, deployment: Deployment, rank: int, host: str, controller: Address) -> None:
        self._deployment, self._options, self._rank, self._host = deployment, deployment.options, rank, host
        self._channel = Channel.connect(controller, deployment.key, ToWorker)
        self._next_progress = 0.0

    def run(self) -> None:
        """Returns when the controller has left."""
        try:
            with torch.inference_mode():
                self._serve(self._start())
        except ConnectionError:
            pass
        except Exception as error:
            self._report(error)
            with contextlib.suppress(ConnectionError):
                while True:  # An exit now would reach the user before the reason does.
                    self._channel.receive()
        finally:
            self._channel.close()

    def _serve(self, runner: Runner) -> None:
        with ThreadPoolExecutor(1, "hocket-results") as results:
            while True:
                pending = runner.run(self._channel.receive())
                if self._rank == 0:
                    results.submit(self._deliver, pending)

    def _deliver(self, pending: PendingResult) -> None:
        try:
            self._channel.send(pending.wait())
        except ConnectionError:
            pass
        except Exception as error:
            self._report(error)

    def _start(self) -> Runner:
        options, rank, ranks = self._options, self._rank, self._options.tensor_parallel_size
        device = open_device(options.device, rank)
        hardware, device_id = describe(device)
        listener = socket.create_server((self._host, 0)) if rank == 0 and ranks > 1 else None
        port = listener.getsockname()[1] if listener else 0
        self._channel.send(Hello(rank, hardware, device_id, port, self._host, os.getpid()))

        load = self._channel.receive()
        if device.type == "cpu":
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // load.sharers))
        memory = load.plan.memory[rank]
        check_weights_fit(memory, free_bytes(device, hardware), hardware.name, options)
        group = join_group(rank, ranks, load.store, listener, device, load.sharers > 1, options.step_timeout)
        try:
            runner = Runner(self._load_model(load.plan, group, device), load.plan, options.page_size)
            if device.type == "cuda":
                runner.warm_up(functools.partial(self._progress, "Compiling kernels"))
                torch.cuda.empty_cache()
            group.all_reduce(torch.zeros(1, device=device)).item()  # Ranks that share memory measure it together.
            spare = free_bytes(device, hardware) // load.sharers - memory.activations - memory.graphs - MARGIN_BYTES
            self._channel.send(Loaded(spare // memory.token))

            runner.allocate_cache(self._channel.receive().pages)
            use_graphs = device.type == "cuda" and not options.enforce_eager
            graphs = runner.capture_graphs(functools.partial(self._progress, "Capturing graphs")) if use_graphs else 0
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"{options.model} does not fit in the free memory of {hardware.name}. Try a larger --tp, or a lower "
                "--max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization."
            ) from None
        self._channel.send(Allocated(graphs))
        return runner

    def _load_model(self, plan: Plan, group: Group, device: torch.device) -> Decoder:
        options, shape, dtype = self._options, self._deployment.shape, getattr(torch, plan.dtype)
        source: RandomSource | SafetensorsSource = RandomSource()
        if options.load_format != "dummy":
            source = SafetensorsSource(fetch_weights(options.model, Path(self._deployment.folder)))
            # A dry run checks every name and shape before any time goes into reading.
            Decoder(Weights(source, torch.device("meta"), dtype), shape, shard_model(shape, 1, False)[0], Group(), 0)
            source.check_all_used()
        shard = shard_model(shape, group.size, options.enable_expert_parallel)[group.rank]
        total = plan.memory[group.rank].weights
        weights = Weights(source, device, dtype, lambda n: self._progress("Loading weights", n * dtype.itemsize, total))
        return Decoder(weights, shape, shard, group, plan.max_model_len)

    def _progress(self, stage: str, done: int, total: int) -> None:
        if self._rank == 0 and (done == total or time.monotonic() > self._next_progress):
            self._next_progress = time.monotonic() + 0.1
            self._channel.send(Progress(stage, done, total))

    def _report(self, error: Exception) -> None:
        if not isinstance(error, HocketError):
            traceback.print_exception(error)
        with contextlib.suppress(OSError):
            self._channel.send(Failure.of(error, f"The worker of rank {self._rank}"))
