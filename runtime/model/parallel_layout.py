"""How a replica's ranks are arranged: pipeline stages, each of lanes, each of parts.

A lane is one data-parallel copy of attention, with requests and a cache of its own. A part is a tensor-parallel slice.
Ranks that talk most are numbered side by side, so that they land on one node.
"""

from typing import NamedTuple

from msgspec import Struct


class Place(NamedTuple):
    stage: int
    lane: int
    part: int


class Grid(Struct, frozen=True):
    parts: int = 1
    lanes: int = 1
    stages: int = 1
    by_expert: bool = False  # whether the parts hold whole experts. With several lanes they always do

    @property
    def ranks(self) -> int:
        return self.parts * self.lanes * self.stages

    def place(self, rank: int) -> Place:
        return Place(rank // (self.lanes * self.parts), rank // self.parts % self.lanes, rank % self.parts)

    def rank(self, stage: int, lane: int, part: int) -> int:
        return (stage * self.lanes + lane) * self.parts + part

    def tensor_groups(self) -> list[range]:
        return [range(first, first + self.parts) for first in range(0, self.ranks, self.parts)]

    def lane_groups(self) -> list[range]:
        """Ranks that exchange routed tokens: the same part of every lane."""
        width = self.lanes * self.parts
        starts = range(0, self.ranks, width)
        return [range(start + part, start + width, self.parts) for start in starts for part in range(self.parts)]

    def pipelines(self) -> list[range]:
        width = self.lanes * self.parts
        return [range(first, self.ranks, width) for first in range(width)]
