"""On a GPU each kind of argument is a compile, so those are listed, and only lengths and strides are drawn."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb as turn_interleaved
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb as turn_halves

from hocket import ops
from support.ops import both_ways, triton_kernels
from support.rows import few
from support.tensors import DEVICE, GPU, assert_close, every_dtype, ints, on_gpu, randn

MOST = 300 if GPU else 40
HALF = torch.bfloat16 if GPU else torch.float32


def reference(q, k, v, scale=None, causal=False, window=None, softcap=None, alibi_slopes=None, sinks=None, bias=None):
    """For one sequence, in float64: the result and its log-sum-exp."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    back = (torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])).to(DEVICE)
    scores = q @ k.mT * (q.shape[2] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    scores = scores if alibi_slopes is None else scores - alibi_slopes[:, None, None] * back.abs()
    scores = scores if bias is None else scores + bias[:, : q.shape[1], : k.shape[1]]
    scores = scores.masked_fill((back.abs() >= (window or 10**9)) | ((back < 0) & causal), -torch.inf)
    lse = scores.logsumexp(2) if sinks is None else scores.logsumexp(2).logaddexp(sinks.double()[:, None])
    return ((scores - lse[..., None]).exp().nan_to_num() @ v).transpose(0, 1).cpu(), lse.T.float().cpu()


def assert_results(got, sequences, dtype):
    out, lse = (torch.cat(each) for each in zip(*sequences, strict=True))
    assert got[0].dtype == dtype
    assert_close(got[0].cpu(), out, dtype)
    torch.testing.assert_close(got[1].cpu(), lse, atol=1e-3, rtol=1e-4)


def bounds(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def assert_like_torch(dtype, q, k, v, mask=None, **options):
    exact = [x if x is None or x.dtype == torch.bool else x.double() for x in (q, k, v, mask)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*exact, **options).cpu()
    for got in both_ways(ops.scaled_dot_product_attention, q, k, v, mask, **options):
        assert (got.shape, got.dtype) == (expected.shape, dtype)
        assert_close(got.cpu().flatten(0, -2), expected.flatten(0, -2), dtype)


@every_dtype
@pytest.mark.parametrize("mask", [None, "causal", "bool", "added"])
@few(3, on_gpu=1)
@given(queries=st.integers(1, MOST), keys=st.integers(1, MOST), tokens_first=st.booleans())
@example(queries=MOST, keys=MOST - 3, tokens_first=True)
@example(queries=2, keys=150, tokens_first=False)
def test_the_drop_in_is_torchs(dtype, mask, queries, keys, tokens_first):
    q, k, v = (
        randn(2, n, heads, size, dtype=dtype).transpose(1, 2) if tokens_first else randn(2, heads, n, size, dtype=dtype)
        for n, heads, size in ((queries, 2, 64), (keys, 1, 64), (keys, 1, 64))
    )
    seen = torch.rand(2, 1, queries, keys, device=DEVICE) < 0.7
    seen[0, :, 0] = False
    added = randn(2, 2, queries, keys, dtype=dtype).masked_fill(~seen, -torch.inf)
    assert_like_torch(dtype, q, k, v, dict(bool=seen, added=added).get(mask), is_causal=mask == "causal")


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "options"),
    [
        ((5, 7), (9, 7), (9, 11), (9,), dict(scale=-0.3)),
        ((2, 1, 1, 3, 24), (2, 2, 6, 24), (1, 6, 40), (2, 1, 3, 1), dict(scale=0.0)),
        ((4, 3, 16), (2, 5, 16), (1, 5, 16), None, dict(enable_gqa=True)),
        ((1, 4, 9, 16), (1, 2, 5, 16), (1, 2, 5, 16), None, dict(enable_gqa=True, is_causal=True)),
        ((1, 2, 16), (1, 0, 16), (1, 0, 16), None, {}),
        on_gpu((1, 4, 1100, 128), (1, 2, 1100, 128), (1, 2, 1100, 128), None, dict(enable_gqa=True, is_causal=True)),
        on_gpu((1, 2, 1100, 128), (1, 2, 1300, 128), (1, 2, 1300, 128), None, dict(is_causal=True)),
        on_gpu((1, 2, 200, 192), (1, 2, 200, 192), (1, 2, 200, 128), None, {}),
        on_gpu((1, 2, 200, 32), (1, 2, 200, 32), (1, 2, 200, 80), None, {}),
        on_gpu((1, 1, 70, 512), (1, 1, 70, 512), (1, 1, 70, 512), None, {}),
    ],
)
def test_the_drop_in_takes_torchs_shapes(q, k, v, mask, options):
    assert_like_torch(HALF, *(shape and randn(*shape, dtype=HALF) for shape in (q, k, v, mask)), **options)


@pytest.mark.skipif(not GPU or torch.cuda.get_device_capability() < (9, 0), reason="needs Hopper")
@pytest.mark.parametrize(
    "shape", [on_gpu(None), on_gpu((8, 1, 520, 520)), on_gpu((8, 1, 1, 520)), on_gpu((16, 520, 520)), on_gpu((520, 1))]
)
def test_cudnn_takes_large_batches_and_gives_zeros_where_no_key_is_seen(shape):
    q, k, v = (randn(8, 520, heads, 64, dtype=HALF).transpose(1, 2) for heads in (16, 4, 4))
    mask = shape and torch.rand(shape, device=DEVICE) < 0.7
    if shape:
        mask[..., 5:6, :] = False
    with mock.patch("hocket.ops._attention.flash_attention", side_effect=AssertionError):
        assert_like_torch(HALF, q, k, v, mask, enable_gqa=True)


def test_keys_that_all_have_the_least_bias_weigh_the_same():
    q, k, v = randn(1, 2, 16, dtype=HALF), randn(1, 16, 128, dtype=HALF).mT, randn(1, 128, 16, dtype=HALF)
    assert_like_torch(HALF, q, k, v, torch.full((2, 128), torch.finfo(HALF).min, dtype=HALF, device=DEVICE))


def scoring(kind, heads):
    slopes, sinks = torch.rand(2, heads, device=DEVICE)
    return dict(
        plain={},
        causal=dict(causal=True),
        both_ways=dict(causal=False, window=MOST // 4, alibi_slopes=slopes / 4),
        all=dict(causal=True, window=MOST // 2, softcap=2.0, alibi_slopes=slopes / 4, sinks=sinks, scale=0.2),
    )[kind]


@every_dtype
@pytest.mark.parametrize("kind", ["plain", "causal", "both_ways", "all"])
@few(3, on_gpu=1)
@given(st.lists(st.tuples(st.integers(0, MOST), st.integers(0, MOST)), max_size=2))
@example([(MOST, 2 * MOST), (0, 3), (3, 0), (9, 4)])
def test_packed_sequences_attend_apart(dtype, kind, lengths):
    (queries, keys), options = zip(*lengths, (18, 18), strict=True), scoring(kind, 3)
    q, kv = randn(sum(queries), 4, 48, dtype=dtype)[:, 1:], randn(sum(keys), 1, 80, dtype=dtype)
    k, v = kv.split([48, 32], 2)
    bias = randn(len(keys), 1, MOST, 2 * MOST, dtype=dtype) if kind == "all" else None
    sequences = enumerate(zip(q.split(queries), k.split(keys), v.split(keys), strict=True))
    expected = [reference(*each, **options, bias=None if bias is None else bias[s]) for s, each in sequences]
    arguments = q, k, v, bounds(queries), bounds(keys)
    for got in both_ways(ops.varlen_attention, *arguments, **options, bias=bias, return_lse=True):
        assert_results(got, expected, dtype)


# Tokens in a page; the shape of an engine's memory for p pages of n tokens, of h heads of size d; the two caches in it.
LAYOUTS = {
    "vllm flash": (16, lambda p, n, h, d: (p, 2, n, h, d), lambda x: x.unbind(1)),
    "vllm older, tgi paged": (
        16,
        lambda p, n, h, d: (2, p, h, d, n),
        lambda x: (x[0].view(*x.shape[1:3], -1, x.shape[4], 16 // x.itemsize), x[1]),
    ),
    "tgi flashdecoding": (256, lambda p, n, h, d: (2, p, n, h, d), lambda x: x.unbind()),
    "lightllm": (1, lambda p, n, h, d: (p, 2 * h, d), lambda x: x[:, None].chunk(2, 2)),
    "lmdeploy bhsd": (64, lambda p, n, h, d: (2, p, h, n, d), lambda x: x.transpose(2, 3).unbind()),
}


def page_out(lengths, page_size):
    """A shuffled table, and the slots of all tokens."""
    width = max(lengths) // page_size + 1
    table = ints(torch.randperm(len(lengths) * width)).view(-1, width)
    slots = (table[:, :, None] * page_size + torch.arange(page_size, device=DEVICE)).flatten(1)
    return table, torch.cat([row[:n] for row, n in zip(slots, lengths, strict=True)])


def filled(layout, k, v, lengths):
    """The engine's memory, written by torch's indexing, with NaN in all other slots."""
    page_size, shape, views = LAYOUTS[layout]
    table, slots = page_out(lengths, page_size)
    memory = k.new_full(shape(table.numel(), page_size, *k.shape[1:]), torch.nan)
    (keys, values), pages, places = views(memory), slots // page_size, slots % page_size
    if keys.ndim == 5:
        keys[pages, :, :, places], values[pages, :, :, places] = k.unflatten(2, (keys.shape[2], -1)), v
    else:
        keys[pages, places], values[pages, places] = k, v
    return memory, table, slots


@every_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
@few(3, on_gpu=1)
@given(st.lists(st.integers(0, MOST), min_size=1, max_size=2))
@example([4 * MOST + 1])
def test_decoding_reads_other_engines_caches(dtype, layout, lengths):
    q, (k, v) = randn(len(lengths), 6, 128, dtype=dtype), randn(2, sum(lengths), 2, 128, dtype=dtype)
    memory, table, _ = filled(layout, k, v, lengths)
    expected = list(map(reference, q.split(1), k.split(lengths), v.split(lengths)))

    def attend(q, memory, *where):
        return ops.paged_attention(q, *LAYOUTS[layout][2](memory), *where, return_lse=True)

    for got in both_ways(attend, q, memory, table, ints(lengths)):
        assert_results(got, expected, dtype)


@pytest.mark.parametrize(
    ("layout", "kind"), [("vllm flash", "all"), ("vllm older, tgi paged", "causal"), ("lightllm", "both_ways")]
)
@few(3, on_gpu=1)
@given(st.lists(st.tuples(st.integers(0, MOST // 2), st.integers(0, MOST)), max_size=1))
@example([(MOST, MOST), (1, 0)])
def test_several_queries_of_a_sequence_follow_what_it_had_cached(layout, kind, sizes):
    (queries, before), options = zip(*sizes, (3, 2 * MOST), strict=True), scoring(kind, 2)
    lengths = [a + b for a, b in zip(queries, before, strict=True)]
    q, (k, v) = randn(sum(queries), 2, 64, dtype=HALF), randn(2, sum(lengths), 1, 64, dtype=HALF)
    memory, table, _ = filled(layout, k, v, lengths)
    sequences = zip(q.split(queries), k.split(lengths), v.split(lengths), strict=True)
    expected = [reference(*each, **options) for each in sequences]
    arguments = q, *LAYOUTS[layout][2](memory), table.flip(0), ints(lengths).long()
    where = dict(cu_seqlens_q=bounds(queries).long(), rows=torch.arange(len(table), device=DEVICE).flip(0))
    for got in both_ways(ops.paged_attention, *arguments, **where, **options, return_lse=True):
        assert_results(got, expected, HALF)


def test_rows_pages_and_lengths_out_of_range_are_not_followed():
    q, cache = randn(3, 1, 16, dtype=HALF), torch.ones(2, 16, 1, 16, dtype=HALF, device=DEVICE)
    with triton_kernels():
        table, lengths, rows = ints([[2**30], [1]]), ints([9, 9, 2**30]), ints([2**30, 0, 1])
        got = ops.paged_attention(q, cache, cache, table, lengths, rows=rows)
    assert got[:, 0, 0].tolist() == pytest.approx([0, 0, 1], abs=0.01)


@every_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cache_write_changes_only_its_slots(dtype, layout):
    k, v = randn(23, 3, 3, 40, dtype=dtype).unbind(1)[1:]
    expected, _, slots = filled(layout, k[2:], v[2:], [4, 17])

    def write(memory, k, v, slots):
        ops.write_cache(k, v, *LAYOUTS[layout][2](memory), slots)
        return memory

    for got in both_ways(write, torch.full_like(expected, torch.nan), k, v, torch.cat([ints([-1, 2**30]), slots])):
        torch.testing.assert_close(got.cpu(), expected.cpu(), atol=0, rtol=0, equal_nan=True)


@every_dtype
@pytest.mark.parametrize(("page_size", "heads"), [(1, 3), (64, 20)])
@few(3, on_gpu=1)
@given(st.lists(st.integers(0, MOST), min_size=1, max_size=2))
@example([3 * MOST + 11, 0])
def test_absorbed_queries_attend_to_the_latents_that_were_written(dtype, page_size, heads, lengths):
    sizes = [512, 64] if GPU else [32, 8]
    q, kv = (
        randn(heads, len(lengths), sum(sizes), dtype=dtype).transpose(0, 1),
        randn(sum(lengths), sum(sizes), dtype=dtype),
    )
    table, slots = page_out(lengths, page_size)
    sequences = zip(q.split(1), kv[:, None].split(lengths), strict=True)
    expected = [reference(q, k, k[:, :, : sizes[0]], 0.05) for q, k in sequences]

    def attend(q, kv, table, slots, lengths):
        caches = kv.new_full((table.numel(), page_size, sum(sizes)), torch.nan).split(sizes, 2)
        ops.write_latent_cache(*kv.split(sizes, 1), *caches, slots)
        return ops.paged_latent_attention(*q.split(sizes, 2), *caches, table, lengths, scale=0.05, return_lse=True)

    for got in both_ways(attend, q, kv, table, slots, ints(lengths)):
        assert_results(got, expected, dtype)


@every_dtype
@few(3, on_gpu=1)
@given(queries=st.integers(1, 30), cut=st.integers(0, 9), keys=st.just(9))
@example(queries=17, cut=9, keys=9)
@example(queries=2, cut=0, keys=0)
def test_merged_parts_are_attention_over_all_their_keys(dtype, queries, cut, keys):
    q, (k, v) = randn(queries, 3, 80, dtype=dtype), randn(2, keys, 3, 80, dtype=dtype)
    (a, a_lse), (b, b_lse) = reference(q, k[:cut], v[:cut]), reference(q, k[cut:], v[cut:])
    if cut == keys:  # as FlashAttention leaves a part with no keys
        b, b_lse = b + torch.nan, -b_lse
    a, b = (x.to(DEVICE, dtype).contiguous() for x in (a, b))
    for got in both_ways(ops.merge_attention, a, a_lse.to(DEVICE), b, b_lse.to(DEVICE)):
        assert_results(got, [reference(q, k, v)], dtype)


@every_dtype
@pytest.mark.parametrize(("interleaved", "turned"), [(False, 128), (False, 20), (True, 64)])
@few(3, on_gpu=1)
@given(tokens=st.integers(2, 20))
def test_rope_turns_as_llama_and_gptj_do(dtype, interleaved, turned, tokens):
    qkv, positions = randn(tokens, 6, 128, dtype=dtype), torch.randint(50, (tokens,), device=DEVICE)
    angles = torch.rand(50, turned // 2, device=DEVICE) * 7
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(dtype if interleaved else torch.float32)
    (cos, sin), expected = cos_sin[None, positions].float().chunk(2, 2), qkv.to(torch.float32, copy=True)
    x = expected[None, :, :5, :turned]
    if interleaved:
        x.copy_(turn_interleaved(x, sin, cos))
    else:
        x.copy_(turn_halves(x, x, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2), unsqueeze_dim=2)[0])
    positions[0], expected[0] = 50, qkv[0]

    def turn(qkv, *where):
        if interleaved:
            ops.apply_rope(qkv[:, :5], None, *where, interleaved=True)
        else:
            ops.apply_rope(qkv[:, :3], qkv[:, 3:5], *where)
        return qkv

    for got in both_ways(turn, qkv, cos_sin, positions):
        assert_close(got.cpu(), expected.cpu(), dtype)


def layer(qkv, memory, cos_sin, table, lengths, ends):
    """Uses every operator, on views of shared memory."""
    (q, k, v), (keys, values), slots = qkv.unbind(1), memory.unbind(), table[:, 0] * 16
    ops.apply_rope(q, k, cos_sin, lengths)
    ops.write_cache(k, v, keys, values, slots)
    ops.write_latent_cache(k[:, 0], v[:, 0], keys[:, :, 0], values[:, :, 0], slots + 1)
    return (
        *ops.merge_attention(
            *ops.paged_attention(q, keys, values, table, lengths, return_lse=True),
            *ops.varlen_attention(q, k, v, ends, ends, causal=True, return_lse=True),
        ),
        ops.paged_latent_attention(q, k, keys[:, :, 0], values[:, :, 0], table, lengths, scale=0.1),
        ops.scaled_dot_product_attention(q, k, v).view(-1),
        ops.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), is_causal=True)
        .transpose(0, 1)
        .view(-1),
    )


def layer_inputs(tokens):
    floats = (randn(*shape, dtype=HALF) for shape in ((tokens, 3, 2, 64), (2, 5, 16, 2, 64), (9, 64)))
    return *floats, ints(range(tokens))[:, None], ints([7] * tokens), ints([0, tokens])


@pytest.mark.parametrize("counts", [[3], pytest.param([3, 4], marks=pytest.mark.slow)])
def test_the_operators_compile_into_one_graph(counts):
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for tokens in counts:
        inputs = layer_inputs(tokens)
        copies = [x.clone() for x in inputs]
        torch.testing.assert_close((compiled(*copies), copies), (layer(*inputs), list(inputs)))


@pytest.mark.gpu
def test_a_cuda_graph_holds_the_operators():
    inputs, graph = layer_inputs(3), torch.cuda.CUDAGraph()
    copies = [x.clone() for x in inputs]
    expected = layer(*inputs)
    with torch.cuda.graph(graph):
        got = layer(*copies)
    graph.replay()
    torch.testing.assert_close(got, expected)


def test_no_tokens_give_no_results():
    with triton_kernels():
        qkv, memory, cos_sin, table, lengths, ends = layer_inputs(0)
        assert [x.numel() for x in layer(qkv, memory, cos_sin, table, lengths, ends)] == [0] * 5


Q, CACHE, TABLE, PAIR = torch.ones(2, 4, 16), torch.ones(3, 8, 2, 16), torch.zeros(2, 1).int(), torch.ones(2).int()
LATENTS = CACHE[:, :, 0]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ops.scaled_dot_product_attention(Q, Q, Q, dropout_p=0.1), ValueError, "dropout_p"),
        (lambda: ops.scaled_dot_product_attention(Q, Q.half(), Q), TypeError, "key must be torch.float32"),
        (lambda: ops.scaled_dot_product_attention(Q, Q, Q[:, :3]), ValueError, r"value must be \[2, 4,"),
        (lambda: ops.scaled_dot_product_attention(Q.repeat(2, 1, 1), Q, Q), ValueError, "key must broadcast"),
        (lambda: ops.scaled_dot_product_attention(Q, Q, Q, Q), ValueError, "attn_mask must broadcast"),
        (lambda: ops.varlen_attention(Q, Q[:, :3], Q[:, :3], PAIR, PAIR), ValueError, "multiple of the keys' 3"),
        (lambda: ops.varlen_attention(Q, Q, Q, PAIR, PAIR.float()), TypeError, "cu_seqlens_k"),
        (lambda: ops.varlen_attention(Q, Q, Q, PAIR, PAIR, window=0), ValueError, "window must be positive"),
        (lambda: ops.paged_attention(Q[..., ::2], CACHE, CACHE, TABLE, PAIR), ValueError, "q must have stride 1"),
        (lambda: ops.paged_attention(Q, CACHE, CACHE, TABLE[:1], PAIR), ValueError, "page_table"),
        (lambda: ops.paged_attention(Q, CACHE.view(3, 2, 4, 8, 4), CACHE, TABLE, PAIR), ValueError, "value_cache"),
        (lambda: ops.paged_latent_attention(Q, Q, *[LATENTS[:, :4]] * 2, TABLE, PAIR, scale=1), ValueError, "apart"),
        (lambda: ops.merge_attention(Q, Q[..., 0], Q, Q[0]), ValueError, "b_lse"),
        (lambda: ops.write_cache(Q, Q, CACHE, CACHE, PAIR), ValueError, "key_cache"),
        (lambda: ops.apply_rope(Q, None, torch.ones(5, 18), PAIR), ValueError, "cos_sin"),
    ],
)
def test_a_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
