"""Attention and its caches, in the shapes of Llama 3 8B, BERT-base and DeepSeek V2 Lite."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket import ops
from hocket.kernels.device.info import device_info
from hocket.launch.bench.kernels.operators.case import Case, Inputs

HEADS, KV_HEADS, SIZE = 32, 8, 128
RANK, ROPE = 512, 64


def cases(inputs: Inputs) -> Iterator[Case]:
    yield _batch(inputs, 1, 8192, masked=False)
    yield _batch(inputs, 32, 512, masked=False)
    yield _batch(inputs, 4, 2048, masked=True)
    yield _packed(inputs, "BERT, 126 sequences of 10 to 510", list(range(10, 511, 4)), 12, 12, 64, causal=False)
    yield _packed(inputs, "causal, 4 sequences of 4096", [4096] * 4, HEADS, KV_HEADS, SIZE, causal=True)
    yield _paged(inputs, 64, 2048, 16)
    yield _paged(inputs, 1, 65536, 16)
    yield _paged(inputs, 64, 2048, 1)
    yield _latent(inputs, 128, 4096, 16)
    yield _merge(inputs, 16384)
    yield _write(inputs, 65536)
    yield _write_latents(inputs, 131072)
    yield _rope(inputs, 16384, interleaved=False)
    yield _rope(inputs, 16384, interleaved=True)


def _shuffled(inputs: Inputs, count: int) -> Tensor:
    return torch.randperm(count).to(inputs.device)


def _batch(inputs: Inputs, batch: int, length: int, masked: bool) -> Case:
    q, k, v = (inputs.random(batch, length, heads, SIZE).transpose(1, 2) for heads in (HEADS, KV_HEADS, KV_HEADS))
    mask = inputs.random(batch, 1, length, length) > -1 if masked else None
    # With a mask, torch's fused kernels may want a key for each head.
    keys, values = (x.repeat_interleave(HEADS // KV_HEADS, 1) if masked else x for x in (k, v))
    return Case(
        "scaled_dot_product_attention",
        f"{'masked' if masked else 'causal'}, {batch} x {length}",
        lambda: ops.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked, enable_gqa=True),
        lambda: F.scaled_dot_product_attention(q, keys, values, mask, is_causal=not masked, enable_gqa=not masked),
        2 * (q.nbytes + k.nbytes),
        (4 if masked else 2) * q.numel() * length,
        "cuDNN" if device_info(inputs.device).capability >= 90 else None,
    )


def _packed(inputs: Inputs, workload: str, lengths: list[int], *sizes: int, causal: bool) -> Case:
    """torch gets its sequences already padded, and only has to pack its result."""
    (heads, kv_heads, size), most = sizes, max(lengths)
    live = torch.arange(most) < torch.tensor(lengths)[:, None]
    places, mask = live.flatten().nonzero()[:, 0].to(inputs.device), live[:, None, None].to(inputs.device)
    padded, parts = inputs.random(len(lengths), most, heads + 2 * kv_heads, size), [heads, kv_heads, kv_heads]
    q, k, v = padded.flatten(0, 1)[places].split(parts, 1)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(inputs.device)

    def torchs() -> Tensor:
        q, k, v = padded.transpose(1, 2).split(parts, 1)
        out = F.scaled_dot_product_attention(q, k, v, None if causal else mask, is_causal=causal, enable_gqa=causal)
        packed = out.transpose(1, 2).flatten(0, 1)
        return packed if len(packed) == len(places) else packed[places]

    return Case(
        "varlen_attention",
        workload,
        lambda: ops.varlen_attention(q, k, v, bounds, bounds, causal=causal),
        torchs,
        2 * (q.nbytes + k.nbytes),
        (2 if causal else 4) * heads * size * sum(n * n for n in lengths),
    )


def _pages(inputs: Inputs, batch: int, length: int, page_size: int) -> tuple[Tensor, Tensor]:
    table = _shuffled(inputs, batch * length // page_size).view(batch, -1).int()
    return table, table.new_full((batch,), length)


def _paged(inputs: Inputs, batch: int, length: int, page_size: int) -> Case:
    q, (table, lengths) = inputs.random(batch, HEADS, SIZE), _pages(inputs, batch, length, page_size)
    keys, values = inputs.random(2, table.numel(), page_size, KV_HEADS, SIZE).unbind()

    def torchs() -> Tensor:
        k, v = (x[table].flatten(1, 2).transpose(1, 2) for x in (keys, values))
        return F.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]

    return Case(
        "paged_attention",
        f"decode, {batch} x {length}, pages of {page_size}",
        lambda: ops.paged_attention(q, keys, values, table, lengths),
        torchs,
        2 * keys.nbytes,
    )


def _latent(inputs: Inputs, batch: int, length: int, heads: int) -> Case:
    q, (table, lengths) = inputs.random(batch, heads, RANK + ROPE), _pages(inputs, batch, length, 64)
    cache, scale = inputs.random(table.numel(), 64, RANK + ROPE), (RANK + ROPE) ** -0.5
    arguments = *q.split([RANK, ROPE], 2), *cache.split([RANK, ROPE], 2), table, lengths

    def torchs() -> Tensor:
        seen = cache[table].flatten(1, 2)
        return torch.softmax(q @ seen.mT * scale, 2) @ seen[:, :, :RANK]

    return Case(
        "paged_latent_attention",
        f"decode, {batch} x {length}, {heads} heads",
        lambda: ops.paged_latent_attention(*arguments, scale=scale),
        torchs,
        cache.nbytes,
    )


def _merge(inputs: Inputs, tokens: int) -> Case:
    (a, b), (a_lse, b_lse) = inputs.random(2, tokens, HEADS, SIZE), inputs.random(2, tokens, HEADS).float()

    def torchs() -> tuple[Tensor, Tensor]:
        return a.lerp(b, (b_lse - a_lse).sigmoid()[..., None].to(a.dtype)), a_lse.logaddexp(b_lse)

    moved = 3 * (a.nbytes + a_lse.nbytes)
    return Case("merge_attention", f"{tokens} tokens", lambda: ops.merge_attention(a, a_lse, b, b_lse), torchs, moved)


def _write(inputs: Inputs, tokens: int) -> Case:
    (k, v), slots = inputs.random(2, tokens, KV_HEADS, SIZE), _shuffled(inputs, tokens)
    mine, theirs = inputs.random(2, 2, tokens // 16, 16, KV_HEADS, SIZE).unbind()

    def ours() -> Tensor:
        ops.write_cache(k, v, mine[0], mine[1], slots)
        return mine

    def torchs() -> Tensor:
        theirs[0].flatten(0, 1)[slots], theirs[1].flatten(0, 1)[slots] = k, v
        return theirs

    return Case("write_cache", f"{tokens} tokens", ours, torchs, 2 * mine.nbytes)


def _write_latents(inputs: Inputs, tokens: int) -> Case:
    latent, rope, slots = inputs.random(tokens, RANK), inputs.random(tokens, ROPE), _shuffled(inputs, tokens)
    mine, theirs = inputs.random(2, tokens // 64, 64, RANK + ROPE).unbind()

    def ours() -> Tensor:
        ops.write_latent_cache(latent, rope, mine[..., :RANK], mine[..., RANK:], slots)
        return mine

    def torchs() -> Tensor:
        theirs.flatten(0, 1)[slots, :RANK], theirs.flatten(0, 1)[slots, RANK:] = latent, rope
        return theirs

    return Case("write_latent_cache", f"{tokens} tokens", ours, torchs, 2 * mine.nbytes)


def _rope(inputs: Inputs, tokens: int, interleaved: bool) -> Case:
    mine, angles = inputs.random(tokens, HEADS + KV_HEADS, SIZE), inputs.random(4096, SIZE // 2).float()
    theirs, cos_sin = mine.clone(), torch.cat([angles.cos(), angles.sin()], 1)
    positions = _shuffled(inputs, tokens) % len(angles)

    def ours() -> Tensor:
        ops.apply_rope(mine[:, :HEADS], mine[:, HEADS:], cos_sin, positions, interleaved=interleaved)
        return mine

    def torchs() -> Tensor:
        cos, sin = cos_sin[positions, None].to(theirs.dtype).chunk(2, 2)
        a, b = (theirs[..., 0::2], theirs[..., 1::2]) if interleaved else theirs.chunk(2, 2)
        return torch.stack([a * cos - b * sin, b * cos + a * sin], 3 if interleaved else 2).flatten(2)

    layout = "interleaved" if interleaved else "halves"
    return Case("apply_rope", f"{tokens} tokens, {layout}", ours, torchs, 2 * mine.nbytes)
