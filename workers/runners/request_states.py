"""The running requests' state on the device. Each request has a slot, which the steps keep up to date."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from hocket.kernels.sampling import FLOAT_COLUMNS, IN_PROMPT, INT_COLUMNS, IS_STOP, SamplingStates
from hocket.runtime.protocol.worker_messages import NewSlot, Sampling, StepPlan
from hocket.workers.staging import staged, upload


class RequestStates:
    def __init__(
        self,
        num_slots: int,
        max_model_len: int,
        page_size: int,
        vocab_size: int,
        device: torch.device,
        num_tables: int = 1,
        max_drafts: int = 0,
    ) -> None:
        """A pipeline stage that does not sample passes a `vocab_size` of 0.

        With drafts, `max_model_len` must include the positions that they may reach.
        """
        self._device = device
        self._vocab_size = vocab_size
        self._draft_offsets = torch.arange(1 + max_drafts, device=device)  # from a request's newest token
        # With a multiple of 4 entries, every page table starts at a multiple of 16 bytes, as the first does.
        table_length = math.ceil(max_model_len / (4 * page_size)) * 4
        # These two have one more slot, the last, which takes the writes of padding.
        self.page_tables = torch.zeros(num_slots + 1, num_tables, table_length, dtype=torch.int32, device=device)
        self.num_encoder_tokens = torch.zeros(num_slots + 1, dtype=torch.int32, device=device)
        self.sampling = SamplingStates(
            floats=torch.zeros(num_slots, FLOAT_COLUMNS.value, device=device),
            ints=torch.zeros(num_slots, INT_COLUMNS.value, dtype=torch.int32, device=device),
            counts=torch.empty(num_slots, vocab_size, dtype=torch.int32, device=device),
            bias=torch.empty(num_slots, vocab_size, device=device),
            masks=torch.zeros(num_slots, 1 + max_drafts, math.ceil(vocab_size / 8), dtype=torch.uint8, device=device),
            ids=torch.empty(num_slots, max_model_len, dtype=torch.int32, device=device),
            lengths=torch.zeros(num_slots, dtype=torch.int32, device=device),
            num_drafts=torch.zeros(num_slots, dtype=torch.int32, device=device),
        )

    def apply(self, step: StepPlan) -> None:
        if step.new_slots:
            self._start_requests(step.new_slots)
        # The step's own graph writes as many new pages as the step has requests. Any more are written here.
        extra_pages = step.new_pages[len(step.slots) :]
        if extra_pages:
            slots, tables, indices, pages = upload(extra_pages, np.int32, self._device).unbind(1)
            self.page_tables[slots, tables, indices] = pages

    def mask(self, slots: list[int], masks: list[list[bytes]]) -> None:
        """Uploads a step's grammar masks. A draft can be accepted only if there is a mask for the token after it."""
        state = self.sampling
        _, masks_per_slot, mask_bytes = state.masks.shape
        rows: list[int] = []
        for slot, own in zip(slots, masks, strict=True):
            rows += range(slot * masks_per_slot, slot * masks_per_slot + len(own))
        if not rows:
            return
        packed = upload(bytearray().join(itertools.chain(*masks)), np.uint8, self._device).view(len(rows), -1)
        state.masks.flatten(0, 1)[upload(rows, np.int64, self._device)] = packed[:, :mask_bytes]
        if masks_per_slot > 1:
            device_slots = upload(slots, np.int64, self._device)
            with_masks = upload([max(len(own) - 1, 0) for own in masks], np.int32, self._device)
            state.num_drafts[device_slots] = state.num_drafts[device_slots].minimum(with_masks)

    def newest_tokens(self, slots: Tensor) -> Tensor:
        """Returns a row for each slot: the position of its newest token, that token, and its drafts, padded with -1."""
        state = self.sampling
        lengths = state.lengths[slots, None]
        token_ids = state.ids[slots[:, None], lengths + self._draft_offsets]
        exists = self._draft_offsets <= state.num_drafts[slots, None]
        return torch.cat([lengths, token_ids.where(exists, -1)], 1)

    def empty_newest_tokens(self, num_requests: int) -> Tensor:
        return self.sampling.ids.new_empty(num_requests, 1 + len(self._draft_offsets))

    def set_newest_tokens(self, slots: Tensor, rows: Tensor) -> None:
        """Takes over what `newest_tokens` returned on another pipeline stage."""
        lengths = rows[:, 0]
        self.sampling.lengths[slots] = lengths
        self.sampling.ids[slots[:, None], lengths[:, None] + self._draft_offsets] = rows[:, 1:]

    def _start_requests(self, new_slots: list[NewSlot]) -> None:
        for new in new_slots:
            self._start_request(new)
        slots = upload([new.slot for new in new_slots], np.int64, self._device)
        floats = [_float_settings(new.sampling) for new in new_slots]
        ints = [_int_settings(new) for new in new_slots]
        self.sampling.floats[slots] = upload(floats, np.float32, self._device)
        self.sampling.ints[slots] = upload(ints, np.int32, self._device)
        self.sampling.lengths.index_fill_(0, slots, 0)
        self.sampling.num_drafts.index_fill_(0, slots, 0)

    def _start_request(self, new: NewSlot) -> None:
        device = self._device
        ids = self.sampling.ids[new.slot, : len(new.token_ids)]
        ids.copy_(staged(new.token_ids, np.int32, device), non_blocking=True)
        for table, pages in enumerate(new.pages):
            entries = self.page_tables[new.slot, table, : len(pages)]
            entries.copy_(staged(pages, np.int32, device), non_blocking=True)

        if self._vocab_size and _adjusts_logits(new.sampling):
            self._upload_adjustments(new)

    def _upload_adjustments(self, new: NewSlot) -> None:
        """Uploads the token counts that penalties and min_tokens read, and the logit bias."""
        sampling = new.sampling
        prompt = new.token_ids[new.num_encoder_tokens : new.prompt_length]
        answer = new.token_ids[new.prompt_length :]
        token_counts = np.bincount(np.array(answer, int), minlength=self._vocab_size)
        token_counts[prompt] |= IN_PROMPT.value
        token_counts[list(sampling.stop_token_ids)] |= IS_STOP.value
        bias = np.zeros(self._vocab_size, np.float32)
        bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        self.sampling.counts[new.slot].copy_(staged(token_counts, np.int32, self._device), non_blocking=True)
        self.sampling.bias[new.slot].copy_(staged(bias, np.float32, self._device), non_blocking=True)


def _adjusts_logits(sampling: Sampling) -> bool:
    """Whether the sampling kernel must read the request's token counts and bias."""
    has_penalty = sampling.repetition_penalty != 1 or sampling.frequency_penalty != 0 or sampling.presence_penalty != 0
    return has_penalty or bool(sampling.logit_bias) or sampling.min_tokens > 0


def _float_settings(sampling: Sampling) -> tuple[float, ...]:
    """Returns a row of `SamplingStates.floats`."""
    return (
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.repetition_penalty,
        sampling.frequency_penalty,
        sampling.presence_penalty,
    )


def _int_settings(new: NewSlot) -> tuple[int, ...]:
    """Returns a row of `SamplingStates.ints`."""
    sampling = new.sampling
    first_stop_position = new.prompt_length + sampling.min_tokens
    return (sampling.top_k, *sampling.noise_key, first_stop_position, _adjusts_logits(sampling), sampling.constrained)
