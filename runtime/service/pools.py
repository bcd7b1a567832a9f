"""Runs work that would hold up the event loop in threads, so that no job waits behind a much larger one.

Each kind of job has a pool for each class of size. The pools for large jobs have few threads, which bounds the memory
that they take, and how many of them compete with the event loop for the GIL.
"""

import asyncio
import bisect
import enum
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

SMALL_BYTES = 2**14  # Below this, parsing or encoding is quicker than the way to a thread and back.
_SIZE_CLASS_LIMITS = (SMALL_BYTES, 2**17, 2**20, 2**22)
T = TypeVar("T")


class Job(enum.Enum):
    PARSE = "parse"
    CHECK = "check"
    COMPILE = "compile"  # a check that compiles a grammar
    ENCODE = "encode"
    ASK_WORKERS = "ask"


# The threads of each class of size. Tokenizing and compiling release the GIL, while parsing and encoding hold it.
# A short grammar can be slow to compile, so grammars keep out of the other checks' pools.
_THREADS = {
    Job.PARSE: (1, 1, 1, 1, 1),
    Job.CHECK: (8, 8, 4, 2, 1),
    Job.COMPILE: (8, 4, 2, 1, 1),
    Job.ENCODE: (1, 1, 1, 1, 1),
    Job.ASK_WORKERS: (1,),
}


async def in_pool(job: Job, size: int, work: Callable[[], T]) -> T:
    """`size` is about how many bytes the work reads or writes. Work that is cancelled before it starts never runs."""
    size_class = bisect.bisect_right(_SIZE_CLASS_LIMITS, size)
    return await asyncio.get_running_loop().run_in_executor(_pool(job, size_class), work)


async def in_pool_if_large(job: Job, size: int, work: Callable[[], T]) -> T:
    return work() if size < SMALL_BYTES else await in_pool(job, size, work)


@functools.cache
def _pool(job: Job, size_class: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS[job][size_class], f"hocket-{job.value}")
