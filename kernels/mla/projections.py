"""What comes before and after MLA's attention: the cache write, and the two products of decoding tokens with `up`.

Both products run from the first decoding token to the last. What they make of a prompt in between is never used.
Several teams of programs hold the same weights, and take the blocks of tokens in turn.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.work import SPLIT_COLUMNS, SPLIT_COUNT, SPLIT_TOKEN, AttentionWork
from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.quantize import store_heads
from hocket.kernels.mla.inner_loop import latent_cache_arguments
from hocket.kernels.mla.layer import MLAWeights, load_with_rope

_STORED_TOKENS = 4  # that one program writes into the cache
_ABSORBED_TOKENS = 32  # in a block of the first product


@triton.jit
def absorbed_index(token: tensor, slot: tensor, QUERIES: constexpr) -> tensor:
    """Returns where a token's absorbed queries lie. In a step with prompts, the slots are far fewer than the tokens."""
    index = slot if QUERIES == 1 else token
    return index.to(tl.int64)


@triton.jit
def _decode_token_range(splits: tensor, num_splits: tensor, QUERIES: constexpr) -> tuple[tensor, tensor]:
    """Returns the step's first decoding token, and the token after its last."""
    BLOCK: constexpr = 512
    offsets = tl.arange(0, BLOCK)
    first = tl.full(offsets.shape, 2**30, tl.int32)
    end = tl.zeros(offsets.shape, tl.int32)
    for start in range(0, num_splits, BLOCK):
        work = splits + (start + offsets) * SPLIT_COLUMNS
        in_table = start + offsets < num_splits
        token = tl.load(work + SPLIT_TOKEN, in_table, 0)
        used = tl.load(work + SPLIT_COUNT, in_table, 0) > 0
        first = tl.where(used, tl.minimum(first, token), first)
        end = tl.where(used, tl.maximum(end, token + QUERIES), end)
    return tl.min(first), tl.max(end)


@triton.jit
def _store_latents(
    kv: tensor, kv_stride: tensor, norm_weight: tensor, eps: tensor, angles: tensor, new_kv: tensor,
    # The cache.
    latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr, PAGE_SIZE: constexpr,
    # The step's tokens, of which `token` is a column.
    slots: tensor, positions: tensor, page_table: tensor, table_stride: tensor, token: tensor, num_tokens: tensor,
    RANK: constexpr, ROPE: constexpr, INTERLEAVED: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Applies the norm and RoPE to some tokens of `kv`, and writes them both into the cache and into `new_kv`."""
    HALF: constexpr = RANK // 2  # A latent is held as two halves, a and b.
    dims = tl.arange(0, block_of(HALF))[None, :]
    rope_dims = tl.arange(0, block_of(ROPE))[None, :]
    in_step = token < num_tokens
    slot = tl.load(slots + token, in_step, -1)
    position = tl.load(positions + token, in_step, 0)
    is_token = slot >= 0
    source = kv + token * kv_stride
    new_rows = new_kv + token * (RANK + ROPE)
    page = tl.load(page_table + slot * table_stride + position // PAGE_SIZE, is_token, 0).to(tl.int64)
    cache_slots = page * PAGE_SIZE + position % PAGE_SIZE
    weight_a = tl.load(norm_weight + dims, dims < HALF, 0)
    weight_b = tl.load(norm_weight + HALF + dims, dims < HALF, 0)
    await_inputs(PDL)

    a = load_rows(source, is_token, HALF).to(tl.float32)
    b = load_rows(source + HALF, is_token, HALF).to(tl.float32)
    k_rope = load_with_rope(source + RANK, is_token, angles, position, ROPE, INTERLEAVED)
    inv_rms = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / RANK + eps)
    a = a * inv_rms * weight_a
    b = b * inv_rms * weight_b
    store_heads(a, b, latents, scales, cache_slots, is_token, RANK, CODE, SPAN, SM)
    tl.store(ropes + cache_slots * ROPE + rope_dims, k_rope, is_token & (rope_dims < ROPE))
    tl.store(new_rows + dims, a, in_step & (dims < HALF))
    tl.store(new_rows + HALF + dims, b, in_step & (dims < HALF))
    tl.store(new_rows + RANK + rope_dims, k_rope, in_step & (rope_dims < ROPE))


@triton.jit(do_not_specialize=["num_tokens", "num_splits", "num_teams"])
def _store_and_absorb(
    # The inputs, the layer's weights, and the results.
    q: tensor, kv: tensor, norm_weight: tensor, angles: tensor, up: tensor, new_kv: tensor, absorbed: tensor,
    # The cache, from `latent_cache_arguments`.
    latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr, PAGE_SIZE: constexpr,
    # The step's tokens and work.
    slots: tensor, positions: tensor, page_table: tensor, splits: tensor, QUERIES: constexpr,
    num_tokens: tensor, num_splits: tensor, num_teams: tensor,
    q_stride: tensor, kv_stride: tensor, table_stride: tensor, eps: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr, INTERLEAVED: constexpr,
    BT: constexpr, BM: constexpr, BN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BN channels of one head's absorbed queries, for its team's blocks of BM tokens.

    The programs after those of all teams each write BT tokens into the cache instead.
    """
    CHANNEL_BLOCKS: constexpr = (RANK + BN - 1) // BN
    program = tl.program_id(0)
    num_absorbing = num_teams * HEADS * CHANNEL_BLOCKS
    if program < num_absorbing:
        team = program // (HEADS * CHANNEL_BLOCKS)
        head = (program // CHANNEL_BLOCKS % HEADS).to(tl.int64)
        up_rows = tl.arange(0, block_of(NOPE))[:, None]
        dims = program % CHANNEL_BLOCKS * BN + tl.arange(0, BN)[None, :]
        weights = tl.load(up + (head * (NOPE + VALUE) + up_rows) * RANK + dims, (up_rows < NOPE) & (dims < RANK), 0)
        first_token, end_token = _decode_token_range(splits, num_splits, QUERIES)
        await_inputs(PDL)
        for start in range(first_token + team * BM, end_token, num_teams * BM):
            token = (start + tl.arange(0, BM)[:, None]).to(tl.int64)
            slot = tl.load(slots + token, token < end_token, -1).to(tl.int64)
            q_nope = load_rows(q + token * q_stride + head * (NOPE + ROPE), token < end_token, NOPE)
            product = tl.dot(q_nope, weights, input_precision="ieee")
            index = absorbed_index(token, slot, QUERIES)
            tl.store(absorbed + (index * HEADS + head) * RANK + dims, product, (slot >= 0) & (dims < RANK))
    else:
        stored_tokens = (program - num_absorbing).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
        _store_latents(
            kv=kv, kv_stride=kv_stride, norm_weight=norm_weight, eps=eps, angles=angles, new_kv=new_kv,
            latents=latents, ropes=ropes, scales=scales, CODE=CODE, SPAN=SPAN, PAGE_SIZE=PAGE_SIZE,
            slots=slots, positions=positions, page_table=page_table, table_stride=table_stride,
            token=stored_tokens, num_tokens=num_tokens,
            RANK=RANK, ROPE=ROPE, INTERLEAVED=INTERLEAVED, SM=SM, PDL=PDL,
        )  # fmt: skip


@triton.jit(do_not_specialize=["num_splits"])
def _project_values(
    means: tensor, up: tensor, slots: tensor, splits: tensor, num_splits: tensor, QUERIES: constexpr, out: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr,
    BM: constexpr, BN: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BN channels of one head's values, for its team's blocks of BM tokens."""
    dims = tl.program_id(0) * BN + tl.arange(0, BN)
    head = tl.program_id(1).to(tl.int64)
    rows = tl.arange(0, BM)[:, None]
    weights = load_rows(up + (head * (NOPE + VALUE) + NOPE + dims[:, None]) * RANK, dims[:, None] < VALUE, RANK)
    first_token, end_token = _decode_token_range(splits, num_splits, QUERIES)
    first_token += tl.program_id(2) * BM
    step = tl.num_programs(2) * BM
    slot = tl.load(slots + first_token + rows, first_token + rows < end_token, -1)
    await_inputs(PDL)

    for start in range(first_token, end_token, step):
        index = absorbed_index(start + rows, slot, QUERIES)
        latents = load_rows(means + (index * HEADS + head) * RANK, slot >= 0, RANK)
        product = tl.dot(latents, tl.trans(weights), input_precision="ieee")
        out_pointers = out + ((start + rows).to(tl.int64) * HEADS + head) * VALUE + dims[None, :]
        tl.store(out_pointers, product, (slot >= 0) & (dims[None, :] < VALUE))
        slot = tl.load(slots + start + step + rows, start + step + rows < end_token, -1)


def _num_teams(tokens: Tokens, work: AttentionWork, num_heads: int, block_tokens: int) -> int:
    most_decodes = min(len(tokens.slots), len(work.splits) * work.queries)
    num_blocks: int = triton.cdiv(most_decodes, block_tokens)
    return min(num_blocks, max(1, 64 // num_heads))


def store_and_absorb(
    q: Tensor, kv: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork
) -> tuple[Tensor, Tensor]:
    """Returns what it cached, [tokens, rank + rope_dim], and the absorbed decode queries.

    Those are [slots, heads, rank], or [tokens, heads, rank] in a step that verifies drafts.
    """
    num_heads, rank, *_ = layer.sizes
    new_kv = kv.new_empty(kv.shape)
    num_absorbed = len(tokens.page_table) if work.queries == 1 else len(q)
    absorbed = q.new_empty(num_absorbed, num_heads, rank)
    block_channels = min(block_of(rank), 256 // q.itemsize)
    num_teams = _num_teams(tokens, work, num_heads, _ABSORBED_TOKENS)
    num_absorbing = num_teams * num_heads * triton.cdiv(rank, block_channels)
    num_storing = triton.cdiv(len(q), _STORED_TOKENS)
    _store_and_absorb[(num_absorbing + num_storing,)](
        q=q, q_stride=q.stride(0), kv=kv, kv_stride=kv.stride(0),
        norm_weight=layer.norm.weight, eps=layer.norm.eps, angles=layer.angles, up=layer.up,
        new_kv=new_kv, absorbed=absorbed, **latent_cache_arguments(cache),
        slots=tokens.slots, positions=tokens.positions, num_tokens=len(q),
        page_table=tokens.page_table, table_stride=tokens.page_table.stride(0),
        splits=work.splits, num_splits=len(work.splits), QUERIES=work.queries, num_teams=num_teams,
        **layer.size_arguments(), INTERLEAVED=layer.interleaved,
        BT=_STORED_TOKENS, BM=_ABSORBED_TOKENS, BN=block_channels, SM=device_info(q.device).capability,
        num_stages=2, enable_fp_fusion=not cache.quantized, **dependent_launch(q.device),
    )  # fmt: skip
    return new_kv, absorbed


def project_values(means: Tensor, layer: MLAWeights, tokens: Tokens, work: AttentionWork, out: Tensor) -> None:
    """Writes `out` for the tokens of `work.splits`, from their weighted means of latents, in `absorbed_index` order."""
    num_heads = len(layer.up)
    block = 64 // out.itemsize
    num_teams = _num_teams(tokens, work, num_heads, block)
    _project_values[triton.cdiv(layer.value_size, block), num_heads, num_teams](
        means=means, up=layer.up, slots=tokens.slots, out=out,
        splits=work.splits, num_splits=len(work.splits), QUERIES=work.queries,
        **layer.size_arguments(), BM=block, BN=block, num_stages=1, **dependent_launch(out.device),
    )  # fmt: skip
