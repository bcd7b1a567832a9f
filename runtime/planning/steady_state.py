"""A replica's speed under a steady load, computed from the cost of its steps."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.planning.costs import Costs
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.planning.work import StepLoad

# In a cache that is any fuller, requests are preempted whenever their lengths run above the average.
CACHE_UTILIZATION = 0.9


class Workload(NamedTuple):
    prompt_tokens: int
    answer_tokens: int
    max_ms_per_token: float | None = None


class SteadyState:
    """Each dp rank runs a fixed number of requests, and starts one when one ends. Prompts share steps with answers."""

    def __init__(self, costs: Costs, parallel: ParallelLayout, plan: EnginePlan, workload: Workload) -> None:
        self._costs = costs
        self._parallel = parallel
        self._plan = plan
        self._prompt = workload.prompt_tokens
        self._answer = workload.answer_tokens
        self._prefill_steps = math.ceil(self._prompt / plan.step_tokens)
        self._request_steps = self._prefill_steps + self._answer - 1  # The last prefill step gives the first token.

    def most_requests(self, page_size: int, max_ms_per_token: float = math.inf) -> int:
        """The most requests that a dp rank can run at once, or 0 if even one is too slow."""
        plan = self._plan
        average_length = self._prompt + (self._answer + page_size) / 2
        by_cache = CACHE_UTILIZATION * plan.cache_tokens / plan.cache.held_tokens(average_length)
        request_tokens = self._prompt + self._answer - 1
        by_step_tokens = self._parallel.pp_size * plan.step_tokens * self._request_steps / request_tokens
        most = max(1, int(min(plan.num_slots, by_cache, by_step_tokens)))
        if max_ms_per_token == math.inf or self.ms_per_token(most) <= max_ms_per_token:
            return most
        return bisect.bisect_right(range(1, most), max_ms_per_token, key=self.ms_per_token)

    def tokens_per_second(self, requests: int) -> float:
        tokens_per_step = self._parallel.dp_size * requests * self._answer / self._request_steps
        return tokens_per_step / self.ms_per_token(requests) * 1e3

    def ms_per_token(self, requests: int) -> float:
        """A step with a prompt holds up the other dp ranks, and the steps that follow it through a pipeline."""
        dp_size = self._parallel.dp_size
        in_flight = min(self._parallel.pp_size, requests)
        step_requests = requests / in_flight
        prefill_chance = self._prefill_steps / self._request_steps  # That a given request is in its prompt.
        decode_tokens = step_requests * (1 - prefill_chance)
        mean_chunks = step_requests * prefill_chance
        chunk_tokens = self._prompt / self._prefill_steps
        prefill_room = max(chunk_tokens, self._plan.step_tokens - decode_tokens)

        # The prompt tokens in the fullest of the steps that wait for each other, each with its probability.
        fullest = [
            (min(chunks * chunk_tokens, prefill_room), probability)
            for chunks, probability in _poisson_maximum(mean_chunks, samples=dp_size * in_flight)
        ]
        mean_fullest = sum(tokens * probability for tokens, probability in fullest)
        demand = mean_chunks * chunk_tokens / mean_fullest  # An average step's prompt tokens, relative to the fullest.
        prefill_fill = min(1, max(demand, 1 / dp_size))
        seconds = 0.0
        for prefill_tokens, probability in fullest:
            load = StepLoad(
                decode_tokens=decode_tokens,
                decode_context=self._prompt + self._answer / 2,
                prefill_tokens=prefill_tokens,
                prefill_context=self._prompt / 2,
                fill=(decode_tokens + prefill_tokens * prefill_fill) / ((decode_tokens + prefill_tokens) or 1),
            )
            seconds += probability * self._costs.step_seconds(load, in_flight)
        return 1e3 * in_flight * seconds * max(1, demand)  # What a full step leaves over takes further steps.


def _poisson_maximum(mean: float, samples: int) -> Iterator[tuple[float, float]]:
    """The likely values of the largest of several Poisson samples, each with its probability."""
    if mean > 16:  # The spread is small beside the mean, so one value will do.
        yield mean + math.sqrt(mean * math.log(samples)), 1
        return
    below = 0.0  # The probability that one sample is less than `count`.
    for count in itertools.count():
        at_most = below + math.exp(-mean) * mean**count / math.factorial(count)
        probability = at_most**samples - below**samples
        if probability > 1e-3 * min(1, mean):
            yield count, probability
        elif count > mean and at_most**samples > 0.5:
            return
        below = at_most
