"""Finds the prefixes that a step's decoding requests share, so that cascade attention can read each of them once."""

import math

import numpy as np

from hocket.kernels.attention.cascade import CascadeFinder, PrefixGroups
from hocket.kernels.attention.work import Ints, prefix_tile_target, tile_sizes
from hocket.kernels.device.info import device_info
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.models.protocol import GenerativeModel


class CascadePlanner:
    """Keeps a host copy of each running request's first page table, in which shared pages show.

    The prefix groups hold for the other tables too, in which any member of a group has pages that serve all. Requests
    come to share pages only when one starts, so the groups are reused for as long as the same slots decode.
    """

    def __init__(self, finder: CascadeFinder, num_slots: int, max_model_len: int) -> None:
        self.finder = finder
        self._page_table = np.zeros((num_slots, math.ceil(max_model_len / finder.page_size)), np.int32)
        self._groups: PrefixGroups | None = None
        self._grouped_slots: bytes | None = None  # The slots that `_groups` was found for.

    def apply(self, step: StepPlan) -> None:
        for new in step.new_slots:
            pages = new.pages[0]
            self._page_table[new.slot, : len(pages)] = pages
            self._grouped_slots = None
        for slot, table, index, page in step.new_pages:
            if table == 0:
                self._page_table[slot, index] = page

    def find(self, slots: Ints, positions: Ints) -> PrefixGroups | None:
        if len(slots) < 2:
            return None
        key = slots.tobytes()
        if key != self._grouped_slots:
            self._groups = self.finder.find(self._page_table, slots, positions)
            self._grouped_slots = key
        return self._groups


def cascade_planner_for(model: GenerativeModel, plan: EnginePlan) -> CascadePlanner:
    head_dim = model.shape.head_dim
    itemsize = model.dtype.itemsize
    num_kv_heads = len(model.shard.kv_heads)
    _, long_tile_queries = tile_sizes(head_dim, itemsize)
    # Cascade attention is bound by arithmetic. With a quantized cache, a request would read fewer bytes by itself, so
    # it takes more requests to repay.
    cost = 1.5 * itemsize / plan.cache.number_bytes((head_dim, head_dim), itemsize)
    finder = CascadeFinder(
        group=len(model.shard.heads) // num_kv_heads,
        queries=long_tile_queries,
        programs=prefix_tile_target(num_kv_heads, device_info(model.device)),
        page_size=plan.cache.page_size,
        cost=cost,
    )
    return CascadePlanner(finder, plan.num_slots, plan.max_model_len + plan.lookahead)
