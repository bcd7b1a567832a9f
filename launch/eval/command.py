"""`hocket eval`: what a format costs on the user's text, against a reference that runs without any loss."""

import argparse
import dataclasses
import json
import logging
import tempfile
from typing import Any

from hocket.launch.cli.flags import add_engine_flags, engine_options, flag_of
from hocket.launch.eval.run import run_windows
from hocket.launch.eval.text import cut_windows, read_text
from hocket.runtime.errors import ConfigError
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.model.cache_layout import context_length
from hocket.runtime.model.checkpoint import Checkpoint, open_decoder
from hocket.runtime.options import EngineOptions

log = logging.getLogger("hocket")
VERSION = 1
USUAL_WINDOW = 2048
# Every option that gives up accuracy, at the value that gives up none.
LOSSLESS: dict[str, Any] = dict(
    quantization=None,
    quantize_head=False,
    quantize_activations="off",
    kv_cache_dtype="auto",
    key_cache_dtype=None,
    value_cache_dtype=None,
)
_CACHE_SETTINGS = ("kv_cache_group_size", "kv_cache_8bit_layers", "rotate_keys")
_LINES = {
    "tokens": ("tokens scored", "{:,}"),
    "perplexity": ("perplexity", "{:.4f}"),
    "reference_perplexity": ("reference's perplexity", "{:.4f}"),
    "kl_divergence": ("mean KL from the reference", "{:.6f} nats"),
    "top1_agreement": ("top-1 agreement", "{:.2%}"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument_group("evaluation").add_argument
    add("--text", metavar="FILE", required=True, help="plain text, like that which the model will see")
    add("--reference", metavar="MODEL", help="the unquantized model; by default, MODEL with nothing quantized")
    add("--window", metavar="N", type=int, help=f"tokens read together (default: {USUAL_WINDOW}, or the model's limit)")
    add("--max-tokens", metavar="N", type=int, help="use only the text's first N tokens")
    add("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    for name in ("window", "max_tokens"):
        if (value := getattr(arguments, name)) is not None and value < 2:
            raise ConfigError(f"{flag_of(name)} must be at least 2, not {value}.")
    options = engine_options(arguments)
    result = evaluate(options, arguments.text, arguments.reference, arguments.window, arguments.max_tokens)
    if arguments.json:
        print(json.dumps(result))
    else:
        for key, (label, form) in _LINES.items():
            if result[key] is not None:
                print(f"{label:<28}{form.format(result[key])}")
    if result["reference"] is None:
        log.info("For KL and top-1 agreement, name the unquantized model with --reference, or add --quantization.")


def evaluate(
    options: EngineOptions, path: str, reference: str | None, window: int | None, most_tokens: int | None
) -> dict[str, Any]:
    """Checks all that it can before any engine starts. The engines then run one after the other."""
    if options.skip_tokenizer_init:
        raise ConfigError("hocket eval needs the tokenizer. Drop --skip-tokenizer-init.")
    content, exact = read_text(path, most_tokens), reference_options(options, reference)
    checkpoint, original = open_decoder(options, "eval"), exact and open_decoder(exact, "eval")
    text, limit = Tokenizer(checkpoint.folder), context_length(checkpoint.shape, options)
    if exact and original:
        _check_vocabularies(checkpoint, text, original)
        limit = min(limit, context_length(original.shape, exact))
    if (window := window or max(2, min(USUAL_WINDOW, limit))) > limit:
        raise ConfigError(f"--window is {window}, and the model or the engine options allow only {limit} tokens.")
    windows = cut_windows(content, text, window, most_tokens)
    if (highest := max(map(max, windows))) >= checkpoint.shape.vocab_size:
        raise ConfigError(f"The text has {text.token_text(highest)!r}, a token that the model lacks. Remove it.")

    with tempfile.TemporaryFile() as states, tempfile.TemporaryFile() as exact_states:
        exact_run = None
        if exact and original:  # First, since it is the likelier not to fit.
            try:
                exact_run = run_windows(exact, original, windows, exact_states)
            except ConfigError as error:
                raise ConfigError(f"For the unquantized reference: {error}") from None
        model_run = run_windows(options, checkpoint, windows, states)
        from hocket.launch.eval.scores import score  # Other commands start without torch.

        quality = score(model_run, exact_run, windows)
    return {
        "version": VERSION,
        "model": options.model,
        "reference": exact and exact.model,
        "options": {"dtype": model_run.dtype}
        | {name: getattr(options, name) for name in (*LOSSLESS, *_CACHE_SETTINGS)},
        "window": window,
        "tokens": sum(len(each) - 1 for each in windows),
        **quality._asdict(),
    }


def reference_options(options: EngineOptions, reference: str | None) -> EngineOptions | None:
    """None if there is nothing to compare with. Activations alone do not count: they go with quantized weights."""
    if reference is not None:
        return dataclasses.replace(options, model=reference, **LOSSLESS)
    exact = dataclasses.replace(options, **LOSSLESS)
    return None if exact == dataclasses.replace(options, quantize_activations="off") else exact


def _check_vocabularies(checkpoint: Checkpoint, text: Tokenizer, original: Checkpoint) -> None:
    """A token that only one tokenizer has is allowed, since tools add one for padding."""
    advice = "--reference must be the model that this one was made from."
    if (size := checkpoint.shape.vocab_size) != original.shape.vocab_size:
        raise ConfigError(f"The vocabularies differ: {size} tokens against {original.shape.vocab_size}. {advice}")
    other = text if original.folder == checkpoint.folder else Tokenizer(original.folder)
    for token in range(size):
        ours, theirs = text.backend.id_to_token(token), other.backend.id_to_token(token)
        if ours and theirs and ours != theirs:
            raise ConfigError(f"The vocabularies differ: token {token} is {ours!r} against {theirs!r}. {advice}")
