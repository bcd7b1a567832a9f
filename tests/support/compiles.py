"""The check that a started engine compiles no kernel while it serves."""

import contextlib

from triton import knobs


@contextlib.contextmanager
def compiling_nothing(device):
    """Fails if this process compiles a Triton kernel within the block.

    An engine on a CPU launches no Triton kernel, so there is nothing to check. For machines without a GPU,
    tests/kernels/test_compile.py compares the variants that serving launches with those of the warm-up.
    """
    if device == "cpu":
        yield
        return
    compiled = []
    with knobs.runtime.scope():
        knobs.runtime.jit_cache_hook = lambda **launch: compiled.append(launch["repr"])
        yield
    assert not compiled
