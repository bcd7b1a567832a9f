"""Runs the steps of an encoder-decoder model. The encoder reads a request's whole prompt when it gets its slot."""

import numpy as np

from hocket.kernels.kv_cache.layout import Tokens
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.models.encoder_decoder import EncoderDecoder
from hocket.workers.runners.batch import PADDING_SLOT
from hocket.workers.runners.decoder import DecoderRunner
from hocket.workers.staging import upload


class EncoderDecoderRunner(DecoderRunner):
    _model: EncoderDecoder

    def warm_up_steps(self) -> None:
        super().warm_up_steps()
        for num_tokens in self._warm_up_sizes():
            self._encode([PADDING_SLOT], [num_tokens], alone=True)

    def _update_requests(self, step: StepPlan) -> None:
        super()._update_requests(step)
        if step.new_slots:
            slots = [new.slot for new in step.new_slots]
            lengths = [new.num_encoder_tokens for new in step.new_slots]
            self._encode(slots, lengths)

    def _encode(self, slots: list[int], lengths: list[int], alone: bool = False) -> None:
        """Runs the encoder on the prompts in those slots, which writes their keys and values into their pages.

        A stage that runs `alone` neither waits for the stage before it nor feeds the next.
        """
        device = self._device
        bounds = np.cumsum([0, *lengths])
        num_tokens = int(bounds[-1])
        positions = np.arange(num_tokens) - bounds[:-1].repeat(lengths)
        tokens = Tokens(
            upload(np.repeat(slots, lengths), np.int32, device),
            upload(positions, np.int32, device),
            self._requests.page_tables[:, 0],
        )
        device_bounds = upload(bounds, np.int32, device)
        self._requests.num_encoder_tokens[upload(slots, np.int32, device)] = upload(lengths, np.int32, device)

        incoming = self._incoming[:num_tokens]
        if not alone:
            self._pipeline.receive_hidden(incoming)
        states = self._model.encode(self._context([tokens], self._batcher.no_work), device_bounds, incoming)
        if not alone and not self._shard.last:
            self._pipeline.send_hidden(states)
