"""Packs all that a step's kernels need to know into one buffer, so that one copy and one graph replay run the step."""

import bisect
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hocket.kernels.attention_work import LONG_CONTEXT, AttentionWork, Ints, split_contexts, tile_chunks
from hocket.runtime.engine.worker_messages import StepPlan
from hocket.runtime.planning.memory import GRAPH_TOKENS

GRAPH_CHUNKS = 16  # Prompts in a graph's step. Room for each costs every replay idle programs.


class Layout(NamedTuple):
    """The room for each list. A layout fixes every shape and address in a forward pass, so it names a graph."""

    tokens: int
    splits: int
    merges: int
    tiles: int
    tile_tokens: int


class Batch(NamedTuple):
    """Views of the buffer."""

    rows: Tensor
    positions: Tensor
    work: AttentionWork


def _sizes_up_to(most: int, *ladder: int) -> list[int]:
    return [*itertools.takewhile(lambda size: size < most, ladder), most]


class Batcher:
    def __init__(
        self, rows: int, step_tokens: int, split_target: int, tile_sizes: tuple[int, int], device: torch.device
    ) -> None:
        self._rows, self._split_target, self.tile_sizes, self._device = rows, split_target, tile_sizes, device
        self.row_counts = _sizes_up_to(rows, 1, 2, 4, 8, *range(16, 256, 16), *range(256, rows, 64))
        mixed = _sizes_up_to(
            min(step_tokens, GRAPH_TOKENS), 16, 32, 64, *range(128, 1024, 128), *range(1024, 2048, 256)
        )
        self._decode_layouts = [self.layout(tokens, 0) for tokens in self.row_counts]
        self._mixed_layouts = [self.layout(tokens, min(tokens // 2, GRAPH_CHUNKS)) for tokens in mixed if tokens > 1]
        self.graph_layouts = self._decode_layouts + self._mixed_layouts
        self._samples_size = -(-rows // 4) * 4
        largest = self.layout(step_tokens, max(rows, GRAPH_CHUNKS))
        self._buffer = torch.zeros(self._offsets(largest)[-1], dtype=torch.int32, device=device)
        # For each request that draws a token: its last token's index in the step, its row, and that token's position.
        self.sample_tokens, self.sample_rows, self.sample_positions = self._buffer[: 3 * self._samples_size].chunk(3)
        self._new_pages = self._buffer[3 * self._samples_size : 6 * self._samples_size].view(-1, 3)

    def write_new_pages(self, page_table: Tensor, layout: Layout) -> None:
        """On the device, so that a graph can do it."""
        rows, places, pages = self._new_pages[: layout.tokens].unbind(1)
        page_table[rows, places] = pages

    def layout(self, tokens: int, chunks: int) -> Layout:
        decodes, target = min(tokens, self._rows), self._split_target
        splits = target if decodes == 1 else decodes + target
        size = self.tile_sizes[0]
        return Layout(tokens, splits, min(decodes, target), tokens // size + chunks if chunks else 0, size)

    def load(self, plan: StepPlan, for_graph: bool) -> Layout:
        """Uploads a step. If `for_graph`, it is padded to the smallest of `graph_layouts` that holds it, if any."""
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
        ends = counts.cumsum(dtype=np.int32)
        firsts, total, size = ends - counts, int(ends[-1]), self.tile_sizes[0]
        if total == len(rows):
            token_rows, positions, tiles = rows, starts, np.zeros((0, 4), np.int32)
            splits, merges = split_contexts(firsts, rows, starts + 1, self._split_target)
        else:
            token_rows, positions = (
                rows.repeat(counts),
                np.arange(total, dtype=np.int32) + (starts - firsts).repeat(counts),
            )
            one, more = counts == 1, counts > 1
            splits, merges = split_contexts(firsts[one], rows[one], starts[one] + 1, self._split_target)
            size = self.tile_sizes[int(total > GRAPH_TOKENS and positions.mean() > LONG_CONTEXT)]
            tiles = tile_chunks(firsts[more], rows[more], starts[more], counts[more], size)
        layout = Layout(total, len(splits), len(merges), len(tiles), size)
        if for_graph:
            ladder = self._mixed_layouts if len(tiles) else self._decode_layouts
            place = bisect.bisect_left(ladder, (total,))
            layout = ladder[place] if place < len(ladder) and len(tiles) <= ladder[place].tiles else layout
        samples = slice(None) if len(plan.samples) == len(rows) else np.array(plan.samples, np.intp)
        last = ends[samples] - 1
        pages = np.array(plan.new_pages, np.int32)
        self._upload(layout, last, rows[samples], positions[last], pages, token_rows, positions, splits, merges, tiles)
        return layout

    def load_padding(self, layout: Layout) -> None:
        """Uploads a step without requests, whose kernels touch no row and no page."""
        self._upload(layout)

    def views(self, layout: Layout) -> Batch:
        rows, positions, *lists = (self._buffer[start:] for start in self._offsets(layout)[4:-1])
        sizes = (layout.splits, 8), (layout.merges, 4), (layout.tiles, 4)
        work = (part[: count * width].view(count, width) for part, (count, width) in zip(lists, sizes, strict=True))
        return Batch(
            rows[: layout.tokens],
            positions[: layout.tokens],
            AttentionWork(next(work), next(work), next(work), layout.tile_tokens),
        )

    def _offsets(self, layout: Layout) -> list[int]:
        """Multiples of 16 bytes, since Triton compiles a kernel again for a pointer that is aligned otherwise."""
        tokens = -(-layout.tokens // 4) * 4
        samples = self._samples_size
        sizes = (
            samples,
            samples,
            samples,
            3 * samples,
            tokens,
            tokens,
            8 * layout.splits,
            4 * layout.merges,
            4 * layout.tiles,
        )
        return [0, *itertools.accumulate(sizes)]

    def _upload(self, layout: Layout, *lists: Ints) -> None:
        offsets = self._offsets(layout)
        # Torch keeps pinned memory out of reuse until the copies from it are done.
        staging = torch.empty(offsets[-1], dtype=torch.int32, pin_memory=self._device.type == "cuda")
        packed = staging.numpy()
        packed.fill(0)
        packed[offsets[1] : offsets[2]] = packed[offsets[3] : offsets[5]] = -1  # the lists that name rows
        for start, values in zip(offsets, lists, strict=False):
            packed[start : start + values.size] = values.ravel()
        self._buffer[: len(packed)].copy_(staging, non_blocking=True)
