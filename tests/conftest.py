import functools
import gc
import os
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Ranks and other tests share the cores, and spinning starves them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The threads of NumPy's BLAS spin too.
if "PYTEST_XDIST_WORKER" in os.environ:  # Each core already runs a test.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import settings

gc.disable()  # Until the tests are collected. Their imports make millions of objects, and hardly any garbage.
os.environ["USE_HUB_KERNELS"] = "0"  # the oracle is transformers' own code
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from support.interpreter import adapt_interpreter

    adapt_interpreter()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ALL_CORES = sorted(os.sched_getaffinity(0))
LAUNCH_TESTS = Path(__file__).parent / "launch"


def pytest_configure(config):
    """xdist would hand out the files with the fewest tests last. Those are the slowest, so one worker would idle."""
    config.option.loadscopereorder = False


def pytest_collection_finish():
    """Without this, each full garbage collection would walk the millions of objects that the imports made."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    os.sched_setaffinity(0, _cores_for(item))


def _cores_for(item):
    """Under `pytest -n`, each worker keeps to its own cores, as do the threads that its tests start.

    An engine's threads pass the interpreter's lock around at every torch call, which is much slower between busy cores.
    The tests of the commands mostly start processes, and those may use any core.
    """
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if not worker or item.path.is_relative_to(LAUNCH_TESTS) or item.get_closest_marker("gpu"):
        return ALL_CORES
    num_workers = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    index = int(worker.removeprefix("gw")) % num_workers
    return ALL_CORES[index::num_workers] or ALL_CORES


def pytest_runtest_logfinish():
    """The next test may start engines in other processes."""
    if torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def short_link_check(request):
    """Ranks that are threads skip the start's large messages, which take most of a tiny model's time.

    The tests of the check itself, in test_settings.py, and all ranks that are processes still send every size.
    """
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.path.name != "test_settings.py":
            monkeypatch.setattr("hocket.comm.checks.START_CHECK_BYTES", (2**8, 2**14))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, **config) is the folder of a random checkpoint, written once."""
    from support.checkpoints import write_tiny

    folders = {}

    def folder(family="llama", **changes):
        key = repr((family, changes))
        if key not in folders:
            folders[key] = write_tiny(tmp_path_factory.mktemp(family), family, **changes)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """encoder(kind) is the same for a model with an encoder."""
    from support.encoders import write_encoder

    return functools.cache(lambda kind: write_encoder(tmp_path_factory.mktemp("encoder"), kind))
