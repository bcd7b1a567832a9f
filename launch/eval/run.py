"""Runs windows of tokens through an engine, and keeps its final hidden states in a file."""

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

TOKENS_PER_DP_RANK = 8192  # Each dp rank is given this many tokens at a time, which bounds the states in memory.


class Run(NamedTuple):
    """The hidden states that an engine computed, and what is needed to turn them into logits after it has ended."""

    options: EngineOptions
    checkpoint: Checkpoint
    device: str
    dtype: str
    states: IO[bytes]  # [tokens, hidden_size], for all but the last token of each window.


def run_windows(options: EngineOptions, checkpoint: Checkpoint, windows: list[list[int]], states: IO[bytes]) -> Run:
    window_len = len(windows[0])
    options = dataclasses.replace(options, max_model_len=window_len, skip_tokenizer_init=True)
    with (
        start_engine(options, checkpoint) as frontend,
        tqdm(desc="Reading", total=len(windows), unit="window", leave=False, disable=None) as progress,
    ):
        num_dp_ranks = options.replicas * options.parallel.dp_size
        batch_size = num_dp_ranks * max(1, TOKENS_PER_DP_RANK // window_len)
        # A batch ends before the next starts, so that every run has the same steps, kernels and rounding.
        for start in range(0, len(windows), batch_size):
            streams = _prefill(frontend, windows[start : start + batch_size], progress)
            try:
                states.writelines(stream.prompt_states for stream in streams)
                states.flush()
            except OSError as error:
                raise ConfigError(f"A temporary file failed: {error}. Lower --max-tokens, or set TMPDIR.") from None
        return Run(
            options=options,
            checkpoint=checkpoint,
            device=frontend.ready.workers[0].kind,
            dtype=frontend.ready.plan.dtype,
            states=states,
        )


def _prefill(frontend: Frontend, windows: list[list[int]], progress: "tqdm[NoReturn]") -> list[Stream]:
    """Runs the windows as prompts, and returns their finished streams, which hold the hidden states."""
    params = SamplingParams(max_tokens=1, temperature=0)
    results = queue.SimpleQueue[Delta | HocketError]()
    streams = []
    for token_ids in windows:
        request = frontend.input_processor.accept({"prompt_token_ids": token_ids[:-1]}, params, prompt_states=True)
        streams.append(Stream(request, results.put))
    frontend.submit(streams)

    for _ in streams:
        result = results.get()
        if isinstance(result, HocketError):
            raise result
        progress.update()
    return streams
