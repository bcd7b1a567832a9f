import pytest
import torch
import torch.nn.functional as F

from hocket.kernels.cross_entropy import Logits, cross_entropy, cross_entropy_torch
from support.tensors import DEVICE, every_dtype, on_gpu, randn

both = pytest.mark.parametrize("kernel", [cross_entropy, cross_entropy_torch])


def random_logits(tokens, vocabulary, hidden, dtype, scale=1.0):
    return Logits(randn(tokens, hidden, dtype=dtype), randn(vocabulary, hidden, dtype=dtype, scale=hidden**-0.5), scale)


def check(kernel, model, reference):
    """Against torch's own losses, over all the logits in float64."""
    targets = torch.randint(len(model.weight), (len(model.states),), device=DEVICE)
    targets[0], targets[-1] = 0, len(model.weight) - 1
    got = kernel(model, reference, targets)
    logits = torch.stack([side.states.double() @ side.weight.double().T * side.scale for side in (model, reference)])
    losses = torch.stack([F.cross_entropy(each, targets, reduction="none") for each in logits])
    divergence = F.kl_div(*logits.log_softmax(2), reduction="none", log_target=True).sum(1)
    tolerance = 2e-5 * float(logits.abs().max())
    torch.testing.assert_close(got.losses.double(), losses, rtol=0, atol=tolerance)
    torch.testing.assert_close(got.divergence.double(), divergence, rtol=0, atol=tolerance)
    torch.testing.assert_close(
        logits.gather(2, got.likeliest[..., None])[..., 0], logits.amax(2), rtol=0, atol=tolerance
    )


@both
@every_dtype
@pytest.mark.parametrize(("tokens", "vocabulary"), [(1, 27), (131, 70), (3, 2100)])
def test_models_of_different_widths_match_torch_on_ragged_shapes(kernel, tokens, vocabulary, dtype):
    check(kernel, random_logits(tokens, vocabulary, 24, dtype, 2.5), random_logits(tokens, vocabulary, 16, dtype))


def test_a_last_split_that_is_short_reads_nothing_past_the_head():
    states, weight, _ = random_logits(3, 34 * 64, 16, torch.float32)
    weight[-64:] = torch.nan
    check(cross_entropy, Logits(states, weight[:-64], 2.0), Logits(states, weight[:-64]))


@both
def test_logits_far_below_zero_neither_underflow_nor_lose_to_padding(kernel):
    states, weight, _ = random_logits(5, 70, 16, torch.float32)
    check(kernel, Logits(states.abs(), -weight.abs(), 300.0), Logits(states.abs(), -weight.abs(), 200.0))


@both
def test_a_tie_goes_to_the_lowest_id_and_a_model_does_not_diverge_from_itself(kernel):
    states, weight, _ = random_logits(1, 2100, 16, torch.float32)
    weight[[130, 131, 200, 2099]] = states
    got = kernel(Logits(states, weight), Logits(states, weight), torch.zeros(1, dtype=torch.int64, device=DEVICE))
    assert got.likeliest.tolist() == [[130], [130]]
    assert got.divergence.abs().max() < 1e-6


@pytest.mark.parametrize("dtype", [on_gpu(torch.bfloat16), on_gpu(torch.float16)], ids=str)
def test_a_real_head_matches_torch_in_a_fraction_of_the_logits_memory(dtype):
    tokens, vocabulary = 515, 151936
    reference = random_logits(tokens, vocabulary, 4096, torch.bfloat16, 4.0)
    model = Logits(
        reference.states.to(dtype) + randn(tokens, 4096, dtype=dtype, scale=0.05), reference.weight.to(dtype), 4.0
    )
    targets, before = torch.zeros(tokens, dtype=torch.int64, device=DEVICE), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    cross_entropy(model, reference, targets)
    assert torch.cuda.max_memory_allocated() - before < tokens * vocabulary * 4 / 20
    check(cross_entropy, model, reference)
    torch.cuda.empty_cache()
