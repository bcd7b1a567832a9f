import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hocket.kernels.sampling import NO_TOKEN, plain_states, sample, sample_torch
from hocket.runtime.protocol.worker_messages import NewSlot, Sampling, StepPlan
from hocket.workers.runners.request_states import RequestStates
from support.tensors import DEVICE, GPU, ints, on_gpu, randn

SETTINGS = [
    dict(),
    dict(temperature=1.0),
    dict(temperature=0.7, top_k=50, top_p=0.9),
    dict(temperature=2.0, top_p=0.6),
    dict(temperature=5.0, top_k=3),
    dict(temperature=5.0, top_k=2100),
    dict(temperature=3.0, min_p=0.5),
    dict(temperature=3.0, min_p=0.2, top_k=9, top_p=0.7),
    dict(temperature=1.0, top_p=1e-50),
    dict(repetition_penalty=3.0, frequency_penalty=1.0, presence_penalty=-0.5),
    dict(temperature=0.5, top_k=5, logit_bias={7: 30.0, 8: 29.0}, min_tokens=5, stop_token_ids=frozenset([7])),
]


def draw(kernel, logits, settings, history=(1, 2, 2, 3), masks=()):
    """One token for each of `settings`, and a last row of padding."""
    count = len(settings)
    rows = RequestStates(count, 8, 16, logits.shape[1], DEVICE)
    rows.sampling.counts.zero_()
    new = [NewSlot(i, list(history), 1, Sampling(noise_key=(i * 7919, -i), **each)) for i, each in enumerate(settings)]
    rows.apply(StepPlan([], [], [], [], new))
    rows.mask(list(range(len(masks))), masks)
    out = ints([-1] * (count + 1))
    kernel(logits, rows.sampling, ints([*range(count), -1]), ints([len(history) - 1] * (count + 1)), out)
    assert out[-1] == -1 and torch.equal(rows.sampling.ids[:, len(history)], out[:-1])
    return out[:-1], rows.sampling.counts


@pytest.mark.parametrize(("vocabulary", "repeats"), [(61, 2), (2500, 1), on_gpu(151936, 20)])
def test_every_setting_samples_the_references_tokens(vocabulary, repeats):
    settings = SETTINGS * repeats
    logits = randn(len(settings) + 1, vocabulary + 5, dtype=torch.float32, scale=2)[:, :vocabulary]
    logits[:, 1:4] += 8
    before = logits.clone()
    (got, counts), (expected, expected_counts) = (draw(kernel, logits, settings) for kernel in (sample, sample_torch))
    assert got.tolist() == expected.tolist()
    assert torch.equal(counts, expected_counts) and torch.equal(logits, before)


@pytest.mark.parametrize("kernel", [sample, sample_torch])
@pytest.mark.parametrize("vocabulary", [2500, on_gpu(151936)])
@pytest.mark.parametrize(("temperature", "top_p"), [(0.0, 1.0), (1.0, 0.9)])
def test_one_logit_that_is_not_finite_is_reported_for_its_row_alone(kernel, vocabulary, temperature, top_p):
    logits = randn(6, vocabulary, dtype=torch.float32, scale=2)
    logits[1, -1] = torch.nan
    logits[2, 0] = torch.inf
    logits[3, 2100] = -torch.inf
    logits[4] = torch.nan
    logits[5, 9] = torch.finfo(torch.float32).max
    settings = (torch.full((6,), value, device=DEVICE) for value in (temperature, 0, top_p, 0))
    state = plain_states(vocabulary, torch.arange(6, device=DEVICE), *settings)
    out = ints([0] * 6)
    checked = ints([0] * 6)
    kernel(logits, state, ints(range(6)), ints([-1] * 6), out, checked)
    assert checked.tolist() == [out[0].item(), *[NO_TOKEN.value] * 4, 9]
    assert all(0 <= token < vocabulary for token in out.tolist())


@pytest.mark.parametrize("vocabulary", [2500, on_gpu(151936)])
@pytest.mark.parametrize("allowed", [1, 40])
def test_a_mask_draws_what_logits_of_minus_infinity_draw(vocabulary, allowed):
    settings = SETTINGS[:-1] * (4 if GPU else 1)
    logits = randn(len(settings) + 1, vocabulary, dtype=torch.float32, scale=2)
    bits = torch.rand(len(settings) + 1, vocabulary).argsort(1) < allowed
    masks = [[row.tobytes()] for row in np.packbits(bits[:-1].numpy(), axis=1, bitorder="little")]
    got, _ = draw(sample, logits, [each | {"constrained": True} for each in settings], masks=masks)
    expected, _ = draw(sample_torch, logits.masked_fill(~bits.to(DEVICE), -torch.inf), settings)
    assert got.tolist() == expected.tolist() and all(bits[row, token] for row, token in enumerate(got.tolist()))


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        (dict(), []),
        (dict(top_k=4), [TopKLogitsWarper(4)]),
        (dict(top_p=0.7), [TopPLogitsWarper(0.7)]),
        (dict(min_p=0.3), [MinPLogitsWarper(0.3)]),
        (dict(min_p=0.1, top_k=8, top_p=0.8), [MinPLogitsWarper(0.1), TopKLogitsWarper(8), TopPLogitsWarper(0.8)]),
    ],
)
def test_draws_follow_the_distribution_of_transformers_filters(settings, warpers):
    count, logits = 20000 if GPU else 2000, torch.linspace(-2, 1, 16, device=DEVICE)[torch.randperm(16)][None]
    scores = logits / 0.8
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0] * count
    drawn, _ = draw(
        sample if GPU else sample_torch, logits.repeat(count + 1, 1), [dict(temperature=0.8, **settings)] * count
    )
    seen = drawn.bincount(minlength=16)
    assert seen[expected == 0].sum() == 0
    assert ((seen - expected) ** 2 / expected)[expected > 0].sum() < 40  # chi-squared, 15 degrees, p = 0.0005


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_broken_logits_still_give_an_id_in_the_vocabulary(value):
    drawn, _ = draw(sample, torch.full((4, 61), value, device=DEVICE), SETTINGS[:3])
    assert all(0 <= token < 61 for token in drawn.tolist())
