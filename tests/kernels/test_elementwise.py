import pytest
import torch
import torch.nn.functional as F

from hocket.kernels.activation import gated, gated_torch
from hocket.kernels.embedding import embed, embed_torch
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import Norm, rms_norm, rms_norm_torch
from hocket.kernels.quant.activations import room_to_round
from support.packed import EIGHT_BITS, assert_rounded, random_packed
from support.tensors import assert_close, every_dtype, exact, ints, randn


@every_dtype
@pytest.mark.parametrize("gate", ["silu", "gelu", "gelu_tanh"])
def test_gates_match_their_reference(gate, dtype):
    x = randn(3, 2 * 1100, dtype=dtype, scale=3)
    assert_close(gated(x, gate), gated_torch(exact(x), gate), dtype)


@every_dtype
@pytest.mark.parametrize("width", [72, 4096])
@pytest.mark.parametrize("residual", [False, True])
def test_norm_matches_its_reference_and_torch(width, residual, dtype):
    x, norm = randn(3, width, dtype=dtype), Norm(randn(width, dtype=dtype), 0.1)
    add = randn(3, width, dtype=dtype) if residual else None
    total, reference = exact(x) + (add if residual else 0), exact(x)
    expected = rms_norm_torch(reference, exact(norm), exact(add))
    assert_close(expected, F.rms_norm(total, [width], exact(norm.weight), 0.1), torch.float32)
    assert_close(rms_norm(x, norm, add), expected, dtype)
    assert_close(x, total, dtype)
    assert_close(reference, total, torch.float32)


@every_dtype
def test_embedding_gives_zeros_for_padding_and_for_other_ranks_ids(dtype):
    weight, ids = randn(10, 72, dtype=dtype), ints([[4, 5, 14], [15, 9, 9]])
    tokens = Tokens(ints([0, 0, 0, 1, 1, -1]), ints([0, 1, 2, 0, 1, 2]), None)
    expected = torch.zeros(6, 72, device=weight.device)
    expected[[1, 2, 4]] = 2 * exact(weight)[[0, 9, 4]]
    for kernel in (embed, embed_torch):
        assert torch.equal(kernel(ids, tokens, weight, 5, 2.0).float(), expected)


@every_dtype
@pytest.mark.parametrize("name", EIGHT_BITS)
def test_the_norm_rounds_its_result_to_8_bits_on_the_way(name, dtype):
    x, add, gain = (randn(rows, 200, dtype=dtype) for rows in (3, 3, 1))
    expected = F.rms_norm(exact(x) + add, [200], exact(gain[0]), 0.1)
    for kernel in (rms_norm, rms_norm_torch):
        rounded = room_to_round(3, random_packed(name, 8, 200, dtype))
        assert_close(kernel(x.clone(), Norm(gain[0], 0.1), add, rounded), expected, dtype)
        assert_rounded(rounded, expected)
