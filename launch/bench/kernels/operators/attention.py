"""Attention and its caches, in the shapes of Llama 3 8B, BERT-base and DeepSeek V2 Lite."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket import ops
from hocket.kernels.device.info import device_info
from hocket.launch.bench.kernels.operators.case import Case, Inputs

NUM_HEADS = 32
NUM_KV_HEADS = 8
HEAD_DIM = 128
KV_LORA_RANK = 512
ROPE_DIM = 64
MLA_PAGE_SIZE = 64


def cases(inputs: Inputs) -> Iterator[Case]:
    yield _sdpa(inputs, batch_size=1, seq_len=8192, masked=False)
    yield _sdpa(inputs, batch_size=32, seq_len=512, masked=False)
    yield _sdpa(inputs, batch_size=4, seq_len=2048, masked=True)
    yield _varlen(
        inputs,
        workload="BERT, 126 sequences of 10 to 510",
        seq_lens=list(range(10, 511, 4)),
        num_heads=12,
        num_kv_heads=12,
        head_dim=64,
        causal=False,
    )
    yield _varlen(
        inputs,
        workload="causal, 4 sequences of 4096",
        seq_lens=[4096] * 4,
        num_heads=NUM_HEADS,
        num_kv_heads=NUM_KV_HEADS,
        head_dim=HEAD_DIM,
        causal=True,
    )
    yield _paged(inputs, batch_size=64, seq_len=2048, page_size=16)
    yield _paged(inputs, batch_size=1, seq_len=65536, page_size=16)
    yield _paged(inputs, batch_size=64, seq_len=2048, page_size=1)
    yield _paged_mla(inputs, batch_size=128, seq_len=4096, num_heads=16)
    yield _merge(inputs, num_tokens=16384)
    yield _write_cache(inputs, num_tokens=65536)
    yield _write_mla_cache(inputs, num_tokens=131072)
    yield _rope(inputs, num_tokens=16384, interleaved=False)
    yield _rope(inputs, num_tokens=16384, interleaved=True)


def _shuffled(inputs: Inputs, count: int) -> Tensor:
    return torch.randperm(count).to(inputs.device)


def _flops_per_score(head_dim: int, causal: bool) -> int:
    """Two matmuls each take 2 * head_dim operations for a score, and a causal mask skips half of the scores."""
    return 2 * head_dim if causal else 4 * head_dim


def _sdpa(inputs: Inputs, batch_size: int, seq_len: int, masked: bool) -> Case:
    """Attention is causal, or else has a random mask."""
    q = inputs.random(batch_size, seq_len, NUM_HEADS, HEAD_DIM).transpose(1, 2)
    k = inputs.random(batch_size, seq_len, NUM_KV_HEADS, HEAD_DIM).transpose(1, 2)
    v = inputs.random(batch_size, seq_len, NUM_KV_HEADS, HEAD_DIM).transpose(1, 2)
    causal = not masked
    mask = None
    torch_k = k
    torch_v = v
    if masked:
        mask = inputs.random(batch_size, 1, seq_len, seq_len) > -1
        # With a mask, torch's fused kernels may want a key for each head.
        torch_k = k.repeat_interleave(NUM_HEADS // NUM_KV_HEADS, dim=1)
        torch_v = v.repeat_interleave(NUM_HEADS // NUM_KV_HEADS, dim=1)
    return Case(
        operator="scaled_dot_product_attention",
        workload=f"{'masked' if masked else 'causal'}, {batch_size} x {seq_len}",
        ours=lambda: ops.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True),
        baseline=lambda: F.scaled_dot_product_attention(q, torch_k, torch_v, mask, is_causal=causal, enable_gqa=causal),
        num_bytes=2 * (q.nbytes + k.nbytes),
        flops=batch_size * NUM_HEADS * seq_len**2 * _flops_per_score(HEAD_DIM, causal),
        library="cuDNN" if device_info(inputs.device).capability >= 90 else None,
    )


def _varlen(
    inputs: Inputs, workload: str, seq_lens: list[int], num_heads: int, num_kv_heads: int, head_dim: int, causal: bool
) -> Case:
    """torch gets its sequences already padded, and only has to remove the padding from its result."""
    max_len = max(seq_lens)
    is_token = torch.arange(max_len) < torch.tensor(seq_lens)[:, None]  # [sequences, max_len]
    token_indices = is_token.flatten().nonzero()[:, 0].to(inputs.device)
    padding_mask = is_token[:, None, None].to(inputs.device)
    qkv_heads = [num_heads, num_kv_heads, num_kv_heads]
    padded_qkv = inputs.random(len(seq_lens), max_len, sum(qkv_heads), head_dim)
    q, k, v = padded_qkv.flatten(0, 1)[token_indices].split(qkv_heads, dim=1)
    cu_seqlens = torch.tensor([0, *itertools.accumulate(seq_lens)], dtype=torch.int32).to(inputs.device)

    def baseline() -> Tensor:
        q, k, v = padded_qkv.transpose(1, 2).split(qkv_heads, dim=1)
        mask = None if causal else padding_mask
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=causal)
        out = out.transpose(1, 2).flatten(0, 1)
        return out if len(out) == len(token_indices) else out[token_indices]

    return Case(
        operator="varlen_attention",
        workload=workload,
        ours=lambda: ops.varlen_attention(q, k, v, cu_seqlens, cu_seqlens, causal=causal),
        baseline=baseline,
        num_bytes=2 * (q.nbytes + k.nbytes),
        flops=num_heads * sum(length**2 for length in seq_lens) * _flops_per_score(head_dim, causal),
    )


def _page_table_and_lens(inputs: Inputs, batch_size: int, seq_len: int, page_size: int) -> tuple[Tensor, Tensor]:
    page_table = _shuffled(inputs, batch_size * seq_len // page_size).view(batch_size, -1).int()
    return page_table, page_table.new_full((batch_size,), seq_len)


def _paged(inputs: Inputs, batch_size: int, seq_len: int, page_size: int) -> Case:
    q = inputs.random(batch_size, NUM_HEADS, HEAD_DIM)
    page_table, seq_lens = _page_table_and_lens(inputs, batch_size, seq_len, page_size)
    key_cache, value_cache = inputs.random(2, page_table.numel(), page_size, NUM_KV_HEADS, HEAD_DIM).unbind()

    def baseline() -> Tensor:
        k = key_cache[page_table].flatten(1, 2).transpose(1, 2)
        v = value_cache[page_table].flatten(1, 2).transpose(1, 2)
        return F.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]

    return Case(
        operator="paged_attention",
        workload=f"decode, {batch_size} x {seq_len}, pages of {page_size}",
        ours=lambda: ops.paged_attention(q, key_cache, value_cache, page_table, seq_lens),
        baseline=baseline,
        num_bytes=2 * key_cache.nbytes,
    )


def _paged_mla(inputs: Inputs, batch_size: int, seq_len: int, num_heads: int) -> Case:
    width = KV_LORA_RANK + ROPE_DIM
    scale = width**-0.5
    q = inputs.random(batch_size, num_heads, width)
    page_table, seq_lens = _page_table_and_lens(inputs, batch_size, seq_len, MLA_PAGE_SIZE)
    cache = inputs.random(page_table.numel(), MLA_PAGE_SIZE, width)
    q_latent, q_rope = q.split([KV_LORA_RANK, ROPE_DIM], dim=2)
    latent_cache, rope_cache = cache.split([KV_LORA_RANK, ROPE_DIM], dim=2)

    def ours() -> object:
        return ops.paged_latent_attention(q_latent, q_rope, latent_cache, rope_cache, page_table, seq_lens, scale=scale)

    def baseline() -> Tensor:
        context = cache[page_table].flatten(1, 2)
        return torch.softmax(q @ context.mT * scale, dim=2) @ context[:, :, :KV_LORA_RANK]

    return Case(
        operator="paged_latent_attention",
        workload=f"decode, {batch_size} x {seq_len}, {num_heads} heads",
        ours=ours,
        baseline=baseline,
        num_bytes=cache.nbytes,
    )


def _merge(inputs: Inputs, num_tokens: int) -> Case:
    a, b = inputs.random(2, num_tokens, NUM_HEADS, HEAD_DIM)
    a_lse, b_lse = inputs.random(2, num_tokens, NUM_HEADS).float()

    def baseline() -> tuple[Tensor, Tensor]:
        b_weight = (b_lse - a_lse).sigmoid()[..., None].to(a.dtype)
        return a.lerp(b, b_weight), a_lse.logaddexp(b_lse)

    return Case(
        operator="merge_attention",
        workload=f"{num_tokens} tokens",
        ours=lambda: ops.merge_attention(a, a_lse, b, b_lse),
        baseline=baseline,
        num_bytes=3 * (a.nbytes + a_lse.nbytes),
    )


def _write_cache(inputs: Inputs, num_tokens: int) -> Case:
    page_size = 16
    k, v = inputs.random(2, num_tokens, NUM_KV_HEADS, HEAD_DIM)
    slots = _shuffled(inputs, num_tokens)
    # Each cache holds keys and then values.
    our_cache, torch_cache = inputs.random(2, 2, num_tokens // page_size, page_size, NUM_KV_HEADS, HEAD_DIM).unbind()

    def ours() -> Tensor:
        ops.write_cache(k, v, our_cache[0], our_cache[1], slots)
        return our_cache

    def baseline() -> Tensor:
        torch_cache[0].flatten(0, 1)[slots] = k
        torch_cache[1].flatten(0, 1)[slots] = v
        return torch_cache

    return Case(
        operator="write_cache",
        workload=f"{num_tokens} tokens",
        ours=ours,
        baseline=baseline,
        num_bytes=2 * our_cache.nbytes,
    )


def _write_mla_cache(inputs: Inputs, num_tokens: int) -> Case:
    latent = inputs.random(num_tokens, KV_LORA_RANK)
    rope = inputs.random(num_tokens, ROPE_DIM)
    slots = _shuffled(inputs, num_tokens)
    num_pages = num_tokens // MLA_PAGE_SIZE
    our_cache, torch_cache = inputs.random(2, num_pages, MLA_PAGE_SIZE, KV_LORA_RANK + ROPE_DIM).unbind()

    def ours() -> Tensor:
        ops.write_latent_cache(latent, rope, our_cache[..., :KV_LORA_RANK], our_cache[..., KV_LORA_RANK:], slots)
        return our_cache

    def baseline() -> Tensor:
        torch_cache.flatten(0, 1)[slots, :KV_LORA_RANK] = latent
        torch_cache.flatten(0, 1)[slots, KV_LORA_RANK:] = rope
        return torch_cache

    return Case(
        operator="write_latent_cache",
        workload=f"{num_tokens} tokens",
        ours=ours,
        baseline=baseline,
        num_bytes=2 * our_cache.nbytes,
    )


def _rope(inputs: Inputs, num_tokens: int, interleaved: bool) -> Case:
    our_qk = inputs.random(num_tokens, NUM_HEADS + NUM_KV_HEADS, HEAD_DIM)
    torch_qk = our_qk.clone()
    angles = inputs.random(4096, HEAD_DIM // 2).float()
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    positions = _shuffled(inputs, num_tokens) % len(angles)

    def ours() -> Tensor:
        ops.apply_rope(our_qk[:, :NUM_HEADS], our_qk[:, NUM_HEADS:], cos_sin, positions, interleaved=interleaved)
        return our_qk

    def baseline() -> Tensor:
        cos, sin = cos_sin[positions, None].to(torch_qk.dtype).chunk(2, dim=2)
        if interleaved:
            a = torch_qk[..., 0::2]
            b = torch_qk[..., 1::2]
        else:
            a, b = torch_qk.chunk(2, dim=2)
        rotated = [a * cos - b * sin, b * cos + a * sin]
        return torch.stack(rotated, dim=3 if interleaved else 2).flatten(2)

    layout = "interleaved" if interleaved else "halves"
    return Case(
        operator="apply_rope",
        workload=f"{num_tokens} tokens, {layout}",
        ours=ours,
        baseline=baseline,
        num_bytes=2 * our_qk.nbytes,
    )
