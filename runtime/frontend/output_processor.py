"""Turns the outputs of a replica's steps into deltas, and hands those to the streams' readers."""

import collections
import logging
import secrets
from dataclasses import dataclass, field

from hocket.runtime.errors import NonFiniteError
from hocket.runtime.frontend.dispatcher import Dispatcher
from hocket.runtime.frontend.mask_scheduler import MaskScheduler
from hocket.runtime.frontend.replica import Replica
from hocket.runtime.protocol.frontend_messages import Cancel, Outputs
from hocket.runtime.protocol.inputs import ExtraKey

log = logging.getLogger("hocket")


@dataclass
class _Gains:
    """What requests gained in one or several steps. All the dicts are keyed by request id."""

    tokens: dict[int, list[int]] = field(default_factory=lambda: collections.defaultdict(list))
    # The indices in `tokens` that accepted drafts have added: of each step's tokens, all but the first.
    drafted: dict[int, list[int]] = field(default_factory=dict)
    finish_reasons: dict[int, str] = field(default_factory=dict)
    next_drafts: dict[int, list[int]] = field(default_factory=dict)  # of constrained requests

    def add(self, outputs: Outputs) -> None:
        tokens = self.tokens
        for request_id, token in zip(outputs.ids, outputs.token_ids, strict=True):
            tokens[request_id].append(token)
        if outputs.acceptance is not None:
            for request_id, count in collections.Counter(outputs.ids).items():
                end = len(tokens[request_id])
                self.drafted.setdefault(request_id, []).extend(range(end - count + 1, end))
        for request_id in outputs.finished:  # A bundle ends without a token.
            tokens.setdefault(request_id, [])
        self.finish_reasons |= outputs.finished
        self.next_drafts |= outputs.drafts


class OutputProcessor:
    """Its callers hold the front end's lock."""

    def __init__(self, dispatcher: Dispatcher, mask_scheduler: MaskScheduler) -> None:
        self._dispatcher = dispatcher
        self._mask_scheduler = mask_scheduler

    def process(self, replica: Replica, steps: list[Outputs]) -> None:
        """Each choice gets one delta, however many steps there are. So a front end that falls behind catches up."""
        gains = _Gains()
        for outputs in steps:
            replica.count_step(outputs)
            _store_extras(replica, outputs)
            gains.add(outputs)

        self._send_deltas(replica, gains)
        for outputs in steps:
            for request_id in outputs.non_finite:
                self._retry_or_fail(replica, request_id)

    def _send_deltas(self, replica: Replica, gains: _Gains) -> None:
        finish_reasons = gains.finish_reasons
        stopped_ids = []  # These met a stop string, which the controller cannot know.
        constrained = []
        for request_id, tokens in gains.tokens.items():
            choice = replica.choices.get(request_id)
            if choice is None:  # It left the replica while the step was in flight.
                continue
            delta = choice.advance(tokens, finish_reasons.get(request_id), gains.drafted.get(request_id, ()))
            if delta.finish_reason:
                self._dispatcher.finish(replica, choice)
                if request_id not in finish_reasons:
                    stopped_ids.append(request_id)
            elif choice.grammar:  # It has gained the tokens of exactly one step, since the next step needs masks.
                constrained.append(choice)
            choice.stream.sink(delta)
        if stopped_ids:
            replica.send(Cancel(stopped_ids))
        if constrained:
            self._mask_scheduler.send_masks(replica, constrained, gains.next_drafts)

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
