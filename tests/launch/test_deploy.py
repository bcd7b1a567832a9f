"""The files in deploy/, against schemas, real parsers and a mock Slurm. No cluster is started."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import parse_usage, prepare_config, validate_config
from ray.scripts import scripts as ray_commands

from hocket.launch.cli import serve
from hocket.launch.cli.flags import engine_options
from support.processes import ROOT, marked

DEPLOY = ROOT / "deploy"
KUBERNETES = "1.30"


def parse_serve(words):
    assert words[:2] == ["hocket", "serve"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    serve.add_flags(parser)
    return parser.parse_args(words[2:])


def ranks(arguments):
    return engine_options(arguments).parallel.ranks


def parse_ray_start(words):
    """The options as Ray's own parser reads them. The command does not run."""
    assert words[:2] == ["ray", "start"]
    return SimpleNamespace(**ray_commands.start.make_context("start", words[2:]).params)


def status_line(gpus):
    """What `ray status` prints for an idle cluster."""
    (line,) = parse_usage({"GPU": (0.0, float(gpus))}, verbose=False)
    return line


def command_in(lines, start):
    (line,) = [line for line in lines if start in line]
    return shlex.split(line[line.index(start) :].split("<")[0])


@pytest.fixture
def cluster():
    return yaml.safe_load((DEPLOY / "ray-up.yaml").read_text())


def test_ray_accepts_the_cluster_file_and_keeps_its_worker_up(cluster):
    prepared = prepare_config(cluster)
    validate_config(prepared)
    assert [kind["min_workers"] for kind in prepared["available_node_types"].values()] == [1]


def test_ray_rejects_a_misspelled_cluster_file(cluster):
    cluster["setup_comands"] = cluster.pop("setup_commands")
    with pytest.raises(jsonschema.ValidationError, match="setup_comands"):
        validate_config(prepare_config(cluster))


def test_ray_up_waits_for_every_gpu_and_gives_each_a_rank(cluster):
    on_head, provider = cluster["head_start_ray_commands"], cluster["provider"]
    head = parse_ray_start(command_in(on_head, "ray start"))
    worker = parse_ray_start(command_in(cluster["worker_start_ray_commands"], "ray start"))
    server = parse_serve(command_in(on_head[-1:], "hocket serve"))
    assert ranks(server) == head.num_gpus + worker.num_gpus * len(provider["worker_ips"]) == 16
    awaited = re.search(r'ray status \| grep -F "(.+?)"', on_head[-2])[1]
    assert awaited in status_line(ranks(server)) and awaited not in status_line(head.num_gpus)
    assert server.host == head.node_ip_address == provider["head_ip"] and server.ray_address == "auto"
    assert worker.address == f"{head.node_ip_address}:{head.port}"
    assert head.disable_usage_stats and cluster["auth_mode"] == "token"


@pytest.fixture
def manifest():
    documents = {document["kind"]: document for document in yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())}
    spec = documents["RayJob"]["spec"]["rayClusterSpec"]
    workers = [group["template"] for group in spec["workerGroupSpecs"] for _ in range(group["replicas"])]
    return SimpleNamespace(
        job=documents["RayJob"],
        service=documents["Service"],
        claim=documents["PersistentVolumeClaim"],
        pods=[spec["headGroupSpec"]["template"], *workers],
    )


def check_with_kubernetes(manifest):
    for document in (
        manifest.service,
        manifest.claim,
        *({"apiVersion": "v1", "kind": "Pod"} | p for p in manifest.pods),
    ):
        kubernetes_validate.validate(document, KUBERNETES, strict=True)


def test_kubernetes_accepts_the_pods_the_service_and_the_claim(manifest):
    check_with_kubernetes(manifest)


def test_kubernetes_rejects_a_misspelled_field_deep_in_a_pod(manifest):
    manifest.pods[-1]["spec"]["volumes"][0]["emptyDir"]["sizelimit"] = "1Gi"
    with pytest.raises(kubernetes_validate.ValidationError, match="sizelimit"):
        check_with_kubernetes(manifest)


def node_types_in(job):
    """What Ray's own reader of KubeRay's clusters finds in a RayJob. No package ships the schema itself."""
    cluster = dict(metadata=job["metadata"] | dict(namespace="default"), spec=job["spec"]["rayClusterSpec"])
    return _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]


def test_ray_reads_the_jobs_cluster_as_a_head_and_a_worker_of_8_gpus_each(manifest):
    head, worker = node_types_in(manifest.job).values()
    assert head["resources"]["GPU"] == worker["resources"]["GPU"] == 8
    assert worker["min_workers"] == worker["max_workers"] == len(manifest.pods) - 1


@pytest.mark.parametrize("field", ["groupName", "minReplicas", "maxReplicas", "template"])
def test_ray_rejects_a_misspelled_worker_group(manifest, field):
    (group,) = manifest.job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    group[field + "x"] = group.pop(field)
    with pytest.raises(KeyError, match=field):
        node_types_in(manifest.job)


def test_ray_start_takes_the_parameters_of_every_group(manifest):
    spec = manifest.job["spec"]["rayClusterSpec"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        flags = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
        assert parse_ray_start(["ray", "start", *flags]).object_store_memory == 10**8


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


TEXT, COUNT, OBJECT = {"type": "string"}, {"type": "integer"}, {"type": "object"}
START_PARAMETERS = {"type": "object", "additionalProperties": TEXT}
HEAD_GROUP = record(["template"], rayStartParams=START_PARAMETERS, template=OBJECT)
WORKER_GROUP = record(
    ["groupName", "maxReplicas", "minReplicas", "template"],
    groupName=TEXT,
    replicas=COUNT,
    minReplicas=COUNT,
    maxReplicas=COUNT,
    **HEAD_GROUP["properties"],
)
RAY_CLUSTER = record(
    ["headGroupSpec"],
    rayVersion=TEXT,
    authOptions=record(mode=TEXT | {"enum": ["disabled", "token"]}),
    headGroupSpec=HEAD_GROUP,
    workerGroupSpecs={"type": "array", "items": WORKER_GROUP},
)
# What KubeRay's ray.io/v1 says of the fields that the manifest uses. No package holds KubeRay's own schema. To use
# another field, enter it here, and run the test below that compares the two.
RAY_JOB = record(
    apiVersion=TEXT,
    kind=TEXT,
    metadata=OBJECT,
    spec=record(
        entrypoint=TEXT, backoffLimit=COUNT, shutdownAfterJobFinishes={"type": "boolean"}, rayClusterSpec=RAY_CLUSTER
    ),
)


def test_the_job_fits_kuberays_schema_and_a_misspelled_one_does_not(manifest):
    assert manifest.job["apiVersion"] == "ray.io/v1"
    jsonschema.validate(manifest.job, RAY_JOB)
    manifest.job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replica"] = 1
    with pytest.raises(jsonschema.ValidationError, match="'replica' was unexpected"):
        jsonschema.validate(manifest.job, RAY_JOB)


def assert_agrees(ours, theirs):
    assert ours["type"] == theirs["type"]
    assert ours.get("enum") == theirs.get("enum")
    assert set(ours.get("required", [])) >= set(theirs.get("required", []))
    for name, field in ours.get("properties", {}).items():
        assert_agrees(field, theirs["properties"][name])
    for key in ("items", "additionalProperties"):
        if ours.get(key):
            assert_agrees(ours[key], theirs[key])


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="set KUBERAY_CRD to KubeRay's ray.io_rayjobs.yaml")
def test_the_schema_here_is_a_part_of_kuberays_own(manifest):
    crd = yaml.load(Path(os.environ["KUBERAY_CRD"]).read_text(), yaml.CSafeLoader)["spec"]
    versions = {f"{crd['group']}/{version['name']}": version["schema"] for version in crd["versions"]}
    schema = versions[manifest.job["apiVersion"]]["openAPIV3Schema"]
    assert manifest.job["kind"] == crd["names"]["kind"]
    assert_agrees(RAY_JOB, schema)
    jsonschema.Draft4Validator(schema).validate(manifest.job)


def test_each_pod_holds_a_stage_with_shared_memory_and_the_hub_cache(manifest):
    server = parse_serve(shlex.split(manifest.job["spec"]["entrypoint"]))
    assert ranks(server) == server.tensor_parallel_size * len(manifest.pods) == 16 and server.ray_address == "auto"
    for pod in manifest.pods:
        (container,) = pod["spec"]["containers"]
        limits = container["resources"]["limits"]
        assert limits["cpu"] >= limits["nvidia.com/gpu"] == server.tensor_parallel_size
        environment = {variable["name"]: variable.get("value") for variable in container["env"]}
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
        assert (
            mounted[environment["HF_HOME"]]["persistentVolumeClaim"]["claimName"] == manifest.claim["metadata"]["name"]
        )
        assert environment["RAY_USAGE_STATS_ENABLED"] == "0"


def test_the_service_reaches_the_server_on_the_head_alone(manifest):
    server, service = parse_serve(shlex.split(manifest.job["spec"]["entrypoint"])), manifest.service["spec"]
    labels = [pod.get("metadata", {}).get("labels", {}) for pod in manifest.pods]
    assert [service["selector"].items() <= found.items() for found in labels] == [True, False]
    assert [port["targetPort"] for port in service["ports"]] == [server.grpc_port, server.port]
    assert server.host == "0.0.0.0"


def test_pods_get_the_key_from_a_secret_and_time_to_drain(manifest):
    pod = manifest.pods[0]["spec"]
    (container,) = pod["containers"]
    variables = {variable["name"]: variable for variable in container["env"]}
    assert variables["HOCKET_API_KEY"]["valueFrom"] == {"secretKeyRef": {"name": "hocket", "key": "api-key"}}
    assert 30 < int(variables["RAY_JOB_STOP_WAIT_TIME_S"]["value"]) < pod["terminationGracePeriodSeconds"]
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]


@pytest.mark.parametrize("draining", [False, True])
def test_a_pod_that_stops_signals_the_server_at_most_once_and_waits_for_it(manifest, tmp_path, draining):
    mocks = {
        "wget": f"exit {int(draining)}",
        "pkill": "echo signalled",
        "pgrep": "[ ! -e ended ]",
        "sleep": "echo waited; : > ended",
    }
    for name, script in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    hook = manifest.pods[0]["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    output = subprocess.check_output(hook, executable="/bin/sh", cwd=tmp_path, env={"PATH": str(tmp_path)}, text=True)
    assert output.split() == (["waited"] if draining else ["signalled", "waited"])


def test_the_image_has_the_libraries_that_nccl_loads_for_infiniband():
    assert {"libibverbs1", "ibverbs-providers"} <= set((DEPLOY / "Dockerfile").read_text().split())


def test_ray_up_makes_one_private_key_and_gives_it_to_the_server(cluster, tmp_path):
    (make_key,) = (command for command in cluster["head_start_ray_commands"] if "urandom" in command)
    assignment = cluster["head_start_ray_commands"][-1].partition(" nohup ")[0]
    script = f"{make_key}; {assignment} printenv HOCKET_API_KEY"
    environment = {"HOME": str(tmp_path), "PATH": os.defpath}
    (key,) = {subprocess.check_output(["bash", "-c", script], env=environment, text=True) for _ in range(2)}
    assert re.fullmatch("[0-9a-f]{64}\n", key)
    assert (tmp_path / "hocket-api-key").stat().st_mode & 0o777 == 0o600


def test_every_file_names_the_ray_that_ci_tests(manifest):
    version = manifest.job["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"ray=={version}" in (ROOT / ".ci/constraints.txt").read_text().splitlines()
    assert all(f"'ray[default]=={version}'" in (DEPLOY / name).read_text() for name in ("Dockerfile", "ray-up.yaml"))


# One program under several names. Each logs its call, and `ray status` counts the nodes that have started.
MOCK = """
import json, os, resource, signal, sys, time
from pathlib import Path

folder, words = Path(sys.argv[0]).parent, [Path(sys.argv[0]).name, *sys.argv[1:]]
with open(folder / "calls", "a") as calls:
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    calls.write(json.dumps({"words": words, "environment": dict(os.environ), "memlock": memlock}) + "\\n")
match words:
    case ["srun", *rest]:
        os.environ["MOCK_NODES"] = next(word for word in rest if word.startswith("--nodes=")).split("=")[1]
        command = rest[next(i for i, word in enumerate(rest) if not word.startswith("-")) :]
        os.execv(folder / command[0], [folder / command[0], *command[1:]])
    case ["getent", "ahostsv4", "first"]:
        print("192.0.2.1 STREAM first\\n192.0.2.1 DGRAM")
    case ["ray", "start", *rest]:
        role = "head" if "--head" in rest else "worker"
        if os.environ["MOCK_FAULT"] == f"{role} dies":
            sys.exit(1)
        if os.environ["MOCK_FAULT"] != f"{role} hangs":
            time.sleep(0.3)
            for node in range(int(os.environ.get("MOCK_NODES", 1))):
                (folder / f"{role}{node}.up").touch()
        signal.pause()
    case ["ray", "status", "--address=192.0.2.1:6379"]:
        if not (nodes := len(list(folder.glob("*.up")))):
            sys.exit(1)
        print(json.loads(os.environ["MOCK_STATUS"])[nodes])
    case ["hocket", *_]:
        (folder / "served_on").write_text(str(len(list(folder.glob("*.up")))))
        for file in folder.glob("hocket-api-key.*"):
            (folder / "key").write_text(f"{file.stat().st_mode & 0o777:o} {file.read_text()}")
        if os.environ["MOCK_FAULT"] == "cancelled":
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(0.5)
            (folder / "parent_after_drain").write_text(Path(f"/proc/{os.getppid()}/cmdline").read_text())
        sys.exit(int(os.environ["MOCK_FAULT"] == "hocket fails"))
    case ["sleep", _]:
        time.sleep(0.05)
    case _:
        sys.exit(f"unexpected: {words}")
"""


@pytest.fixture
def sbatch(tmp_path):
    """Runs the script as Slurm would on the allocation's first node, and checks that it leaves nothing running."""
    script = DEPLOY / "slurm.sh"
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)", script.read_text(), re.MULTILINE))
    for name in ("srun", "getent", "ray", "hocket", "sleep"):
        (tmp_path / name).write_text(f"#!{sys.executable} -IS{MOCK}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()

    def run(*arguments, nodes=None, fault="", **settings):
        nodes, gpus = nodes or int(asked["nodes"]), int(asked["gpus-per-node"])
        environment = settings | {
            "PATH": f"{tmp_path}:{os.defpath}",
            "SLURM_JOB_NUM_NODES": str(nodes),
            "SLURM_GPUS_ON_NODE": str(gpus),
            "SLURMD_NODENAME": "first",
            "MOCK_STATUS": json.dumps([status_line(count * gpus) for count in range(nodes + 1)]),
            "MOCK_FAULT": fault,
            "TEST_MARKER": str(tmp_path),
            "TMPDIR": str(tmp_path),
        }
        command = ["bash", "-c", 'ulimit -S -l 1; exec "$@"', "bash", script, *arguments]
        try:
            job = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
        finally:
            for process in (left := marked(str(tmp_path))):
                process.kill()
        assert not left
        calls = [SimpleNamespace(**json.loads(line)) for line in (tmp_path / "calls").read_text().splitlines()]
        job.calls = lambda *start: [call for call in calls if call.words[: len(start)] == list(start)]
        job.nodes = nodes
        return job

    return run


@pytest.mark.parametrize(("nodes", "gpus"), [(None, 16), (4, 32)])
def test_slurm_serves_on_every_gpu_once_every_node_has_joined(sbatch, tmp_path, nodes, gpus):
    job = sbatch("a model", nodes=nodes)
    assert job.returncode == 0, job.stderr
    head, worker = (parse_ray_start(call.words) for call in job.calls("ray", "start"))
    (server,) = (parse_serve(call.words) for call in job.calls("hocket"))
    assert head.head and head.block and worker.block
    assert ranks(server) == head.num_gpus + worker.num_gpus * (job.nodes - 1) == gpus
    assert worker.address == server.ray_address == f"{head.node_ip_address}:{head.port}" == "192.0.2.1:6379"
    assert (server.model, server.host) == ("a model", "192.0.2.1")
    others = {f"--nodes={job.nodes - 1}", f"--ntasks={job.nodes - 1}", "--exclude=first", "--export=ALL"}
    assert others <= set(job.calls("srun")[-1].words)
    assert (tmp_path / "served_on").read_text() == str(job.nodes)


def test_slurm_shares_one_token_off_the_command_line_and_reports_no_usage(sbatch):
    job = sbatch("model")
    settings = [call.environment for call in job.calls("ray") + job.calls("hocket")]
    (token,) = {found["RAY_AUTH_TOKEN"] for found in settings}
    assert re.fullmatch("[0-9a-f]{64}", token) and token not in str([call.words for call in job.calls()])
    assert {(found["RAY_AUTH_MODE"], found["RAY_USAGE_STATS_ENABLED"]) for found in settings} == {("token", "0")}


def test_slurm_gives_the_server_a_private_key_and_ray_locked_memory_and_a_local_cache(sbatch, tmp_path):
    job = sbatch("model")
    (server,) = job.calls("hocket")
    key = server.environment["HOCKET_API_KEY"]
    assert re.fullmatch("[0-9a-f]{64}", key) and (tmp_path / "key").read_text() == f"600 {key}"
    assert key not in job.stdout + job.stderr + str([call.words for call in job.calls()])
    assert not list(tmp_path.glob("hocket-api-key.*"))
    for ray in job.calls("ray", "start"):
        soft_limit, hard_limit = ray.memlock
        cache = Path(ray.environment["TRITON_CACHE_DIR"])
        assert soft_limit == hard_limit
        assert cache.parent == tmp_path and cache.stat().st_mode & 0o777 == 0o700
    assert "--propagate=MEMLOCK" in job.calls("srun")[-1].words


def test_slurm_keeps_the_callers_key_and_outlasts_the_server_when_it_is_cancelled(sbatch, tmp_path):
    (server,) = sbatch("model", fault="cancelled", VLLM_API_KEY="mine").calls("hocket")
    assert "HOCKET_API_KEY" not in server.environment
    assert "slurm.sh" in (tmp_path / "parent_after_drain").read_text()


def test_slurm_lets_the_caller_divide_the_gpus_another_way(sbatch):
    (call,) = sbatch("model", "--pp", "1", "--dp", "2").calls("hocket")
    server = parse_serve(call.words)
    assert (server.pipeline_parallel_size, server.data_parallel_size, ranks(server)) == (1, 2, 16)


def test_slurm_fails_the_job_when_hocket_fails(sbatch):
    job = sbatch("model", fault="hocket fails")
    assert job.returncode == 1 and job.calls("hocket")


@pytest.mark.parametrize(
    ("fault", "seconds", "gpus"), [("head dies", 300, 8), ("worker dies", 300, 16), ("head hangs", 1, 8)]
)
def test_slurm_gives_up_on_a_ray_that_does_not_come_up(sbatch, fault, seconds, gpus):
    job = sbatch("model", fault=fault, START_SECONDS=str(seconds))
    assert job.returncode == 1 and f"did not come up with {gpus} GPUs" in job.stderr and not job.calls("hocket")


def test_slurm_starts_nothing_without_a_model(sbatch):
    job = sbatch()
    assert job.returncode and "Usage" in job.stderr and not job.calls()
