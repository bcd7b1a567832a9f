"""Runs the steps of a decoder with an encoder, which reads a request's whole prompt when the request gets its row."""

import numpy as np

from hocket.kernels.kv_cache.layout import Tokens
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.models.encoder_decoder import EncoderDecoder
from hocket.workers.runners.decoder import DecoderRunner
from hocket.workers.staging import upload


class EncoderDecoderRunner(DecoderRunner):
    _model: EncoderDecoder

    def warm_up_steps(self) -> None:
        super().warm_up_steps()
        for tokens in self._warm_up_sizes():
            self._encode([-1], [tokens], alone=True)

    def _start_rows(self, plan: StepPlan) -> None:
        super()._start_rows(plan)
        if plan.new_slots:
            self._encode([new.slot for new in plan.new_slots], [new.num_encoder_tokens for new in plan.new_slots])

    def _encode(self, rows: list[int], lengths: list[int], alone: bool = False) -> None:
        """A row of -1 is padding. A stage that is `alone` neither waits for the one before it nor feeds the next."""
        bounds = np.cumsum([0, *lengths])
        count = int(bounds[-1])
        lists = np.repeat(rows, lengths), np.arange(count) - bounds[:-1].repeat(lengths), bounds, rows, lengths
        token_rows, positions, edges, places, sizes = (upload(each, np.int32, self._device) for each in lists)
        self._rows.encoded[places] = sizes
        tokens, incoming = Tokens(token_rows, positions, self._rows.page_tables[:, 0]), self._incoming[:count]
        if not alone:
            self._pipeline.receive_states(incoming)
        states = self._model.encode(self._step([tokens], self._batcher.no_work), edges, incoming)
        if not (alone or self._shard.last):
            self._pipeline.send_states(states)
