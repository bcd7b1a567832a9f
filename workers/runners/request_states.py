"""Each running request's fixed row of device tensors, kept up to date from the differences in the step plans."""

import numpy as np
import torch
from torch import Tensor

from hocket.kernels.sampling import IN_PROMPT, IS_STOP, SamplingRows
from hocket.runtime.protocol.worker_messages import NewSlot, StepPlan
from hocket.workers.staging import staged, upload

_MASKS_AT_ONCE = 32  # bounds the memory that unpacking them takes


class RequestStates:
    def __init__(
        self, rows: int, positions: int, page_size: int, vocabulary: int, device: torch.device, tables: int = 1
    ) -> None:
        """A stage that draws no tokens has a vocabulary of 0."""
        self._device = device
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}  # a constrained row's logit_bias: ids and values
        self._bits = upload(1 << np.arange(8), np.uint8, device)
        # The last row takes the writes of padding. Each table starts at a multiple of 16 bytes, as the first does.
        places = -(-positions // page_size // 4) * 4
        self.page_tables = torch.zeros(rows + 1, tables, places, dtype=torch.int32, device=device)
        self.encoded = torch.zeros(rows + 1, dtype=torch.int32, device=device)
        self.sampling = SamplingRows(
            floats=torch.zeros(rows, 6, device=device),
            ints=torch.zeros(rows, 5, dtype=torch.int32, device=device),
            marks=torch.empty(rows, vocabulary, dtype=torch.int32, device=device),
            bias=torch.empty(rows, vocabulary, device=device),
            ids=torch.empty(rows, positions, dtype=torch.int32, device=device),
        )

    def apply(self, plan: StepPlan) -> None:
        if plan.new_slots:
            floats, ints = zip(*map(self._start, plan.new_slots), strict=True)
            rows = upload([new.slot for new in plan.new_slots], np.int64, self._device)
            self.sampling.floats[rows] = upload(floats, np.float32, self._device)
            self.sampling.ints[rows] = upload(ints, np.int32, self._device)
        if more := plan.new_pages[len(plan.slots) :]:  # The step's own graph writes one for each of its rows.
            rows, tables, places, pages = upload(more, np.int32, self._device).unbind(1)
            self.page_tables[rows, tables, places] = pages

    def mask(self, rows: list[int], masks: list[bytes]) -> None:
        """A mask is a bias of minus infinity on the tokens that it rules out, so the kernels need not know of it."""
        bias, live = self.sampling.bias, [(row, mask) for row, mask in zip(rows, masks, strict=True) if mask]
        for at in range(0, len(live), _MASKS_AT_ONCE):
            some, packed = zip(*live[at : at + _MASKS_AT_ONCE], strict=True)
            words = upload(bytearray().join(packed), np.uint8, self._device).view(len(some), -1, 1)
            allowed = (words & self._bits).flatten(1)[:, : bias.shape[1]] != 0
            bias[upload(some, np.int64, self._device)] = torch.where(allowed, 0.0, -torch.inf)
        for row in self._biases.keys() & {row for row, _ in live}:
            bias[row].index_add_(0, *self._biases[row])

    def _start(self, new: NewSlot) -> tuple[tuple[float, ...], tuple[int, ...]]:
        """Uploads a row's tokens and pages, and returns its settings."""
        s, device = new.sampling, self._device
        ids = self.sampling.ids[new.slot, : len(new.token_ids)]
        ids.copy_(staged(new.token_ids, np.int32, device), non_blocking=True)
        for table, pages in enumerate(new.pages):
            self.page_tables[new.slot, table, : len(pages)].copy_(staged(pages, np.int32, device), non_blocking=True)
        penalties = (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
        adjusted = penalties != (1, 0, 0) or bool(s.logit_bias) or s.min_tokens > 0 or s.constrained
        self._biases.pop(new.slot, None)
        if s.constrained and s.logit_bias:
            tokens, values = zip(*s.logit_bias.items(), strict=True)
            self._biases[new.slot] = upload(tokens, np.int64, device), upload(values, np.float32, device)
        if adjusted and self.sampling.marks.numel():
            marks = np.bincount(
                np.array(new.token_ids[new.prompt_length :], int), minlength=self.sampling.marks.shape[1]
            )
            marks[new.token_ids[new.num_encoder_tokens : new.prompt_length]] |= IN_PROMPT.value
            marks[list(s.stop_token_ids)] |= IS_STOP.value
            bias = np.zeros(len(marks), np.float32)
            bias[list(s.logit_bias)] = list(s.logit_bias.values())
            self.sampling.marks[new.slot].copy_(staged(marks, np.int32, device), non_blocking=True)
            self.sampling.bias[new.slot].copy_(staged(bias, np.float32, device), non_blocking=True)
        ints = (s.top_k, *s.noise_key, new.prompt_length + s.min_tokens, adjusted)
        return (s.temperature, s.top_p, s.min_p, *penalties), ints
