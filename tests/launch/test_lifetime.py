"""However the command or one of its processes ends, callers are told. `serving` checks that nothing is left."""

import signal

import psutil
import pytest

from hocket import Client, EngineError, SamplingParams
from support.layouts import slow
from support.processes import ranks, serving, wait_for

PROMPT, ENDLESS = {"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=None, ignore_eos=True)
OPTIONS = ("--tp=2", "--device=cpu", "--skip-tokenizer-init", "--recovery-timeout=0")
AS_A_BACKGROUND_JOB = ("sh", "-c", 'trap "" INT; exec "$@"', "sh")
launchers = pytest.mark.parametrize(
    "launcher", ["--launcher=local", pytest.param("--launcher=ray", marks=pytest.mark.slow)]
)


@pytest.fixture
def model(tiny):
    return tiny(max_position_embeddings=100_000)


@launchers
def test_after_sigkill_while_serving_the_port_serves_again(model, tmp_path, launcher):
    with serving(tmp_path, model, launcher, *OPTIONS) as server, Client(server.address) as client:
        next(stream := client.stream(PROMPT, ENDLESS))
        children = psutil.Process(server.process.pid).children()
        server.process.kill()
        if launcher == "--launcher=ray":  # Ray's agents would outlive a driver that cannot clean up.
            (driver,) = children
            driver.kill()
        with pytest.raises(EngineError):
            list(stream)
    with serving(tmp_path, model, *OPTIONS[1:], "--grpc-port", server.address.split(":")[1]) as again:
        with Client(server.address) as client:
            assert len(client.generate(PROMPT, SamplingParams(max_tokens=3, ignore_eos=True)).outputs[0].token_ids) == 3
        again.process.send_signal(signal.SIGINT)
        assert again.process.wait(60) == 0


@launchers
@pytest.mark.parametrize("moment", ["first process", "workers"])
@pytest.mark.parametrize("ending", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_while_starting_leaves_nothing(model, tmp_path, launcher, moment, ending):
    with serving(tmp_path, model, launcher, *OPTIONS, wait=False, on=AS_A_BACKGROUND_JOB) as server:
        wait_for(lambda: ranks(server) if moment == "workers" else len(server.processes()) > 2, 120)
        server.process.send_signal(ending)
        server.process.wait(60)
    assert "serving gRPC" not in server.log.read_text() and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("launcher", "moment"),
    [
        ("--launcher=local", "starting"),
        ("--launcher=local", "idle"),
        ("--launcher=local", "streaming"),
        slow("--launcher=ray", "starting"),
    ],
)
def test_without_recovery_a_dead_rank_ends_its_streams_and_the_server_with_the_reason(
    model, tmp_path, launcher, moment
):
    with serving(tmp_path, model, launcher, *OPTIONS, wait=moment != "starting") as server:
        if moment == "streaming":
            with Client(server.address) as client:
                next(stream := client.stream(PROMPT, ENDLESS, timeout=60))
                ranks(server)[-1].kill()
                with pytest.raises(EngineError, match=r"UNAVAILABLE: The worker of rank"):
                    list(stream)
        else:
            wait_for(lambda: ranks(server), 120)[-1].kill()
        assert server.process.wait(60) == 1
        assert server.log.read_text().splitlines()[-1].startswith("hocket: The worker of rank")


@pytest.mark.slow
def test_without_recovery_a_frozen_rank_fails_the_request_at_the_step_deadline(model, tmp_path):
    flags = "--launcher=local", *OPTIONS, "--step-timeout=3"
    with serving(tmp_path, model, *flags) as server, Client(server.address) as client:
        with pytest.raises(TimeoutError):  # Being busy for longer than the deadline is no fault.
            client.generate(PROMPT, ENDLESS, timeout=5)
        ranks(server)[0].suspend()
        with pytest.raises(EngineError, match=r"(A step took|was silent for) over 3 s"):
            client.generate(PROMPT, ENDLESS, timeout=60)
        assert server.process.wait(60) == 1
