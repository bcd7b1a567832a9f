"""`hocket bench offline`: whole-engine speed through `LLM`, for hocket or, on the same workloads, for vLLM."""

import argparse
import dataclasses
import importlib
import random
import statistics
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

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

Requests = list[tuple[int, int]]  # prompt and answer tokens, all sent at once
WORKLOADS: dict[str, Requests] = {
    "single": [(128, 512)],
    "batch16": 16 * [(1024, 256)],
    "prefill": 4 * [(8192, 1)],
    "long": [(32768, 512)],
    "mixed": [(100 + 7919 * n % 925, 100 + 104729 * n % 925) for n in range(256)],
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add_output_flag(parser)
    parser.add_argument("--only", metavar="A,B", help=f"some of {', '.join(WORKLOADS)}; by default all that fit")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="take the median of N; mixed runs once")
    parser.add_argument("--engine", choices=["hocket", "vllm"], default="hocket", help="vllm must be installed")
    add_sampling_flags(parser)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--temperature", type=float, default=0.0, metavar="X")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="X")
    parser.add_argument("--top-k", type=int, default=0, metavar="N")


def sampling_of(arguments: argparse.Namespace) -> dict[str, Any]:
    sampling = {name: getattr(arguments, name) for name in ("temperature", "top_p", "top_k")}
    SamplingParams(**sampling)
    return sampling


def warm_up_tokens(answer: int) -> int:
    return max(1, answer // 16)


def _chosen(only: str | None, length: int) -> dict[str, Requests]:
    fitting = {name: requests for name, requests in WORKLOADS.items() if max(map(sum, requests)) <= length}
    for name in (names := [name.strip() for name in only.split(",")] if only else list(fitting) or ["single"]):
        if name not in fitting:
            reason = f"needs more than {length} tokens of context" if name in WORKLOADS else "does not exist"
            raise ConfigError(f"The workload {name!r} {reason}. These can run: {', '.join(fitting) or 'none'}.")
    return {name: fitting[name] for name in names}


def given_options(options: EngineOptions) -> dict[str, Any]:
    """Each engine keeps its own defaults, except for those that set how much it can hold. These are saved."""
    always = ("max_num_seqs", "gpu_memory_utilization")
    fields = [f for f in dataclasses.fields(options)[1:] if f.name in always or getattr(options, f.name) != f.default]
    return {field.name: getattr(options, field.name) for field in fields if field.name != "api_key"}


def run(arguments: argparse.Namespace) -> None:
    options = dataclasses.replace(engine_options(arguments), skip_tokenizer_init=True)
    sampling = sampling_of(arguments)
    if arguments.runs < 1:
        raise ConfigError("--runs must be at least 1.")
    output, shape = output_name(arguments), open_decoder(options, "bench offline").shape
    workloads = _chosen(arguments.only, context_length(shape, options))

    started, rng = time.perf_counter(), random.Random(0)
    try:
        engine = importlib.import_module(arguments.engine)
    except ImportError as error:
        raise ConfigError(f"--engine {arguments.engine} needs it installed beside hocket: {error}.") from None
    llm = engine.LLM(options.model, **given_options(options))
    hardware = detect(options.device)  # only now: an engine that forks needs CUDA untouched
    dtype, cache = choose_dtype(shape, hardware, options), cache_layout(shape, options)
    limits = Limits(shape, options.parallel, hardware, dtype, options.quantize_activations, cache, options.replicas)

    def seconds(requests: Requests) -> float:
        prompts = [{"prompt_token_ids": rng.choices(range(shape.vocab_size), k=n)} for n, _ in requests]  # never cached
        each = [engine.SamplingParams(max_tokens=n, ignore_eos=True, detokenize=False, **sampling) for _, n in requests]
        start = time.perf_counter()
        results = llm.generate(prompts, each, use_tqdm=False)
        took = time.perf_counter() - start
        if [len(result.outputs[0].token_ids) for result in results] != [n for _, n in requests]:
            raise ConfigError("Answers were cut short, because the cache is too small for this workload.")
        return took

    def measure(name: str, requests: Requests) -> Figure:
        prompts, answers = zip(*requests, strict=True)
        seconds([(prompt, warm_up_tokens(answer)) for prompt, answer in requests])

        def median(requests: Requests) -> float:
            return statistics.median(seconds(requests) for _ in range(1 if name == "mixed" else arguments.runs))

        tokens, took = sum(answers), median(requests)
        least = limits.prefill_seconds(prompts) + limits.answer_seconds(requests)
        if name == "prefill":
            tokens = sum(prompts)
        elif name == "long":
            tokens, took, least = tokens - 1, took - median([(prompts[0], 1)]), limits.answer_seconds(requests)
        return Figure(subject, name, tokens / took, "tokens/s", tokens / least if least else None)

    subject = Path(options.model).resolve().name
    seconds([(128, 1)])
    figures = [Figure(subject, "first token after start", time.perf_counter() - started, "s")]
    figures += [measure(*workload) for workload in tqdm(workloads.items(), "Measuring", leave=False, disable=None)]
    settings = given_options(options) | sampling | {"runs": arguments.runs}
    publish(output, "offline", f"{arguments.engine} {engine.__version__}", hardware, settings, figures)
