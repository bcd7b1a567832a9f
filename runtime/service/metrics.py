"""What a server tells Prometheus. docs/operation.md lists the series."""

import bisect
import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from hocket.runtime.frontend.frontend import Frontend

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
_TOTALS = {  # fields of Replica
    "prompt_tokens": "Tokens in the prompts that were started",
    "cached_tokens": "Those of the prompts' tokens that were found in the prefix cache",
    "generated_tokens": "Tokens drawn",
    "preemptions": "Requests that lost their pages to older ones",
    "restarts": "Starts after a failure",
}


class Times:
    """A histogram for one writer at a time. The library's own would add half again to what a token costs."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning, self._counts, self._sum = name, meaning, [0] * (len(_SECONDS) + 1), 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        """`count` times that add up to `seconds`."""
        self._counts[bisect.bisect_left(_SECONDS, seconds / count)] += count
        self._sum += seconds

    def family(self) -> Metric:
        buckets = zip([*map(str, _SECONDS), "+Inf"], itertools.accumulate(self._counts.copy()), strict=True)
        return HistogramMetricFamily(f"hocket_{self._name}_seconds", self._meaning, list(buckets), self._sum)


class Metrics:
    def __init__(self, frontend: Frontend, model_name: str) -> None:
        self._frontend, self._model_name, self.registry = frontend, model_name, CollectorRegistry()
        self.first = Times("time_to_first_token", "From a request's arrival to its first token")
        self.gap = Times("time_between_tokens", "From one token of an answer to the next")
        self.duration = Times("request_duration", "From a request's arrival to its last token")
        self.ended = Counter("hocket_requests", "Requests, by how they ended", ["outcome"], registry=self.registry)
        for outcome in ("stop", "length", "abort", "error", "overloaded"):
            self.ended.labels(outcome)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield from (times.family() for times in (self.first, self.gap, self.duration))
        yield from self._by_replica()
        yield from self._for_gateways()

    def _by_replica(self) -> Iterator[Metric]:
        frontend, replicas = self._frontend, self._frontend.replicas
        series: list[tuple[str, str, list[int]]] = [
            ("replica_up", "1 while it serves", [int(bool(r.outbox)) for r in replicas]),
            ("requests_running", "Requests that have a row", [r.stats.running for r in replicas]),
            ("requests_waiting", "Requests in its queue", [r.stats.waiting for r in replicas]),
            ("cache_pages_used", "Pages that requests hold", [r.stats.used_pages for r in replicas]),
            ("cache_pages", "Pages in all", [r.pages for r in replicas]),
            *((name, meaning, [getattr(r, name) for r in replicas]) for name, meaning in _TOTALS.items()),
        ]
        for name, meaning, values in series:
            kind = CounterMetricFamily if name in _TOTALS else GaugeMetricFamily
            family = kind(f"hocket_{name}", meaning, labels=["replica"])
            for index, value in enumerate(values):
                family.add_metric([str(index)], value)
            yield family
        yield GaugeMetricFamily("hocket_requests_held", "Requests that wait for a replica", frontend.held)
        used = GaugeMetricFamily("hocket_device_memory_used_bytes", "Memory in use", labels=["replica", "rank"])
        size = GaugeMetricFamily("hocket_device_memory_bytes", "Memory in all", labels=["replica", "rank"])
        for replica in replicas:
            for worker, used_bytes in replica.workers:
                used.add_metric(labels := [str(replica.index), str(worker.rank)], used_bytes)
                size.add_metric(labels, worker.memory_bytes)
        yield from (used, size)

    def _for_gateways(self) -> Iterator[Metric]:
        """They read one series a server, under vLLM's names."""
        frontend, stats = self._frontend, self._frontend.stats
        pages = sum(replica.pages for replica in frontend.serving)
        usage = stats.used_pages / pages if pages else float(not frontend.healthy)
        sizes = {"block_size": str(frontend.options.page_size), "num_gpu_blocks": str(pages)}
        for name, meaning, value, labels in (
            ("num_requests_running", "Requests that have a row", stats.running, {}),
            ("num_requests_waiting", "Requests that have none yet", stats.waiting + frontend.held, {}),
            ("kv_cache_usage_perc", "Share of the pages that requests hold", usage, {}),
            ("gpu_cache_usage_perc", "Share of the pages that requests hold", usage, {}),
            ("cache_config_info", "The cache's size", 1, sizes),
        ):
            family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name", *labels])
            family.add_metric([self._model_name, *labels.values()], value)
            yield family
