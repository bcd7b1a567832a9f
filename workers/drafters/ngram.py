"""Drafts what followed a request's last tokens where they appeared before. It has no weights and no cache."""

from typing import Protocol

from torch import Tensor

from hocket.kernels.sampling import SamplingStates
from hocket.kernels.speculation.ngram import ngram_lookup, ngram_lookup_torch
from hocket.runtime.model.drafters.ngram import NgramSpec
from hocket.workers.drafters.protocol import DraftBatch, Drafter, DrafterParts
from hocket.workers.kernel_table import Role
from hocket.workers.step import ForwardContext


class NgramLookup(Protocol):
    def __call__(
        self, state: SamplingStates, slots: Tensor, num_drafts: int, lookup_min: int, lookup_max: int, /
    ) -> None: ...


NGRAM_LOOKUP = Role[NgramLookup]("ngram_lookup", ngram_lookup, ngram_lookup_torch)


class NgramDrafter(Drafter):
    state_size = 0

    def __init__(self, spec: NgramSpec, parts: DrafterParts) -> None:
        self._spec = spec

    def observe(self, step: ForwardContext, features: Tensor) -> None:
        """The request's token ids are all that it reads, and the sampler keeps those."""

    def propose(self, batch: DraftBatch, states: Tensor, num_drafts: int) -> None:
        look_up = batch.kernels.for_role(NGRAM_LOOKUP)
        look_up(batch.sampling, batch.slots, num_drafts, self._spec.lookup_min, self._spec.lookup_max)
