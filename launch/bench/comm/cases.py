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
from hocket.comm.groups import Links
from hocket.comm.process_group import Group
from hocket.comm.symmetric_memory import map_peers
from hocket.kernels.device.precompile import warm_up
from hocket.kernels.norm import Norm, rms_norm, rms_norm_twin
from hocket.launch.bench.comm.checks import LARGE_BYTES, Reduction, collective_checks, sum_check, verify_everywhere
from hocket.runtime.errors import EngineError
from hocket.runtime.model.parallel_layout import Grid
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.planning.layouts import with_grid
from hocket.runtime.planning.planner import make_plan
from hocket.runtime.planning.traffic import PEER_TOKENS
from hocket.runtime.protocol.worker_messages import Measured, NewRow, Sampling, StepPlan, Timing
from hocket.workers.context import Member
from hocket.workers.loading.weights import RandomSource, Weights
from hocket.workers.models.decoder import Decoder
from hocket.workers.runners.decoder import Runner
from hocket.workers.runners.graphs import Graphs

SECONDS, CHAINED = 0.1, 8  # for each figure; collectives in one graph


def scopes(nodes: list[str]) -> dict[str, list[int]]:
    """By name, the ranks of the fullest node, one rank of each node, and all; each only if it tells something new."""
    by_node = [[rank for rank, at in enumerate(nodes) if at == node] for node in dict.fromkeys(nodes)]
    found = {"within a node": max(by_node, key=len), "between nodes": [ranks[0] for ranks in by_node]}
    found = {name: ranks for name, ranks in found.items() if len(ranks) > 1}
    return found | ({"within and between nodes": list(range(len(nodes)))} if len(found) > 1 else {})


def measure(member: Member) -> None:
    """A worker's job."""
    assert member.world
    found, figures, notes = scopes([endpoint.node for endpoint in member.join.endpoints]), [], []
    checked = 0
    for name, ranks in found.items():
        group, pair = member.world.group([ranks]), member.world.group([(ranks[0], ranks[-1])])
        if member.rank in ranks:
            cases = Cases(member, group, f"{len(ranks)} ranks {name}")
            if name == "within a node" and member.device.type == "cuda":
                notes += cases.map_peers()
            checked += cases.check(pair)
            timings = list(cases.all(pair))
            figures += timings if group.rank == 0 else []
        member.barrier()
    member.channel.send(Measured(member.hardware, figures, notes, checked, member.transports))
    member.channel.receive()  # until the controller leaves


class Cases:
    def __init__(self, member: Member, group: Group, scope: str) -> None:
        self._member, self._group, self._scope, self._device = member, group, scope, member.device
        self._shape, self._dtype = member.deployment.shape, getattr(torch, member.join.dtype)
        self._add_and_norm = rms_norm if self._device.type == "cuda" else rms_norm_twin
        most = member.deployment.options.max_num_batched_tokens
        self._tokens = [*(4**power for power in range(9) if 4**power < most), most]

    def map_peers(self) -> list[str]:
        trouble = map_peers(self._group, PEER_TOKENS, self._shape.hidden, self._dtype, self._device, 60)
        return [f"The fused all-reduce was left out: {trouble}."] if trouble and self._group.rank == 0 else []

    def check(self, pair: Group) -> int:
        """Returns how many results were right. It raises at the first that is not."""
        try:
            return sum(map(verify_everywhere, self._checks(pair)))
        except WrongResult as error:
            raise EngineError(f"Among {self._scope}, on rank {self._member.rank}, {error}.") from None

    def _checks(self, pair: Group) -> Iterator[Check]:
        for tokens in self._sizes("Checking results"):
            yield from collective_checks(self._group, pair, self._buffer(tokens * self._shape.hidden))
            if tokens <= PEER_TOKENS:
                hidden_states = torch.empty(tokens, self._shape.hidden, dtype=self._dtype, device=self._device)
                for name, reduction in self._reductions().items():
                    yield sum_check(name, reduction, self._group, self._add_and_norm, hidden_states)
        large = self._buffer(LARGE_BYTES[self._device.type] // self._dtype.itemsize)
        yield from collective_checks(self._group, pair, large)

    def _buffer(self, numbers: int) -> torch.Tensor:
        """It has a row for each rank."""
        return torch.zeros(self._group.size, -(-numbers // self._group.size), dtype=self._dtype, device=self._device)

    def _reductions(self) -> dict[str, Reduction]:
        reductions: dict[str, Reduction] = {"NCCL" if self._device.type == "cuda" else "gloo": all_reduce}
        if self._group.mailbox:
            reductions |= {"fused, one shot": one_shot_all_reduce, "fused, two shots": two_shot_all_reduce}
        return reductions

    def all(self, pair: Group) -> Iterator[Timing]:
        for tokens in self._sizes("Collectives"):
            yield from self._collectives(tokens, pair)
            yield from self._sums(tokens) if tokens <= PEER_TOKENS else ()
        if self._group.size <= self._shape.heads:
            yield from self._steps("Tensor", Grid(parts=self._group.size), Links(parts=self._group))
        yield from self._steps("Expert", Grid(lanes=self._group.size), Links(lanes=self._group))

    def _sizes(self, stage: str, least: int = 1) -> Iterator[int]:
        for done, tokens in enumerate(self._tokens):
            self._member.progress(f"{stage}, {self._scope}", done, len(self._tokens))
            if tokens >= least:
                yield tokens

    def _collectives(self, tokens: int, pair: Group) -> Iterator[Timing]:
        """Bus bandwidth is the bytes that each rank must at least send, over the time."""
        group, others = self._group, (self._group.size - 1) / self._group.size
        x = self._buffer(tokens * self._shape.hidden)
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
        x, part = torch.zeros(2, tokens, self._shape.hidden, dtype=self._dtype, device=self._device)
        norm = Norm(torch.ones_like(x[0]), 1e-6)
        ways = self._reductions()

        def run(name: str) -> None:
            ways[name](part, self._group, self._add_and_norm)(x, norm, None)

        for name in ways:
            seconds = self._chained_seconds(functools.partial(run, name))
            yield Timing(f"Sum, residual and norm, {self._scope}", name, seconds * 1e6, "µs", tokens, "tokens")

    def _steps(self, kind: str, grid: Grid, links: Links) -> Iterator[Timing]:
        """Whole steps of the engine's own runner, in which each lane computes one prompt."""
        member, shape, most = self._member, self._shape, self._tokens[-1]
        shape = shape if grid.lanes > 1 else replace(shape, experts=None)
        weights, size = Weights(RandomSource(), self._device, self._dtype), member.deployment.options.page_size
        model = Decoder(weights, shape, shard_model(shape, grid)[self._group.rank], most)
        generator, pages = torch.Generator().manual_seed(self._group.rank // grid.parts), list(range(-(-most // size)))
        prompt = NewRow(
            0, torch.randint(shape.vocabulary, (most,), generator=generator).tolist(), most, Sampling(), [pages]
        )
        for overlap in "off", "on":
            options = dataclasses.replace(
                with_grid(member.deployment.options, grid),
                overlap=overlap, disable_custom_all_reduce=True, max_num_seqs=1, kv_cache_tokens=len(pages) * size,
            )  # fmt: skip
            runner = Runner(model, make_plan(shape, [member.hardware] * grid.ranks, options), options, links)
            if self._device.type == "cuda":
                compiling = functools.partial(member.progress, "Compiling kernels")
                warm_up(runner.rehearse, model.device, compiling, self._line_up)
            runner.allocate_cache(len(pages))
            if self._device.type == "cuda":
                runner.capture_graphs(functools.partial(member.progress, "Capturing graphs"))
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
