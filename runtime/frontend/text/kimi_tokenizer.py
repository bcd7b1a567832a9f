"""Builds Kimi K2's tokenizer from `tiktoken.model`, since the checkpoint's own class is code that must not be run."""

import base64
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

RANKS_FILE = "tiktoken.model"
_CLASSES = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")
_NUM_RESERVED_TOKENS = 256
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
# No data file holds the rule by which the text is split into words. Chinese characters form words of their own.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def load_kimi_tokenizer(folder: Path) -> Any:
    """As a transformers tokenizer."""
    from transformers import PreTrainedTokenizerFast

    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    if not any(name in str(config.get("auto_map")) for name in _CLASSES):
        raise ValueError(f"{RANKS_FILE} is known only with Kimi's tokenizer class. Save it as a tokenizer.json.")
    backend = Tokenizer(_byte_pair_model(folder / RANKS_FILE))
    words = pre_tokenizers.Split(Regex("|".join(_WORDS)), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(_reserved_tokens(backend.get_vocab_size(), config.get("added_tokens_decoder", {})))

    template_file = folder / "chat_template.jinja"
    template = template_file.read_text("utf-8") if template_file.exists() else config.get("chat_template")
    named = {name: _content(config[name]) for name in _NAMED_TOKENS if config.get(name)}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def _byte_pair_model(path: Path) -> Any:
    """Each line has a token's bytes and its rank. tiktoken merges the pair whose result has the lowest rank."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    spelling = bytes_to_unicode()
    ranks = {}
    for line in filter(None, path.read_bytes().splitlines()):
        token, rank = line.split()
        ranks[base64.b64decode(token).decode("latin-1").translate(spelling)] = int(rank)
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return models.BPE(ranks, merges, ignore_merges=True)


def _reserved_tokens(first_id: int, configured: dict[str, Any]) -> list[AddedToken]:
    """The config names only some of the ids that follow the ranks."""
    last_id = max([first_id + _NUM_RESERVED_TOKENS - 1, *map(int, configured)])
    tokens = []
    for token_id in range(first_id, last_id + 1):
        entry = configured.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        tokens.append(AddedToken(entry["content"], special=entry.get("special", True), normalized=False))
    return tokens


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
