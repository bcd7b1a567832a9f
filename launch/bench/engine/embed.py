"""`hocket bench embed`: texts of mixed lengths through `LLM.embed`, and through transformers on the same device."""

import argparse
import dataclasses
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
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

SHORTEST, RUNS = 8, 3
BATCHES = 32, 256  # sentence-transformers' default, and one that fills a GPU


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add_output_flag(parser)
    parser.add_argument("--texts", type=int, default=8192, metavar="N", help="how many to embed at once")


def run(arguments: argparse.Namespace) -> None:
    output, options = output_name(arguments), engine_options(arguments)
    checkpoint, hardware = open_checkpoint(options), detect(options.device)
    if checkpoint.shape.task != "embed" or options.skip_tokenizer_init or arguments.texts < 1:
        raise ConfigError("This benchmark needs a model that embeds, its tokenizer, and --texts of 1 or more.")
    subject, longest = Path(options.model).resolve().name, context_length(checkpoint.shape, options)
    with hocket.LLM(**dataclasses.asdict(options)) as llm:
        texts = _texts(tokenizer := llm.get_tokenizer(), arguments.texts, longest)
        ways: dict[str, Callable[..., object]] = {"hocket": llm.embed, "hocket, into an array": llm.embed_array}
        rates = {
            name: _rate(functools.partial(way, truncate_prompt_tokens=-1, use_tqdm=False), texts)
            for name, way in ways.items()
        }
    dtype = choose_dtype(checkpoint.shape, hardware, options)
    for batch, embed in _with_transformers(checkpoint.folder, tokenizer, hardware.kind, dtype, longest):
        rates[f"transformers, batches of {batch}"] = _rate(embed, texts)
    tokens = sum(map(len, tokenizer(texts, truncation=True, max_length=longest).input_ids))
    settings = dict(model=subject, dtype=dtype, texts=len(texts), tokens=tokens)
    figures = [Figure(subject, engine, rate, "texts/s") for engine, rate in rates.items()]
    publish(output, "embed", f"hocket {hocket.__version__}", hardware, settings, figures)


def _texts(tokenizer: Any, count: int, longest: int) -> list[str]:
    """Of words from the vocabulary. Each doubling of the length has as many texts as the next."""
    rng, words = random.Random(0), sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    lengths = (round(SHORTEST * (longest / SHORTEST) ** rng.random()) for _ in range(count))
    return [" ".join(rng.choices(words, k=length)) for length in lengths]


def _rate(embed: Callable[[list[str]], object], texts: list[str]) -> float:
    """From strings to vectors on the host, after one run to warm up."""
    seconds = []
    for _ in range(1 + RUNS):
        start = time.perf_counter()
        embed(texts)
        seconds.append(time.perf_counter() - start)
    return len(texts) / statistics.median(seconds[1:])


def _with_transformers(
    folder: Path, tokenizer: Any, device: str, dtype: str, longest: int
) -> Iterator[tuple[int, Callable[[list[str]], object]]]:
    """With random weights. Texts are sorted by length, which leaves little padding, and no batch waits for another."""
    import torch
    from transformers import AutoConfig, AutoModel

    with torch.device(device):
        model = AutoModel.from_config(AutoConfig.from_pretrained(folder), dtype=getattr(torch, dtype)).eval()
    for size in BATCHES:

        @torch.inference_mode()
        def embed(texts: list[str], size: int = size) -> object:
            ordered, vectors = sorted(texts, key=len), []
            for at in range(0, len(texts), size):
                padded = tokenizer(
                    ordered[at : at + size], padding=True, truncation=True, max_length=longest, return_tensors="np"
                )
                batch = {name: torch.from_numpy(x).to(device, non_blocking=True) for name, x in padded.items()}
                mask = batch["attention_mask"][:, :, None]
                vectors.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
            return torch.cat(vectors).float().cpu()

        yield size, embed
