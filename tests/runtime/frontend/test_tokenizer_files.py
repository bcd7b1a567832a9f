"""Tokenizers load as their checkpoints publish them."""

import base64
import json
from unittest import mock

import pytest
import tiktoken
from tokenizers import Tokenizer as BackendTokenizer
from transformers import AutoConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hocket import ConfigError
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from support.chats import turn
from support.checkpoints import byte_level_tokenizer

SENTENCE = "abc def\n  ghi é"


def chat_ids(text, content):
    template = text.chat_template
    return template.encode(template.render([turn("user", content)], None, 999), 999)


def write_tokenizer(folder, model_type, tokenizer_class):
    tokenizer = byte_level_tokenizer()
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model(model_type).save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": tokenizer_class}))
    return tokenizer


def test_a_byte_level_tokenizer_that_is_saved_as_llamas_keeps_its_spaces(tmp_path):
    write_tokenizer(tmp_path, "llama", "LlamaTokenizerFast")
    text = Tokenizer(tmp_path)
    expected = (
        BackendTokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(SENTENCE, add_special_tokens=False).ids
    )
    assert text.encode(SENTENCE, 99, False) == expected
    assert text.decode(expected) == SENTENCE


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_changes_nothing(tmp_path, name, encoding):
    tokenizer = write_tokenizer(tmp_path, "llama", "TokenizersBackend")
    (tmp_path / name).write_text((tmp_path / name).read_text("utf-8"), encoding)
    expected = tokenizer.apply_chat_template([turn("user", SENTENCE)], add_generation_prompt=True)["input_ids"]
    assert chat_ids(Tokenizer(tmp_path), SENTENCE) == expected


def test_mistral_uses_its_tokenizer_json_though_mistral_common_is_installed(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "mistral", "TokenizersBackend")
    (tmp_path / "tekken.json").write_text("{}")
    with (
        mock.patch("transformers.integrations.mistral.tokenizer.is_mistral_common_available", return_value=True),
        mock.patch.dict("transformers.models.auto.tokenization_auto.TOKENIZER_MAPPING_NAMES") as classes,
    ):
        classes["mistral"] = "MistralCommonBackend"
        assert Tokenizer(tmp_path).encode(SENTENCE, 99, True) == tokenizer.encode(SENTENCE)


def write_kimi(folder, class_name="tokenization_kimi.TikTokenTokenizer"):
    """Returns the ranks. Some tokens span the places where Kimi's rule ends a word."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = byte_level_tokenizer().get_vocab()
    tokens = [bytes(map(byte_of.get, name)) for name in sorted(vocabulary, key=vocabulary.get)[2:]]
    for word in ("漢字z", "z漢", "1234", "zY", "Yz's"):
        tokens += [word.encode()[:end] for end in range(2, len(word.encode()) + 1)]
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {0: ("[BOS]", True), 1: ("[EOS]", True), 5: ("<|im_end|>", True), 9: ("<|tool_call_begin|>", False)}
    config = {
        "auto_map": {"AutoTokenizer": [class_name, None]},
        "added_tokens_decoder": {
            len(ranks) + offset: {"content": name, "special": special} for offset, (name, special) in added.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "{{ messages[0].content }}<|im_end|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('The code of the checkpoint ran.')")
    return ranks


def test_kimis_tokenizer_gives_tiktokens_ids_without_running_its_code(tmp_path):
    ranks = write_kimi(tmp_path)
    text = Tokenizer(tmp_path)
    oracle = tiktoken.Encoding("words", pat_str=r"(?s).+", mergeable_ranks=ranks, special_tokens={})
    words = ["abcdefghijklabc", " lkjihg", "漢字", "z", "漢", "123", "4", "z", "Yz's", " ", " é", "!?\n"]
    expected = [token for word in words for token in oracle.encode(word)]
    assert text.encode("".join(words), 999, True) == expected
    assert text.decode(expected) == "".join(words)
    assert chat_ids(text, "".join(words)) == [*expected, len(ranks) + 5]
    assert text.tokenizer.eos_token_id == len(ranks) + 1
    assert text.backend.decode([len(ranks) + 5, len(ranks) + 9]) == "<|tool_call_begin|>"


def test_a_tiktoken_file_of_an_unknown_class_is_refused(tmp_path):
    write_kimi(tmp_path, "tokenization_other.Tokenizer")
    with pytest.raises(ConfigError, match="only with Kimi's tokenizer class"):
        Tokenizer(tmp_path)
