"""Turns two runs' hidden states into perplexities, KL and top-1 agreement. Only each model's LM head is loaded."""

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
    target_chunks = [chunk.to(device) for chunk in targets.split(TOKENS_AT_ONCE)]
    runs = [model, reference] if reference else [model]
    logits_of_runs = [_logits(run, target_chunks) for run in runs]

    total_losses = torch.zeros(2, dtype=torch.float64)  # The model's, and the reference's.
    total_divergence = 0.0
    num_agreeing = 0
    progress = tqdm(target_chunks, "Scoring", leave=False, disable=None)
    for chunk, *logits in zip(progress, *logits_of_runs, strict=True):
        # Without a reference, the model is compared with itself.
        result = compare(logits[0], logits[-1], chunk)
        total_losses += result.losses.double().sum(dim=1).cpu()
        total_divergence += float(result.divergence.double().sum())
        num_agreeing += int((result.likeliest[0] == result.likeliest[1]).sum())

    perplexities = (total_losses / len(targets)).exp()
    for run, name, perplexity in zip(runs, ("model", "reference"), perplexities, strict=False):
        if not perplexity.isfinite():
            raise ConfigError(
                f"The {name}'s perplexity is {perplexity:g}: its weights are damaged, or it overflows in {run.dtype}. "
                "Check its files, or try another --dtype."
            )
    model_perplexity, reference_perplexity = perplexities.tolist()
    if not reference:
        return Quality(perplexity=model_perplexity)
    return Quality(
        perplexity=model_perplexity,
        reference_perplexity=reference_perplexity,
        kl_divergence=max(0.0, total_divergence / len(targets)),  # Rounding can take it just below 0.
        top1_agreement=num_agreeing / len(targets),
    )


def _logits(run: Run, target_chunks: list[Tensor]) -> Iterator[Logits]:
    """Yields the hidden states of each chunk with the LM head. The kernel multiplies them without storing logits."""
    shape = run.checkpoint.shape
    device = target_chunks[0].device
    dtype = getattr(torch, run.dtype)
    weight = _load_head(run, device, dtype)
    run.states.seek(0)
    for chunk in target_chunks:
        num_bytes = len(chunk) * shape.hidden_size * dtype.itemsize
        data = bytearray(run.states.read(num_bytes))
        states = torch.frombuffer(data, dtype=dtype).view(len(chunk), shape.hidden_size)
        yield Logits(states=states.to(device), weight=weight, scale=shape.logit_scale)


def _load_head(run: Run, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Loads the LM head alone, by building a last pipeline stage that has no layers."""
    shape = run.checkpoint.shape
    whole_model = shard_model(shape, ParallelLayout())[0]
    shard = dataclasses.replace(whole_model, layers=range(0), first=False)
    with open_source(run.checkpoint.weights, shape) as source:
        head = Decoder(Weights(source, device, dtype), shape, shard, 0).head
    return dense_weight(head.weight, dtype)[: shape.vocab_size].contiguous()
