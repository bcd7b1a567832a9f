import pytest
import torch

from hocket.kernels.gemm.linear import Linear
from hocket.kernels.moe.dispatch import combine, combine_torch, dispatch, dispatch_torch, unpack
from hocket.kernels.moe.experts import Experts, experts_torch
from hocket.kernels.moe.grouped_gemm import follow_grouped_routes
from hocket.runtime.model.sharding import split
from support.tensors import DEVICE, assert_close, every_dtype, exact, ints, on_gpu, randn


def make(tokens, count, routed, top_k, hidden, inner, dtype):
    """Scores are sums of a few bits, so they are exact and the kernel's routes must be the reference's."""
    router = Linear(randn(count, hidden, dtype=dtype).sign() / 16, float32=True)
    gate_up = randn(len(routed), 2 * inner, hidden, dtype=dtype, scale=hidden**-0.5)
    down = randn(len(routed), hidden, inner, dtype=dtype, scale=inner**-0.5)
    load, rows = torch.zeros(count, dtype=torch.int64, device=DEVICE), ints(range(tokens))
    rows[1:2] = -1
    layer = Experts(router, [gate_up], [down], routed, top_k, True, "silu", 0.5, load)
    return randn(tokens, hidden, dtype=dtype).sign(), layer, rows


@every_dtype
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("tokens", "count", "routed", "top_k", "ep_size", "hidden"),
    [(1, 6, range(6), 3, 2, 40), (9, 11, range(4, 11), 3, 3, 72), on_gpu(700, 128, range(128), 8, 5, 2048)],
)
def test_dispatched_tokens_match_the_reference_and_come_back_as_the_whole_layers_result(
    tokens, count, routed, top_k, ep_size, hidden, padded, dtype
):
    x, layer, rows = make(tokens, count, routed, top_k, hidden, 20 if hidden < 100 else 768, dtype)
    reference_layer = layer._replace(load=torch.zeros_like(layer.load))
    got, expected = dispatch(x, layer, rows, ep_size, padded), dispatch_torch(x, reference_layer, rows, ep_size, padded)
    assert torch.equal(got.counts, expected.counts) and torch.equal(got.places, expected.places)
    assert torch.equal(layer.load, reference_layer.load) and layer.load.sum() == top_k * (rows >= 0).sum()
    sent = slice(None if padded else int(got.counts.sum()))
    assert torch.equal(*(unpack(packed.rows[sent], hidden, top_k)[1].experts for packed in (got, expected)))

    returned = []
    for received, held in zip(
        got.rows[sent].split(tokens if padded else got.counts.tolist()), split(len(routed), ep_size), strict=True
    ):
        cut = slice(held.start, held.stop)
        there = layer._replace(gate_up=[layer.gate_up[0][cut]], down=[layer.down[0][cut]])
        states, routes = unpack(received, hidden, top_k)
        returned.append(follow_grouped_routes(states, there, routes) if len(received) else states)
    returned = torch.cat(returned)
    assert_close(combine(returned, got.places), combine_torch(exact(returned), got.places), dtype)
    assert_close(combine(returned, got.places), experts_torch(exact(x), exact(layer), rows), dtype)


def test_all_tokens_for_one_rank_arrive_in_order_and_the_others_get_none():
    x, layer, rows = make(260, 2, range(2), 1, 16, 16, torch.float32)
    x[:, 0], x[:, 1], layer.router.weight[1, 0], layer.router.weight[:, 1] = 1, rows, 50, 0
    packed = dispatch(x, layer, rows, 2, padded=False)
    assert packed.counts.tolist() == [0, 259] and torch.equal(packed.rows[:259, :16], x[rows >= 0])
