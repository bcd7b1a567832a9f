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

MAX_SPLITS = 32  # The vocabulary is split among at most this many programs.
TORCH_CHUNK_TOKENS = 128  # The torch references hold the logits of this many tokens at once.


# The kernel writes these for each token and split: four numbers for each head, and then one for both.
_HEAD_FIELDS = 4  # the highest logit, its id, the sum of exponentials below that logit, and the target's logit or 0
_KL_FIELD = 2 * _HEAD_FIELDS  # the differences of the logits, summed with the reference's exponentials as weights


class Logits(NamedTuple):
    """The factors of `scale * states @ weight.T`. Two models may differ in width and in dtype."""

    states: Tensor  # [tokens, hidden_size]
    weight: Tensor  # [vocab_size, hidden_size]
    scale: float = 1.0


class Comparison(NamedTuple):
    """Results in nats. Where there are two rows, the first is the model's and the second the reference's."""

    losses: Tensor  # [2, tokens]
    likeliest: Tensor  # [2, tokens]: the lowest id among equals
    divergence: Tensor  # [tokens]: KL(reference || model)


@triton.jit
def _softmax_step(
    logits: tensor, first_id: tensor, row_max: tensor, best_id: tensor
) -> tuple[tensor, tensor, tensor, tensor]:
    """One step of an online softmax. Returns the new maximum, its id, the factor for older sums, and the new terms."""
    tile_max = tl.max(logits, 1)
    new_max = tl.maximum(row_max, tile_max)
    best_id = tl.where(tile_max > row_max, first_id + tl.argmax(logits, 1), best_id)
    rescale = tl.exp(row_max - new_max)
    terms = tl.exp(logits - new_max[:, None])
    return new_max, best_id, rescale, terms


@triton.jit(do_not_specialize=["num_tokens"])
def _cross_entropy(
    # The model's `Logits`.
    x: tensor,
    weight: tensor,
    scale: tensor,
    K: constexpr,
    # The reference's `Logits`, or None.
    ref_x: tensor,
    ref_weight: tensor,
    ref_scale: tensor,
    REF_K: constexpr,
    targets: tensor,  # [tokens]
    out: tensor,  # [splits, tokens, FIELDS] float64
    num_tokens: tensor,
    FIELDS: constexpr,
    # Sizes. N is that of the vocabulary.
    N: constexpr,
    BM: constexpr,
    BN: constexpr,
    BK: constexpr,
    BLOCKS_PER_SPLIT: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BM tokens over one split of the vocabulary, through both heads."""
    tokens = (tl.program_id(0) * BM + tl.arange(0, BM)).to(tl.int64)
    split = tl.program_id(1)
    read_tokens = tl.minimum(tokens, num_tokens - 1)
    await_inputs(PDL)
    target = tl.load(targets + read_tokens)[:, None]

    zeros = tl.zeros((BM,), tl.float32)
    row_max = zeros - float("inf")
    best_id = tl.zeros((BM,), tl.int32)
    row_sum = zeros
    target_logit = zeros
    ref_max = row_max
    ref_best_id = best_id
    ref_sum = zeros
    ref_target_logit = zeros
    kl_sum = zeros
    for step in range(tl.minimum(BLOCKS_PER_SPLIT, tl.cdiv(N, BN) - split * BLOCKS_PER_SPLIT)):
        block = split * BLOCKS_PER_SPLIT + step
        ids = block * BN + tl.arange(0, BN)[None, :]
        rows = weight_rows(block, N, BN, None)
        logits = tile_product(x + read_tokens * K, weight + rows * K, K, BK) * scale
        if ref_x is not None:
            ref_logits = tile_product(ref_x + read_tokens * REF_K, ref_weight + rows * REF_K, REF_K, BK) * ref_scale
        target_logit += tl.sum(tl.where(ids == target, logits, 0.0), 1)
        if ref_x is not None:
            ref_target_logit += tl.sum(tl.where(ids == target, ref_logits, 0.0), 1)
        masked = tl.where(ids < N, logits, -float("inf"))
        row_max, best_id, rescale, terms = _softmax_step(masked, block * BN, row_max, best_id)
        row_sum = row_sum * rescale + tl.sum(terms, 1)
        if ref_x is not None:
            ref_masked = tl.where(ids < N, ref_logits, -float("inf"))
            ref_max, ref_best_id, rescale, terms = _softmax_step(ref_masked, block * BN, ref_max, ref_best_id)
            ref_sum = ref_sum * rescale + tl.sum(terms, 1)
            kl_sum = kl_sum * rescale + tl.sum(terms * (ref_logits - logits), 1)

    results = (row_max, best_id, row_sum, target_logit, ref_max, ref_best_id, ref_sum, ref_target_logit, kl_sum)
    for field in tl.static_range(FIELDS):
        pointers = out + (split * num_tokens + tokens) * FIELDS + field
        tl.store(pointers, results[field].to(tl.float64), tokens < num_tokens)


def cross_entropy_tile(itemsize: int, heads: int = 2) -> Tile:
    """The tile is narrower where a program holds the products of two heads."""
    if itemsize == 2:
        return Tile(m=128, n=128 // heads, k=64, warps=4 * heads, stages=3)
    return Tile(m=64, n=64, k=16, warps=8, stages=2)


def _split_results(model: Logits, reference: Logits | None, targets: Tensor, tile: Tile) -> Tensor:
    """Launches the kernel, and returns its [splits, tokens, fields]."""
    vocab_size, hidden_size = model.weight.shape
    num_tokens = len(targets)
    num_blocks = tile.blocks(vocab_size)
    blocks_per_split = triton.cdiv(num_blocks, MAX_SPLITS)
    num_splits = triton.cdiv(num_blocks, blocks_per_split)  # No split is empty, so each has a finite maximum.
    num_fields = _KL_FIELD + 1 if reference else _HEAD_FIELDS
    out = targets.new_empty(num_splits, num_tokens, num_fields, dtype=torch.float64)
    ref_x, ref_weight, ref_scale = reference or (None, None, None)
    _cross_entropy[triton.cdiv(num_tokens, tile.m), num_splits](
        x=model.states,
        weight=model.weight,
        scale=model.scale,
        K=hidden_size,
        ref_x=ref_x,
        ref_weight=ref_weight,
        ref_scale=ref_scale,
        REF_K=(reference or model).weight.shape[1],
        targets=targets,
        out=out,
        num_tokens=num_tokens,
        FIELDS=num_fields,
        N=vocab_size,
        BM=tile.m,
        BN=tile.n,
        BK=tile.k,
        BLOCKS_PER_SPLIT=blocks_per_split,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **dependent_launch(out.device),
    )
    return out


def head_losses(states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Returns one model's losses in float32. The loss of a target outside the vocabulary is undefined."""
    tile = cross_entropy_tile(weight.itemsize, heads=1)
    results = _split_results(Logits(states, weight), None, targets, tile)
    maxima, _, sums, target_logits = results.unbind(2)
    log_sum_exp = (maxima + sums.log()).logsumexp(0)
    return (log_sum_exp - target_logits.sum(0)).float()


def head_losses_torch(states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    head = weight.float().T
    chunks = zip(states.split(TORCH_CHUNK_TOKENS), targets.split(TORCH_CHUNK_TOKENS), strict=True)
    return torch.cat([losses_torch(chunk.float() @ head, chunk_targets) for chunk, chunk_targets in chunks])


def cross_entropy(model: Logits, reference: Logits, targets: Tensor) -> Comparison:
    tile = cross_entropy_tile(max(model.weight.itemsize, reference.weight.itemsize))
    results = _split_results(model, reference, targets, tile)
    head_results = results[..., :_KL_FIELD].unflatten(2, (2, _HEAD_FIELDS))
    maxima, best_ids, sums, target_logits = head_results.permute(3, 0, 2, 1)  # each [splits, 2, tokens]
    log_sum_exp = (maxima + sums.log()).logsumexp(0)
    split_weights = (maxima[:, 1] - log_sum_exp[1]).exp()
    mean_difference = (results[..., _KL_FIELD] * split_weights).sum(0)
    best_split = maxima.argmax(0, keepdim=True)
    return Comparison(
        losses=log_sum_exp - target_logits.sum(0),
        likeliest=best_ids.gather(0, best_split)[0].long(),
        divergence=mean_difference + log_sum_exp[0] - log_sum_exp[1],
    )


def cross_entropy_torch(model: Logits, reference: Logits, targets: Tensor) -> Comparison:
    heads = [(side, side.weight.float().T) for side in (model, reference)]
    losses = []
    likeliest = []
    divergences = []
    for start in range(0, len(targets), TORCH_CHUNK_TOKENS):
        chunk = slice(start, start + TORCH_CHUNK_TOKENS)
        logits = torch.stack([side.states[chunk].float() @ head * side.scale for side, head in heads])
        logprobs = logits.log_softmax(2)  # [2, tokens, vocab_size]
        target_ids = targets[chunk].expand(2, -1)[..., None]
        losses.append(-logprobs.gather(2, target_ids)[..., 0])
        likeliest.append(logits.argmax(2))
        divergences.append((logprobs[1].exp() * (logprobs[1] - logprobs[0])).sum(1))
    return Comparison(
        losses=torch.cat(losses, -1), likeliest=torch.cat(likeliest, -1), divergence=torch.cat(divergences, -1)
    )
