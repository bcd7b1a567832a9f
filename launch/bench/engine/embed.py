"""`hocket bench embed`: texts of mixed lengths through `LLM.embed`, and through transformers on the same device."""

import argparse
import dataclasses
import functools
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hocket
from hocket.launch.bench.report.publish import publish
from hocket.launch.bench.report.report import Figure, add_output_flag, output_name
from hocket.launch.cli.flags import add_engine_flags, engine_options
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.cache_layout import context_length
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.planning.hardware import detect
from hocket.runtime.planning.planner import choose_dtype

MIN_WORDS = 8
RUNS = 3
BATCH_SIZES = (32, 256)  # The first is sentence-transformers' default, and the second fills a GPU.


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add_output_flag(parser)
    parser.add_argument("--texts", type=int, default=8192, metavar="N", help="how many to embed at once")


def run(arguments: argparse.Namespace) -> None:
    output = output_name(arguments)
    options = engine_options(arguments)
    checkpoint = open_checkpoint(options)
    hardware = detect(options.device)
    if checkpoint.shape.task != "embed" or options.skip_tokenizer_init or arguments.texts < 1:
        raise ConfigError("This benchmark needs a model that embeds, its tokenizer, and --texts of 1 or more.")
    model_name = Path(options.model).resolve().name
    max_len = context_length(checkpoint.shape, options)

    rates = {}
    with hocket.LLM(**dataclasses.asdict(options)) as llm:
        tokenizer = llm.get_tokenizer()
        texts = _random_texts(tokenizer, arguments.texts, max_len)
        methods: dict[str, Callable[..., object]] = {"hocket": llm.embed, "hocket, into an array": llm.embed_array}
        for name, method in methods.items():
            embed = functools.partial(method, truncate_prompt_tokens=-1, use_tqdm=False)
            rates[name] = _texts_per_second(embed, texts)

    dtype = choose_dtype(checkpoint.shape, hardware, options)
    embed_with_transformers = _load_transformers(checkpoint.folder, tokenizer, hardware.kind, dtype, max_len)
    for batch_size in BATCH_SIZES:
        embed = functools.partial(embed_with_transformers, batch_size=batch_size)
        rates[f"transformers, batches of {batch_size}"] = _texts_per_second(embed, texts)

    token_ids = tokenizer(texts, truncation=True, max_length=max_len).input_ids
    publish(
        output,
        benchmark="embed",
        engine=f"hocket {hocket.__version__}",
        hardware=hardware,
        settings=dict(model=model_name, dtype=dtype, texts=len(texts), tokens=sum(len(ids) for ids in token_ids)),
        figures=[Figure(subject=model_name, workload=name, value=rate, unit="texts/s") for name, rate in rates.items()],
    )


def _random_texts(tokenizer: Any, count: int, max_words: int) -> list[str]:
    """Makes texts of words from the vocabulary, whose lengths are log-uniform."""
    rng = random.Random(0)
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    texts = []
    for _ in range(count):
        num_words = round(MIN_WORDS * (max_words / MIN_WORDS) ** rng.random())
        texts.append(" ".join(rng.choices(words, k=num_words)))
    return texts


def _texts_per_second(embed: Callable[[list[str]], object], texts: list[str]) -> float:
    """Times the whole way from strings to vectors on the host."""
    embed(texts)  # The first run warms up.
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        embed(texts)
        seconds.append(time.perf_counter() - start)
    return len(texts) / statistics.median(seconds)


def _load_transformers(folder: Path, tokenizer: Any, device: str, dtype: str, max_len: int) -> Callable[..., object]:
    """Returns a function that embeds texts with transformers' model, which has random weights."""
    import torch
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.from_pretrained(folder)
    with torch.device(device):
        model = AutoModel.from_config(config, dtype=getattr(torch, dtype)).eval()

    @torch.inference_mode()
    def embed(texts: list[str], batch_size: int) -> object:
        # Sorting by length leaves little padding. The host waits for the device only after the last batch.
        sorted_texts = sorted(texts, key=len)
        vectors = []
        for start in range(0, len(texts), batch_size):
            batch_texts = sorted_texts[start : start + batch_size]
            padded = tokenizer(batch_texts, padding=True, truncation=True, max_length=max_len, return_tensors="np")
            batch = {name: torch.from_numpy(array).to(device, non_blocking=True) for name, array in padded.items()}
            mask = batch["attention_mask"][:, :, None]
            hidden_states = model(**batch).last_hidden_state
            vectors.append((hidden_states * mask).sum(dim=1) / mask.sum(dim=1))
        return torch.cat(vectors).float().cpu()

    return embed
