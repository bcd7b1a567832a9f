"""Scores one or two models' predictions of the same tokens from final states, without ever holding all the logits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.gemm.inner_loops import tile_product, weight_rows
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.standalone.softmax import losses_torch

MOST_SPLITS = 32  # of the vocabulary
TWIN_TOKENS = 128  # whose logits the twin holds at once


class Logits(NamedTuple):
    """`scale * states @ weight.T`, not yet multiplied. Two models may differ in width and in dtype."""

    states: Tensor  # [tokens, hidden]
    weight: Tensor  # [vocabulary, hidden]
    scale: float = 1.0


class Comparison(NamedTuple):
    """In nats. Where there are two rows, the first is the model's and the second the reference's."""

    losses: Tensor  # [2, tokens]
    likeliest: Tensor  # [2, tokens]: the lowest id among equals
    divergence: Tensor  # [tokens]: KL(reference || model)


@triton.jit
def _absorb(logits: tensor, first: tensor, peak: tensor, best: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """A step of an online softmax: the new peak and its id, the factor for older sums, and this tile's terms."""
    top = tl.max(logits, 1)
    higher = tl.maximum(peak, top)
    best = tl.where(top > peak, first + tl.argmax(logits, 1), best)
    return higher, best, tl.exp(peak - higher), tl.exp(logits - higher[:, None])


@triton.jit(do_not_specialize=["count"])
def _cross_entropy(
    x: tensor, weight: tensor, scale: tensor, ref_x: tensor, ref_weight: tensor, ref_scale: tensor, targets: tensor,
    out: tensor, count: tensor, N: constexpr, K: constexpr, REF_K: constexpr, BM: constexpr, BN: constexpr,
    BK: constexpr, BLOCKS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM tokens over one split of the vocabulary, BLOCKS tiles long, through both heads.

    For each token it writes nine numbers. Four for each head: the highest logit, its id, the sum of exponentials below
    that peak, and the target's logit or 0. Then the logits' differences, summed with the reference's exponentials.
    With no reference, it writes only the first head's four.
    """
    tokens, split = (tl.program_id(0) * BM + tl.arange(0, BM)).to(tl.int64), tl.program_id(1)
    within = tl.minimum(tokens, count - 1)
    await_inputs(PDL)
    target = tl.load(targets + within)[:, None]
    zeros = tl.zeros((BM,), tl.float32)
    peak, best, total, chosen = zeros - float("inf"), tl.zeros((BM,), tl.int32), zeros, zeros
    ref_peak, ref_best, ref_total, ref_chosen, gap = peak, best, zeros, zeros, zeros
    for step in range(tl.minimum(BLOCKS, tl.cdiv(N, BN) - split * BLOCKS)):
        block = split * BLOCKS + step
        ids, rows = block * BN + tl.arange(0, BN)[None, :], weight_rows(block, N, BN, None)
        logits = tile_product(x + within * K, weight + rows * K, K, BK) * scale
        if ref_x is not None:
            ref_logits = tile_product(ref_x + within * REF_K, ref_weight + rows * REF_K, REF_K, BK) * ref_scale
        chosen += tl.sum(tl.where(ids == target, logits, 0.0), 1)
        if ref_x is not None:
            ref_chosen += tl.sum(tl.where(ids == target, ref_logits, 0.0), 1)
        peak, best, fade, terms = _absorb(tl.where(ids < N, logits, -float("inf")), block * BN, peak, best)
        total = total * fade + tl.sum(terms, 1)
        if ref_x is not None:
            ref_live = tl.where(ids < N, ref_logits, -float("inf"))
            ref_peak, ref_best, fade, terms = _absorb(ref_live, block * BN, ref_peak, ref_best)
            ref_total = ref_total * fade + tl.sum(terms, 1)
            gap = gap * fade + tl.sum(terms * (ref_logits - logits), 1)
    results = peak, best, total, chosen, ref_peak, ref_best, ref_total, ref_chosen, gap
    FIELDS: constexpr = 4 if ref_x is None else 9
    for field in tl.static_range(FIELDS):
        tl.store(out + (split * count + tokens) * FIELDS + field, results[field].to(tl.float64), tokens < count)


def cross_entropy_tile(itemsize: int, heads: int = 2) -> Tile:
    """Narrower where a program holds the products of two heads."""
    return Tile(128, 128 // heads, 64, 4 * heads, 3) if itemsize == 2 else Tile(64, 64, 16, 8, 2)


def _split_results(model: Logits, reference: Logits | None, targets: Tensor, tile: Tile) -> Tensor:
    """[splits, tokens, the kernel's numbers]."""
    (vocabulary, depth), count = model.weight.shape, len(targets)
    blocks = triton.cdiv(tile.blocks(vocabulary), MOST_SPLITS)
    splits = triton.cdiv(tile.blocks(vocabulary), blocks)  # Each starts within the vocabulary, and so has a peak.
    out = targets.new_empty(splits, count, 9 if reference else 4, dtype=torch.float64)
    _cross_entropy[triton.cdiv(count, tile.m), splits](
        *model, *reference or [None] * 3, targets, out, count, vocabulary, depth, (reference or model).weight.shape[1],
        tile.m, tile.n, tile.k, blocks, num_warps=tile.warps, num_stages=tile.stages, **dependent_launch(out.device),
    )  # fmt: skip
    return out


def head_losses(states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """One model's, in float32. That of a target outside the vocabulary is undefined."""
    tile = cross_entropy_tile(weight.itemsize, heads=1)
    peaks, _, totals, chosen = _split_results(Logits(states, weight), None, targets, tile).unbind(2)
    return ((peaks + totals.log()).logsumexp(0) - chosen.sum(0)).float()


def head_losses_torch(states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    head, parts = weight.float().T, zip(states.split(TWIN_TOKENS), targets.split(TWIN_TOKENS), strict=True)
    return torch.cat([losses_torch(part.float() @ head, wanted) for part, wanted in parts])


def cross_entropy(model: Logits, reference: Logits, targets: Tensor) -> Comparison:
    tile = cross_entropy_tile(max(model.weight.itemsize, reference.weight.itemsize))
    out = _split_results(model, reference, targets, tile)
    peaks, best, totals, chosen = out[..., :8].unflatten(2, (2, 4)).permute(3, 0, 2, 1)  # each [splits, 2, tokens]
    normalizers = (peaks + totals.log()).logsumexp(0)
    gap = (out[..., 8] * (peaks[:, 1] - normalizers[1]).exp()).sum(0)
    likeliest = best.gather(0, peaks.argmax(0, keepdim=True))[0].long()
    return Comparison(normalizers - chosen.sum(0), likeliest, gap + normalizers[0] - normalizers[1])


def cross_entropy_torch(model: Logits, reference: Logits, targets: Tensor) -> Comparison:
    heads, parts = [(side, side.weight.float().T) for side in (model, reference)], []
    for start in range(0, len(targets), TWIN_TOKENS):
        cut = slice(start, start + TWIN_TOKENS)
        logits = torch.stack([side.states[cut].float() @ weight * side.scale for side, weight in heads])
        logprobs = logits.log_softmax(2)
        losses = -logprobs.gather(2, targets[cut].expand(2, -1)[..., None])[..., 0]
        parts.append((losses, logits.argmax(2), (logprobs[1].exp() * (logprobs[1] - logprobs[0])).sum(1)))
    return Comparison(*(torch.cat(each, -1) for each in zip(*parts, strict=True)))
