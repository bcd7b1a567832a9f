"""Token ids to text, as they come, holding back whatever may yet turn out to be part of something else."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

# Some tokenizers drop a space at the start of a text. So an answer is decoded after this many tokens of its prompt.
_CONTEXT = 4
# Each step decodes all the tokens that are held back, so their number is bounded.
_MAX_HELD = 32
_MAX_TOKENS_OF_A_CHARACTER = 4


class Detokenizer:
    """Gives whole characters. All that it gives, with `flush`, adds up to one decode of all the tokens."""

    _given: list[int]  # the last tokens whose text was given
    _held: list[int]  # the tokens after those, whose text is held back
    _already_given: int  # characters at the start of the held tokens' text

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        context = list(prompt[-_CONTEXT:])
        self._restart([] if self._decode(context).endswith("\ufffd") else context)

    def add(self, *tokens: int) -> str:
        try:
            text = self._stream.step(self._tokenizer, tokens if len(tokens) > 1 else tokens[0])
        except Exception:  # A stray byte token made earlier text decode differently, which the stream refuses.
            held = self._held
            self._restart([])
            return "".join(self.add(earlier) for earlier in [*held, *tokens])
        self._held += tokens
        if text is None:
            return self._release() if len(self._held) > _MAX_HELD else ""
        text = text[self._already_given :]
        self._given = self._held
        self._held = []
        self._already_given = 0
        return str(text)

    def flush(self) -> str:
        """The unfinished character at the end, if there is one."""
        given = self._decode(self._given)
        whole = self._decode(self._given + self._held)
        rest = whole[len(given) :] if whole.startswith(given) else self._decode(self._held)
        return rest[self._already_given :]

    def _release(self) -> str:
        """Ends a long wait over skipped tokens, or over stray bytes. Only the last bytes may yet form a character."""
        text = self.flush()
        # A token is decoded twice, since a lone space would be dropped from the start of a text.
        with_text = [token for token in self._held if self._decode([token, token])]
        if not text:
            self._restart(self._given[-_CONTEXT:])
            return "".join(map(self.add, with_text))
        last = with_text[-_MAX_TOKENS_OF_A_CHARACTER:]
        self._restart([])
        last_text = self._decode(last)
        if self._stream.step(self._tokenizer, last) is not None:  # Without the bytes before them, they are whole.
            self._given = last
            return text
        self._held = last
        self._already_given = len(last_text) - 1
        return text[:-1]

    def _restart(self, context: list[int]) -> None:
        self._stream = DecodeStream(context, skip_special_tokens=self._skip_special_tokens)
        self._given = context
        self._held = []
        self._already_given = 0

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=self._skip_special_tokens))


class StopStrings:
    """Passes text through until a stop string ends, and never any part of that string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""  # text that may be the start of a stop string
        self._matched = [0] * len(stops)  # for each stop string, how many of its characters the held text ends with

    def add(self, new_text: str, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that is safe to send, and the stop string that was met, if any."""
        num_held = len(self.held)
        text = self.held + new_text
        if may_stop:
            matches = []
            for stop, matched in zip(self._stops, self._matched, strict=True):
                start = text.find(stop, num_held - matched)
                if start >= 0:
                    matches.append((start + len(stop), start, stop))
            if matches:
                _, start, stop = min(matches)  # The stop string that ends first wins.
                self.held = ""
                return text[:start], stop

        for index, stop in enumerate(self._stops):
            # Find the longest end of the text that the stop string starts with.
            earliest = max(num_held - self._matched[index], len(text) - len(stop) + 1)
            start = text.find(stop[0], earliest)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            self._matched[index] = len(text) - start if start >= 0 else 0
        num_safe = len(text) - max(self._matched)
        self.held = text[num_safe:]
        return text[:num_safe], None
