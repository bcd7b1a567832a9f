"""The inner loop over cached latents, each of which is both a key and a value to all heads. Scores are in base 2."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hocket.kernels.attention.inner_loops import NO_SCORE
from hocket.kernels.device.info import device_info
from hocket.kernels.device.loads import block_of, load_rows, prefetch
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.dequantize import load_planes, operand_type, planes_of
from hocket.kernels.kv_cache.layout import Cache


@triton.jit
def _page(pages: tensor, positions: tensor, stop: tensor, PAGE: constexpr) -> tensor:
    return tl.load(pages + positions // PAGE, positions < stop, 0)


@triton.jit
def prefetch_block(
    latents: tensor, ropes: tensor, CODE: constexpr, pages: tensor, first: tensor, stop: tensor,
    RANK: constexpr, ROPE: constexpr, PAGE: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    WORDS: constexpr = RANK // planes_of(CODE)
    if first < stop:
        starts = tl.minimum(first + tl.arange(0, BN // 16) * 16, (stop - 1) // 16 * 16)
        slots = _page(pages, starts, stop, PAGE).to(tl.int64) * PAGE + starts % PAGE
        prefetch(latents + slots * WORDS, 16 * WORDS)
        prefetch(ropes + slots * ROPE, 16 * ROPE)


@triton.jit
def _pieces(x: tensor, SLICES: constexpr) -> tl.tuple:
    """The two planes of each slice of channels."""
    if SLICES == 1:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        pieces = (even, odd)
    else:
        low, high = tl.split(tl.trans(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 0, 2, 1))
        pieces = _pieces(low, SLICES // 2) + _pieces(high, SLICES // 2)
    return pieces


@triton.jit
def _joined(pieces: tl.tuple, FIRST: constexpr, COUNT: constexpr) -> tensor:
    """The reverse."""
    if COUNT == 1:
        x = pieces[FIRST]
    else:
        x = tl.join(_joined(pieces, FIRST, COUNT // 2), _joined(pieces, FIRST + COUNT // 2, COUNT // 2))
        x = tl.reshape(x if COUNT == 2 else tl.trans(x, 0, 2, 1), (x.shape[0], 2 * x.shape[1]))
    return x


@triton.jit
def attend_latents(
    q: tensor, turned: tensor, latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr,
    blocks: tensor, pages: tensor, first: tensor, stop: tensor, scale: tensor,
    RANK: constexpr, ROPE: constexpr, PAGE: constexpr, BN: constexpr, SM: constexpr,
    LATENT_GAP: constexpr = 0, ROPE_GAP: constexpr = 0,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Each query's weighted mean of the latents from `first`, which starts a block, to `stop`, and its log-sum-exp.

    The cache is the left operand of both products, because Hopper's matrix instruction wants 64 rows there. Codes are
    read WIDE channels at a time, so that their numbers fit in registers. Plain slots may have a GAP between them.
    """
    BM: constexpr = q.shape[0]
    WIDE: constexpr = RANK if CODE is None else max(min(RANK, 128), SPAN if CODE == "int8" else 0)
    SLICES: constexpr = RANK // WIDE
    PIECES: constexpr = SLICES * planes_of(CODE)
    queries = (q,) if CODE is None else _pieces(q.to(operand_type(CODE, q.dtype)), SLICES)
    totals: tl.tuple = ()
    for _ in tl.static_range(PIECES):
        totals = totals + (tl.zeros((q.shape[1] // PIECES, BM), tl.float32),)  # noqa: RUF005 (Triton cannot unpack)
    top, mass, n = tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BN, BM), tl.float32), tl.arange(0, BN)
    lookups = n if PAGE < BN else 0
    page = _page(pages, first + lookups, stop, PAGE)
    for start in range(first, stop, BN):
        # The copy engine has no mask. It stays clear of unwritten slots by starting earlier, even before the page.
        early = 0 if blocks is None else tl.maximum(start + BN - stop, 0)
        slots = page.to(tl.int64) * PAGE + start % PAGE + (n - early) % PAGE
        visible = (n >= early) & (n - early < stop - start)
        r = load_rows(ropes + slots[:, None] * (ROPE + ROPE_GAP), visible[:, None], ROPE)
        if blocks is not None:
            k = (tl.reshape(blocks.load([page, start % PAGE - early, 0]), (BN, RANK)),)
        elif CODE is None:
            k = (load_rows(latents + slots[:, None] * (RANK + LATENT_GAP), visible[:, None], RANK),)
        page = _page(pages, start + BN + lookups, stop, PAGE)
        # The negation keeps `r` out of shared memory, where `weights` would later take its place with another swizzle.
        # For two operands like that, ptxas 12.8 makes wrong descriptors.
        scores = -tl.dot(-r, tl.trans(turned), input_precision="ieee")
        for s in tl.static_range(SLICES):
            if CODE is not None:
                down = slots[:, None] * SLICES + s
                k = load_planes(latents, scales, down, visible[:, None], 1, WIDE, CODE, SPAN, q.dtype, SM)
            for j in tl.static_range(len(k)):
                scores = tl.dot(k[j], tl.trans(queries[2 * s + j]), scores, input_precision="ieee")
        scores = tl.where(visible[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0) * scale)
        weights, decay = tl.exp2(scores * scale - new_top[None, :]), tl.exp2(top - new_top)[None, :]
        top, mass, weights = new_top, mass * decay + weights, weights.to(k[0].dtype)
        sums: tl.tuple = ()
        for s in tl.static_range(SLICES):
            if CODE is None:
                v = (tl.trans(k[0]),)
            else:
                across = slots[None, :] * SLICES + s
                v = load_planes(latents, scales, across, visible[None, :], 0, WIDE, CODE, SPAN, q.dtype, SM)
            for j in tl.static_range(len(v)):
                sums = sums + (tl.dot(v[j], weights, totals[2 * s + j] * decay, input_precision="ieee"),)  # noqa: RUF005
        totals = sums
    mass = tl.maximum(tl.sum(mass, 0), 1e-30)
    means: tl.tuple = ()
    for j in tl.static_range(PIECES):
        means = means + (tl.trans(totals[j] * (1 / mass)[None, :]).to(q.dtype),)  # noqa: RUF005
    return _joined(means, 0, PIECES), top + tl.log2(mass)


def copy_engine_fits(x: Tensor, *sizes: int) -> bool:
    """Narrower blocks are left out, since their swizzles would differ: see `attend_latents`."""
    gpu_info, whole = device_info(x.device), all(size == block_of(size) >= 64 for size in sizes)
    return gpu_info.capability >= 90 and gpu_info.roomy and x.itemsize == 2 and whole


def latent_arguments(cache: Cache, tile: Tile) -> tuple[object, ...]:
    """For `attend_latents`, from `latents` to `blocks`."""
    latents, ropes, scales, _, code, _, span = cache.arguments()
    tma = tile.n <= cache.shape[2] and copy_engine_fits(cache.keys, cache.shape[3])
    blocks = TensorDescriptor.from_tensor(cache.keys[:, 0], [1, tile.n, cache.shape[3]]) if tma else None
    return latents, ropes, scales, code, span, blocks
