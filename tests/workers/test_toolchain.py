"""A GPU that cannot be used is named at the start, and is never passed over in silence."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from hocket import ConfigError
from hocket.workers import toolchain
from hocket.workers.device import open_device
from support.oracle import generate
from support.threads import threaded_llm

# What hocket asks of NVIDIA's driver, with the status and version that a test compiles in.
DRIVER = """
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return 0; }
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    def install(status, torch_cuda):
        library = tmp_path / "libcuda.so"
        command = ["cc", "-shared", f"-DSTATUS={status}", "-o", library, "-x", "c", "-"]
        subprocess.run(command, input=DRIVER.encode(), check=True)
        loaded = toolchain.ctypes.CDLL(library)
        monkeypatch.setattr(toolchain.ctypes, "CDLL", lambda name: loaded)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)

    return install


@pytest.mark.parametrize(
    ("status", "torch_cuda", "cause"),
    [
        (0, "13.0", r"built for CUDA 13\.0, and the driver supports 12\.4"),
        (0, None, "built without CUDA"),
        (802, "13.0", "CUDA_ERROR_SYSTEM_NOT_READY"),
    ],
)
def test_auto_does_not_take_the_cpu_beside_a_gpu_that_torch_cannot_use(driver, status, torch_cuda, cause):
    driver(status, torch_cuda)
    with pytest.raises(ConfigError, match=f"{cause}.*--device cpu"):
        open_device("auto", 0)
    assert open_device("cpu", 0).type == "cpu"


def test_auto_takes_the_cpu_where_the_driver_shows_no_gpu(driver):
    driver(100, "13.0")
    assert open_device("auto", 0).type == "cpu"


def test_a_missing_compiler_or_header_is_named(tmp_path, monkeypatch):
    toolchain.check_c_compiler()
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda *names: str(tmp_path))
    with pytest.raises(ConfigError, match=r"needs Python\.h.*Install python3\.\d+-dev"):
        toolchain.check_c_compiler()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="needs a C compiler"):
        toolchain.check_c_compiler()


def test_a_worker_leaves_the_number_of_threads_to_omp_num_threads(tiny, monkeypatch):
    for variable, calls in ("3", 0), ("", 1):
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
        with mock.patch("torch.set_num_threads") as set_threads, threaded_llm(tiny()) as llm:
            generate(llm, [[5]], max_tokens=1)
        assert set_threads.call_count == calls


def test_a_workers_threads_wait_passively():
    """OpenMP's runtime prints the settings that it started with."""
    program = "import hocket.launch.launchers.jobs as jobs; jobs.run_worker(None, 0, '', None)"
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    environment["OMP_DISPLAY_ENV"] = "verbose"
    printed = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True).stderr
    assert "GOMP_SPINCOUNT = '0'" in printed
