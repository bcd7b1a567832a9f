"""The inner loop over cached latents, each of which is both a key and a value to all heads. Scores are in base 2."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hocket.kernels.attending import NO_SCORE
from hocket.kernels.cache_reading import interleaved, load_planes, operand_type, planes_of
from hocket.kernels.chip import chip_of
from hocket.kernels.latent_layer import block_of, load_rows
from hocket.kernels.paging import Cache
from hocket.kernels.products import prefetch
from hocket.kernels.tiles import Tile


@triton.jit
def _slots(pages: tensor, positions: tensor, length: tensor, PAGE: constexpr) -> tensor:
    return tl.load(pages + positions // PAGE, positions < length, 0) * PAGE + positions % PAGE


@triton.jit
def prefetch_latents(
    latents: tensor, ropes: tensor, CODE: constexpr, pages: tensor, first: tensor, stop: tensor,
    RANK: constexpr, ROPE: constexpr, PAGE: constexpr, COUNT: constexpr,
) -> None:  # fmt: skip
    """COUNT keys from `first` on, unless that is past `stop`."""
    WORDS: constexpr = RANK // planes_of(CODE)
    if first < stop:
        starts = tl.minimum(first + tl.arange(0, COUNT // 16) * 16, (stop - 1) // 16 * 16)
        slots = _slots(pages, starts, stop, PAGE).to(tl.int64)
        prefetch(latents + slots * WORDS, 16 * WORDS)
        prefetch(ropes + slots * ROPE, 16 * ROPE)


@triton.jit
def _fold(
    q: tensor, turned: tensor, k: tensor, r: tensor, state: tl.tuple, seen: tensor, stop: tensor, scale: tensor,
    SWAP: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    KEYS: constexpr = 0 if SWAP else 1
    total, top, mass = state
    if SWAP:
        scores = tl.dot(k, tl.trans(q), tl.dot(r, tl.trans(turned), input_precision="ieee"), input_precision="ieee")
    else:
        scores = tl.dot(q, tl.trans(k), tl.dot(turned, tl.trans(r), input_precision="ieee"), input_precision="ieee")
    if seen is not None:
        scores = tl.where(tl.expand_dims(seen, 1 - KEYS) < stop, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, KEYS) * scale)
    weights, decay = tl.exp2(scores * scale - tl.expand_dims(new_top, KEYS)), tl.exp2(top - new_top)
    decay = tl.expand_dims(decay, KEYS)
    if SWAP:
        total = tl.dot(tl.trans(k), weights.to(k.dtype), total * decay, input_precision="ieee")
    else:
        total = tl.dot(weights.to(k.dtype), k, total * decay, input_precision="ieee")
    return total, new_top, mass * decay + weights


@triton.jit
def attend_latents(
    q: tensor, turned: tensor, latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr,
    latent_blocks: tensor, rope_blocks: tensor, pages: tensor, first: tensor, stop: tensor, scale: tensor,
    RANK: constexpr, ROPE: constexpr, PAGE: constexpr, BN: constexpr, SWAP: constexpr, AHEAD: constexpr, SM: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Each query's weighted mean of the latents from `first`, which starts a block, to `stop`, and its log-sum-exp.

    Hopper's matrix instruction wants 64 rows on its left, so a few queries SWAP sides with the keys.
    """
    BM: constexpr = q.shape[0]
    BK: constexpr = q.shape[1]
    total = tl.zeros((BK, BM) if SWAP else (BM, BK), tl.float32)
    state = total, tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32)
    q = q.to(operand_type(CODE, turned.dtype))
    if latent_blocks is not None:  # The copy engine cannot leave out unwritten slots, so it gets only whole blocks.
        slot, whole = _slots(pages, first, stop, PAGE), tl.maximum(first, stop // BN * BN)
        for start in range(first, whole, BN):
            if AHEAD:
                prefetch_latents(latents, ropes, CODE, pages, start + AHEAD * BN, stop, RANK, ROPE, PAGE, BN)
            k, r = latent_blocks.load([slot, 0]), rope_blocks.load([slot, 0])
            slot = _slots(pages, start + BN, stop, PAGE)
            state = _fold(q, turned, k, r, state, None, stop, scale, SWAP)
        first = whole
    n = tl.arange(0, BN)
    slots = _slots(pages, first + n, stop, PAGE)
    for start in tl.range(first, stop, BN, num_stages=None if latent_blocks is None else 1):
        if AHEAD and latent_blocks is None:
            prefetch_latents(latents, ropes, CODE, pages, start + AHEAD * BN, stop, RANK, ROPE, PAGE, BN)
        at, written = slots.to(tl.int64)[:, None], start + n[:, None] < stop
        if CODE is None:
            k = load_rows(latents + at * RANK, written, RANK)
        else:
            k = interleaved(load_planes(latents, scales, at, written, 1, RANK, CODE, SPAN, turned.dtype, SM))
        r = load_rows(ropes + at * ROPE, written, ROPE)
        slots = _slots(pages, start + BN + n, stop, PAGE)
        state = _fold(q, turned, k, r, state, start + n, stop, scale, SWAP)
    total, top, mass = state
    mass = tl.maximum(tl.sum(mass, 0 if SWAP else 1), 1e-30)
    if SWAP:
        total = tl.trans(total)
    return total * (1 / mass)[:, None], top + tl.log2(mass)


def copy_engine_fits(x: Tensor, *sizes: int) -> bool:
    chip = chip_of(x.device)
    return chip.capability >= 90 and chip.roomy and x.itemsize == 2 and all(size == block_of(size) for size in sizes)


def latent_arguments(cache: Cache, tile: Tile) -> tuple[object, ...]:
    """For `attend_latents`, from `latents` to `rope_blocks`."""
    latents, ropes, scales, _, code, _, span = cache.arguments()
    tma = tile.n <= cache.shape[2] and copy_engine_fits(cache.keys, cache.shape[3], cache.values.shape[3])
    blocks = (
        TensorDescriptor.from_tensor(x.flatten(0, 2), [tile.n, x.shape[3]]) if tma else None for x, _ in cache.sides
    )
    return latents, ropes, scales, code, span, *blocks
