"""`hocket bench offline`: whole-engine speed through `LLM`, for hocket or, on the same workloads, for vLLM."""

import argparse
import dataclasses
import importlib
import json
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from hocket.launch.bench.acceptance import tokens_per_step
from hocket.launch.bench.engine.agent import Conversations, agent_workload
from hocket.launch.bench.report.publish import publish
from hocket.launch.bench.report.report import Figure, add_output_flag, output_name
from hocket.launch.cli.flags import add_engine_flags, engine_options
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.cache_layout import cache_layout, context_length
from hocket.runtime.model.checkpoint import open_decoder
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import detect
from hocket.runtime.planning.limits import Limits
from hocket.runtime.planning.planner import choose_dtype
from hocket.runtime.sampling_params import SamplingParams

Requests = list[tuple[int, int]]  # Each request's prompt length and output length. All are sent at once.
WORKLOADS: dict[str, Requests] = {
    "single": [(128, 512)],
    "batch16": 16 * [(1024, 256)],
    "prefill": 4 * [(8192, 1)],
    "long": [(32768, 512)],
    # Two primes scatter these lengths over 100 to 1024.
    "mixed": [(100 + 7919 * n % 925, 100 + 104729 * n % 925) for n in range(256)],
}


class _Run(NamedTuple):
    """One call of `generate`."""

    seconds: float
    answers: list[list[int]]
    num_prompt_tokens: int
    num_cached_tokens: int
    num_accepted_drafts: int


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add_output_flag(parser)
    names = ", ".join(_context_lens())
    parser.add_argument("--only", metavar="A,B", help=f"some of {names}; by default all that fit")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="median of N; mixed and agent run once")
    parser.add_argument("--engine", choices=["hocket", "vllm"], default="hocket", help="vllm must be installed")
    add_sampling_flags(parser)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--temperature", type=float, default=0.0, metavar="X")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="X")
    parser.add_argument("--top-k", type=int, default=0, metavar="N")


def sampling_of(arguments: argparse.Namespace) -> dict[str, Any]:
    sampling = {name: getattr(arguments, name) for name in ("temperature", "top_p", "top_k")}
    SamplingParams(**sampling)  # This validates them before any engine starts.
    return sampling


def warm_up_tokens(output_len: int) -> int:
    return max(1, output_len // 16)


def _context_lens() -> dict[str, int]:
    """Returns the tokens of context that each workload needs."""
    lens = {name: max(prompt + output for prompt, output in requests) for name, requests in WORKLOADS.items()}
    return lens | {"agent": agent_workload().max_len}


def _choose_workloads(only: str | None, max_len: int) -> list[str]:
    """Returns the workloads that --only names, or all that fit in the model's context."""
    context_lens = _context_lens()
    fitting = [name for name, length in context_lens.items() if length <= max_len]

    # If none fits, asking for the shortest gives the error that says why.
    default_names = fitting or ["single"]
    names = [name.strip() for name in only.split(",")] if only else default_names
    for name in names:
        if name not in fitting:
            reason = f"needs more than {max_len} tokens of context" if name in context_lens else "does not exist"
            raise ConfigError(f"The workload {name!r} {reason}. These can run: {', '.join(fitting) or 'none'}.")
    return list(dict.fromkeys(names))


def given_options(options: EngineOptions) -> dict[str, Any]:
    """Returns the options to pass to an engine, which are also saved with the results.

    Each engine keeps its own defaults, except for the two options that set how much it can hold.
    """
    given = {}
    for field in dataclasses.fields(options):
        if field.name in ("model", "api_key"):
            continue
        value = getattr(options, field.name)
        if value != field.default or field.name in ("max_num_seqs", "gpu_memory_utilization"):
            given[field.name] = value
    if options.speculative_config:  # Both engines take it as a dict.
        given["speculative_config"] = json.loads(options.speculative_config.to_json())
    for name in ("hf_overrides", "override_generation_config"):
        if name in given:
            given[name] = json.loads(given[name])
    return given


def run(arguments: argparse.Namespace) -> None:
    options = dataclasses.replace(engine_options(arguments), skip_tokenizer_init=True)
    sampling = sampling_of(arguments)
    if arguments.runs < 1:
        raise ConfigError("--runs must be at least 1.")
    output = output_name(arguments)
    checkpoint = open_decoder(options, "bench offline")
    shape = checkpoint.shape
    # vLLM's results do not count accepted drafts.
    counts_drafts = checkpoint.speculation is not None and arguments.engine == "hocket"
    workloads = _choose_workloads(arguments.only, context_length(shape, options))
    model_name = Path(options.model).resolve().name
    rng = random.Random(0)

    started = time.perf_counter()
    try:
        engine = importlib.import_module(arguments.engine)
    except ImportError as error:
        raise ConfigError(f"--engine {arguments.engine} needs it installed beside hocket: {error}.") from None
    llm = engine.LLM(options.model, **given_options(options))
    # Detection starts CUDA, which an engine that forks must find untouched. So it comes after the engine's start.
    hardware = detect(options.device)
    dtype = choose_dtype(shape, hardware, options)
    cache = cache_layout(shape, options)
    limits = Limits(shape, options.parallel, hardware, dtype, options.quantize_activations, cache, options.replicas)

    def random_ids(count: int) -> list[int]:
        """Every run has new random tokens, so it finds nothing of earlier runs in the prefix cache."""
        return rng.choices(range(shape.vocab_size), k=count)

    def generate(prompt_ids: Sequence[list[int]], output_lens: Sequence[int]) -> _Run:
        prompts = [{"prompt_token_ids": token_ids} for token_ids in prompt_ids]
        params = [
            engine.SamplingParams(max_tokens=length, ignore_eos=True, detokenize=False, **sampling)
            for length in output_lens
        ]
        start = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        answers = [list(result.outputs[0].token_ids) for result in results]
        if [len(answer) for answer in answers] != list(output_lens):
            raise ConfigError("Answers were cut short, because the cache is too small for this workload.")
        num_accepted = sum(result.outputs[0].num_accepted_draft_tokens for result in results) if counts_drafts else 0
        return _Run(
            seconds=seconds,
            answers=answers,
            num_prompt_tokens=sum(len(token_ids) for token_ids in prompt_ids),
            num_cached_tokens=sum(result.num_cached_tokens or 0 for result in results),
            num_accepted_drafts=num_accepted,
        )

    def run_once(requests: Requests) -> _Run:
        prompt_lens, output_lens = zip(*requests, strict=True)
        return generate([random_ids(length) for length in prompt_lens], output_lens)

    def run_turns(conversations: Conversations) -> list[_Run]:
        histories = conversations.num_conversations * [random_ids(conversations.system_len)]
        turns = []
        for input_lens in conversations.input_lens:
            prompts = [history + random_ids(length) for history, length in zip(histories, input_lens, strict=True)]
            turn = generate(prompts, conversations.num_conversations * [conversations.output_len])
            histories = [prompt + answer for prompt, answer in zip(prompts, turn.answers, strict=True)]
            turns.append(turn)
        return turns

    def speed(name: str, num_tokens: int, seconds: float, roofline_seconds: float) -> Figure:
        limit = num_tokens / roofline_seconds if roofline_seconds else None
        return Figure(subject=model_name, workload=name, value=num_tokens / seconds, unit="tokens/s", limit=limit)

    def acceptance(name: str, runs: list[_Run]) -> list[Figure]:
        output_lens = [len(answer) for run in runs for answer in run.answers]
        mean_tokens = tokens_per_step(output_lens, sum(run.num_accepted_drafts for run in runs))
        if not counts_drafts or mean_tokens is None:
            return []
        return [Figure(subject=model_name, workload=f"{name} acceptance", value=mean_tokens, unit="tokens/step")]

    def measure(name: str, requests: Requests) -> list[Figure]:
        prompt_lens, output_lens = zip(*requests, strict=True)
        run_once([(prompt_len, warm_up_tokens(output_len)) for prompt_len, output_len in requests])
        num_runs = 1 if name == "mixed" else arguments.runs
        runs = [run_once(requests) for _ in range(num_runs)]
        seconds = statistics.median(run.seconds for run in runs)
        num_tokens = sum(prompt_lens) if name == "prefill" else sum(output_lens)
        roofline_seconds = limits.answer_seconds(requests)
        if name == "long":
            # This workload times decoding alone, so the prefill and its one token are taken off.
            seconds -= statistics.median(run_once([(prompt_lens[0], 1)]).seconds for _ in range(num_runs))
            num_tokens -= 1
        else:
            roofline_seconds += limits.prefill_seconds(prompt_lens)
        return [speed(name, num_tokens, seconds, roofline_seconds), *acceptance(name, runs)]

    def measure_agent() -> list[Figure]:
        conversations = agent_workload()
        run_turns(conversations._replace(output_len=warm_up_tokens(conversations.output_len)))
        turns = run_turns(conversations)
        num_tokens = sum(len(answer) for turn in turns for answer in turn.answers)
        seconds = sum(turn.seconds for turn in turns)
        cached_share = sum(turn.num_cached_tokens for turn in turns) / sum(turn.num_prompt_tokens for turn in turns)
        return [
            speed("agent", num_tokens, seconds, conversations.roofline_seconds(limits)),
            Figure(subject=model_name, workload="agent cached", value=100 * cached_share, unit="%"),
            *acceptance("agent", turns),
        ]

    run_once([(128, 1)])
    startup_seconds = time.perf_counter() - started
    figures = [Figure(subject=model_name, workload="first token after start", value=startup_seconds, unit="s")]
    for name in tqdm(workloads, "Measuring", leave=False, disable=None):
        figures += measure_agent() if name == "agent" else measure(name, WORKLOADS[name])
    publish(
        output,
        benchmark="offline",
        engine=f"{arguments.engine} {engine.__version__}",
        hardware=hardware,
        settings=given_options(options) | sampling | {"runs": arguments.runs},
        figures=figures,
    )
