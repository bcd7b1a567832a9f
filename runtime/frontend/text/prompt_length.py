"""Finds that a prompt is too long before time and memory go into all of it."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import Tokenizer

from hocket.runtime.errors import ContextLengthError, RequestError

# What an error says is too long.
PROMPT = "your prompt"
MESSAGES = "your messages"
# Far above any real ratio. A text with more characters than this for each token is not even looked at.
CHARACTERS_PER_TOKEN = 128
# Tokenizing takes time for each byte. Up to this ratio, a text costs about as much as one that fills the context.
USUAL_BYTES_PER_TOKEN = 6
_MAX_WINDOW_CHARACTERS = 2**15
# Cutting a text in two changes only the tokens around the cut, and adds fewer than this many.
_TOKENS_ADDED_BY_A_CUT = 64
# A template may leave parts of a chat out, such as earlier reasoning. These allow for that.
_SPARE_CHARACTERS = 2**22
_SPARE_VALUES = 2**16
# Real templates put at least this many tokens into each turn, with its content.
_TOKENS_PER_MESSAGE = 3
_MESSAGES_ALWAYS_ALLOWED = 4096


def too_long(max_tokens: int, subject: str, amount: str, advice: str = "") -> ContextLengthError:
    """In OpenAI's wording, by which agents know to shorten a chat, and gateways to try another model."""
    return ContextLengthError(
        f"This model's maximum context length is {max_tokens} tokens (max_model_len). "
        f"However, {subject} resulted in {amount}. {advice or 'Please reduce the length.'}"
    )


def sufficient_prefix(tokenizer: Tokenizer, text: str, num_tokens: int) -> str:
    """A start of `text` that surely has more than `num_tokens` tokens, or else all of it.

    The first `num_tokens` tokens of the result are those of the text. The text is counted a window at a time, so the
    cost follows from `num_tokens` and not from its length.
    """
    # WordPiece makes one token of a very long word, and may make many of each half.
    margin = _TOKENS_ADDED_BY_A_CUT + 2 * getattr(tokenizer.model, "max_input_chars_per_word", 0)
    window = min(8 * (num_tokens + margin), _MAX_WINDOW_CHARACTERS)
    counted = 0
    end = 0
    while len(text) - end > window:
        (encoding,) = tokenizer.encode_batch_fast([text[end : end + window]], add_special_tokens=False)
        counted += len(encoding) - margin
        end += window
        if counted > num_tokens:
            return text[:end]
    return text


def encode_within(
    tokenizer: Tokenizer, text: str, max_tokens: int, subject: str, add_special_tokens: bool = False
) -> list[int]:
    """The text's ids, which may be somewhat more than `max_tokens`. A text that has far more is refused."""
    check_length(tokenizer, text, max_tokens, subject)
    # The batch call lets other threads run meanwhile.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def check_length(tokenizer: Tokenizer, text: str, max_tokens: int, subject: str, advice: str = "") -> None:
    """Refuses a text that surely has more than `max_tokens` tokens."""
    if len(text) > max_tokens * CHARACTERS_PER_TOKEN:
        raise too_long(max_tokens, subject, f"{len(text)} characters", advice)
    if len(as_utf8(text, subject)) <= USUAL_BYTES_PER_TOKEN * max_tokens:
        return
    if len(sufficient_prefix(tokenizer, text, max_tokens)) < len(text):
        raise too_long(max_tokens, subject, f"more than {max_tokens} tokens", advice)


def as_utf8(text: str, subject: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The text of {subject} is not valid Unicode, at character {error.start}.") from None


def check_message_count(num_messages: int, max_tokens: int) -> None:
    """A template takes tens of microseconds for each message."""
    max_messages = max(max_tokens // _TOKENS_PER_MESSAGE, _MESSAGES_ALWAYS_ALLOWED)
    if num_messages > max_messages:
        raise too_long(max_tokens, MESSAGES, f"more than {max_messages} turns")


def chat_text(chat: Any, max_tokens: int) -> str:
    """All the strings in `chat`, which may be any JSON, joined. Refuses a chat that is too large to render."""
    strings = list(_strings_in(chat, max_tokens))
    characters = sum(map(len, strings))
    if characters > max_tokens * CHARACTERS_PER_TOKEN + _SPARE_CHARACTERS:
        raise too_long(max_tokens, MESSAGES, f"{characters} characters")
    return "".join(strings)


def _strings_in(chat: Any, max_tokens: int) -> Iterator[str]:
    max_values = max_tokens + _SPARE_VALUES
    num_values = 0
    pending = [chat]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | tuple | Mapping):
            num_values += len(value)
            if num_values > max_values:
                raise too_long(max_tokens, MESSAGES, f"more than {max_values} JSON values")
            pending.extend(value)
            if isinstance(value, Mapping):
                pending.extend(value.values())
