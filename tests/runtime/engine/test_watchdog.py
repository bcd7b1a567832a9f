"""When a replica counts as stuck. Clocks and limits are the tests' own; tests/launch freezes real processes."""

import contextlib
import itertools
import socket
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from hocket import EngineError
from hocket.launch.launchers import launcher as replica
from hocket.runtime import options as option_module
from hocket.runtime.engine import connections
from hocket.runtime.engine.liveness import Liveness
from hocket.runtime.engine.watchdog import Watchdog
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.qwen import qwen3
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import PROFILES, Hardware
from hocket.runtime.planning.slowest_step import slowest_step_seconds
from hocket.runtime.protocol.channel import Channel
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.frontend_messages import Attach, ControllerHeartbeat, FromFrontend, Ready, ToFrontend
from hocket.runtime.protocol.network import Endpoint
from hocket.runtime.protocol.worker_messages import Failure, Heartbeat, Hello, Loaded, StepPlan, ToWorker
from hocket.workers.runners.decoder import DecoderRunner
from support.oracle import generate, greedy
from support.threads import ThreadLauncher, threaded_llm

QWEN3_8B = dict(
    vocab_size=151936, hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_attention_heads=32,
    num_key_value_heads=8, head_dim=128, max_position_embeddings=40960, rope_theta=1e6,
)  # fmt: skip


def step(tokens=1, masked=False):
    return [StepPlan([0], [0], [tokens], [0], masked=[0] * masked)]


def seconds_until_alarm(plans, slowest_step=None, computing_for=0, masks_after=None, **options):
    liveness = Liveness(1, 1)
    watchdog = Watchdog(liveness, EngineOptions("m", **options), slowest_step)
    watchdog.step_sent(plans)
    for liveness.now in range(10_000):
        liveness.take(0, Heartbeat(0, progressed=liveness.now <= computing_for))
        if liveness.now == masks_after:
            watchdog.masks_sent()
        try:
            watchdog.check(steps_in_flight=1)
        except EngineError:
            return liveness.now
    return None


def test_a_step_on_cpus_may_last_for_as_long_as_a_rank_computes():
    assert seconds_until_alarm(step()) == 18
    assert seconds_until_alarm(step(30_000), computing_for=5000) == 5018


def test_a_step_on_gpus_has_a_deadline_by_its_size_however_busy_the_host_looks():
    def slowest(plan):
        return sum(plan.counts) / 100

    assert seconds_until_alarm(step(1), slowest, computing_for=5000) == 18
    assert seconds_until_alarm(step(8000), slowest, computing_for=5000) == 98


def test_a_fixed_step_timeout_replaces_both_rules():
    assert seconds_until_alarm(step(), computing_for=5000, step_timeout=100) == 101
    assert seconds_until_alarm(step(8000), lambda plan: 500, step_timeout=3) == 4


def test_a_step_is_not_timed_while_it_waits_for_a_grammar():
    assert seconds_until_alarm(step(masked=True), lambda plan: 0, masks_after=300) == 317


def test_the_deadline_on_gpus_is_far_above_measured_steps_and_far_below_ten_minutes():
    shape = qwen3(ConfigFile("Qwen3-8B", QWEN3_8B))

    def slowest(starts, counts, hardware=PROFILES["h100"]):
        return slowest_step_seconds(shape, ParallelLayout(), hardware, "bfloat16", starts, counts)

    # The H100 takes 5.3 ms for one token, and about 0.2 s for 8,192 (docs/performance.md).
    assert 10 * 0.0053 < slowest([100], [1]) < 1
    assert 10 * 0.2 < slowest([0], [8192]) < slowest([32768], [8192]) < 30
    assert slowest([0], [8192], Hardware("cuda", "an unknown card", 2**34, 86)) > 20 * slowest([0], [8192])


def test_every_kind_of_model_has_a_deadline(tiny, encoder):
    for model in (*map(tiny, ["qwen3_moe", "deepseek_v3", "qwen3_next"]), encoder("t5"), encoder("bert")):
        shape = open_checkpoint(EngineOptions(str(model))).shape
        idle, busy = (
            slowest_step_seconds(shape, ParallelLayout(2, 1, 2), PROFILES["h100"], "float32", [0] * len(counts), counts)
            for counts in ([], [1, 50])
        )
        assert 0 <= idle < busy < 1


def test_time_in_which_the_controller_did_not_run_is_no_silence():
    with mock.patch("hocket.runtime.engine.liveness.time") as clock:
        clock.monotonic.side_effect = [0, 3600, *range(3601, 3700)]
        liveness = Liveness(2, beat_seconds=1)
        liveness.tick()
        assert liveness.silent_rank(15) is None
        for _ in range(15):
            liveness.tick()
            liveness.heard(0)
    assert liveness.silent_rank(15) == 1


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(option_module, "SILENCE_SECONDS", 1.5)
    monkeypatch.setattr("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher)


def compute_for(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def test_a_long_step_is_no_fault_and_a_hung_one_is_though_its_worker_lives(tiny, short_limits):
    run = DecoderRunner.run
    steps = itertools.count()
    released = threading.Event()

    def slow_then_hung(self, plan):
        {0: lambda: compute_for(4), 2: released.wait}.get(next(steps), lambda: None)()
        return run(self, plan)

    with threaded_llm(tiny()) as llm, mock.patch.object(DecoderRunner, "run", slow_then_hung):
        assert generate(llm, [[5, 6]], max_tokens=2)[0].outputs[0].token_ids == greedy(tiny(), [5, 6], 2)
        with pytest.raises(EngineError, match=r"no rank computed anything for 2\.25 s"):
            generate(llm, [[5, 6]], max_tokens=2)
        released.set()


def test_a_restart_that_makes_progress_may_outlast_the_recovery_timeout(tiny, short_limits):
    allocate = DecoderRunner.allocate_cache

    def slowly(self, pages):
        compute_for(5)
        allocate(self, pages)

    with threaded_llm(tiny(), recovery_timeout=2) as llm, mock.patch.object(DecoderRunner, "allocate_cache", slowly):
        llm._frontend.replicas[0].link.hang_up()
        assert generate(llm, [[5, 6]], max_tokens=2)[0].outputs[0].token_ids == greedy(tiny(), [5, 6], 2)
        assert llm._frontend.replicas[0].restarts == 1


@contextlib.contextmanager
def starting(job, workers=2):
    """A controller of two ranks runs `job`. The test plays the front end and the workers."""
    options = EngineOptions("m", tensor_parallel_size=2, step_timeout=1)
    deployment = mock.Mock(Deployment, options=options, key=b"key")
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    threading.Thread(target=connections.WorkerConnections(deployment).run, args=(listener, job), daemon=True).start()
    with contextlib.ExitStack() as stack:

        def connect(first, incoming):
            channel = stack.enter_context(contextlib.closing(Channel.connect(address, b"key", incoming)))
            channel.send(first)
            return channel

        ends = [Endpoint(node, "ib0", node, 0) for node in "ab"[:workers]]
        hellos = [Hello(rank, PROFILES["h100"], end.node, 0, end, 0) for rank, end in enumerate(ends)]
        yield connect(Attach(), ToFrontend), [connect(hello, ToWorker) for hello in hellos]


def failure_while(frontend, beat):
    """Calls `beat` for each of the controller's own beats. Returns the failure, and how many beats came first."""
    for beats in itertools.count():
        message = frontend.receive()
        if not isinstance(message, ControllerHeartbeat):
            return message.message, beats
        beat(beats)


def test_a_start_ends_when_no_rank_has_made_progress_for_a_while(monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 1)
    with starting(lambda started: started.gather(Loaded)) as (frontend, workers):
        workers[0].send(Loaded(0, 0))
        # Beats are at least 0.125 s apart, so this progress outlasts the limit.
        message, beats = failure_while(frontend, lambda beats: workers[1].send(Heartbeat(0, progressed=beats < 12)))
    assert beats > 12 and "No rank made progress for 1 s" in message and "1 of 2 ranks, on node b" in message


def test_a_frozen_worker_is_named_even_if_it_leaves_a_large_message_unread(monkeypatch):
    monkeypatch.setattr(option_module, "START_SILENCE_SECONDS", 1)

    def job(started):
        started.send(1, Failure("x" * 2**25))
        started.gather(Loaded)

    with starting(job) as (frontend, workers):
        message, _ = failure_while(frontend, lambda beats: workers[0].send(Heartbeat(0, progressed=True)))
    assert "The worker of rank 1 was silent for over 1 s" in message


def test_a_worker_that_never_connects_is_named(monkeypatch):
    monkeypatch.setattr(connections, "CONNECT_SECONDS", 1)
    with starting(None, workers=1) as (frontend, _):
        assert failure_while(frontend, lambda beats: None)[0] == "The worker of rank 1 did not start in 1 s."


def test_a_controller_that_freezes_while_it_starts_is_given_up(monkeypatch):
    monkeypatch.setattr(option_module, "START_SILENCE_SECONDS", 0.5)
    deployment = mock.Mock(Deployment, options=EngineOptions("m", step_timeout=0.5), key=b"key")
    accepted = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=lambda: accepted.append(Channel.accept(listener.accept, b"key", FromFrontend))).start()
        launcher = SimpleNamespace(controller_address=listener.getsockname, check=lambda: None)
        with pytest.raises(EngineError, match=r"the controller was silent for 0\.5 s"):
            replica.attach(launcher, deployment, Ready, quiet=True)
    accepted[0].close()
