"""Spreads the logits of a drafter's smaller vocabulary over the target's."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch

_BLOCK = 2048


@triton.jit
def _spread_logits(
    logits: tensor, logits_stride: tensor, draft_ids: tensor, out: tensor,
    VOCAB_SIZE: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BLOCK of the target's tokens, for one row of logits."""
    row = tl.program_id(0).to(tl.int64)
    token_ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = token_ids < VOCAB_SIZE
    draft_id = tl.load(draft_ids + token_ids, live, -1)
    await_inputs(PDL)

    values = tl.load(logits + row * logits_stride + draft_id, draft_id >= 0, -float("inf"))
    tl.store(out + row * VOCAB_SIZE + token_ids, values, live)


def spread_logits(logits: Tensor, draft_ids: Tensor) -> Tensor:
    """`draft_ids` has the column of `logits` for each of the target's tokens. A token with -1 gets minus infinity."""
    vocab_size = len(draft_ids)
    out = logits.new_empty(len(logits), vocab_size)
    _spread_logits[(len(logits), triton.cdiv(vocab_size, _BLOCK))](
        logits=logits, logits_stride=logits.stride(0), draft_ids=draft_ids, out=out,
        VOCAB_SIZE=vocab_size, BLOCK=_BLOCK, **dependent_launch(logits.device),
    )  # fmt: skip
    return out


def spread_logits_torch(logits: Tensor, draft_ids: Tensor) -> Tensor:
    return logits[:, draft_ids].where(draft_ids >= 0, -torch.inf)
