"""Packs all that a step's kernels need to know into one buffer, so that one copy and one graph replay run the step.

The buffer is int32, and holds these sections in order:

- `sample_tokens`, `sample_slots`, `sample_positions`: for each request that samples, the index of its last token in the
  step, its slot, and that token's position.
- `new_pages`: entries to write into the page tables, as (slot, table, page index, page).
- `slots`, `positions`: one entry for each token of the step.
- `splits`, `merges`, `prefix_tiles`, `members`, `tiles`: the lists of `AttentionWork`.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hocket.kernels.attention.work import (
    LONG_CONTEXT,
    MEMBER_COLUMNS,
    MERGE_COLUMNS,
    MERGE_FIRST_RESULT,
    MERGE_NUM_SPLITS,
    MERGE_TOKEN,
    PREFIX_COLUMNS,
    SPLIT_COLUMNS,
    TILE_COLUMNS,
    AttentionWork,
    Ints,
    split_contexts,
    tile_chunks,
)
from hocket.kernels.speculation.placement import Placed
from hocket.runtime.planning.memory import GRAPH_TOKENS
from hocket.runtime.protocol.graph_sizes import decode_graph_sizes, mixed_graph_sizes
from hocket.runtime.protocol.worker_messages import JointStep, NewPage, StepPlan
from hocket.workers.runners.cascade import CascadePlanner

# A graph has room for this many prefill chunks. The room for each costs every replay some idle programs.
GRAPH_CHUNKS = 16
PADDING_SLOT = -1
_SLOT_SECTIONS = ("sample_slots", "new_pages", "slots")  # These are padded with PADDING_SLOT, and the others with 0.
_NEW_PAGE_WIDTH = 4
_WORK_WIDTHS: dict[str, int] = {
    "splits": SPLIT_COLUMNS.value,
    "merges": MERGE_COLUMNS.value,
    "prefix_tiles": PREFIX_COLUMNS.value,
    "members": MEMBER_COLUMNS.value,
    "tiles": TILE_COLUMNS.value,
}
# Sections start at multiples of 16 bytes, since Triton compiles a kernel again for a pointer that is aligned otherwise.
_ALIGNMENT = 4


class BatchLayout(NamedTuple):
    """The room in each section. A layout fixes every shape and address of a forward pass, so it is a graph's key."""

    tokens: int
    splits: int
    merges: int
    tiles: int
    tile_tokens: int
    prefix_tiles: int = 0
    in_graph: bool = False
    queries: int = 1  # Every request has this many tokens, in a step that verifies drafts.


class Batch(NamedTuple):
    """Views of the buffer on the device."""

    slots: Tensor
    positions: Tensor
    work: AttentionWork


@functools.lru_cache(256)
def _sections(num_slots: int, layout: BatchLayout) -> dict[str, slice]:
    """Returns where each section lies in the buffer. Those that are the same in every layout come first."""
    sizes = {
        "sample_tokens": num_slots,
        "sample_slots": num_slots,
        "sample_positions": num_slots,
        "new_pages": num_slots * _NEW_PAGE_WIDTH,
        "slots": layout.tokens,
        "positions": layout.tokens,
        "splits": layout.splits * _WORK_WIDTHS["splits"],
        "merges": layout.merges * _WORK_WIDTHS["merges"],
        "prefix_tiles": layout.prefix_tiles * _WORK_WIDTHS["prefix_tiles"],
        "members": layout.tokens * _WORK_WIDTHS["members"] if layout.prefix_tiles else 0,
        "tiles": layout.tiles * _WORK_WIDTHS["tiles"],
    }
    sections = {}
    start = 0
    for name, size in sizes.items():
        sections[name] = slice(start, start + size)
        start += (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    return sections


class Batcher:
    def __init__(
        self,
        num_slots: int,
        step_tokens: int,
        split_target: int,
        tile_sizes: tuple[int, int],
        device: torch.device,
        graph_tokens: int = GRAPH_TOKENS,
        cascade: CascadePlanner | None = None,
    ) -> None:
        """`split_target` is the number of splits of decode attention that fill the GPU.

        `tile_sizes` are the queries in a tile of prefill attention, for short contexts and for long ones.
        """
        self._num_slots = num_slots
        self._split_target = split_target
        self._short_tile_tokens, self._long_tile_tokens = tile_sizes
        self._device = device
        self._cascade = cascade

        # A step is padded to the next of these sizes: the first list if it only decodes, and otherwise the second.
        self.decode_sizes = decode_graph_sizes(num_slots)
        mixed_sizes = mixed_graph_sizes(min(step_tokens, graph_tokens))
        self._decode_layouts = [self._graph_layout(size, 0) for size in self.decode_sizes]
        self._mixed_layouts = [self._graph_layout(size, GRAPH_CHUNKS) for size in mixed_sizes if size > 1]
        self.graph_layouts = self._decode_layouts + self._mixed_layouts

        largest = self._with_cascade(self.layout(step_tokens, max(num_slots, GRAPH_CHUNKS)))
        sections = _sections(num_slots, largest)
        self._buffer = torch.zeros(sections["tiles"].stop, dtype=torch.int32, device=device)
        self.sample_tokens = self._buffer[sections["sample_tokens"]]
        self.sample_slots = self._buffer[sections["sample_slots"]]
        self.sample_positions = self._buffer[sections["sample_positions"]]
        self._new_pages = self._buffer[sections["new_pages"]].view(-1, _NEW_PAGE_WIDTH)

    @property
    def no_work(self) -> AttentionWork:
        return self.views(BatchLayout(tokens=0, splits=0, merges=0, tiles=0, tile_tokens=0)).work

    def layout(self, num_tokens: int, num_chunks: int) -> BatchLayout:
        """Returns a layout with room for any step of that many tokens and prefill chunks."""
        max_decodes = min(num_tokens, self._num_slots)
        return BatchLayout(
            tokens=num_tokens,
            splits=self._split_target if max_decodes == 1 else max_decodes + self._split_target,
            merges=min(max_decodes, self._split_target),
            tiles=num_tokens // self._short_tile_tokens + num_chunks if num_chunks else 0,
            tile_tokens=self._short_tile_tokens,
        )

    def load(self, step: StepPlan, for_graph: bool) -> BatchLayout:
        """Uploads a step. It is padded to the widest dp rank's tokens, and if `for_graph` to the next graph's."""
        slots, starts, counts = np.array([step.slots, step.starts, step.counts], np.int32)
        # Request i has the step's tokens from offsets[i] up to ends[i].
        ends = counts.cumsum(dtype=np.int32)
        offsets = ends - counts
        num_tokens = int(ends[-1]) if len(ends) else 0
        joint = step.joint
        may_cascade = joint is None or joint.shares_pages
        if self._cascade:
            self._cascade.apply(step)

        if num_tokens == len(slots):  # Every request decodes. This is the usual step, so it skips all that it can.
            token_slots = slots
            positions = starts
            decode_work = self._decode_work(offsets, slots, starts, may_cascade)
            tile_tokens = self._short_tile_tokens
            tiles = np.zeros((0, _WORK_WIDTHS["tiles"]), np.int32)
        else:
            token_slots = slots.repeat(counts)
            positions = np.arange(num_tokens, dtype=np.int32) + (starts - offsets).repeat(counts)
            decodes = counts == 1
            prefills = counts > 1
            decode_work = self._decode_work(offsets[decodes], slots[decodes], starts[decodes], may_cascade)
            tile_tokens = self._tile_tokens(num_tokens, long_contexts=positions.mean() > LONG_CONTEXT)
            tiles = tile_chunks(offsets[prefills], slots[prefills], starts[prefills], counts[prefills], tile_tokens)

        layout = BatchLayout(
            tokens=joint.tokens if joint else num_tokens,
            splits=len(decode_work["splits"]),
            merges=len(decode_work["merges"]),
            tiles=len(tiles),
            tile_tokens=tile_tokens,
        )
        if for_graph:
            layout = self._fit_to_graph(layout, joint)
        # Ranks that share collectives must replay the same graph, even those that found no shared prefix.
        must_match_others = layout.in_graph and joint is not None and joint.shares_pages
        if "prefix_tiles" in decode_work or must_match_others:
            layout = self._with_cascade(layout)

        samples = slice(None) if len(step.samples) == len(slots) else np.array(step.samples, np.intp)
        last_tokens = ends[samples] - 1
        self._upload(
            layout,
            sample_tokens=last_tokens,
            sample_slots=slots[samples],
            sample_positions=positions[last_tokens],
            new_pages=np.array(step.new_pages[: len(slots)], np.int32),  # RequestStates.apply writes any others.
            slots=token_slots,
            positions=positions,
            tiles=tiles,
            **decode_work,
        )
        return layout

    def layout_for_drafts(self, num_requests: int, queries: int, for_graph: bool) -> BatchLayout:
        """Returns a layout for that many decoding requests with `queries` tokens each, padded for a graph if asked."""
        if for_graph:
            num_requests = self.decode_sizes[bisect.bisect_left(self.decode_sizes, num_requests)]
        layout = self.layout(num_requests, num_chunks=0)
        return layout._replace(tokens=num_requests * queries, queries=queries, in_graph=for_graph)

    def load_verifying(self, step: StepPlan, for_graph: bool) -> BatchLayout:
        """Uploads a step that verifies drafts. It is padded as in `load`."""
        if self._cascade:
            self._cascade.apply(step)
        num_requests = step.joint.samples if step.joint else len(step.slots)
        layout = self.layout_for_drafts(num_requests, 1 + step.num_drafts, for_graph)
        self.load_drafts(layout, step.slots, step.starts, step.new_pages)
        return layout

    def load_drafts(
        self, layout: BatchLayout, slots: Sequence[int], starts: Sequence[int], new_pages: Sequence[NewPage] = ()
    ) -> None:
        """Uploads a batch in which each request has `layout.queries` tokens, from its start on, and samples."""
        queries = layout.queries
        request_slots, first_positions = np.array([slots, starts], np.int32)
        first_tokens = np.arange(len(slots), dtype=np.int32) * queries
        splits, merges = split_contexts(first_tokens, request_slots, first_positions + queries, self._split_target)
        self._upload(
            layout,
            sample_tokens=first_tokens,
            sample_slots=request_slots,
            sample_positions=first_positions,
            new_pages=np.array(new_pages[: len(slots)], np.int32),
            slots=request_slots.repeat(queries),
            positions=first_positions[:, None] + np.arange(queries, dtype=np.int32),
            splits=splits,
            merges=merges,
        )

    def load_padding(self, num_tokens: int, cascade: bool = False) -> BatchLayout:
        """Uploads a step without requests, whose kernels touch no slot and no page."""
        tile_tokens = self._tile_tokens(num_tokens, long_contexts=True)
        layout = self.layout(num_tokens, num_chunks=1)._replace(tile_tokens=tile_tokens)
        if cascade:
            layout = self._with_cascade(layout)
        self._upload(layout)
        return layout

    def views(self, layout: BatchLayout) -> Batch:
        views = {name: self._buffer[section] for name, section in _sections(self._num_slots, layout).items()}
        work_lists = {name: views[name].view(-1, width) for name, width in _WORK_WIDTHS.items()}
        num_results = layout.splits
        if layout.prefix_tiles:
            _, num_cascade_results = self._cascade_room(layout)
            num_results += num_cascade_results
        work = AttentionWork(
            **work_lists, results=num_results, tile_tokens=layout.tile_tokens, queries=layout.queries, causal=True
        )
        return Batch(slots=views["slots"], positions=views["positions"], work=work)

    def placed(self, layout: BatchLayout) -> Placed:
        batch = self.views(layout)
        num_requests = layout.tokens // layout.queries
        return Placed(
            slots=batch.slots,
            positions=batch.positions,
            splits=batch.work.splits,
            sample_slots=self.sample_slots[:num_requests],
            sample_positions=self.sample_positions[:num_requests],
            queries=layout.queries,
        )

    def write_new_pages(self, page_tables: Tensor, layout: BatchLayout) -> None:
        """Copies the uploaded entries into the page tables. It runs on the device, so that a graph can capture it."""
        slots, tables, indices, pages = self._new_pages[: layout.tokens].unbind(1)
        page_tables[slots, tables, indices] = pages

    def _graph_layout(self, num_tokens: int, max_chunks: int) -> BatchLayout:
        num_chunks = min(num_tokens // 2, max_chunks)  # A chunk has at least two tokens.
        return self.layout(num_tokens, num_chunks)._replace(in_graph=True)

    def _fit_to_graph(self, exact: BatchLayout, joint: JointStep | None) -> BatchLayout:
        """Returns the layout of the smallest graph that has room for the step of every dp rank, if any graph has."""
        num_tiles = joint.tiles if joint else exact.tiles
        ladder = self._mixed_layouts if num_tiles else self._decode_layouts
        index = bisect.bisect_left(ladder, (exact.tokens,))
        if index == len(ladder):
            return exact
        graph = ladder[index]
        if num_tiles <= graph.tiles:
            return graph
        # Without a graph the step is padded all the same, so that cuBLAS meets few sizes.
        return exact._replace(tokens=graph.tokens)

    def _decode_work(self, tokens: Ints, slots: Ints, positions: Ints, may_cascade: bool) -> dict[str, Ints]:
        """Returns the sections for the requests that decode. `tokens` are their tokens' indices in the step."""
        groups = self._cascade.find(slots, positions) if self._cascade and may_cascade else None
        lengths = positions + 1
        if not groups:
            splits, merges = split_contexts(tokens, slots, lengths, self._split_target)
            return {"splits": splits, "merges": merges}
        splits, merges = split_contexts(tokens, slots, lengths, self._split_target, groups.skipped, groups.counts)
        # A token's partial results from shared prefixes follow those from its own splits.
        first_cascade_result = np.zeros(tokens[-1] + 1, np.int32)
        after_splits = merges[:, MERGE_FIRST_RESULT.value] + merges[:, MERGE_NUM_SPLITS.value]
        first_cascade_result[merges[:, MERGE_TOKEN.value]] = after_splits
        group_tokens = tokens[groups.members]
        members = np.stack([group_tokens, first_cascade_result[group_tokens]], 1)
        return {"splits": splits, "merges": merges, "prefix_tiles": groups.prefix_tiles, "members": members}

    def _cascade_room(self, layout: BatchLayout) -> tuple[int, int]:
        """Returns the most work items that cascade attention can have in such a step, and the most partial results."""
        if not self._cascade:
            return 0, 0
        return self._cascade.finder.room(min(layout.tokens, self._num_slots))

    def _with_cascade(self, layout: BatchLayout) -> BatchLayout:
        num_prefix_tiles, _ = self._cascade_room(layout)
        if not num_prefix_tiles:
            return layout
        return layout._replace(merges=min(layout.tokens, self._num_slots), prefix_tiles=num_prefix_tiles)

    def _tile_tokens(self, num_tokens: int, long_contexts: bool) -> int:
        """Graphs always take the short tiles, so only a step that is too large for one may take the long tiles."""
        if num_tokens > GRAPH_TOKENS and long_contexts:
            return self._long_tile_tokens
        return self._short_tile_tokens

    def _upload(self, layout: BatchLayout, **contents: Ints) -> None:
        sections = _sections(self._num_slots, layout)
        # Torch keeps pinned memory out of reuse until the copies from it are done.
        staging = torch.empty(sections["tiles"].stop, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        packed = staging.numpy()
        packed.fill(0)
        for name in _SLOT_SECTIONS:
            packed[sections[name]] = PADDING_SLOT
        for name, values in contents.items():
            start = sections[name].start
            packed[start : start + values.size] = values.ravel()
        self._buffer[: len(packed)].copy_(staging, non_blocking=True)
