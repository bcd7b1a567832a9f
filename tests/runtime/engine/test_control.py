"""A control call needs nothing but its entry in the workers' table."""

import threading

import pytest

from hocket import ConfigError, EngineError
from hocket.workers.control import OPERATIONS
from support.oracle import generate, greedy
from support.threads import threaded_llm


@pytest.fixture(scope="module")
def llm(tiny):
    with threaded_llm(tiny(), tensor_parallel_size=2) as llm:
        yield llm


def assert_serves(llm, model):
    assert generate(llm, [[5, 6]], max_tokens=2)[0].outputs[0].token_ids == greedy(model, [5, 6], 2)


def test_a_new_operation_runs_on_every_rank_with_its_arguments(llm, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "add_rank", lambda target, number: number + target.rank)
    assert sorted(llm._frontend.control("add_rank", {"number": 40})) == [40, 41]


def test_a_refused_or_unknown_operation_fails_only_its_call(llm, tiny, monkeypatch):
    def refuse(target):
        raise ConfigError("Not on this model.")

    monkeypatch.setitem(OPERATIONS, "refuse", refuse)
    with pytest.raises(ConfigError, match="Not on this model"):
        llm._frontend.control("refuse")
    with pytest.raises(EngineError, match="no operation 'missing'"):
        llm._frontend.control("missing")
    assert_serves(llm, tiny())


def test_a_wrong_argument_or_a_value_that_cannot_travel_fails_only_its_call(llm, tiny, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "get_model", lambda target, path=None: target.model)
    with pytest.raises(EngineError, match="An argument of get_model cannot be sent"):
        llm._frontend.control("get_model", {"path": tiny()}, timeout=60)
    with pytest.raises(EngineError, match="unexpected keyword argument 'pth'"):
        llm._frontend.control("get_model", {"pth": "a"}, timeout=60)
    with pytest.raises(EngineError, match="The result of get_model cannot be sent"):
        llm._frontend.control("get_model", timeout=60)
    assert_serves(llm, tiny())


def test_a_call_fails_at_its_deadline_and_its_late_replies_are_dropped(llm, tiny, monkeypatch):
    released = threading.Event()
    monkeypatch.setitem(OPERATIONS, "wait", lambda target: released.wait(60))
    with pytest.raises(EngineError, match=r"within 0\.2 s"):
        llm._frontend.control("wait", timeout=0.2)
    released.set()
    assert llm._frontend.control("get_expert_load") == [{}, {}]
    assert_serves(llm, tiny())
