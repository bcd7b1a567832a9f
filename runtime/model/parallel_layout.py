"""How a replica's ranks are arranged: pipeline stages, each with dp ranks, each with tp ranks.

A dp rank is one data-parallel copy of attention, with requests and a cache of its own. A tp rank holds a slice of every
layer. Ranks that talk most are numbered side by side, so that they land on one node.
"""

from typing import NamedTuple

from msgspec import Struct


class RankCoords(NamedTuple):
    pp_rank: int
    dp_rank: int
    tp_rank: int


class ParallelLayout(Struct, frozen=True):
    tp_size: int = 1
    dp_size: int = 1
    pp_size: int = 1
    by_expert: bool = False  # Whether the tp ranks hold whole experts. With several dp ranks they always do.

    @property
    def ranks(self) -> int:
        return self.tp_size * self.dp_size * self.pp_size

    @property
    def ranks_per_stage(self) -> int:
        return self.tp_size * self.dp_size

    def coords(self, rank: int) -> RankCoords:
        pp_rank, rank_in_stage = divmod(rank, self.ranks_per_stage)
        dp_rank, tp_rank = divmod(rank_in_stage, self.tp_size)
        return RankCoords(pp_rank=pp_rank, dp_rank=dp_rank, tp_rank=tp_rank)

    def rank(self, pp_rank: int, dp_rank: int, tp_rank: int) -> int:
        return pp_rank * self.ranks_per_stage + dp_rank * self.tp_size + tp_rank

    def tp_groups(self) -> list[range]:
        return [range(first, first + self.tp_size) for first in range(0, self.ranks, self.tp_size)]

    def ep_groups(self) -> list[range]:
        """The ranks that exchange routed tokens: within a stage, those with the same tp rank."""
        return [
            range(first + tp_rank, first + self.ranks_per_stage, self.tp_size)
            for first in range(0, self.ranks, self.ranks_per_stage)
            for tp_rank in range(self.tp_size)
        ]

    def pipelines(self) -> list[range]:
        """The ranks that pass hidden states from stage to stage: those with the same tp and dp rank."""
        return [range(first, self.ranks, self.ranks_per_stage) for first in range(self.ranks_per_stage)]
