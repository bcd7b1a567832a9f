"""Packs all that a step's kernels need to know into one buffer, so that one copy and one graph replay run the step."""

import bisect
import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hocket.kernels.attention.work import LONG_CONTEXT, AttentionWork, Ints, split_contexts, tile_chunks
from hocket.runtime.planning.memory import GRAPH_TOKENS
from hocket.runtime.protocol.worker_messages import JointStep, StepPlan
from hocket.workers.runners.cascade import CascadePlanner

GRAPH_CHUNKS = 16  # Prompts in a graph's step. Room for each costs every replay idle programs.
_WIDTHS = dict(splits=8, merges=4, shares=8, sharers=2, tiles=4)
_NAMING_ROWS = ("sample_rows", "new_pages", "rows")  # sections whose padding is -1


class BatchLayout(NamedTuple):
    """The room for each list. A layout fixes every shape and address in a forward pass, so it names a graph."""

    tokens: int
    splits: int
    merges: int
    tiles: int
    tile_tokens: int
    shares: int = 0
    in_graph: bool = False


class Batch(NamedTuple):
    """Views of the buffer."""

    slots: Tensor
    positions: Tensor
    work: AttentionWork


def _sizes_up_to(most: int, *ladder: int) -> list[int]:
    return [*itertools.takewhile(lambda size: size < most, ladder), most]


@functools.lru_cache(256)
def _sections(rows: int, layout: BatchLayout) -> dict[str, slice]:
    """Each starts at a multiple of 16 bytes, since Triton compiles a kernel again for a pointer aligned otherwise.
    Those that no layout changes come first."""
    sizes = dict(
        sample_tokens=rows,
        sample_rows=rows,
        sample_positions=rows,
        new_pages=4 * rows,
        rows=layout.tokens,
        positions=layout.tokens,
    )
    counts = layout._asdict() | dict(sharers=layout.tokens * bool(layout.shares))
    sizes |= {name: width * counts[name] for name, width in _WIDTHS.items()}
    starts = itertools.accumulate((-(-size // 4) * 4 for size in sizes.values()), initial=0)
    return {name: slice(start, start + size) for (name, size), start in zip(sizes.items(), starts, strict=False)}


class Batcher:
    def __init__(
        self,
        rows: int,
        step_tokens: int,
        split_target: int,
        tile_sizes: tuple[int, int],
        device: torch.device,
        graph_tokens: int = GRAPH_TOKENS,
        sharing: CascadePlanner | None = None,
    ) -> None:
        self._sharing = sharing
        self._rows, self._split_target, self._tile_sizes, self._device = rows, split_target, tile_sizes, device
        self.row_counts = _sizes_up_to(rows, 1, 2, 4, 8, *range(16, 256, 16), *range(256, rows, 64))
        mixed = _sizes_up_to(
            min(step_tokens, graph_tokens), 16, 32, 64, *range(128, 1024, 128), *range(1024, 2048, 256)
        )
        self._decode_layouts = [self._graph_layout(tokens, 0) for tokens in self.row_counts]
        self._mixed_layouts = [self._graph_layout(tokens, GRAPH_CHUNKS) for tokens in mixed if tokens > 1]
        self.graph_layouts = self._decode_layouts + self._mixed_layouts
        largest = _sections(rows, self._with_shares(self.layout(step_tokens, max(rows, GRAPH_CHUNKS))))
        self._buffer = torch.zeros(largest["tiles"].stop, dtype=torch.int32, device=device)
        # For each request that draws a token: its last token's index in the step, its row, and that token's position.
        self.sample_tokens, self.sample_rows, self.sample_positions = (
            self._buffer[largest[f"sample_{name}"]] for name in ("tokens", "rows", "positions")
        )
        self._new_pages = self._buffer[largest["new_pages"]].view(-1, 4)

    @property
    def no_work(self) -> AttentionWork:
        return self.views(BatchLayout(0, 0, 0, 0, 0)).work

    def write_new_pages(self, page_tables: Tensor, layout: BatchLayout) -> None:
        """On the device, so that a graph can do it."""
        rows, tables, places, pages = self._new_pages[: layout.tokens].unbind(1)
        page_tables[rows, tables, places] = pages

    def layout(self, tokens: int, chunks: int) -> BatchLayout:
        decodes, target = min(tokens, self._rows), self._split_target
        splits = target if decodes == 1 else decodes + target
        size = self._tile_sizes[0]
        return BatchLayout(tokens, splits, min(decodes, target), tokens // size + chunks if chunks else 0, size)

    def load(self, plan: StepPlan, for_graph: bool) -> BatchLayout:
        """Uploads a step, padded to the widest lane's tokens, and if `for_graph` to the next of `graph_layouts`."""
        rows, starts, counts = np.array([plan.slots, plan.starts, plan.counts], np.int32)
        ends = counts.cumsum(dtype=np.int32)
        firsts, total, size = ends - counts, int(ends[-1]) if len(ends) else 0, self._tile_sizes[0]
        if self._sharing:
            self._sharing.apply(plan)
        joint = plan.joint
        may_share = joint is None or joint.shares_pages
        if total == len(rows):
            token_rows, positions, tiles = rows, starts, np.zeros((0, 4), np.int32)
            decoding = self._decoding(firsts, rows, starts, may_share)
        else:
            token_rows = rows.repeat(counts)
            positions = np.arange(total, dtype=np.int32) + (starts - firsts).repeat(counts)
            one, more = counts == 1, counts > 1
            decoding = self._decoding(firsts[one], rows[one], starts[one], may_share)
            size = self._tile_size(total, positions.mean() > LONG_CONTEXT)
            tiles = tile_chunks(firsts[more], rows[more], starts[more], counts[more], size)
        tokens = joint.tokens if joint else total
        layout = BatchLayout(tokens, len(decoding["splits"]), len(decoding["merges"]), len(tiles), size)
        if for_graph:
            layout = self._fit_to_graph(layout, joint)
        if "shares" in decoding or (layout.in_graph and joint and joint.shares_pages):
            layout = self._with_shares(layout)
        samples = slice(None) if len(plan.samples) == len(rows) else np.array(plan.samples, np.intp)
        last = ends[samples] - 1
        self._upload(
            layout, sample_tokens=last, sample_rows=rows[samples], sample_positions=positions[last],
            new_pages=np.array(plan.new_pages[: len(rows)], np.int32), rows=token_rows, positions=positions,
            tiles=tiles, **decoding,
        )  # fmt: skip
        return layout

    def load_padding(self, tokens: int, sharing: bool = False) -> BatchLayout:
        """Uploads a step without requests, whose kernels touch no row and no page."""
        layout = self.layout(tokens, 1)._replace(tile_tokens=self._tile_size(tokens, long_contexts=True))
        layout = self._with_shares(layout) if sharing else layout
        self._upload(layout)
        return layout

    def views(self, layout: BatchLayout) -> Batch:
        part = {name: self._buffer[section] for name, section in _sections(self._rows, layout).items()}
        lists = {name: part[name].view(-1, width) for name, width in _WIDTHS.items()}
        results = layout.splits + (self._share_room(layout)[1] if layout.shares else 0)
        return Batch(
            part["rows"], part["positions"], AttentionWork(**lists, results=results, tile_tokens=layout.tile_tokens)
        )

    def _graph_layout(self, tokens: int, chunks: int) -> BatchLayout:
        return self.layout(tokens, min(tokens // 2, chunks))._replace(in_graph=True)

    def _fit_to_graph(self, exact: BatchLayout, joint: JointStep | None) -> BatchLayout:
        """The smallest graph that has room for the step, if any has. It must have room for every lane's step."""
        tiles = joint.tiles if joint else exact.tiles
        ladder = self._mixed_layouts if tiles else self._decode_layouts
        index = bisect.bisect_left(ladder, (exact.tokens,))
        if index == len(ladder):
            return exact
        graph = ladder[index]
        # Without a graph the step is padded all the same, so that cuBLAS meets few sizes.
        return graph if tiles <= graph.tiles else exact._replace(tokens=graph.tokens)

    def _decoding(self, tokens: Ints, rows: Ints, positions: Ints, may_share: bool) -> dict[str, Ints]:
        found = self._sharing.find(rows, positions) if self._sharing and may_share else None
        if not found:
            splits, merges = split_contexts(tokens, rows, positions + 1, self._split_target)
            return dict(splits=splits, merges=merges)
        splits, merges = split_contexts(tokens, rows, positions + 1, self._split_target, found.skipped, found.counts)
        after_splits, sharers = np.zeros(tokens[-1] + 1, np.int32), tokens[found.sharers]
        after_splits[merges[:, 0]] = merges[:, 1] + merges[:, 2]
        return dict(
            splits=splits, merges=merges, shares=found.shares, sharers=np.stack([sharers, after_splits[sharers]], 1)
        )

    def _share_room(self, layout: BatchLayout) -> tuple[int, int]:
        return self._sharing.pages.room(min(layout.tokens, self._rows)) if self._sharing else (0, 0)

    def _with_shares(self, layout: BatchLayout) -> BatchLayout:
        shares = self._share_room(layout)[0]
        return layout._replace(merges=min(layout.tokens, self._rows), shares=shares) if shares else layout

    def _tile_size(self, tokens: int, long_contexts: bool) -> int:
        return self._tile_sizes[int(tokens > GRAPH_TOKENS and long_contexts)]

    def _upload(self, layout: BatchLayout, **lists: Ints) -> None:
        sections = _sections(self._rows, layout)
        # Torch keeps pinned memory out of reuse until the copies from it are done.
        staging = torch.empty(sections["tiles"].stop, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        packed = staging.numpy()
        packed.fill(0)
        for name in _NAMING_ROWS:
            packed[sections[name]] = -1
        for name, values in lists.items():
            start = sections[name].start
            packed[start : start + values.size] = values.ravel()
        self._buffer[: len(packed)].copy_(staging, non_blocking=True)
