"""Text to token ids, through the checkpoint's own tokenizer and chat template."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from hocket.runtime.frontend.chat.template import ChatTemplate
from hocket.runtime.frontend.text.prompt_length import PROMPT, encode_within
from hocket.runtime.frontend.text.tokenizer_files import load_tokenizer, replace_template

# Byte-level vocabularies spell the bytes that do not print with the characters from U+0100 on.
_BYTE_LEVEL = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))


class Tokenizer:
    """`tokenizer` is the tokenizer of transformers, and `backend` the one of the tokenizers library inside it."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self.tokenizer = load_tokenizer(folder)
        if chat_template is not None:
            replace_template(self.tokenizer, chat_template)
        self.backend = self.tokenizer.backend_tokenizer
        self.token_text = functools.cache(lambda token: self.decode([token]))
        self.token_bytes = functools.cache(self._token_bytes)
        added_tokens = self.backend.get_added_tokens_decoder().values()
        self.special_tokens = {token.content for token in added_tokens if token.special}
        self.chat_template = ChatTemplate(self.tokenizer)
        self.templates = self.chat_template.source
        self.harmony = self.chat_template.harmony

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool) -> list[int]:
        """The ids of a raw prompt, in which the name of a special token stands for that token."""
        return encode_within(self.backend, text, max_tokens, PROMPT, add_special_tokens)

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Adds what the tokenizer puts around a raw prompt, such as BOS."""
        sample = self.backend.encode("a")
        own = [position for position, added in enumerate(sample.special_tokens_mask) if not added]
        return [*sample.ids[: own[0]], *token_ids, *sample.ids[own[-1] + 1 :]]

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=False))

    def _token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be a part of a character."""
        piece = self.backend.id_to_token(token) or ""
        text = self.token_text(token)
        if "\ufffd" not in text or "\ufffd" in piece:
            return self.decode([token, token])[len(text) :].encode()  # Some decoders drop a text's first space.
        if re.fullmatch("<0x..>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.translate(_BYTE_LEVEL).encode("latin-1", "replace")
