"""A user's text file as windows of token ids."""

import codecs

from hocket.runtime.errors import ConfigError
from hocket.runtime.frontend.text.prompt_length import CHARACTERS_PER_TOKEN
from hocket.runtime.frontend.text.tokenizer import Tokenizer

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MOST_RESERVED_BYTES = 2**30  # A read of some size reserves all of it, however short the file.


def read_text(path: str, most_tokens: int | None) -> str:
    """Without a byte-order mark, and with Unix line ends. Of a long file, only enough for `most_tokens`."""
    size = 4 * CHARACTERS_PER_TOKEN * most_tokens if most_tokens else -1
    try:
        with open(path, "rb") as file:
            data = file.read(size if size < _MOST_RESERVED_BYTES else -1)
    except OSError as error:
        raise ConfigError(f"--text cannot be read: {error}.") from None
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) != size)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not {encoding.upper()} at byte {error.start}. Save it as UTF-8 text.") from None
    if "\0" in text:
        raise ConfigError(f"{path} has zero bytes, as binary files and UTF-16 do. Save it as UTF-8 text.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise ConfigError(f"{path} is empty. Give --text a few pages of text.")
    return text


def cut_windows(content: str, text: Tokenizer, window: int, most_tokens: int | None) -> list[list[int]]:
    """They do not overlap. Each starts with BOS if the tokenizer would start a text so."""
    token_ids = text.encode(content, len(content), add_special_tokens=False)[:most_tokens]
    if len(token_ids) < 2:
        raise ConfigError("The text is too short: it has fewer than 2 tokens. Give --text a few pages.")
    opening = [token for token in text.encode("", 0, True)[:1] if token == text.tokenizer.bos_token_id]
    size = window - len(opening)
    windows = (opening + token_ids[start : start + size] for start in range(0, len(token_ids), size))
    return [each for each in windows if len(each) > 1]
