"""Normalizes a token's embedding and a hidden state, and puts them side by side, as EAGLE and MTP layers read them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs
from hocket.kernels.norm import Norm, normalized, rms_norm_torch, row_launch


@triton.jit
def _norm_and_join(
    embedded: tensor, embedding_gains: tensor, embedding_eps: tensor,
    states: tensor, states_stride: tensor, state_gains: tensor, state_eps: tensor,
    out: tensor, N: constexpr, OVERWRITE: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one token."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    live = columns < N
    embedding_gain = tl.load(embedding_gains + columns, live, 0).to(tl.float32)
    state_gain = tl.load(state_gains + columns, live, 0).to(tl.float32)
    await_inputs(PDL)

    own_state = states + token * states_stride + columns
    embedding = tl.load(embedded + token * N + columns, live, 0).to(tl.float32)
    state = tl.load(own_state, live, 0).to(tl.float32)
    embedding = normalized(embedding, embedding_gain, embedding_eps, N)
    state = normalized(state, state_gain, state_eps, N)
    tl.store(out + token * 2 * N + columns, embedding, live)
    tl.store(out + token * 2 * N + N + columns, state, live)
    if OVERWRITE:
        tl.store(own_state, state, live)


def norm_and_join(
    embedded: Tensor, embedding_norm: Norm, states: Tensor, state_norm: Norm, overwrite: bool = False
) -> Tensor:
    """Returns [tokens, 2 * hidden], with the embedding first. With `overwrite`, `states` are normalized in place."""
    num_tokens, width = embedded.shape
    out = embedded.new_empty(num_tokens, 2 * width)
    _norm_and_join[(num_tokens,)](
        embedded=embedded, embedding_gains=embedding_norm.weight, embedding_eps=embedding_norm.eps,
        states=states, states_stride=states.stride(0), state_gains=state_norm.weight, state_eps=state_norm.eps,
        out=out, N=width, OVERWRITE=overwrite, **row_launch(width, embedded.device),
    )  # fmt: skip
    return out


def norm_and_join_torch(
    embedded: Tensor, embedding_norm: Norm, states: Tensor, state_norm: Norm, overwrite: bool = False
) -> Tensor:
    normalized_states = rms_norm_torch(states, state_norm)
    if overwrite:
        states.copy_(normalized_states)
    return torch.cat([rms_norm_torch(embedded, embedding_norm), normalized_states], 1)
