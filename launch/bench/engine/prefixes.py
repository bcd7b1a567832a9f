"""`hocket bench prefixes`: what a whole engine gains from reading shared pages once, and from host memory."""

import argparse
import dataclasses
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

REQUESTS, OWN_TOKENS, ANSWER = 64, 16, 128


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add_output_flag(parser)
    parser.add_argument("--shared-tokens", type=int, default=8192, metavar="N", help="that 64 requests share")
    parser.add_argument("--evicted-tokens", type=int, default=32768, metavar="N", help="of the prefix that returns")
    parser.set_defaults(host_cache_gib=16.0)


class _Clock:
    def __init__(self, llm: "hocket.LLM", vocabulary: int) -> None:
        self._llm, self._vocabulary, self._rng = llm, vocabulary, random.Random(0)

    def ids(self, count: int) -> list[int]:
        return self._rng.choices(range(self._vocabulary), k=count)

    def seconds(self, prompts: list[list[int]], answer: int, cached: int = 0) -> float:
        params, start = hocket.SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True), time.perf_counter()
        results = self._llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        if min(result.num_cached_tokens for result in results) < cached:
            raise ConfigError("A prefix was not found in the cache. Raise --host-cache-gib.")
        return time.perf_counter() - start

    def decoding(self, shared: int) -> float:
        """Tokens a second, after each request's first."""
        prefix = self.ids(shared)
        self.seconds([prefix + self.ids(1)], 1)
        *_, short, long = (
            self.seconds([prefix + self.ids(OWN_TOKENS) for _ in range(REQUESTS)], answer, shared)
            for answer in (4, 1, 1 + ANSWER)
        )
        return REQUESTS * ANSWER / (long - short)

    def returning(self, length: int, cache_tokens: int, page_size: int) -> Iterator[tuple[str, float]]:
        """To the first token. In both cases the cache is full of other prefixes, which must go to the host."""
        prompt, others = self.ids(length + 1), -(-cache_tokens // (length + page_size))
        for case, cached in ("computed", 0), ("from the host", length):
            self.seconds([self.ids(length + 1) for _ in range(others)], 1)
            yield case, self.seconds([prompt], 1, cached)


def run(arguments: argparse.Namespace) -> None:
    options, shared, evicted = engine_options(arguments), arguments.shared_tokens, arguments.evicted_tokens
    size, output = options.page_size, output_name(arguments)
    for name in "shared_tokens", "evicted_tokens":
        if getattr(arguments, name) <= 0 or getattr(arguments, name) % size:
            raise ConfigError(f"{flag_of(name)} must be a whole number of pages of {size} tokens.")
    own = -(-(OWN_TOKENS + ANSWER + 1) // size) * size
    tokens, longest = max(shared + REQUESTS * own, evicted + size), max(shared + own, evicted + size)
    options = dataclasses.replace(options, skip_tokenizer_init=True, kv_cache_tokens=tokens, max_model_len=longest)
    vocabulary = open_decoder(options, "bench prefixes").shape.vocab_size
    subject, figures = Path(options.model).resolve().name, []
    for sharing in True, False:
        changes = {} if sharing else dict(enable_shared_attention=False, host_cache_gib=0)
        with hocket.LLM(options.model, **given_options(options) | changes) as llm:
            clock = _Clock(llm, vocabulary)
            workload = f"{REQUESTS} share {shared}, read {'once' if sharing else 'by each'}"
            figures.append(Figure(subject, workload, clock.decoding(shared), "tokens/s"))
            for case, seconds in clock.returning(evicted, tokens, size) if sharing else ():
                figures.append(Figure(subject, f"prefix of {evicted}, {case}", seconds * 1e3, "ms"))
    publish(output, "prefixes", f"hocket {hocket.__version__}", detect(options.device), given_options(options), figures)
