"""A replica's speed under a steady load, from the cost of its steps."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.planning.costs import Costs
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.planning.work import StepLoad

CACHE_SHARE = 0.9  # Any fuller, and requests are preempted whenever their lengths run above the average.


class Workload(NamedTuple):
    prompt_tokens: int
    answer_tokens: int
    max_ms_per_token: float | None = None


class SteadyState:
    """Each lane runs so many requests, and starts another when one ends. Prompts share steps with answers."""

    def __init__(self, costs: Costs, parallel: ParallelLayout, plan: EnginePlan, workload: Workload) -> None:
        self._costs, self._parallel, self._plan = costs, parallel, plan
        self._prompt, self._answer = workload.prompt_tokens, workload.answer_tokens
        self._chunks = -(-self._prompt // plan.step_tokens)
        self._life = self._chunks + self._answer - 1  # the steps that a request is in

    def most_requests(self, page_size: int, max_ms_per_token: float = math.inf) -> int:
        held = self._plan.cache.held_tokens(self._prompt + (self._answer + page_size) / 2)
        by_cache = CACHE_SHARE * self._plan.cache_tokens / held
        by_steps = self._parallel.pp_size * self._plan.step_tokens * self._life / (self._prompt + self._answer - 1)
        most = max(1, int(min(self._plan.rows, by_cache, by_steps)))
        if max_ms_per_token == math.inf or self.ms_per_token(most) <= max_ms_per_token:
            return most
        return bisect.bisect_right(range(1, most), max_ms_per_token, key=self.ms_per_token)

    def tokens_per_second(self, requests: int) -> float:
        return self._parallel.dp_size * requests * self._answer / self._life / self.ms_per_token(requests) * 1e3

    def ms_per_token(self, requests: int) -> float:
        """A step with a prompt holds up the other lanes, and the steps that follow it through a pipeline."""
        lanes, turns = self._parallel.dp_size, min(self._parallel.pp_size, requests)
        each, chance = requests / turns, self._chunks / self._life  # requests in a step; that one is in its prompt
        decoding, chunk = each * (1 - chance), self._prompt / self._chunks
        context, needed = self._prompt + self._answer / 2, each * chance * chunk
        room = max(chunk, self._plan.step_tokens - decoding)
        steps = [(min(prompts * chunk, room), share) for prompts, share in _most_of(each * chance, lanes * turns)]
        widest, seconds = sum(reading * share for reading, share in steps), 0.0
        for reading, share in steps:
            fill = (decoding + reading * min(1, max(needed / widest, 1 / lanes))) / (decoding + reading or 1)
            seconds += share * self._costs.step_seconds(
                StepLoad(decoding, context, reading, self._prompt / 2, fill), turns
            )
        return 1e3 * turns * seconds * max(1, needed / widest)  # What a full step leaves over takes further steps.


def _most_of(mean: float, draws: int) -> Iterator[tuple[float, float]]:
    """The likely values of the largest of several Poisson draws, each with its probability."""
    if mean > 16:  # The spread is small beside the mean, so one value will do.
        yield mean + math.sqrt(mean * math.log(draws)), 1
        return
    below = 0.0
    for count in itertools.count():
        at_most = below + math.exp(-mean) * mean**count / math.factorial(count)
        if (share := at_most**draws - below**draws) > 1e-3 * min(1, mean):
            yield count, share
        elif count > mean and at_most**draws > 0.5:
            return
        below = at_most
