import contextlib
import os
import socket
import subprocess
import sys

import grpc
import psutil
import pytest

from hocket import LLM, Client, ConfigError, SamplingParams
from support.oracle import assert_matches, greedy, random_prompts
from support.processes import ROOT, grpcurl, ranks, serving, wait_for

pytestmark = pytest.mark.slow

CLUSTER = """
import ray, sys
address = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1").address_info
print(address["gcs_address"], flush=True)
for _ in sys.stdin:
    print(sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values()), flush=True)
"""


def assert_a_stream_outlasts_sigterm_to_every_process(server):
    with Client(server.address) as client:
        deltas = client.stream({"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=300, ignore_eos=True))
        next(deltas)
        worker, _ = ranks(server)
        worker.suspend()  # This keeps the stream open until all have the signal.
        for process in server.processes():
            process.terminate()
        wait_for(lambda: "Finishing 1 requests" in server.log.read_text())
        worker.resume()
        assert list(deltas)[-1].finish_reason == "length"
    assert server.process.wait(60) == 0
    assert "failed" not in server.log.read_text()


def test_grpcurl_streams_from_two_ray_actors_that_listen_only_on_loopback_and_want_a_token(tiny, tmp_path):
    request = {"prompt": "Hello", "sampling": {"max_tokens": 8, "temperature": 0}}
    with serving(tmp_path, tiny(), "--tp", 2, "--device", "cpu", "--shutdown-timeout", 300) as server:
        assert [process.cmdline()[0].split(".")[0] for process in ranks(server)] == ["ray::HocketWorker"] * 2
        assert "hocket.v1.Inference" in grpcurl(server.address, "list")
        assert grpcurl(server.address, "grpc.health.v1.Health/Check") == [{"status": "SERVING"}]
        deltas = grpcurl(server.address, "hocket.v1.Inference/Generate", request=request)
        links = [link for process in server.processes() for link in process.net_connections("tcp")]
        assert {link.laddr.ip.removeprefix("::ffff:") for link in links} <= {"127.0.0.1", "::1"}
        assert sum(link.status == psutil.CONN_LISTEN for link in links) > 4
        (head,) = (process for process in server.processes() if process.name() == "gcs_server")
        (port,) = {link.laddr.port for link in head.net_connections("tcp") if link.status == psutil.CONN_LISTEN}
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")(b"", timeout=30)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert_a_stream_outlasts_sigterm_to_every_process(server)
    tokens = [token for delta in deltas for token in delta["token_ids"]]
    assert tokens == greedy(tiny(), deltas[0]["prompt_token_ids"], 8)
    assert (deltas[-1]["finish_reason"], deltas[-1]["usage"]["completion_tokens"]) == ("length", 8)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A 2-CPU cluster's address, and a function that counts its placement links."""
    environment = os.environ | dict(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    environment["RAY_worker_niceness"] = "0"  # At Ray's default of 15, other tests would starve the ranks.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # keeps Ray from asking cloud metadata services
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "disabled")
        environment |= dict(RAY_AUTH_MODE="disabled", RAY_SCHEDULER_EVENTS="0", PYTHONPATH=str(ROOT), HOME=str(home))
        with subprocess.Popen([sys.executable, "-c", CLUSTER], env=environment, **pipes) as head:

            def links():
                head.stdin.write("\n")
                return int(head.stdout.readline())

            yield head.stdout.readline().strip(), links


def test_a_joined_cluster_gets_one_placement_group_and_gets_it_back(tiny, cluster):
    address, links = cluster
    with LLM(tiny("mixtral"), tensor_parallel_size=2, enable_expert_parallel=True, ray_address=address) as llm:
        assert links() == 1
        assert_matches(llm, tiny("mixtral"), random_prompts(20), 8)
    assert links() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(tensor_parallel_size=4), r"4 ranks need 4 CPU, and the Ray cluster has 2 CPU"),
        (dict(tensor_parallel_size=2, device="cuda"), r"need 2 CPU and 2 GPU, .* has 2 CPU \(2 free\) and 0 GPU"),
    ],
)
def test_a_cluster_that_is_too_small_is_told_what_is_needed(tiny, cluster, options, message):
    address, links = cluster
    with pytest.raises(ConfigError, match=message):
        LLM(tiny(), ray_address=address, **options)
    assert links() == 0


def test_an_address_where_nothing_listens_is_named(tiny):
    with contextlib.closing(socket.socket()) as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match="No Ray cluster answers"):
            LLM(tiny(), ray_address=f"127.0.0.1:{unused.getsockname()[1]}")
