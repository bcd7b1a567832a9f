"""Compiles kernels on all cores at once, where Triton would compile each at its first launch."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from triton import JITFunction, knobs
from triton.runtime import driver

from hocket.kernels.device.info import enter_device

Variant = tuple[Any, str]  # a kernel, and Triton's description of its arguments


def missing_variants(run: Callable[[], object]) -> list[Variant]:
    """Calls `run`, and lists its kernels that are not compiled yet. None is launched: one that is compiled might take
    for an index what another never wrote."""
    found: dict[Variant, None] = {}

    def skip(*, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        found[fn.jit_function, compile["specialization_data"]] = None
        return True

    def look_up(kernel: Any, *arguments: Any, **options: Any) -> Any:
        return launch(kernel, *arguments, **options | dict(warmup=True))

    launch = JITFunction.run
    with knobs.runtime.scope(), mock.patch.object(JITFunction, "run", look_up):
        knobs.runtime.jit_cache_hook = skip
        run()
    return list(found)


def compile_variants(variants: list[Variant], device: torch.device, progress: Callable[[int, int], None]) -> None:
    """The threads only fill Triton's caches. All its launchers are modules of one name, so two that load at once may
    be mixed up, and each kernel takes its own afterwards."""

    def build(variant: Variant) -> Any:
        kernel, arguments = variant
        torch.cuda.synchronize()  # gives this thread the device's context
        compiled = kernel.preload(arguments)
        driver.active.launcher_cls(compiled.src, compiled.metadata)
        return compiled

    built = []
    threads = min(16, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads, initializer=enter_device, initargs=(device,)) as pool:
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
    """Compiles and loads every kernel. Waits on peers have a limit, so the ranks line up before each rehearsal."""
    barrier()
    compile_variants(missing_variants(warm_up_steps), device, progress)
    barrier()
    warm_up_steps()
