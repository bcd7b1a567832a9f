"""Compiles kernels on all cores at once, where Triton would compile each at its first launch."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from triton import JITFunction, knobs
from triton.runtime import driver

from hocket.kernels.device.info import enter_device

Variant = tuple[Any, str]  # A kernel, and Triton's description of the arguments that it is specialized for.


MAX_COMPILE_THREADS = 16


@contextlib.contextmanager
def _launches_disabled() -> Iterator[None]:
    """Turns every launch into Triton's `warmup`, which looks the kernel up and does not run it.

    Triton's hooks see only kernels that are not compiled yet, and it has no switch for the others.
    """
    launch = JITFunction.run

    def look_up(kernel: Any, *arguments: Any, **options: Any) -> Any:
        options["warmup"] = True
        return launch(kernel, *arguments, **options)

    JITFunction.run = look_up
    try:
        yield
    finally:
        JITFunction.run = launch


def missing_variants(run: Callable[[], object]) -> list[Variant]:
    """Calls `run`, and lists the kernel variants that it needs and that are not compiled yet.

    No kernel is launched, because a compiled one might read indices that a skipped one never wrote.
    """
    missing: dict[Variant, None] = {}  # an ordered set

    def record(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        missing[fn.jit_function, compile["specialization_data"]] = None
        return True  # This tells Triton to skip the compilation.

    with knobs.runtime.scope(), _launches_disabled():
        knobs.runtime.jit_cache_hook = record
        run()
    return list(missing)


def compile_variants(variants: list[Variant], device: torch.device, progress: Callable[[int, int], None]) -> None:
    """Compiles the variants in a pool of threads, and then loads them one at a time.

    The threads only fill Triton's caches. All its launchers are modules of one name, so two that load at the same
    time may be mixed up.
    """

    def build(variant: Variant) -> Any:
        kernel, specialization = variant
        torch.cuda.synchronize()  # This gives the thread the device's context.
        compiled = kernel.preload(specialization)
        driver.active.launcher_cls(compiled.src, compiled.metadata)
        return compiled

    built = []
    num_threads = min(MAX_COMPILE_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(num_threads, initializer=enter_device, initargs=(device,)) as pool:
        for compiled in pool.map(build, variants):
            built.append(compiled)
            progress(len(built), len(variants))
    for compiled in built:
        with torch.cuda.device(device):
            compiled.run  # noqa: B018 (Asking for it loads the kernel and its launcher.)


def warm_up(
    warm_up_steps: Callable[[], None],
    device: torch.device,
    progress: Callable[[int, int], None],
    barrier: Callable[[], None],
) -> None:
    """Compiles and loads every kernel. A wait for a peer can time out, so the ranks meet before each pass."""
    barrier()
    compile_variants(missing_variants(warm_up_steps), device, progress)
    barrier()
    warm_up_steps()
