import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hocket import ops
from support.ops import both_ways, triton_kernels
from support.rows import assert_compiles, assert_rows_close, few, leading, wide
from support.tensors import DEVICE, GPU, every_dtype, randn

widths, gaps = st.sampled_from([1000, 1, 7, 5001]), st.sampled_from([0, 16, 3])
reductions = st.sampled_from(["none", "mean", "sum"])


def masked_logits(outer, width, gap, dtype):
    """Far from zero, and with minus infinity in their first half."""
    logits = (randn(*outer, width + gap, dtype=dtype, scale=3) + 100)[..., :width]
    logits[..., : width // 2] = -torch.inf
    return logits


def assert_losses_close(got, logits, target, **options):
    expected = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.cpu().long().flatten(), **options)
    expected = expected.view(target.shape) if options["reduction"] == "none" else expected
    torch.testing.assert_close(got.cpu(), expected.float(), rtol=1e-4, atol=1e-4, equal_nan=True)


@every_dtype
@few(20, on_gpu=4)
@given(leading, widths, gaps, st.booleans())
@example((2,), 151936, 0, False)
@example((2,), 50257, 3, True)
def test_a_softmax_is_torchs(dtype, outer, width, gap, log):
    x = masked_logits(outer, width, gap, dtype)
    expected = wide(x).log_softmax(-1) if log else wide(x).softmax(-1)
    for got in both_ways(ops.softmax, x, log=log):
        assert_rows_close(got.nan_to_num(torch.nan, neginf=-1), expected.nan_to_num(neginf=-1), dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("width", [1000, 151936])
def test_a_row_with_nan_or_nothing_allowed_becomes_nan(width):
    x = torch.zeros(3, width, device=DEVICE)
    x[0], x[1, 5], x[2] = -torch.inf, torch.nan, torch.finfo(torch.float32).min
    for got in both_ways(ops.softmax, x):
        torch.testing.assert_close(got.cpu(), x.cpu().softmax(1), atol=0, rtol=1e-5, equal_nan=True)


@every_dtype
@few(20, on_gpu=4)
@given(leading, widths, gaps, reductions, st.sampled_from([-100, 4]), st.sampled_from([torch.int64, torch.int32]))
@example((3,), 151936, 0, "mean", -100, torch.int64)
def test_cross_entropy_is_torchs(dtype, outer, width, gap, reduction, ignored, index):
    logits = masked_logits(outer, width, gap, dtype)
    target = torch.randint(width // 2, width, outer, device=DEVICE, dtype=index)
    target.view(-1)[1::3] = ignored
    for got in both_ways(ops.cross_entropy, logits, target, ignore_index=ignored, reduction=reduction):
        assert_losses_close(got, wide(logits), target, ignore_index=ignored, reduction=reduction)


@every_dtype
@few(6, on_gpu=1)
@given(leading, st.sampled_from([(70, 24), (5, 16)]), reductions)
@example((2, 150) if GPU else (3,), (50257, 256) if GPU else (2100, 16), "none")
def test_cross_entropy_through_the_head_is_torchs(dtype, outer, head, reduction):
    x, weight = randn(*outer, head[1], dtype=dtype), randn(*head, dtype=dtype, scale=0.2)
    target = torch.randint(head[0], outer, device=DEVICE)
    target.view(-1)[1::3] = -100
    for got in both_ways(ops.linear_cross_entropy, x, weight, target, reduction=reduction):
        assert_losses_close(got, wide(x) @ wide(weight).T, target, reduction=reduction)


def test_a_target_outside_the_vocabulary_has_a_loss_of_nan():
    x, target = randn(4, 16, dtype=torch.float32), torch.tensor([-1, 3, 16, 2**40], device=DEVICE)
    for operator, *inputs in (ops.cross_entropy, x), (ops.linear_cross_entropy, x, x.repeat(4, 1)):
        for got in both_ways(operator, *inputs, target, reduction="none"):
            assert got.isnan().tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        (dict(), []),
        (dict(top_k=4), [TopKLogitsWarper(4)]),
        (dict(top_p=0.7), [TopPLogitsWarper(0.7)]),
        (dict(min_p=0.1, top_k=8, top_p=0.8), [MinPLogitsWarper(0.1), TopKLogitsWarper(8), TopPLogitsWarper(0.8)]),
        (dict(min_p=0.3), [MinPLogitsWarper(0.3)]),
    ],
)
def test_draws_follow_the_distribution_of_transformers_filters(settings, warpers):
    count, logits = 70000 if GPU else 1000, torch.linspace(-2, 1, 16)[torch.randperm(16)][None]
    scores = logits / 0.8
    for warper in warpers:
        scores = warper(None, scores)
    expected, seeds = scores.softmax(-1)[0] * count, torch.arange(count, device=DEVICE)
    sampled = ops.sample(logits.to(DEVICE).expand(count, 16), seeds, temperature=0.8, **settings)
    assert ((sampled.cpu().bincount(minlength=16) - expected).abs() <= 4.5 * expected.sqrt()).all()


@every_dtype
def test_each_row_draws_by_its_own_settings_and_seed(dtype):
    logits = randn(2, 3, 2, 61, dtype=dtype)[:, :, -1]
    logits[..., 9], logits[..., 20] = 6, 5.5
    seeds = torch.tensor([[1, 2, -3], [2**32, 2**62, 6]], device=DEVICE)
    settings = dict(
        temperature=[[0.0, 50, 50], [50, 50, 50]], top_k=[[0, 1, 0], [0, -1, 2]],
        top_p=[[1, 1, 1e-3], [1, 1, 1]], min_p=[[0.0, 0, 0], [1, 0, 0]],
    )  # fmt: skip
    settings = {name: torch.tensor(each, device=DEVICE) for name, each in settings.items()}
    got, reference = (each.flatten().tolist() for each in both_ways(ops.sample, logits, seeds, **settings))
    assert got == reference and got[:4] == [9] * 4 and got[5] in (9, 20)
    with triton_kernels():
        assert ops.sample(logits[1, 1], seeds[1, 1], temperature=50) == got[4]
        assert ops.sample(logits[:0], seeds[:0]).shape == (0, 3)


def test_both_halves_of_a_seed_count():
    seeds = torch.tensor([0, 1, 2**32, 2**32 + 1, -1, 2**32 - 1], device=DEVICE)
    assert len(ops.sample(torch.zeros(6, 5000, device=DEVICE), seeds).unique()) == 6


def test_they_work_compiled():
    def head(x, target):
        sampled = ops.sample(x, target, temperature=x[..., 0].abs(), top_k=3)
        fused = ops.linear_cross_entropy(x, x.flatten(0, 1), target, reduction="none")
        return ops.softmax(x[:, -1], log=True), ops.cross_entropy(x, target), fused, sampled

    assert_compiles(head, randn(2, 8, 16, dtype=torch.float32), torch.randint(16, (2, 8), device=DEVICE))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, ids: ops.softmax(x.mT), "x must have stride 1"),
        (lambda x, ids: ops.softmax(x[:, :2]), "evenly spaced rows"),
        (lambda x, ids: ops.cross_entropy(x, ids.T), r"target must be \[2, 3\]"),
        (lambda x, ids: ops.cross_entropy(x, ids.float()), "target must be torch.int32"),
        (lambda x, ids: ops.cross_entropy(x, ids, reduction="max"), "reduction must be"),
        (lambda x, ids: ops.cross_entropy(x[..., :0], ids), "logits must have a vocabulary"),
        (lambda x, ids: ops.linear_cross_entropy(x, x[0].T, ids), r"weight must be \[vocabulary, 4\]"),
        (lambda x, ids: ops.sample(x, ids.int()), "seeds must be torch.int64"),
        (lambda x, ids: ops.sample(x, ids, top_p=1.5), "top_p must be from 0 to 1"),
        (lambda x, ids: ops.sample(x, ids, top_k=ids[0]), r"top_k must be \[2, 3\]"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.zeros(2, 3, 4, device=DEVICE), torch.zeros(2, 3, dtype=torch.int64, device=DEVICE))
