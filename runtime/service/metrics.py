"""What a server tells Prometheus. docs/operation.md lists the series."""

import bisect
import itertools
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.frontend.replica import Replica

_BUCKET_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
_OUTCOMES = ("stop", "length", "abort", "error", "overloaded")

# A series with one value for each replica: its name, its description, and how to read it.
_ReplicaSeries = tuple[str, str, Callable[[Replica], int]]
_REPLICA_GAUGES: list[_ReplicaSeries] = [
    ("replica_up", "1 while the replica serves", lambda replica: 1 if replica.link else 0),
    ("requests_running", "Requests that are running", lambda replica: replica.stats.running),
    ("requests_waiting", "Requests in the replica's queue", lambda replica: replica.stats.waiting),
    ("cache_pages_used", "Pages that requests hold", lambda replica: replica.stats.used_pages),
    ("cache_pages", "Pages in all", lambda replica: replica.pages),
]
_REPLICA_COUNTERS: list[_ReplicaSeries] = [
    ("prompt_tokens", "Tokens in the prompts that were started", lambda replica: replica.prompt_tokens),
    ("cached_tokens", "Prompt tokens that were found in the prefix cache", lambda replica: replica.cached_tokens),
    ("generated_tokens", "Tokens that were sampled", lambda replica: replica.generated_tokens),
    ("preemptions", "Requests that lost their pages to older ones", lambda replica: replica.preemptions),
    ("restarts", "Starts after a failure", lambda replica: replica.restarts),
]


class LatencyHistogram:
    """A histogram for one writer at a time. The library's own would add half again to what a token costs."""

    def __init__(self, name: str, description: str) -> None:
        self._name = f"hocket_{name}_seconds"
        self._description = description
        self._counts = [0] * (len(_BUCKET_SECONDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        """Records `count` equal durations that add up to `seconds`."""
        self._counts[bisect.bisect_left(_BUCKET_SECONDS, seconds / count)] += count
        self._sum += seconds

    def family(self) -> Metric:
        bounds = [*map(str, _BUCKET_SECONDS), "+Inf"]
        cumulative_counts = itertools.accumulate(self._counts.copy())
        buckets = list(zip(bounds, cumulative_counts, strict=True))
        return HistogramMetricFamily(self._name, self._description, buckets, self._sum)


class Metrics:
    """A collector for Prometheus. It reads the state of the replicas when it is scraped."""

    def __init__(self, frontend: Frontend, model_name: str) -> None:
        self._frontend = frontend
        self._model_name = model_name
        self.registry = CollectorRegistry()
        self.time_to_first_token = LatencyHistogram(
            "time_to_first_token", "From a request's arrival to its first token"
        )
        self.time_between_tokens = LatencyHistogram("time_between_tokens", "From one token of an answer to the next")
        self.request_duration = LatencyHistogram("request_duration", "From a request's arrival to its last token")
        self.requests = Counter("hocket_requests", "Requests, by how they ended", ["outcome"], registry=self.registry)
        for outcome in _OUTCOMES:  # Each series exists from the start, at 0.
            self.requests.labels(outcome)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield self.time_to_first_token.family()
        yield self.time_between_tokens.family()
        yield self.request_duration.family()
        yield from self._by_replica(GaugeMetricFamily, _REPLICA_GAUGES)
        yield from self._by_replica(CounterMetricFamily, _REPLICA_COUNTERS)
        yield GaugeMetricFamily("hocket_requests_held", "Requests that wait for a replica", self._frontend.held)
        yield from self._device_memory()
        yield from self._for_gateways()
        if speculation := self._frontend.speculation:
            yield from self._acceptance(speculation.max_drafts)

    def _by_replica(
        self, family_type: type[GaugeMetricFamily | CounterMetricFamily], series: list[_ReplicaSeries]
    ) -> Iterator[Metric]:
        for name, description, read in series:
            family = family_type(f"hocket_{name}", description, labels=["replica"])
            for replica in self._frontend.replicas:
                family.add_metric([str(replica.index)], read(replica))
            yield family

    def _device_memory(self) -> Iterator[Metric]:
        used = GaugeMetricFamily("hocket_device_memory_used_bytes", "Memory in use", labels=["replica", "rank"])
        total = GaugeMetricFamily("hocket_device_memory_bytes", "Memory in all", labels=["replica", "rank"])
        for replica in self._frontend.replicas:
            for worker, used_bytes in replica.workers:
                labels = [str(replica.index), str(worker.rank)]
                used.add_metric(labels, used_bytes)
                total.add_metric(labels, worker.memory_bytes)
        yield used
        yield total

    def _for_gateways(self) -> Iterator[Metric]:
        """Inference gateways read one series for a whole server, under vLLM's names."""
        frontend = self._frontend
        stats = frontend.stats
        num_pages = sum(replica.pages for replica in frontend.serving)
        usage_without_pages = 0.0 if frontend.healthy else 1.0  # A server that is down looks full.
        cache_usage = stats.used_pages / num_pages if num_pages else usage_without_pages
        yield self._vllm_gauge("num_requests_running", "Requests that are running", stats.running)
        yield self._vllm_gauge("num_requests_waiting", "Requests that wait to run", stats.waiting + frontend.held)
        yield self._vllm_gauge("kv_cache_usage_perc", "Fraction of the pages that requests hold", cache_usage)
        yield self._vllm_gauge("gpu_cache_usage_perc", "Fraction of the pages that requests hold", cache_usage)
        yield self._vllm_gauge(
            "cache_config_info",
            "The cache's size",
            1,
            block_size=str(frontend.options.page_size),
            num_gpu_blocks=str(num_pages),
        )

    def _acceptance(self, max_drafts: int) -> Iterator[Metric]:
        """In vLLM's names, a draft is all that one request brings to one step. Here every counted token is verified."""
        replicas = self._frontend.replicas
        drafted = [sum(replica.drafted[position] for replica in replicas) for position in range(max_drafts)]
        accepted = [sum(replica.accepted[position] for replica in replicas) for position in range(max_drafts)]
        totals = [
            ("drafts", "Times that a step verified drafts of a request", drafted[0]),
            ("draft_tokens", "Tokens that were drafted for a step", sum(drafted)),
            ("verified_tokens", "Drafted tokens that a step verified", sum(drafted)),
            ("accepted_tokens", "Drafted tokens that a step accepted", sum(accepted)),
        ]
        for name, description, total in totals:
            family = CounterMetricFamily(f"vllm:spec_decode_num_{name}", description, labels=["model_name"])
            family.add_metric([self._model_name], total)
            yield family
        for outcome, counts in (("verified", drafted), ("accepted", accepted)):
            family = CounterMetricFamily(
                f"vllm:spec_decode_num_{outcome}_tokens_per_pos",
                f"Drafted tokens that a step {outcome}, by their position in the draft",
                labels=["model_name", "position"],
            )
            for position, count in enumerate(counts):
                family.add_metric([self._model_name, str(position)], count)
            yield family

    def _vllm_gauge(self, name: str, description: str, value: float, **labels: str) -> Metric:
        family = GaugeMetricFamily(f"vllm:{name}", description, labels=["model_name", *labels])
        family.add_metric([self._model_name, *labels.values()], value)
        return family
