"""Runs windows of tokens through an engine, and keeps its final states in a file."""

import dataclasses
import queue
from typing import IO, NamedTuple, NoReturn

from tqdm import tqdm

from hocket.launch.engine import start_engine
from hocket.runtime.errors import ConfigError, HocketError
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.model.checkpoint import Checkpoint
from hocket.runtime.options import EngineOptions
from hocket.runtime.outputs import Delta
from hocket.runtime.sampling_params import SamplingParams

LANE_TOKENS = 8192  # that a lane is given at a time, which bounds the states in memory


class Run(NamedTuple):
    """What is left of an engine after it has ended."""

    options: EngineOptions
    checkpoint: Checkpoint
    device: str
    dtype: str
    states: IO[bytes]  # [tokens, hidden]: for each window, of all its tokens but the last


def run_windows(options: EngineOptions, checkpoint: Checkpoint, windows: list[list[int]], states: IO[bytes]) -> Run:
    options = dataclasses.replace(options, max_model_len=len(windows[0]), skip_tokenizer_init=True)
    with (
        start_engine(options, checkpoint) as frontend,
        tqdm(desc="Reading", total=len(windows), unit="window", leave=False, disable=None) as progress,
    ):
        # A group ends before the next starts, so that steps, and with them kernels and rounding, repeat.
        size = options.replicas * options.parallel.dp_size * max(1, LANE_TOKENS // len(windows[0]))
        for start in range(0, len(windows), size):
            streams = _read(frontend, windows[start : start + size], progress)
            try:
                states.writelines(stream.prompt_states for stream in streams)
                states.flush()
            except OSError as error:
                raise ConfigError(f"A temporary file failed: {error}. Lower --max-tokens, or set TMPDIR.") from None
        return Run(options, checkpoint, frontend.ready.workers[0].kind, frontend.ready.plan.dtype, states)


def _read(frontend: Frontend, windows: list[list[int]], progress: "tqdm[NoReturn]") -> list[Stream]:
    ends, params = queue.SimpleQueue[Delta | HocketError](), SamplingParams(max_tokens=1, temperature=0)
    requests = [frontend.accept({"prompt_token_ids": each[:-1]}, params, prompt_states=True) for each in windows]
    frontend.submit(streams := [Stream(request, ends.put) for request in requests])
    for _ in streams:
        if isinstance(end := ends.get(), HocketError):
            raise end
        progress.update()
    return streams
