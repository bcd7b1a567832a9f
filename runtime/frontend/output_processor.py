"""Turns the outputs of a replica's steps into deltas, and hands those to the streams' readers."""

import collections
import logging
import secrets

from hocket.runtime.errors import NonFiniteError
from hocket.runtime.frontend.dispatcher import Dispatcher
from hocket.runtime.frontend.mask_scheduler import MaskScheduler
from hocket.runtime.frontend.replica import Replica
from hocket.runtime.protocol.frontend_messages import Cancel, Outputs
from hocket.runtime.protocol.inputs import ExtraKey

log = logging.getLogger("hocket")


class OutputProcessor:
    """Its callers hold the front end's lock."""

    def __init__(self, dispatcher: Dispatcher, mask_scheduler: MaskScheduler) -> None:
        self._dispatcher = dispatcher
        self._mask_scheduler = mask_scheduler

    def process(self, replica: Replica, steps: list[Outputs]) -> None:
        """Each choice gets one delta, however many steps there are. So a front end that falls behind catches up."""
        new_tokens: dict[int, list[int]] = collections.defaultdict(list)  # by request id
        finish_reasons: dict[int, str] = {}
        for outputs in steps:
            replica.count_step(outputs)
            _store_extras(replica, outputs)
            for request_id, token in zip(outputs.ids, outputs.token_ids, strict=True):
                new_tokens[request_id].append(token)
            for request_id in outputs.finished:  # A bundle ends without a token.
                new_tokens.setdefault(request_id, [])
            finish_reasons |= outputs.finished

        self._send_deltas(replica, new_tokens, finish_reasons)
        for outputs in steps:
            for request_id in outputs.non_finite:
                self._retry_or_fail(replica, request_id)

    def _send_deltas(self, replica: Replica, new_tokens: dict[int, list[int]], finish_reasons: dict[int, str]) -> None:
        stopped_ids = []  # These met a stop string, which the controller cannot know.
        constrained = []
        for request_id, tokens in new_tokens.items():
            choice = replica.choices.get(request_id)
            if choice is None:  # It left the replica while the step was in flight.
                continue
            delta = choice.advance(tokens, finish_reasons.get(request_id))
            if delta.finish_reason:
                self._dispatcher.finish(replica, choice)
                if request_id not in finish_reasons:
                    stopped_ids.append(request_id)
            elif choice.grammar:  # It has gained exactly one token, since the next one needs a mask.
                constrained.append(choice)
            choice.stream.sink(delta)
        if stopped_ids:
            replica.send(Cancel(stopped_ids))
        if constrained:
            self._mask_scheduler.send_masks(replica, constrained)

    def _retry_or_fail(self, replica: Replica, request_id: int) -> None:
        """A NaN may have come from another request's pages. So the choice runs once more, and shares no pages."""
        choice = replica.choices.get(request_id)
        if choice is None:
            return
        is_first_try = choice.extra_keys == choice.stream.request.extra_keys
        if is_first_try:
            choice.extra_keys += (ExtraKey(first_token=0, digest=secrets.token_bytes(32)),)
            choice.pending_logprobs.clear()  # They belong to the token that failed.
            self._dispatcher.rerun(replica, choice)
            return
        error = NonFiniteError.in_dtype(replica.ready.plan.dtype)
        log.error("A request failed on replica %d. %s", replica.index, error)
        self._dispatcher.fail([choice.stream], error)


def _store_extras(replica: Replica, outputs: Outputs) -> None:
    """Gives the choices what a step produced for them besides tokens."""
    choices = replica.choices
    for request_id, cached_tokens in outputs.cached_tokens.items():
        choice = choices.get(request_id)
        if choice and choice.index == 0:  # A prompt counts once, however many choices it has.
            choice.stream.cached_tokens = cached_tokens
            replica.prompt_tokens += len(choice.stream.request.token_ids)
            replica.cached_tokens += cached_tokens
    for request_id in outputs.logprobs.keys() & choices.keys():
        choices[request_id].pending_logprobs.append(outputs.logprobs[request_id])
    for request_id in outputs.prompt_logprobs.keys() & choices.keys():
        choices[request_id].pending_prompt_logprobs.append(outputs.prompt_logprobs[request_id])
    for request_id in outputs.prompt_states.keys() & choices.keys():
        choices[request_id].stream.prompt_states += outputs.prompt_states[request_id]
