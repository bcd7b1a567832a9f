"""Turns two runs' final states into perplexities, KL and agreement. Of each model, only the head is loaded."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from hocket.kernels.cross_entropy import Logits, cross_entropy, cross_entropy_torch
from hocket.kernels.quant.matrix import dense_weight
from hocket.launch.eval.run import Run
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.sharding import shard_model
from hocket.workers.loading.weights import Weights, open_source
from hocket.workers.models.decoder import Decoder

log = logging.getLogger("hocket")
TOKENS_AT_ONCE = 2048


class Quality(NamedTuple):
    perplexity: float
    reference_perplexity: float | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None


@torch.inference_mode()
def score(model: Run, reference: Run | None, windows: list[list[int]]) -> Quality:
    device = torch.device(model.device if torch.cuda.is_available() else "cpu")
    if device.type != model.device:
        log.warning("This machine has no GPU, so its CPU computes the logits from the cluster's states.")
    compare = cross_entropy if device.type == "cuda" else cross_entropy_torch
    targets = torch.cat([torch.tensor(window[1:]) for window in windows])
    parts = [part.to(device) for part in targets.split(TOKENS_AT_ONCE)]
    sides = [_logits(run, parts) for run in (model, reference) if run]
    losses, divergence, agreeing = torch.zeros(2, dtype=torch.float64), 0.0, 0
    for part, *logits in zip(tqdm(parts, "Scoring", leave=False, disable=None), *sides, strict=True):
        result = compare(logits[0], logits[-1], part)
        losses += result.losses.double().sum(1).cpu()
        divergence += float(result.divergence.double().sum())
        agreeing += int((result.likeliest[0] == result.likeliest[1]).sum())
    perplexities = (losses / len(targets)).exp()
    for run, name, perplexity in zip((model, reference), ("model", "reference"), perplexities, strict=True):
        if run and not perplexity.isfinite():
            raise ConfigError(
                f"The {name}'s perplexity is {perplexity:g}: its weights are damaged, or it overflows in {run.dtype}. "
                "Check its files, or try another --dtype."
            )
    ours, theirs = perplexities.tolist()
    if not reference:
        return Quality(ours)
    return Quality(ours, theirs, max(0.0, divergence / len(targets)), agreeing / len(targets))


def _logits(run: Run, parts: list[Tensor]) -> Iterator[Logits]:
    shape, device, dtype = run.checkpoint.shape, parts[0].device, getattr(torch, run.dtype)
    weight = _load_head(run, device, dtype)
    run.states.seek(0)
    for part in parts:
        data = bytearray(run.states.read(len(part) * shape.hidden_size * dtype.itemsize))
        states = torch.frombuffer(data, dtype=dtype).view(len(part), shape.hidden_size)
        yield Logits(states.to(device), weight, shape.logit_scale)


def _load_head(run: Run, device: torch.device, dtype: torch.dtype) -> Tensor:
    """As the only rank of a last stage without layers would."""
    shape = run.checkpoint.shape
    shard = dataclasses.replace(shard_model(shape, ParallelLayout())[0], layers=range(0), first=False)
    with open_source(run.checkpoint.weights, shape) as source:
        head = Decoder(Weights(source, device, dtype), shape, shard, 0).head
    return dense_weight(head.weight, dtype)[: shape.vocab_size].contiguous()
