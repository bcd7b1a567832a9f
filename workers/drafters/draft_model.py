"""Drafts with a smaller model, which reads the same tokens as the target and has a KV cache of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.runtime.model.drafters.draft_model import DraftModelSpec
from hocket.workers.drafters.protocol import DraftBatch, Drafter, DrafterParts
from hocket.workers.models.decoder import Decoder
from hocket.workers.step import ForwardContext


class ModelDrafter(Drafter):
    state_size = 0

    def __init__(self, spec: DraftModelSpec, parts: DrafterParts) -> None:
        self._model = Decoder(parts.weights, spec.shape, parts.shard, parts.positions)
        # Models with one tokenizer may pad their vocabularies differently.
        self._missing_tokens = parts.target.shape.vocab_size - spec.shape.vocab_size
        self._no_incoming = torch.empty(0)  # All its layers are in one stage.

    def observe(self, step: ForwardContext, features: Tensor) -> None:
        self._model.forward(step, self._no_incoming)

    def propose(self, batch: DraftBatch, states: Tensor, num_drafts: int) -> None:
        for index in range(num_drafts):
            step = batch.context(offset=index)
            hidden = self._model.forward(step, self._no_incoming)
            logits = self._model.logits(hidden, step.kernels, step.groups.tp)
            if self._missing_tokens:
                logits = F.pad(logits, (0, self._missing_tokens), value=-torch.inf)
            batch.sample(logits, index)
