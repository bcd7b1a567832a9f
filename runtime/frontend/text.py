"""Text to token ids, through the checkpoint's own tokenizer and chat template."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hocket.runtime.errors import ConfigError, RequestError
from hocket.runtime.frontend.harmony_prompt import (
    ASSISTANT,
    harmony_messages,
    harmony_opening,
    harmony_settings,
    is_harmony,
)
from hocket.runtime.frontend.messages import Messages, parsed_arguments, plain_messages

# Far above any real ratio. It refuses a huge prompt before time goes into tokenizing it.
CHARACTERS_PER_TOKEN = 128
_RESERVED = {"tokenize", "chat_template", "conversation", "messages", "return_assistant_tokens_mask", "return_dict"}
# Byte-level vocabularies spell the bytes that do not print with the characters from U+0100 on.
_BYTE_LEVEL = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))


class Text:
    def __init__(self, folder: Path) -> None:
        if not any(
            (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
        ):
            raise ConfigError(f"{folder} has no tokenizer. To work in token ids, pass --skip-tokenizer-init.")
        from transformers import AutoTokenizer  # takes seconds, while the workers start

        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            self.backend = self.tokenizer.backend_tokenizer
        except Exception as error:  # tokenizers raises plain Exception
            raise ConfigError(f"The tokenizer in {folder} does not load: {' '.join(str(error).split())}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.token_text = functools.cache(lambda token: self.decode([token]))
        self.token_bytes = functools.cache(self._token_bytes)
        self.special_tokens = {t.content for t in self.backend.get_added_tokens_decoder().values() if t.special}
        templates = self.tokenizer.chat_template or ""  # There may be several, by name.
        self.templates: str = templates if isinstance(templates, str) else "".join(templates.values())
        self.harmony = is_harmony(self.templates)
        self._arguments_as_text = "['arguments'] +" in self.templates  # DeepSeek's join them to strings.

    def encode(self, text: str, most_tokens: int, add_special_tokens: bool) -> list[int]:
        if len(text) > most_tokens * CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"The prompt has {len(text)} characters, too many for {most_tokens} tokens (max_model_len)."
            )
        check_unicode("The prompt", text)
        # The batch call lets other threads run meanwhile.
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=False))

    def _token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be a part of a character."""
        piece, text = self.backend.id_to_token(token) or "", self.token_text(token)
        if "\ufffd" not in text or "\ufffd" in piece:
            return self.decode([token, token])[len(text) :].encode()  # Some decoders drop a text's first space.
        if re.fullmatch("<0x..>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.translate(_BYTE_LEVEL).encode("latin-1", "replace")

    def render(self, messages: Messages, template_kwargs: Mapping[str, Any] | None, constrained: bool = False) -> str:
        """The result holds its own BOS, if the model wants one. A `constrained` answer can write no header."""
        if not self.tokenizer.chat_template:
            raise RequestError("This model has no chat template. Send a plain prompt (on the command line, --raw).")
        if not isinstance(template_kwargs, Mapping | None):
            raise RequestError("chat_template_kwargs must map names to values.")
        if reserved := _RESERVED.intersection(template_kwargs or ()):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}.")
        plain = plain_messages(messages)
        if "developer" not in self.templates:  # OpenAI's newer name for the role
            plain = [message | {"role": "system"} if message["role"] == "developer" else message for message in plain]
        settings = {"add_generation_prompt": True, **(template_kwargs or {})}
        if "enable_thinking" in settings and "not thinking is defined" in self.templates:  # DeepSeek's name for it
            settings.setdefault("thinking", settings["enable_thinking"])
        try:
            for function in (call["function"] for message in plain for call in message.get("tool_calls", ())):
                function["arguments"] = parsed_arguments(function["arguments"])
                if self._arguments_as_text:
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            if self.harmony:
                plain, settings = harmony_messages(plain), harmony_settings(settings)
            prompt = str(self.tokenizer.apply_chat_template(plain, tokenize=False, **settings))
        except Exception as error:  # a template can raise anything
            raise RequestError(f"The chat template refused the messages: {' '.join(str(error).split())}") from None
        opens = self.harmony and prompt.endswith(ASSISTANT)
        return prompt + harmony_opening(settings, constrained) if opens else prompt


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} is not valid Unicode, at character {error.start}.") from None
