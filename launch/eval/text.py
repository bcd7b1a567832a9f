"""A user's text file as windows of token ids."""

import codecs

from hocket.runtime.errors import ConfigError
from hocket.runtime.frontend.text.prompt_length import CHARACTERS_PER_TOKEN
from hocket.runtime.frontend.text.tokenizer import Tokenizer

# UTF-32 comes first, because its little-endian byte-order mark starts with UTF-16's.
_ENCODING_OF_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MAX_SIZED_READ = 2**30  # `read(size)` allocates `size` bytes, however short the file is.
_MAX_BYTES_PER_CHARACTER = 4
_WHOLE_FILE = -1


def read_text(path: str, max_tokens: int | None) -> str:
    """Returns the text without a byte-order mark, and with Unix line ends. It reads only enough for `max_tokens`."""
    size = _MAX_BYTES_PER_CHARACTER * CHARACTERS_PER_TOKEN * max_tokens if max_tokens else _WHOLE_FILE
    try:
        with open(path, "rb") as file:
            data = file.read(size if size < _MAX_SIZED_READ else _WHOLE_FILE)
    except OSError as error:
        raise ConfigError(f"--text cannot be read: {error}.") from None

    encoding = next((name for mark, name in _ENCODING_OF_MARK.items() if data.startswith(mark)), "utf-8")
    was_cut = len(data) == size  # Then the data may end in the middle of a character.
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=not was_cut)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not {encoding.upper()} at byte {error.start}. Save it as UTF-8 text.") from None
    if "\0" in text:
        raise ConfigError(f"{path} has zero bytes, as binary files and UTF-16 do. Save it as UTF-8 text.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise ConfigError(f"{path} is empty. Give --text a few pages of text.")
    return text


def cut_windows(text: str, tokenizer: Tokenizer, window: int, max_tokens: int | None) -> list[list[int]]:
    """Cuts the text into windows that do not overlap. Each starts with BOS if the tokenizer starts texts with it."""
    token_ids = tokenizer.encode(text, len(text), add_special_tokens=False)[:max_tokens]
    if len(token_ids) < 2:
        raise ConfigError("The text is too short: it has fewer than 2 tokens. Give --text a few pages.")

    empty_text_ids = tokenizer.encode("", 0, add_special_tokens=True)
    adds_bos = empty_text_ids[:1] == [tokenizer.tokenizer.bos_token_id]
    prefix = empty_text_ids[:1] if adds_bos else []
    stride = window - len(prefix)
    windows = [prefix + token_ids[start : start + stride] for start in range(0, len(token_ids), stride)]
    # A last window of one token has nothing to predict.
    return [ids for ids in windows if len(ids) > 1]
