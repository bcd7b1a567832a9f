"""Short names for ways to use several ranks, such as "tp2 dp2 ep on"."""

import json

import pytest

from support.commands import hocket_in_process

_SIZES = dict(tp="tensor_parallel_size", pp="pipeline_parallel_size", dp="data_parallel_size")
_WORDS = dict(
    ep=dict(enable_expert_parallel=True),
    on=dict(overlap="on"),
    off=dict(overlap="off"),
    nccl=dict(disable_custom_all_reduce=True),
)
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def layout(name):
    """The options of `LLM`."""
    each = (_WORDS.get(word) or {_SIZES[word[:2]]: int(word[2:])} for word in name.split())
    return {option: value for options in each for option, value in options.items()}


def flags(name):
    return [
        "--" + option.replace("_", "-") + ("" if value is True else f"={value}")
        for option, value in layout(name).items()
    ]


def assert_weights_are_as_planned(llm, model, name):
    ready = llm._frontend.ready
    done = hocket_in_process(
        "plan", model, "--json", f"--device={ready.workers[0].kind}", f"--dtype={ready.plan.dtype}", *flags(name)
    )
    planned = [rank["memory_bytes"]["weights"] for rank in json.loads(done.stdout)["ranks"]]
    assert [worker.weight_bytes for worker in ready.workers] == planned
