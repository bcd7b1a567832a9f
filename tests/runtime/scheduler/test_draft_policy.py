"""How many drafts the controller asks for, against a made-up cost of steps and a made-up drafter."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from hocket.runtime.model.drafters.ngram import NgramSpec
from hocket.runtime.model.drafters.speculation import Speculation
from hocket.runtime.protocol.frontend_messages import Acceptance
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.runtime.scheduler.draft_policy import DraftPolicy
from hocket.workers.runners.forced_acceptance import ForcedAcceptance


def step_seconds(num_requests, context, num_drafts):
    """A step is bound by reading weights up to 100 tokens, and each draft costs a tenth of a plain step."""
    return max(1, num_requests * (1 + num_drafts) / 100) + 0.1 * num_drafts


def policy_for(adaptive=True):
    plan = SimpleNamespace(drafter=SimpleNamespace(verified_tokens=512), num_slots=256, shares_pages=False)
    return DraftPolicy(Speculation(NgramSpec(1, 3), max_drafts=7, adaptive=adaptive), plan, 1, step_seconds)


def decoding(num_requests):
    requests = list(range(num_requests))
    return StepPlan(requests, [100] * num_requests, [1] * num_requests, requests)


def speed(policy, num_requests, rate, num_steps=600):
    """The tokens a second, as a multiple of those without drafts."""
    rng = random.Random(0)
    tokens = seconds = 0
    for _ in range(num_steps):
        step = decoding(num_requests)
        policy.set_draft_counts([step], 0)
        accepted = []
        num_left = num_requests
        for _ in range(step.num_drafts):
            num_left = sum(rng.random() < rate for _ in range(num_left))
            accepted.append(num_left)
        if accepted:
            policy.record(Acceptance([num_requests] * len(accepted), accepted, num_requests))
        tokens += num_requests + sum(accepted)
        seconds += step_seconds(num_requests, 0, step.num_drafts)
    return tokens / seconds * step_seconds(num_requests, 0, 0) / num_requests


@pytest.mark.parametrize("num_requests", [1, 16, 64, 256])
@pytest.mark.parametrize("rate", [0, 0.4, 0.9])
def test_it_comes_near_the_best_fixed_number(num_requests, rate):
    def expected_speed(count):
        return sum(rate**draft for draft in range(count + 1)) / step_seconds(num_requests, 0, count)

    best = max(map(expected_speed, (0, 1, 3, 7))) / expected_speed(0)
    assert speed(policy_for(), num_requests, rate) > (0.94 if rate else 0.985) * best


def test_it_drafts_again_once_drafts_are_accepted_again():
    policy = policy_for()
    speed(policy, 1, rate=0)
    assert speed(policy, 1, rate=0.9, num_steps=300) > 2.5


def test_a_fixed_number_gives_way_only_to_prompts_and_to_the_limit_on_tokens():
    policy = policy_for(adaptive=False)

    def counts(*steps):
        policy.set_draft_counts(steps, 0)
        return {(step.num_drafts, step.num_proposals) for step in steps}

    assert counts(StepPlan([0], [0], [9], [])) == {(0, 0)}
    assert counts(StepPlan([0], [9], [9], [0])) == {(0, 7)}
    assert counts(decoding(64), decoding(0)) == {(7, 7)}
    assert counts(decoding(1), StepPlan([0], [0], [9], [0])) == {(0, 7)}
    assert counts(decoding(65)) == {(0, 0)}


@pytest.mark.parametrize(("tokens_per_step", "max_drafts"), [(1, 3), (2.5, 3), (4, 3), (4, 7)])
def test_forced_acceptance_has_the_wanted_mean_in_a_short_run(tokens_per_step, max_drafts):
    forced = ForcedAcceptance(tokens_per_step, max_drafts)
    accepted = [forced.num_accepted(step, [5]) for step in range(200)]
    assert 1 + np.mean(accepted) == pytest.approx(tokens_per_step, rel=0.01)
