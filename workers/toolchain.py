"""Names what keeps a machine's GPU from being used, before the first kernel would fail on it."""

import ctypes
import os
import shutil
import socket
import subprocess
import sysconfig

import torch

from hocket.runtime.errors import ConfigError

# These are values of CUresult.
_STUB_LIBRARY = 34
_NO_DEVICE = 100


def why_torch_finds_no_gpu() -> str | None:
    """Returns the cause and its fix, or None if the machine simply has no GPU that this process may see."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    status = driver.cuInit(0)
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return None
    if status:
        name = ctypes.c_char_p(b"an unknown error")
        driver.cuGetErrorName(status, ctypes.byref(name))
        return f"NVIDIA's driver fails to start, with {(name.value or b'').decode()} ({status}). See `nvidia-smi`"
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    supported = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return (
        f"torch {torch.__version__} was built for CUDA {torch.version.cuda}, and the driver supports {supported}. "
        "Update the driver or install a torch for it"
    )


def check_c_compiler() -> None:
    """Triton builds a Python module in C before it launches anything."""
    host = socket.gethostname()
    candidates = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, candidates)), None)
    if not compiler:
        raise ConfigError(f"Triton needs a C compiler, and {host} has none. Install gcc, or name one in CC.")
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-E", "-I", headers, "-x", "c", "-"]
    if subprocess.run(command, input=b"#include <Python.h>", capture_output=True).returncode:
        package = f"python{sysconfig.get_python_version()}-dev"
        raise ConfigError(f"Triton needs Python.h, and {host} has none in {headers}. Install {package}.")
