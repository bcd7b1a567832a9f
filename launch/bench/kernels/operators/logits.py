"""Softmax, losses and sampling, over Qwen3's vocabulary."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket import ops
from hocket.launch.bench.kernels.operators.case import Case, Inputs

VOCABULARY = 151936


def cases(inputs: Inputs) -> Iterator[Case]:
    scores = inputs.random(32768, 4096)
    yield Case("softmax", "32,768 x 4096", lambda: ops.softmax(scores), lambda: scores.softmax(1), 2 * scores.nbytes)
    logits, target = inputs.random(2048, VOCABULARY), torch.randint(VOCABULARY, [2048], device=inputs.device)
    yield Case(
        "softmax", "2048 x 151,936, read twice", lambda: ops.softmax(logits), lambda: logits.softmax(1),
        2 * logits.nbytes,
    )  # fmt: skip
    yield Case(
        "cross_entropy", "2048 x 151,936", lambda: ops.cross_entropy(logits, target, reduction="none"),
        lambda: F.cross_entropy(logits, target, reduction="none").float(), logits.nbytes,
    )  # fmt: skip
    x, head = inputs.random(2048, 2048), inputs.random(VOCABULARY, 2048, scale=0.03)
    yield Case(
        "linear_cross_entropy", "2048 x 2048 x 151,936",
        lambda: ops.linear_cross_entropy(x, head, target, reduction="none"),
        lambda: F.cross_entropy(x @ head.T, target, reduction="none").float(),
        x.nbytes + head.nbytes, 2 * len(x) * head.numel(),
    )  # fmt: skip
    yield _sample(logits[:256], target[:256])


def _sample(logits: Tensor, likeliest: Tensor) -> Case:
    """One token of each row passes top-p, so that both sides draw the same with different noise."""
    logits, seeds = logits.scatter(1, likeliest[:, None], 12), torch.arange(len(logits), device=logits.device)

    def torchs() -> Tensor:
        scores, tokens = logits.topk(50)
        shares = (scores.float() / 0.7).softmax(1)
        shares = shares.where(shares.cumsum(1) - shares < 0.9, 0)
        return tokens.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(1, keepdim=True))[:, 0]

    return Case(
        "sample", "256 x 151,936, top-k and top-p",
        lambda: ops.sample(logits, seeds, temperature=0.7, top_k=50, top_p=0.9), torchs, logits.nbytes,
    )  # fmt: skip
