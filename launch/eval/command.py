"""`hocket eval`: the accuracy that quantization costs on the user's text, against an unquantized reference.

The model and the reference each run the text in an engine, which saves its final hidden states (`run.py`). Then both
LM heads are applied to those states in this process, and the logits are compared (`scores.py`).
"""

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
from hocket.runtime.speculative_config import SpeculativeConfig

log = logging.getLogger("hocket")
VERSION = 1
DEFAULT_WINDOW = 2048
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
# The results that are printed without --json, each with its label and its format.
_PRINTED_RESULTS = {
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
    add("--window", metavar="N", type=int, help=f"context length (default: {DEFAULT_WINDOW}, or the model's limit)")
    add("--max-tokens", metavar="N", type=int, help="use only the text's first N tokens")
    add("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    for name in ("window", "max_tokens"):
        value = getattr(arguments, name)
        if value is not None and value < 2:
            raise ConfigError(f"{flag_of(name)} must be at least 2, not {value}.")
    options = engine_options(arguments)
    result = evaluate(options, arguments.text, arguments.reference, arguments.window, arguments.max_tokens)
    if arguments.json:
        print(json.dumps(result))
    else:
        for key, (label, template) in _PRINTED_RESULTS.items():
            if result[key] is not None:
                print(f"{label:<28}{template.format(result[key])}")
    if result["reference"] is None:
        log.info("For KL and top-1 agreement, name the unquantized model with --reference, or add --quantization.")


def evaluate(
    options: EngineOptions, path: str, reference: str | None, window: int | None, max_tokens: int | None
) -> dict[str, Any]:
    """Checks all that it can before any engine starts. The engines then run one after the other."""
    if options.skip_tokenizer_init:
        raise ConfigError("hocket eval needs the tokenizer. Drop --skip-tokenizer-init.")
    text = read_text(path, max_tokens)
    # Only prompts run, so a drafter would have nothing to do.
    options = dataclasses.replace(options, speculative_config=SpeculativeConfig(method="none"))
    ref_options = reference_options(options, reference)
    checkpoint = open_decoder(options, "eval")
    ref_checkpoint = open_decoder(ref_options, "eval") if ref_options else None
    tokenizer = Tokenizer(checkpoint.tokenizer_folder)

    max_window = context_length(checkpoint.shape, options)
    if ref_options and ref_checkpoint:
        _check_vocabularies(checkpoint, tokenizer, ref_checkpoint)
        max_window = min(max_window, context_length(ref_checkpoint.shape, ref_options))
    window = window or max(2, min(DEFAULT_WINDOW, max_window))
    if window > max_window:
        raise ConfigError(f"--window is {window}, and the model or the engine options allow only {max_window} tokens.")
    windows = cut_windows(text, tokenizer, window, max_tokens)
    highest_id = max(max(token_ids) for token_ids in windows)
    if highest_id >= checkpoint.shape.vocab_size:
        token = tokenizer.token_text(highest_id)
        raise ConfigError(f"The text has {token!r}, a token that the model lacks. Remove it.")

    with tempfile.TemporaryFile() as states, tempfile.TemporaryFile() as ref_states:
        ref_run = None
        # The reference runs first, since it is the likelier not to fit in memory.
        if ref_options and ref_checkpoint:
            try:
                ref_run = run_windows(ref_options, ref_checkpoint, windows, ref_states)
            except ConfigError as error:
                raise ConfigError(f"For the unquantized reference: {error}") from None
        model_run = run_windows(options, checkpoint, windows, states)
        from hocket.launch.eval.scores import score  # Other commands start without torch.

        quality = score(model_run, ref_run, windows)

    lossy_options = {name: getattr(options, name) for name in (*LOSSLESS, *_CACHE_SETTINGS)}
    return {
        "version": VERSION,
        "model": options.model,
        "reference": ref_options.model if ref_options else None,
        "options": {"dtype": model_run.dtype, **lossy_options},
        "window": window,
        "tokens": sum(len(token_ids) - 1 for token_ids in windows),  # A window's first token is not predicted.
        **quality._asdict(),
    }


def reference_options(options: EngineOptions, reference: str | None) -> EngineOptions | None:
    """Returns the options of the reference's engine, or None if it would be the same as the model's."""
    if reference is not None:
        return dataclasses.replace(options, model=reference, revision=None, tokenizer_revision=None, **LOSSLESS)
    lossless = dataclasses.replace(options, **LOSSLESS)
    # --quantize-activations alone is no difference, since it takes effect only with quantized weights.
    if lossless == dataclasses.replace(options, quantize_activations="off"):
        return None
    return lossless


def _check_vocabularies(checkpoint: Checkpoint, tokenizer: Tokenizer, reference: Checkpoint) -> None:
    """Raises if the two models number their tokens differently."""
    advice = "--reference must be the model that this one was made from."
    vocab_size = checkpoint.shape.vocab_size
    if vocab_size != reference.shape.vocab_size:
        raise ConfigError(
            f"The vocabularies differ: {vocab_size} tokens against {reference.shape.vocab_size}. {advice}"
        )

    is_shared = reference.tokenizer_folder == checkpoint.tokenizer_folder
    ref_tokenizer = tokenizer if is_shared else Tokenizer(reference.tokenizer_folder)
    for token_id in range(vocab_size):
        token = tokenizer.backend.id_to_token(token_id)
        ref_token = ref_tokenizer.backend.id_to_token(token_id)
        # A token that only one tokenizer has is allowed, since quantization tools add one for padding.
        if token and ref_token and token != ref_token:
            raise ConfigError(f"The vocabularies differ: token {token_id} is {token!r} against {ref_token!r}. {advice}")
