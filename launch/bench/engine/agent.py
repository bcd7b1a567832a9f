"""The offline workload `agent`: conversations that share a system prompt, and grow by a tool's result in each turn."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from hocket.runtime.planning.limits import Limits


class Conversations(NamedTuple):
    """Conversations that advance together: a turn starts when all answers of the turn before have ended."""

    system_len: int
    input_lens: list[list[int]]  # For each turn, the tokens that each conversation adds to its history.
    output_len: int

    @property
    def num_conversations(self) -> int:
        return len(self.input_lens[0])

    @property
    def max_len(self) -> int:
        """The tokens of the longest conversation at its end."""
        *_, last_prompt_lens = self._prompt_lens()
        return max(last_prompt_lens) + self.output_len

    def roofline_seconds(self, limits: Limits) -> float:
        """The time that an engine needs if it computes no token twice, and reads the system prompt once in a step."""
        seconds = limits.prefill_seconds([self.system_len])
        cached_lens = self.num_conversations * [self.system_len]
        for prompt_lens in self._prompt_lens():
            seconds += limits.prefill_seconds(prompt_lens) - limits.prefill_seconds(cached_lens)
            # Cascade attention shares one read of the system prompt, so only the first conversation is charged for it.
            first_len, *other_lens = prompt_lens
            read_lens = [first_len, *(length - self.system_len for length in other_lens)]
            seconds += limits.answer_seconds([(length, self.output_len) for length in read_lens])
            # An answer's last token is sampled, but only the next turn puts it in the cache.
            cached_lens = [length + self.output_len - 1 for length in prompt_lens]
        return seconds

    def _prompt_lens(self) -> Iterator[list[int]]:
        """Yields the lengths of each turn's prompts."""
        history_lens = self.num_conversations * [self.system_len]
        for input_lens in self.input_lens:
            prompt_lens = [history + new for history, new in zip(history_lens, input_lens, strict=True)]
            yield prompt_lens
            history_lens = [length + self.output_len for length in prompt_lens]


def agent_workload() -> Conversations:
    """Returns 16 conversations of 5 turns. Their lengths are the same in every run, and for every engine."""
    rng = random.Random(0)
    input_lens = [[rng.randrange(400, 1000) for _ in range(16)] for _ in range(5)]
    return Conversations(system_len=6000, input_lens=input_lens, output_len=80)
