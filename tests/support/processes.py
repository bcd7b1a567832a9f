"""The `hocket` command, run as a user runs it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

ROOT = Path(__file__).parents[2]
HOCKET = [sys.executable, "-m", "hocket"]


def hocket(*arguments, on=(), stdin=None):
    """`on` is a command that runs it, such as a node's."""
    command = [*on, *HOCKET, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=ROOT, timeout=600)


def wait_for(condition, seconds=30):
    """Asks less often as the wait goes on, because asking takes CPU time from the processes that are waited for."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "the condition never held"
        time.sleep(0.05 if waited < 3 else 0.2)
    return value


def marked(marker):
    """The live processes that inherited `marker`, whoever their parent is by now."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TEST_MARKER") == marker:
                found.append(process)
    return found


@contextlib.contextmanager
def serving(folder, model, *arguments, wait=True, on=()):
    """Afterwards the server must leave no process behind."""
    log, marker = folder / f"serve-{time.monotonic_ns()}.log", f"{os.getpid()}-{time.monotonic_ns()}"
    command = [*on, *HOCKET, "serve", str(model), "--grpc-port", "0", "--port", "0", *map(str, arguments)]
    # Ray's workers would otherwise write their title over the environment that holds the marker.
    environment = os.environ | {"TEST_MARKER": marker, "SPT_NOENV": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT, env=environment)
    server = SimpleNamespace(process=process, log=log, processes=lambda: marked(marker))

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"serving gRPC on (\S+)", log.read_text())

    try:
        server.address = wait_for(address, 400)[1] if wait else None
        server.url = "http://" + re.search(r"serving HTTP on (\S+)", log.read_text())[1] if wait else None
        yield server
        process.terminate()
        process.wait(60)
        wait_for(lambda: not marked(marker))
    finally:
        print(log.read_text())
        for leftover in marked(marker):
            leftover.kill()
        process.wait()


def grpcurl(address, *arguments, request=None, on=(), with_zeros=False):
    """The messages of the reply, or for `list` its text. Fields that are zero are left out, unless `with_zeros`."""
    data = ["-d", json.dumps(request)] if request else []
    if with_zeros:
        data.append("-emit-defaults")
    output = subprocess.check_output([*on, "grpcurl", "-plaintext", *data, address, *arguments], text=True)
    return output if arguments == ("list",) else grpcurl_messages(output)


def grpcurl_messages(output):
    return json.loads("[" + output.replace("}\n{", "},{") + "]")


def processes_of(status, replica):
    """Its controller, then its workers."""
    pids = [worker["pid"] for worker in status["workers"] if worker["replica"] == replica]
    return [*map(psutil.Process, (status["replicas"][replica]["controller_pid"], *pids))]


def ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def ranks(server):
    """The processes that have loaded torch, apart from the command itself."""
    children = (process for process in server.processes() if process.pid != server.process.pid)
    return [process for process in children if "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()]
