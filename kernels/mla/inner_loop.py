"""MLA's inner loop over cached latents, each of which is both a key and a value to all heads. Scores are in base 2."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hocket.kernels.attention.inner_loops import NO_SCORE
from hocket.kernels.device.info import device_info
from hocket.kernels.device.loads import block_of, load_rows, prefetch
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.dequantize import load_planes, num_planes, operand_type
from hocket.kernels.kv_cache.layout import Cache


@triton.jit
def _page_of(pages: tensor, positions: tensor, kv_end: tensor, PAGE_SIZE: constexpr) -> tensor:
    return tl.load(pages + positions // PAGE_SIZE, positions < kv_end, 0)


@triton.jit
def prefetch_block(
    latents: tensor, ropes: tensor, CODE: constexpr, pages: tensor, kv_start: tensor, kv_end: tensor,
    RANK: constexpr, ROPE: constexpr, PAGE_SIZE: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """Starts moving the first block of a range into L2, in runs of 16 tokens."""
    WORDS: constexpr = RANK // num_planes(CODE)
    if kv_start < kv_end:
        positions = tl.minimum(kv_start + tl.arange(0, BN // 16) * 16, (kv_end - 1) // 16 * 16)
        page = _page_of(pages, positions, kv_end, PAGE_SIZE).to(tl.int64)
        cache_slots = page * PAGE_SIZE + positions % PAGE_SIZE
        prefetch(latents + cache_slots * WORDS, 16 * WORDS)
        prefetch(ropes + cache_slots * ROPE, 16 * ROPE)


@triton.jit
def _split_pieces(x: tensor, SLICES: constexpr) -> tl.tuple:
    """Cuts the channels of `x` into slices, and each slice into its two planes. Returns all these pieces in order."""
    if SLICES == 1:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        pieces = (even, odd)
    else:
        halves = tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2))
        low, high = tl.split(tl.trans(halves, 0, 2, 1))
        pieces = _split_pieces(low, SLICES // 2) + _split_pieces(high, SLICES // 2)
    return pieces


@triton.jit
def _join_pieces(pieces: tl.tuple, FIRST: constexpr, COUNT: constexpr) -> tensor:
    """Joins COUNT pieces from FIRST on. It is the inverse of `_split_pieces`."""
    if COUNT == 1:
        x = pieces[FIRST]
    else:
        low = _join_pieces(pieces, FIRST, COUNT // 2)
        high = _join_pieces(pieces, FIRST + COUNT // 2, COUNT // 2)
        x = tl.join(low, high)
        if COUNT > 2:  # Two planes interleave, while two slices follow each other.
            x = tl.trans(x, 0, 2, 1)
        x = tl.reshape(x, (low.shape[0], 2 * low.shape[1]))
    return x


@triton.jit
def attend_latents(
    # The absorbed queries, [BM, rank], and their RoPE channels.
    q_latent: tensor, q_rope: tensor,
    # The cache, from `latent_arguments`.
    latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr, latent_blocks: tensor,
    # The positions to read. `kv_start` is a multiple of BN.
    pages: tensor, kv_start: tensor, kv_end: tensor,
    scale: tensor, RANK: constexpr, ROPE: constexpr, PAGE_SIZE: constexpr, BN: constexpr, SM: constexpr,
    # Another engine's cache may have so many unused elements between its slots.
    LATENT_GAP: constexpr = 0, ROPE_GAP: constexpr = 0,
    # With positions, [1, BM], a query sees no key after its own.
    query_positions: tensor = None,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Returns each query's weighted mean of the latents, and its log-sum-exp.

    The cache is the left operand of both products, because Hopper's matrix instruction wants 64 rows there. So scores
    are [keys, queries]. A quantized cache is read in slices of channels, so that its numbers fit in registers.
    """
    BM: constexpr = q_latent.shape[0]
    DTYPE: constexpr = q_latent.dtype
    LEAST_WIDTH: constexpr = SPAN if CODE == "int8" else 0  # A slice holds whole groups of channels that share a scale.
    WIDTH: constexpr = RANK if CODE is None else max(min(RANK, 128), LEAST_WIDTH)
    SLICES: constexpr = RANK // WIDTH
    PIECES: constexpr = SLICES * num_planes(CODE)
    if CODE is None:
        queries: tl.tuple = (q_latent,)
    else:
        queries = _split_pieces(q_latent.to(operand_type(CODE, DTYPE)), SLICES)
    accs: tl.tuple = ()  # one for each piece
    for _ in tl.static_range(PIECES):
        zeros = tl.zeros((q_latent.shape[1] // PIECES, BM), tl.float32)
        accs = accs + (zeros,)  # noqa: RUF005 (Triton cannot unpack)
    row_max = tl.full((BM,), NO_SCORE, tl.float32)
    row_sum = tl.zeros((BN, BM), tl.float32)  # It is summed over the keys only after the loop.
    offsets = tl.arange(0, BN)
    lookups = offsets if PAGE_SIZE < BN else 0  # A block that lies within one page needs only one lookup.
    page = _page_of(pages, kv_start + lookups, kv_end, PAGE_SIZE)

    for start in range(kv_start, kv_end, BN):
        # TMA has no mask. It stays clear of unwritten cache slots by starting earlier, even before the page.
        shift = 0 if latent_blocks is None else tl.maximum(start + BN - kv_end, 0)
        cache_slots = page.to(tl.int64) * PAGE_SIZE + start % PAGE_SIZE + (offsets - shift) % PAGE_SIZE
        visible = (offsets >= shift) & (offsets - shift < kv_end - start)
        k_rope = load_rows(ropes + cache_slots[:, None] * (ROPE + ROPE_GAP), visible[:, None], ROPE)
        if latent_blocks is not None:
            k = (tl.reshape(latent_blocks.load([page, start % PAGE_SIZE - shift, 0]), (BN, RANK)),)
        elif CODE is None:
            k = (load_rows(latents + cache_slots[:, None] * (RANK + LATENT_GAP), visible[:, None], RANK),)
        page = _page_of(pages, start + BN + lookups, kv_end, PAGE_SIZE)

        # The negation keeps `k_rope` out of shared memory, where `weights` would later take its place with another
        # swizzle. For two operands like that, ptxas 12.8 makes wrong descriptors.
        scores = -tl.dot(-k_rope, tl.trans(q_rope), input_precision="ieee")
        for index in tl.static_range(SLICES):
            if CODE is not None:
                down = cache_slots[:, None] * SLICES + index
                k = load_planes(latents, scales, down, visible[:, None], 1, WIDTH, CODE, SPAN, DTYPE, SM)
            for plane in tl.static_range(len(k)):
                scores = tl.dot(k[plane], tl.trans(queries[2 * index + plane]), scores, input_precision="ieee")
        seen = visible[:, None]
        if query_positions is not None:
            seen &= (start - shift + offsets)[:, None] <= query_positions
        scores = tl.where(seen, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 0) * scale)
        weights = tl.exp2(scores * scale - new_max[None, :])
        rescale = tl.exp2(row_max - new_max)[None, :]
        row_max = new_max
        row_sum = row_sum * rescale + weights
        weights = weights.to(k[0].dtype)
        new_accs: tl.tuple = ()
        for index in tl.static_range(SLICES):
            if CODE is None:
                v = (tl.trans(k[0]),)
            else:
                across = cache_slots[None, :] * SLICES + index
                v = load_planes(latents, scales, across, visible[None, :], 0, WIDTH, CODE, SPAN, DTYPE, SM)
            for plane in tl.static_range(len(v)):
                piece_acc = tl.dot(v[plane], weights, accs[2 * index + plane] * rescale, input_precision="ieee")
                new_accs = new_accs + (piece_acc,)  # noqa: RUF005
        accs = new_accs

    row_sum = tl.maximum(tl.sum(row_sum, 0), 1e-30)
    means: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        mean = accs[piece] * (1 / row_sum)[None, :]
        means = means + (tl.trans(mean).to(DTYPE),)  # noqa: RUF005
    return _join_pieces(means, 0, PIECES), row_max + tl.log2(row_sum)


def tma_fits(x: Tensor, *widths: int) -> bool:
    """Says whether TMA may read blocks of these widths. Narrow ones would differ in swizzle: see `attend_latents`."""
    gpu_info = device_info(x.device)
    fill_blocks = all(width >= 64 and width == block_of(width) for width in widths)
    return gpu_info.capability >= 90 and gpu_info.roomy and x.itemsize == 2 and fill_blocks


def latent_cache_arguments(cache: Cache) -> dict[str, Any]:
    """Returns an MLA cache as keyword arguments. Its keys are the latents, and its values are the RoPE keys."""
    arguments = cache.kernel_arguments()
    return dict(
        latents=arguments["keys"],
        ropes=arguments["values"],
        scales=arguments["key_scales"],
        CODE=arguments["KEYS"],
        SPAN=arguments["SPAN"],
        PAGE_SIZE=cache.shape[2],
    )


def latent_arguments(cache: Cache, tile: Tile) -> dict[str, Any]:
    """Returns the keyword arguments of a kernel that reads the cache. `latent_blocks` is a TMA descriptor, or None."""
    _, _, page_size, rank = cache.shape
    arguments = latent_cache_arguments(cache)
    arguments["latent_blocks"] = None
    if tile.n <= page_size and tma_fits(cache.keys, rank):
        arguments["latent_blocks"] = TensorDescriptor.from_tensor(cache.keys[:, 0], [1, tile.n, rank])
    return arguments
