"""Softmax, losses and sampling, over Qwen3's vocabulary."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket import ops
from hocket.launch.bench.kernels.operators.case import Case, Inputs

VOCAB_SIZE = 151936
TEMPERATURE = 0.7
TOP_K = 50
TOP_P = 0.9


def cases(inputs: Inputs) -> Iterator[Case]:
    scores = inputs.random(32768, 4096)
    yield Case(
        operator="softmax",
        workload="32,768 x 4096",
        ours=lambda: ops.softmax(scores),
        baseline=lambda: scores.softmax(1),
        num_bytes=2 * scores.nbytes,
    )

    logits = inputs.random(2048, VOCAB_SIZE)
    target = torch.randint(VOCAB_SIZE, [2048], device=inputs.device)
    yield Case(
        operator="softmax",
        workload="2048 x 151,936, read twice",
        ours=lambda: ops.softmax(logits),
        baseline=lambda: logits.softmax(1),
        num_bytes=2 * logits.nbytes,
    )
    yield Case(
        operator="cross_entropy",
        workload="2048 x 151,936",
        ours=lambda: ops.cross_entropy(logits, target, reduction="none"),
        baseline=lambda: F.cross_entropy(logits, target, reduction="none").float(),
        num_bytes=logits.nbytes,
    )

    x = inputs.random(2048, 2048)
    head = inputs.random(VOCAB_SIZE, 2048, scale=0.03)
    yield Case(
        operator="linear_cross_entropy",
        workload="2048 x 2048 x 151,936",
        ours=lambda: ops.linear_cross_entropy(x, head, target, reduction="none"),
        baseline=lambda: F.cross_entropy(x @ head.T, target, reduction="none").float(),
        num_bytes=x.nbytes + head.nbytes,
        flops=2 * len(x) * head.numel(),
    )
    yield _sample(logits[:256], likeliest=target[:256])


def _sample(logits: Tensor, likeliest: Tensor) -> Case:
    # Only one token of each row passes top-p, so both sides sample the same token despite their different noise.
    logits = logits.scatter(1, likeliest[:, None], 12)
    seeds = torch.arange(len(logits), device=logits.device)

    def baseline() -> Tensor:
        topk_logits, topk_ids = logits.topk(TOP_K)
        probs = (topk_logits.float() / TEMPERATURE).softmax(1)
        mass_before = probs.cumsum(1) - probs
        probs = probs.where(mass_before < TOP_P, 0)
        noise = torch.empty_like(probs).exponential_()
        winners = (probs / noise).argmax(1, keepdim=True)
        return topk_ids.gather(1, winners)[:, 0]

    return Case(
        operator="sample",
        workload="256 x 151,936, top-k and top-p",
        ours=lambda: ops.sample(logits, seeds, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P),
        baseline=baseline,
        num_bytes=logits.nbytes,
    )
