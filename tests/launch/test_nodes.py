"""Replicas across two nodes of three CPUs each."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import hub
from support.layouts import flags
from support.nodes import ADDRESSES, HEAD, two_nodes
from support.oracle import assert_greedy, greedy, random_prompts
from support.processes import ended, grpcurl, hocket, processes_of, serving, wait_for

pytestmark = pytest.mark.slow

# The requests are token ids, and a tokenizer takes seconds to import.
SERVE = "--ray-address", HEAD, "--device=cpu", "--kv-cache-tokens=512", "--skip-tokenizer-init"


@pytest.fixture(scope="module")
def nodes():
    with two_nodes(cpus=3) as both:
        yield both


def ranks_by_node(server):
    log = server.log.read_text()
    return sorted(log.split(f"Ranks on node {address}: ")[1].splitlines()[0] for address in ADDRESSES)


def assert_it_answers_a_client_on(node, server, model):
    (prompt,) = random_prompts(20)
    request = {"prompt_token_ids": prompt, "sampling": {"max_tokens": 8, "temperature": 0, "ignore_eos": True}}
    deltas = grpcurl(server.address, "hocket.v1.Inference/Generate", request=request, on=node.run)
    assert [token for delta in deltas for token in delta["token_ids"]] == greedy(model, prompt, 8)


def test_a_model_on_both_nodes_answers_a_client_and_tensor_groups_stay_whole_if_they_fit(nodes, tiny, tmp_path):
    head, other = nodes
    model = tiny("qwen3_moe")
    with serving(tmp_path, model, *SERVE, *flags("tp2 dp2 on"), "--host", ADDRESSES[0], on=head.run) as server:
        assert_it_answers_a_client_on(other, server, model)
    assert ranks_by_node(server) == ["0, 1", "2, 3"]


def test_a_tensor_group_spans_the_nodes_and_each_downloads_a_private_model_with_a_token_that_is_never_shown(
    nodes, tiny, tmp_path
):
    head, other = nodes
    model = tiny("qwen3_moe")
    token = "hf_" + "sesame" * 5
    hub_command = [*head.run, f"HUB_TOKEN={token}", sys.executable, "-P", hub.__file__, ADDRESSES[0], "8080", model]
    with subprocess.Popen(hub_command, stdout=subprocess.PIPE) as private_hub, contextlib.ExitStack() as stack:
        stack.callback(private_hub.kill)
        assert private_hub.stdout.readline()
        on_head = [*head.run, f"HF_TOKEN={token}", f"HF_ENDPOINT=http://{ADDRESSES[0]}:8080"]
        with serving(tmp_path, "org/private", *SERVE, "--tp=4", "--host", ADDRESSES[0], on=on_head) as server:
            assert not any(token in " ".join(process.cmdline()) for process in server.processes())
            assert_it_answers_a_client_on(other, server, model)
    assert all(ranks_by_node(server)) and token not in server.log.read_text()
    for node in nodes:  # Ray's logs are in the node's home. grep exits with 1 if it finds nothing.
        search = [*node.run, "grep", "-r", "--devices=skip", "-l", token, node.home]
        assert subprocess.run(search).returncode == 1
    assert subprocess.check_output([*other.run, "find", other.home, "-name", "model.safetensors"])


@pytest.mark.parametrize(("name", "replicas"), [("tp2", 2), ("tp2 pp2", 1)])
def test_streams_survive_a_cut_link_on_the_other_replica_or_once_it_is_mended(nodes, tiny, tmp_path, name, replicas):
    model, prompts, (head, other), deadline = tiny(max_position_embeddings=1024), random_prompts(20, 30), nodes, 6
    options = *SERVE, *flags(name), f"--replicas={replicas}", f"--step-timeout={deadline}", "--kv-cache-tokens=2048"
    with ThreadPoolExecutor() as pool, serving(tmp_path, model, *options, on=head.run) as server:

        def ask(method, request=None):
            return grpcurl(server.address, method, request=request, on=head.run, with_zeros=True)

        def status():
            return ask("hocket.v1.Inference/GetStatus")[0]

        def count(field):
            return [replica[field] for replica in status()["replicas"]]

        def health():
            return ask("grpc.health.v1.Health/Check")[0]["status"]

        if replicas == 1:
            assert ranks_by_node(server) == ["0, 1", "2, 3"]
        (far,) = {worker["replica"] for worker in status()["workers"] if worker["node"] == ADDRESSES[1]}
        doomed, sampling = processes_of(status(), far), {"max_tokens": 700, "temperature": 0, "ignore_eos": True}
        requests = [{"prompt_token_ids": prompt, "sampling": sampling} for prompt in prompts]
        streams = [pool.submit(ask, "hocket.v1.Inference/Generate", request) for request in requests]
        wait_for(lambda: count("running")[far] == 2 // replicas and int(count("generated_tokens")[far]))
        subprocess.run([*other.run, "ip", "link", "set", "cable", "down"], check=True)
        try:
            wait_for(lambda: count("state")[far] == "restarting", 2 * deadline)
            assert 0 < int(count("generated_tokens")[far]) < 700 * 2 // replicas
            assert health() == ("SERVING" if replicas == 2 else "NOT_SERVING")
            if replicas == 2:
                wait_for(lambda: all(stream.done() for stream in streams), 120)
        finally:
            subprocess.run([*other.run, "ip", "link", "set", "cable", "up"], check=True)
        for prompt, stream in zip(prompts, streams, strict=True):
            tokens = [token for delta in stream.result(300) for token in delta["token_ids"]]
            assert_greedy(model, prompt, tokens, 700)
        wait_for(lambda: count("state") == ["serving"] * replicas, 300)
        assert sum(count("restarts")) == 1 and not any(count("used_pages")) and health() == "SERVING"
        assert all(map(ended, doomed))


def refusal(node, model, name, *settings):
    done = hocket("serve", model, *SERVE, "--port=0", "--grpc-port=0", *flags(name), on=[*node.run, *settings])
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_the_node_that_lacks_the_checkpoint_is_named(nodes, tiny):
    subprocess.run([*nodes[0].run, "cp", "-r", tiny(), model := nodes[0].home / "model"], check=True)
    assert f"On node {ADDRESSES[1]}: '{model}' is not a folder" in refusal(nodes[0], model, "tp2 pp2")


def test_the_node_that_holds_other_weights_at_the_same_path_is_named(nodes, tiny):
    model = nodes[0].home / "two models"
    for node, source in zip(nodes, (tiny(), tiny(mlp_bias=False)), strict=True):
        subprocess.run([*node.run, "cp", "-r", source, model], check=True)
    message = refusal(nodes[0], model, "tp2 pp2")
    assert f"On node {ADDRESSES[1]}: The weights in {model}/model.safetensors differ" in message


def test_an_interface_that_does_not_connect_or_exist_is_named(nodes, tiny):
    message = refusal(nodes[0], tiny(), "tp2 pp2", "GLOO_SOCKET_IFNAME=loose")
    assert all(
        part in message for part in ("The interface loose", "cannot reach", *ADDRESSES, "10.88.0.1", "10.88.0.2")
    )
    message = refusal(nodes[0], tiny(), "tp2", "GLOO_SOCKET_IFNAME=eth9")
    assert (
        "On node 10.77.0." in message and "matches GLOO_SOCKET_IFNAME=eth9" in message and "cable 10.77.0." in message
    )


def test_a_replica_that_can_never_fit_is_told_what_the_nodes_hold(nodes, tiny):
    message = refusal(nodes[1], tiny(), "tp4 pp2")
    assert "8 ranks need 8 CPU, and the Ray cluster has 6 CPU" in message and "ranks: 3, 3." in message


def test_one_command_measures_within_and_between_the_nodes(nodes, tmp_path):
    sizes = "--gpus=4", "--max-tokens=16", "--hidden-size=128", "--device=cpu"
    done = hocket("bench", "comm", "--ray-address=auto", *sizes, "--output", tmp_path / "comm", on=nodes[0].run)
    assert done.returncode == 0, done.stderr
    subjects = {figure["subject"] for figure in json.loads((tmp_path / "comm.json").read_text())["figures"]}
    kinds = "Collectives", "Sum, residual and norm", "Tensor-parallel layer", "Expert-parallel layer"
    scopes = "3 ranks within a node", "2 ranks between nodes", "4 ranks within and between nodes"
    assert subjects == {f"{kind}, {scope}" for kind in kinds for scope in scopes}


def test_in_bench_serve_each_node_sends_its_share_or_is_named(nodes, tiny, tmp_path):
    head, _ = nodes
    sizes = "--random-input-len=12", "--random-output-len=6", "--num-prompts=7"
    bench = "bench", "serve", "--ray-address", HEAD, *sizes, "--output", tmp_path / "run"
    with serving(tmp_path, tiny(), "--device=cpu", "--skip-tokenizer-init", "--host=0.0.0.0", on=head.run) as server:
        port = server.address.rpartition(":")[2]
        done = hocket(*bench, f"--base-url=grpc://{ADDRESSES[0]}:{port}", "--request-rate=20", on=head.run)
        local = hocket(*bench, f"--base-url=grpc://127.0.0.1:{port}", on=head.run)
    assert done.returncode == 0 and done.stdout.startswith("\nhocket over gRPC"), done.stderr
    report = json.loads((tmp_path / "run.json").read_text())
    assert sorted(report["settings"]["generators"]) == list(ADDRESSES) and report["points"][0]["output_tokens"] == 42
    assert local.returncode == 2 and f"from node {ADDRESSES[1]} failed (UNAVAILABLE)" in local.stderr
