"""`hocket bench prefixes`: what a whole engine gains from cascade attention, and from prefixes in host memory."""

import argparse
import dataclasses
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path

import hocket
from hocket.launch.bench.engine.offline import given_options
from hocket.launch.bench.report.publish import publish
from hocket.launch.bench.report.report import Figure, add_output_flag, output_name
from hocket.launch.cli.flags import add_engine_flags, engine_options, flag_of
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.checkpoint import open_decoder
from hocket.runtime.planning.hardware import detect

NUM_REQUESTS = 64
SUFFIX_LEN = 16  # Each request has this many prompt tokens of its own, after the shared prefix.
OUTPUT_LEN = 128


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add_output_flag(parser)
    parser.add_argument("--shared-tokens", type=int, default=8192, metavar="N", help="that 64 requests share")
    parser.add_argument("--evicted-tokens", type=int, default=32768, metavar="N", help="of the prefix that returns")
    parser.set_defaults(host_cache_gib=16.0)


class _Timer:
    """Times one engine on random prompts."""

    def __init__(self, llm: "hocket.LLM", vocab_size: int) -> None:
        self._llm = llm
        self._vocab_size = vocab_size
        self._rng = random.Random(0)

    def decode_rate(self, prefix_len: int) -> float:
        """Returns the tokens a second of requests that share a prefix, after each request's first token."""
        prefix = self._random_ids(prefix_len)
        self._time([prefix + self._random_ids(1)], output_len=1)  # This puts the prefix in the cache.

        def time_batch(output_len: int) -> float:
            prompts = [prefix + self._random_ids(SUFFIX_LEN) for _ in range(NUM_REQUESTS)]
            return self._time(prompts, output_len, min_cached_tokens=prefix_len)

        time_batch(output_len=4)  # This warms up, and captures the graphs for cascade attention.
        prefill_seconds = time_batch(output_len=1)
        total_seconds = time_batch(output_len=1 + OUTPUT_LEN)
        return NUM_REQUESTS * OUTPUT_LEN / (total_seconds - prefill_seconds)

    def first_token_times(self, prefix_len: int, cache_tokens: int, page_size: int) -> Iterator[tuple[str, float]]:
        """Yields the time to the first token when a prefix is computed, and when it returns from host memory."""
        prompt = self._random_ids(prefix_len + 1)
        num_fillers = math.ceil(cache_tokens / (prefix_len + page_size))
        for case, num_cached_tokens in (("computed", 0), ("from the host", prefix_len)):
            # In both cases the cache is full of other prefixes, which must be evicted to the host.
            self._time([self._random_ids(prefix_len + 1) for _ in range(num_fillers)], output_len=1)
            yield case, self._time([prompt], output_len=1, min_cached_tokens=num_cached_tokens)

    def _random_ids(self, count: int) -> list[int]:
        return self._rng.choices(range(self._vocab_size), k=count)

    def _time(self, prompts: list[list[int]], output_len: int, min_cached_tokens: int = 0) -> float:
        params = hocket.SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True)
        start = time.perf_counter()
        results = self._llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        if min(result.num_cached_tokens for result in results) < min_cached_tokens:
            raise ConfigError("A prefix was not found in the cache. Raise --host-cache-gib.")
        return time.perf_counter() - start


def run(arguments: argparse.Namespace) -> None:
    options = engine_options(arguments)
    output = output_name(arguments)
    page_size = options.page_size
    for name in ("shared_tokens", "evicted_tokens"):
        length = getattr(arguments, name)
        if length <= 0 or length % page_size:
            raise ConfigError(f"{flag_of(name)} must be a whole number of pages of {page_size} tokens.")
    shared_len = arguments.shared_tokens
    evicted_len = arguments.evicted_tokens

    # The cache is just large enough for either measurement, so that it is quick to fill.
    private_len = math.ceil((SUFFIX_LEN + OUTPUT_LEN + 1) / page_size) * page_size
    cache_tokens = max(shared_len + NUM_REQUESTS * private_len, evicted_len + page_size)
    max_len = max(shared_len + private_len, evicted_len + page_size)
    options = dataclasses.replace(
        options, skip_tokenizer_init=True, kv_cache_tokens=cache_tokens, max_model_len=max_len
    )
    vocab_size = open_decoder(options, "bench prefixes").shape.vocab_size
    settings = given_options(options)
    figures = []

    def record(workload: str, value: float, unit: str) -> None:
        figures.append(Figure(subject=Path(options.model).resolve().name, workload=workload, value=value, unit=unit))

    with hocket.LLM(options.model, **settings) as llm:
        timer = _Timer(llm, vocab_size)
        record(f"{NUM_REQUESTS} share {shared_len}, read once", timer.decode_rate(shared_len), "tokens/s")
        for case, seconds in timer.first_token_times(evicted_len, cache_tokens, page_size):
            record(f"prefix of {evicted_len}, {case}", seconds * 1e3, "ms")

    baseline_settings = settings | dict(enable_shared_attention=False, host_cache_gib=0)
    with hocket.LLM(options.model, **baseline_settings) as llm:
        timer = _Timer(llm, vocab_size)
        record(f"{NUM_REQUESTS} share {shared_len}, read by each", timer.decode_rate(shared_len), "tokens/s")

    engine = f"hocket {hocket.__version__}"
    hardware = detect(options.device)
    publish(output, benchmark="prefixes", engine=engine, hardware=hardware, settings=settings, figures=figures)
