"""A host copy of the running requests' first page tables, in which their shared pages show."""

import numpy as np

from hocket.kernels.attention.cascade import CascadeFinder, PrefixGroups
from hocket.kernels.attention.work import Ints, share_target, tile_sizes
from hocket.kernels.device.info import device_info
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.models.decoder import Decoder


class CascadePlanner:
    """Requests come to share pages only when one starts, so a finding lasts as long as the same ones decode. It serves
    the other tables too, where any of a prefix's requests has the numbers of all."""

    def __init__(self, pages: CascadeFinder, rows: int, positions: int) -> None:
        self.pages, self._table = pages, np.zeros((rows, -(-positions // pages.page_size)), np.int32)
        self._rows: bytes | None = None
        self._found: PrefixGroups | None = None

    def apply(self, plan: StepPlan) -> None:
        for new in plan.new_slots:
            self._table[new.slot, : len(new.pages[0])], self._rows = new.pages[0], None
        for row, table, place, page in plan.new_pages:
            if table == 0:
                self._table[row, place] = page

    def find(self, rows: Ints, positions: Ints) -> PrefixGroups | None:
        if len(rows) < 2:
            return None
        if (key := rows.tobytes()) != self._rows:
            self._rows, self._found = key, self.pages.find(self._table, rows, positions)
        return self._found


def cascade_planner_for(model: Decoder, plan: EnginePlan) -> CascadePlanner:
    """A share is bound by arithmetic, so it takes more requests to repay one where each would read fewer bytes."""
    size, itemsize, kv_heads = model.shape.head_dim, model.dtype.itemsize, len(model.shard.kv_heads)
    cost = 1.5 * itemsize / plan.cache.number_bytes((size, size), itemsize)
    programs, queries = share_target(kv_heads, device_info(model.device)), tile_sizes(size, itemsize)[1]
    pages = CascadeFinder(len(model.shard.heads) // kv_heads, queries, programs, plan.cache.page_size, cost)
    return CascadePlanner(pages, plan.rows, plan.max_model_len)
