"""Two Ray nodes on this machine, each in namespaces of its own. A cable joins them, and nothing else has a route."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from support.processes import ROOT, wait_for

ADDRESSES = "10.77.0.1", "10.77.0.2"
HEAD = f"{ADDRESSES[0]}:6379"
# With that file, Ray asks no cloud metadata service. The interface `loose` is plugged into nothing.
SETUP = """
mount -t tmpfs none "$HOME" && echo '{{}}' > "$HOME/ray_bootstrap_config.yaml"
ip link add loose type veth peer name loose-end
ip address add 10.88.0.{number}/24 dev loose && ip address add {address}/24 dev cable
for link in lo cable loose loose-end; do ip link set $link up; done
"""


@contextlib.contextmanager
def two_nodes(cpus):
    """Each node's `run` is the start of a command that runs there, and `home` is a folder that it has to itself."""
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        settings = dict(
            HOME=home, RAY_TMPDIR=home, PYTHONPATH=ROOT, PATH=os.environ["PATH"] + ":/usr/sbin",
            RAY_USAGE_STATS_ENABLED=0, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(16),
            RAY_worker_niceness=0,  # At Ray's default of 15, other tests would starve the ranks.
            # Ray gives a node up for good after a minute, and on a busy machine a test's cut may last longer.
            RAY_health_check_failure_threshold=100, RAY_gcs_rpc_server_reconnect_timeout_s=600,
        )  # fmt: skip
        environment = ["env", *(f"{name}={value}" for name, value in settings.items())]
        foreign = ("RAY_", "GLOO_", "NCCL_", "HF_", "XDG_CACHE_HOME")
        environment[1:1] = (f"--unset={name}" for name in os.environ if name.startswith(foreign))
        nodes = []
        for _ in ADDRESSES:  # A node lasts until its input closes.
            command = ["unshare", "--net", "--mount", "sh", "-c", "echo; cat"]
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline(), "network namespaces need root, or .ci/offline.py"
            run = ["nsenter", f"--target={holder.pid}", "--net", "--mount", *environment]
            nodes.append(SimpleNamespace(run=run, pid=holder.pid, home=Path(home)))
        cable = f"ip link add cable type veth peer name cable netns {nodes[1].pid}"
        subprocess.run([*nodes[0].run, *cable.split()], check=True)

        for number, (node, address) in enumerate(zip(nodes, ADDRESSES, strict=True), 1):
            subprocess.run([*node.run, "sh", "-ec", SETUP.format(number=number, address=address)], check=True)
        for node, address in zip(nodes, ADDRESSES, strict=True):
            role = ["--head", "--include-dashboard=false"] if node is nodes[0] else [f"--address={HEAD}"]
            sizes = f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=100000000"
            start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--node-ip-address={address}"]
            log = Path(home, f"{address}.log")
            output = stack.enter_context(log.open("w"))
            ray = subprocess.Popen(
                [*node.run, "PYTHONUNBUFFERED=1", *start, *role, *sizes], stdout=output, stderr=output
            )
            stack.enter_context(ray)
            stack.callback(ray.terminate)
            wait_for(lambda ray=ray, log=log: ray.poll() is not None or "runtime started" in log.read_text(), 120)
            assert ray.poll() is None, log.read_text()
        yield nodes
