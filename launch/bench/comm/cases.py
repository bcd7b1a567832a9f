"""What each rank of `hocket bench comm` checks and times. The ranks of one scope work together; the others wait."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from hocket.comm.all_reduce import all_reduce, one_shot_all_reduce, two_shot_all_reduce
from hocket.comm.checks import Check, WrongResult
from hocket.comm.groups import Groups
from hocket.comm.process_group import Group
from hocket.comm.symmetric_memory import map_peers
from hocket.kernels.device.precompile import warm_up
from hocket.kernels.norm import Norm, rms_norm, rms_norm_torch
from hocket.launch.bench.comm.checks import LARGE_BYTES, Reduction, collective_checks, sum_check, verify_everywhere
from hocket.launch.bench.comm.results import Measured, Timing
from hocket.runtime.errors import EngineError
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.layouts import with_parallel_layout
from hocket.runtime.planning.planner import make_plan
from hocket.runtime.planning.traffic import PEER_TOKENS
from hocket.runtime.protocol.worker_messages import NewSlot, Sampling, StepPlan
from hocket.workers.context import WorkerContext
from hocket.workers.loading.weights import RandomSource, Weights
from hocket.workers.models.decoder import Decoder
from hocket.workers.runners.decoder import DecoderRunner
from hocket.workers.runners.graphs import Graphs

SECONDS = 0.1  # Each figure is measured for about this long.
CHAINED = 8  # A graph holds this many collectives, one after another.
PEER_WAIT_SECONDS = 60


class _Collective(NamedTuple):
    name: str
    run: Callable[[], object]
    num_calls: int  # One `run` makes this many.
    traffic: float  # Each rank must send at least this many times the buffer's bytes.


def scopes(nodes: list[str]) -> dict[str, list[int]]:
    """Returns the sets of ranks to measure, by name. `nodes` has each rank's node.

    They are the ranks of the fullest node, one rank of each node, and all ranks. A set is left out if it has only one
    rank, or would repeat another.
    """
    by_node: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        by_node.setdefault(node, []).append(rank)
    candidates = {
        "within a node": max(by_node.values(), key=len),
        "between nodes": [ranks[0] for ranks in by_node.values()],
    }
    found = {name: ranks for name, ranks in candidates.items() if len(ranks) > 1}
    if len(found) > 1:
        found["within and between nodes"] = list(range(len(nodes)))
    return found


def measure(worker: WorkerContext) -> None:
    """A worker's job."""
    assert worker.world
    figures: list[Timing] = []
    notes: list[str] = []
    num_checked = 0
    for name, ranks in scopes([endpoint.node for endpoint in worker.join.endpoints]).items():
        group = worker.world.group([ranks])
        pair = worker.world.group([(ranks[0], ranks[-1])])
        if worker.rank in ranks:
            cases = Cases(worker, group, scope=f"{len(ranks)} ranks {name}")
            if name == "within a node" and worker.device.type == "cuda":
                notes += cases.map_peers()
            num_checked += cases.check(pair)
            timings = list(cases.all(pair))
            if group.rank == 0:
                figures += timings
        worker.barrier()
    measured = Measured(
        hardware=worker.hardware, figures=figures, notes=notes, checks=num_checked, transports=worker.transports
    )
    worker.channel.send(measured.to_message())
    worker.channel.receive()  # It raises when the controller leaves.


class Cases:
    """One rank's checks and timings within one scope."""

    def __init__(self, worker: WorkerContext, group: Group, scope: str) -> None:
        self._worker = worker
        self._group = group
        self._scope = scope
        self._device = worker.device
        self._shape = worker.deployment.shape
        self._dtype = getattr(torch, worker.join.dtype)
        self._add_and_norm = rms_norm if self._device.type == "cuda" else rms_norm_torch
        max_tokens = worker.deployment.options.max_num_batched_tokens
        self._tokens = [4**power for power in range(9) if 4**power < max_tokens] + [max_tokens]

    def map_peers(self) -> list[str]:
        """Sets up the fused all-reduce. If that fails, the first rank returns a note for the report."""
        hidden_size = self._shape.hidden_size
        reason = map_peers(self._group, PEER_TOKENS, hidden_size, self._dtype, self._device, PEER_WAIT_SECONDS)
        if reason and self._group.rank == 0:
            return [f"The fused all-reduce was left out: {reason}."]
        return []

    def check(self, pair: Group) -> int:
        """Returns how many results were right. It raises at the first that is not."""
        try:
            return sum(map(verify_everywhere, self._checks(pair)))
        except WrongResult as error:
            raise EngineError(f"Among {self._scope}, on rank {self._worker.rank}, {error}.") from None

    def _checks(self, pair: Group) -> Iterator[Check]:
        for tokens in self._sizes("Checking results"):
            yield from collective_checks(self._group, pair, self._buffer(tokens * self._shape.hidden_size))
            if tokens <= PEER_TOKENS:
                hidden_states = torch.empty(tokens, self._shape.hidden_size, dtype=self._dtype, device=self._device)
                for name, reduction in self._reductions().items():
                    yield sum_check(name, reduction, self._group, self._add_and_norm, hidden_states)
        large = self._buffer(LARGE_BYTES[self._device.type] // self._dtype.itemsize)
        yield from collective_checks(self._group, pair, large)

    def _buffer(self, numbers: int) -> torch.Tensor:
        """Returns room for at least that many numbers, with a row for each rank."""
        row_length = math.ceil(numbers / self._group.size)
        return torch.zeros(self._group.size, row_length, dtype=self._dtype, device=self._device)

    def _reductions(self) -> dict[str, Reduction]:
        reductions: dict[str, Reduction] = {"NCCL" if self._device.type == "cuda" else "gloo": all_reduce}
        if self._group.symmetric_buffer:
            reductions |= {"fused, one shot": one_shot_all_reduce, "fused, two shots": two_shot_all_reduce}
        return reductions

    def all(self, pair: Group) -> Iterator[Timing]:
        for tokens in self._sizes("Collectives"):
            yield from self._collectives(tokens, pair)
            if tokens <= PEER_TOKENS:
                yield from self._sums(tokens)
        if self._group.size <= self._shape.heads:
            yield from self._steps("Tensor", ParallelLayout(tp_size=self._group.size), Groups(tp=self._group))
        yield from self._steps("Expert", ParallelLayout(dp_size=self._group.size), Groups(ep=self._group))

    def _sizes(self, stage: str, least: int = 1) -> Iterator[int]:
        for done, tokens in enumerate(self._tokens):
            self._worker.progress(f"{stage}, {self._scope}", done, len(self._tokens))
            if tokens >= least:
                yield tokens

    def _collectives(self, tokens: int, pair: Group) -> Iterator[Timing]:
        """Bus bandwidth is the bytes that each rank must at least send, divided by the time."""
        group = self._group
        peers_fraction = (group.size - 1) / group.size
        x = self._buffer(tokens * self._shape.hidden_size)
        out = torch.empty_like(x)

        def there_and_back() -> None:
            if pair.size == 1:
                return
            for sender in (0, 1):
                wait = pair.start_send(x) if pair.rank == sender else pair.start_receive(x)
                wait()

        collectives = [
            _Collective("all-reduce", lambda: group.all_reduce(x), num_calls=1, traffic=2 * peers_fraction),
            _Collective("all-gather", lambda: group.gather_columns(x[:1]), num_calls=1, traffic=peers_fraction),
            _Collective("all-to-all", lambda: group.start_all_to_all(out, x)(), num_calls=1, traffic=peers_fraction),
            _Collective("send", there_and_back, num_calls=2, traffic=1),
        ]
        subject = f"Collectives, {self._scope}"
        for collective in collectives:
            seconds = self._chained_seconds(collective.run) / collective.num_calls
            bandwidth = collective.traffic * x.nbytes / seconds
            yield Timing(subject, collective.name, seconds * 1e6, unit="µs", size=x.nbytes, size_unit="bytes")
            yield Timing(subject, collective.name, bandwidth / 1e9, unit="GB/s", size=x.nbytes, size_unit="bytes")

    def _sums(self, tokens: int) -> Iterator[Timing]:
        residual, partial = torch.zeros(2, tokens, self._shape.hidden_size, dtype=self._dtype, device=self._device)
        norm = Norm(torch.ones_like(residual[0]), 1e-6)

        def run(reduction: Reduction) -> None:
            finish = reduction(partial, self._group, self._add_and_norm)
            finish(residual, norm, None)

        subject = f"Sum, residual and norm, {self._scope}"
        for name, reduction in self._reductions().items():
            seconds = self._chained_seconds(functools.partial(run, reduction))
            yield Timing(subject, name, seconds * 1e6, unit="µs", size=tokens, size_unit="tokens")

    def _steps(self, kind: str, parallel: ParallelLayout, groups: Groups) -> Iterator[Timing]:
        """Times whole steps of the engine's own runner, in which each dp rank prefills one prompt."""
        max_tokens = self._tokens[-1]
        shape = self._shape if parallel.dp_size > 1 else self._shape.without_experts()
        weights = Weights(RandomSource(), self._device, self._dtype)
        model = Decoder(weights, shape, shard_model(shape, parallel)[self._group.rank], max_tokens)
        num_pages = math.ceil(max_tokens / self._worker.deployment.options.page_size)
        dp_rank = self._group.rank // parallel.tp_size
        token_ids = torch.randint(shape.vocab_size, (max_tokens,), generator=torch.Generator().manual_seed(dp_rank))
        prompt = NewSlot(
            slot=0,
            token_ids=token_ids.tolist(),
            prompt_length=max_tokens,
            sampling=Sampling(),
            pages=[list(range(num_pages))],
        )
        subject = f"{kind}-parallel layer, {self._scope}"
        for overlap in ("off", "on"):
            base = with_parallel_layout(self._worker.deployment.options, parallel)
            options = dataclasses.replace(
                base,
                overlap=overlap,
                disable_custom_all_reduce=True,
                max_num_seqs=1,
                kv_cache_tokens=num_pages * base.page_size,
            )
            runner = self._start_runner(model, options, groups, num_pages)
            runner.run(StepPlan(slots=[0], starts=[0], counts=[1], samples=[], new_slots=[prompt]))
            for tokens in self._sizes(f"{kind} parallelism with overlap {overlap}", least=16):
                step = StepPlan(slots=[0], starts=[0], counts=[tokens], samples=[])
                seconds = self._seconds(functools.partial(runner.run, step)) / shape.layers
                yield Timing(subject, f"overlap {overlap}", seconds * 1e6, unit="µs", size=tokens, size_unit="tokens")

    def _start_runner(self, model: Decoder, options: EngineOptions, groups: Groups, num_pages: int) -> DecoderRunner:
        worker = self._worker
        plan = make_plan(model.shape, [worker.hardware] * options.parallel.ranks, options)
        runner = DecoderRunner(model, plan, options, groups)
        if self._device.type == "cuda":
            compiling = functools.partial(worker.progress, "Compiling kernels")
            warm_up(runner.warm_up_steps, model.device, compiling, self._line_up)
        runner.allocate_cache(num_pages)
        if self._device.type == "cuda":
            runner.capture_graphs(functools.partial(worker.progress, "Capturing graphs"))
        return runner

    def _chained_seconds(self, run: Callable[[], object]) -> float:
        """On a GPU this replays a graph, as the engine does, since a launch takes longer than a small collective."""
        if self._device.type == "cpu":
            return self._seconds(run)

        def chain() -> torch.Tensor:
            for _ in range(CHAINED):
                run()
            return torch.zeros(1, device=self._device)

        run()
        graphs = Graphs()
        graphs.capture(0, chain)
        return self._seconds(lambda: graphs.replay(0)) / CHAINED

    def _seconds(self, run: Callable[[], object]) -> float:
        """Returns the mean of as many calls as take about SECONDS. A first call warms up, and sets their number."""

        def timed(calls: int) -> float:
            self._line_up()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / calls

        # All ranks must make the same number of calls, so they go by the mean of their first times.
        nanoseconds = torch.tensor(round(timed(1) * 1e9), device=self._device)
        mean_seconds = self._group.all_reduce(nanoseconds).item() / 1e9 / self._group.size
        return timed(math.ceil(SECONDS / mean_seconds))

    def _line_up(self) -> None:
        self._group.all_reduce(torch.zeros(1, device=self._device)).item()
