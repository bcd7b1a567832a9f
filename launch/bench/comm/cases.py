"""What each rank of `hocket bench comm` checks and times. The ranks of one scope work together; the others wait."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator

import torch
from msgspec.structs import replace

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
from hocket.runtime.planning.layouts import with_parallel_layout
from hocket.runtime.planning.planner import make_plan
from hocket.runtime.planning.traffic import PEER_TOKENS
from hocket.runtime.protocol.worker_messages import NewSlot, Sampling, StepPlan
from hocket.workers.context import WorkerContext
from hocket.workers.loading.weights import RandomSource, Weights
from hocket.workers.models.decoder import Decoder
from hocket.workers.runners.decoder import DecoderRunner
from hocket.workers.runners.graphs import Graphs

SECONDS, CHAINED = 0.1, 8  # for each figure; collectives in one graph


def scopes(nodes: list[str]) -> dict[str, list[int]]:
    """By name, the ranks of the fullest node, one rank of each node, and all; each only if it tells something new."""
    by_node = [[rank for rank, at in enumerate(nodes) if at == node] for node in dict.fromkeys(nodes)]
    found = {"within a node": max(by_node, key=len), "between nodes": [ranks[0] for ranks in by_node]}
    found = {name: ranks for name, ranks in found.items() if len(ranks) > 1}
    return found | ({"within and between nodes": list(range(len(nodes)))} if len(found) > 1 else {})


def measure(worker: WorkerContext) -> None:
    """A worker's job."""
    assert worker.world
    found, figures, notes = scopes([endpoint.node for endpoint in worker.join.endpoints]), [], []
    checked = 0
    for name, ranks in found.items():
        group, pair = worker.world.group([ranks]), worker.world.group([(ranks[0], ranks[-1])])
        if worker.rank in ranks:
            cases = Cases(worker, group, f"{len(ranks)} ranks {name}")
            if name == "within a node" and worker.device.type == "cuda":
                notes += cases.map_peers()
            checked += cases.check(pair)
            timings = list(cases.all(pair))
            figures += timings if group.rank == 0 else []
        worker.barrier()
    worker.channel.send(Measured(worker.hardware, figures, notes, checked, worker.transports).to_message())
    worker.channel.receive()  # until the controller leaves


class Cases:
    def __init__(self, worker: WorkerContext, group: Group, scope: str) -> None:
        self._worker, self._group, self._scope, self._device = worker, group, scope, worker.device
        self._shape, self._dtype = worker.deployment.shape, getattr(torch, worker.join.dtype)
        self._add_and_norm = rms_norm if self._device.type == "cuda" else rms_norm_torch
        most = worker.deployment.options.max_num_batched_tokens
        self._tokens = [*(4**power for power in range(9) if 4**power < most), most]

    def map_peers(self) -> list[str]:
        trouble = map_peers(self._group, PEER_TOKENS, self._shape.hidden_size, self._dtype, self._device, 60)
        return [f"The fused all-reduce was left out: {trouble}."] if trouble and self._group.rank == 0 else []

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
        """It has a row for each rank."""
        return torch.zeros(self._group.size, -(-numbers // self._group.size), dtype=self._dtype, device=self._device)

    def _reductions(self) -> dict[str, Reduction]:
        reductions: dict[str, Reduction] = {"NCCL" if self._device.type == "cuda" else "gloo": all_reduce}
        if self._group.symmetric_buffer:
            reductions |= {"fused, one shot": one_shot_all_reduce, "fused, two shots": two_shot_all_reduce}
        return reductions

    def all(self, pair: Group) -> Iterator[Timing]:
        for tokens in self._sizes("Collectives"):
            yield from self._collectives(tokens, pair)
            yield from self._sums(tokens) if tokens <= PEER_TOKENS else ()
        if self._group.size <= self._shape.heads:
            yield from self._steps("Tensor", ParallelLayout(tp_size=self._group.size), Groups(tp=self._group))
        yield from self._steps("Expert", ParallelLayout(dp_size=self._group.size), Groups(ep=self._group))

    def _sizes(self, stage: str, least: int = 1) -> Iterator[int]:
        for done, tokens in enumerate(self._tokens):
            self._worker.progress(f"{stage}, {self._scope}", done, len(self._tokens))
            if tokens >= least:
                yield tokens

    def _collectives(self, tokens: int, pair: Group) -> Iterator[Timing]:
        """Bus bandwidth is the bytes that each rank must at least send, over the time."""
        group, others = self._group, (self._group.size - 1) / self._group.size
        x = self._buffer(tokens * self._shape.hidden_size)
        out = torch.empty_like(x)

        def there_and_back() -> None:
            for sender in (0, 1) if pair.size > 1 else ():
                (pair.start_send if pair.rank == sender else pair.start_receive)(x)()

        cases: list[tuple[str, Callable[[], object], int, float]] = [
            ("all-reduce", lambda: group.all_reduce(x), 1, 2 * others),
            ("all-gather", lambda: group.gather_columns(x[:1]), 1, others),
            ("all-to-all", lambda: group.start_all_to_all(out, x)(), 1, others),
            ("send", there_and_back, 2, 1),
        ]
        for name, run, calls, sent in cases:
            seconds = self._chained_seconds(run) / calls
            for value, unit in (seconds * 1e6, "µs"), (sent * x.nbytes / seconds / 1e9, "GB/s"):
                yield Timing(f"Collectives, {self._scope}", name, value, unit, x.nbytes, "bytes")

    def _sums(self, tokens: int) -> Iterator[Timing]:
        x, part = torch.zeros(2, tokens, self._shape.hidden_size, dtype=self._dtype, device=self._device)
        norm = Norm(torch.ones_like(x[0]), 1e-6)
        ways = self._reductions()

        def run(name: str) -> None:
            ways[name](part, self._group, self._add_and_norm)(x, norm, None)

        for name in ways:
            seconds = self._chained_seconds(functools.partial(run, name))
            yield Timing(f"Sum, residual and norm, {self._scope}", name, seconds * 1e6, "µs", tokens, "tokens")

    def _steps(self, kind: str, parallel: ParallelLayout, groups: Groups) -> Iterator[Timing]:
        """Whole steps of the engine's own runner, in which each lane computes one prompt."""
        worker, shape, most = self._worker, self._shape, self._tokens[-1]
        shape = shape if parallel.dp_size > 1 else replace(shape, experts=None)
        weights, size = Weights(RandomSource(), self._device, self._dtype), worker.deployment.options.page_size
        model = Decoder(weights, shape, shard_model(shape, parallel)[self._group.rank], most)
        generator, pages = (
            torch.Generator().manual_seed(self._group.rank // parallel.tp_size),
            list(range(-(-most // size))),
        )
        prompt = NewSlot(
            0, torch.randint(shape.vocab_size, (most,), generator=generator).tolist(), most, Sampling(), [pages]
        )
        for overlap in "off", "on":
            options = dataclasses.replace(
                with_parallel_layout(worker.deployment.options, parallel),
                overlap=overlap, disable_custom_all_reduce=True, max_num_seqs=1, kv_cache_tokens=len(pages) * size,
            )  # fmt: skip
            runner = DecoderRunner(
                model, make_plan(shape, [worker.hardware] * parallel.ranks, options), options, groups
            )
            if self._device.type == "cuda":
                compiling = functools.partial(worker.progress, "Compiling kernels")
                warm_up(runner.warm_up_steps, model.device, compiling, self._line_up)
            runner.allocate_cache(len(pages))
            if self._device.type == "cuda":
                runner.capture_graphs(functools.partial(worker.progress, "Capturing graphs"))
            runner.run(StepPlan([0], [0], [1], [], [prompt]))
            for tokens in self._sizes(f"{kind} parallelism with overlap {overlap}", least=16):
                step = StepPlan([0], [0], [tokens], [])
                layer = self._seconds(functools.partial(runner.run, step)) / shape.layers
                subject = f"{kind}-parallel layer, {self._scope}"
                yield Timing(subject, f"overlap {overlap}", layer * 1e6, "µs", tokens, "tokens")

    def _chained_seconds(self, run: Callable[[], object]) -> float:
        """On a GPU from a graph, as the engine runs it: launches would take longer than a small collective."""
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
        """The mean of as many calls as take about SECONDS, after one that warms up and sets that number."""

        def timed(calls: int) -> float:
            self._line_up()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            return (time.perf_counter() - start) / calls

        each = self._group.all_reduce(torch.tensor(round(timed(1) * 1e9), device=self._device)).item() / 1e9
        return timed(math.ceil(SECONDS * self._group.size / each))

    def _line_up(self) -> None:
        self._group.all_reduce(torch.zeros(1, device=self._device)).item()
