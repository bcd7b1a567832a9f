"""Loads a checkpoint's tokenizer, without running any of the checkpoint's code."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hocket.runtime.errors import ConfigError
from hocket.runtime.frontend.text.kimi_tokenizer import RANKS_FILE, load_kimi_tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", RANKS_FILE)
_TEXT_SUFFIXES = (".json", ".txt", ".jinja", ".model")
_ENCODINGS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_MORE_TEMPLATES = "additional_chat_templates"


def load_tokenizer(folder: Path) -> Any:
    """A transformers tokenizer that has a `backend_tokenizer`, which neither cuts nor pads."""
    present = [name for name in _VOCABULARY_FILES if (folder / name).exists()]
    if not present:
        raise ConfigError(f"{folder} has no tokenizer. To work in token ids, pass --skip-tokenizer-init.")
    try:
        with _without_byte_order_marks(folder) as readable:
            tokenizer = load_kimi_tokenizer(readable) if present == [RANKS_FILE] else _load_with_transformers(readable)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # tokenizers raises plain Exception.
        raise ConfigError(f"The tokenizer in {folder} does not load: {' '.join(str(error).split())}") from None
    return tokenizer


def replace_template(tokenizer: Any, template: str) -> None:
    """Refuses a template that does not compile, so that the mistake does not wait for the first chat."""
    from jinja2 import TemplateSyntaxError

    tokenizer.chat_template = template
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(f"Line {error.lineno} of --chat-template is not valid Jinja: {error.message}") from None
    except Exception:  # A valid template may refuse this one chat.
        return


def _load_with_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer  # takes seconds, while the workers start

    # Where mistral_common is installed, transformers would choose its tokenizer, which has no backend and no template.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True, mistral_format=False)


@contextlib.contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a mended copy. transformers refuses a mark in JSON, and puts a template's into every prompt."""
    paths = [*folder.iterdir(), *folder.glob(f"{_MORE_TEMPLATES}/*")]
    files = [path for path in paths if path.suffix in _TEXT_SUFFIXES and path.is_file()]
    if not any(map(_marked_encoding, files)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        for path in files:
            copy = Path(temporary, path.relative_to(folder))
            copy.parent.mkdir(exist_ok=True)
            content = path.read_bytes()
            encoding = _marked_encoding(path)
            copy.write_bytes(content.decode(encoding).encode() if encoding else content)
        yield Path(temporary)


def _marked_encoding(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(len(codecs.BOM_UTF8))
    return next((encoding for mark, encoding in _ENCODINGS.items() if start.startswith(mark)), None)
