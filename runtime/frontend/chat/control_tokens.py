"""Keeps what users and tools wrote from becoming the tokens that give a chat its structure.

Before a template sees a string, a guard is put after each character that could be part of such a control token. The
guard is a run of random digits, which passes through `tojson`, `trim` and `split` unchanged. In the rendered chat, a
control token that no guard touches was written by the template. Any other is tokenized as the text that it is.
"""

import itertools
import operator
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer

from hocket.runtime.frontend.chat.messages import Message
from hocket.runtime.frontend.text.prompt_length import MESSAGES, encode_within

_GUARD = str(10**17 + secrets.randbelow(9 * 10**17))
# Many checkpoints do not flag their control tokens as special. These shapes give them away.
_CONTROL_SHAPE = re.compile(r"<[|\uff5c].+>|</?(think|tool_call|tool_response)>")
_BRACKETED_WORD = re.compile(r"[<\[\uff5c].*\w")
# The tokens that a model writes within its own turn, around reasoning and tool calls.
_ASSISTANT_MARKUP = re.compile(
    r"think|tool.(call|sep)|function_call|<escape>|arg_(key|value)|python_tag|\[(args|call_id)]", re.IGNORECASE
)
# These are guarded even where they are plain text, so that a rendered chat shows who opened the reasoning.
_REASONING_TAGS = ("<think>", "</think>")
# A template compares strings with those that it quotes, and looks keys up as attributes.
_WORD_IN_TEMPLATE = re.compile(r"""(?<=['"])\w+(?=['"])|(?<=\.)\w+""")
# A template that cuts this out of a text may join the pieces on either side.
_SEPARATOR_IN_TEMPLATE = re.compile(r"""(?:replace|split)\(\s*(?:'([^']+)'|"([^"]+)")""")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "observation", "ipython", "model")
_MESSAGE_KEYS = ("role", "content", "name", "reasoning", "reasoning_content", "thinking", "tool_calls", "tool_call_id")
_CALL_KEYS = ("id", "type", "arguments", "description", "parameters")


@dataclass(frozen=True)
class GuardedText:
    """A rendered chat. In `guarded`, only the control tokens that the template or the assistant wrote are whole."""

    guarded: str

    @property
    def text(self) -> str:
        return unguarded(self.guarded)


def unguarded(text: str) -> str:
    return text.replace(_GUARD, "")


class Guard:
    """Keeps strings from forming any of `tokens`, alone or with whatever a template puts beside them."""

    def __init__(self, tokens: Collection[str], template: str, allowed: Collection[str] = ()) -> None:
        """A token in `allowed` stays a token where it is whole."""
        words = _WORD_IN_TEMPLATE.findall(template.lower())
        self._known_words = {*words, *_ROLES, *_MESSAGE_KEYS, *_CALL_KEYS}.difference(tokens)
        self._interiors = "\0".join(token[1:] for token in tokens)
        self._longest = max(map(len, tokens), default=0)
        self._suffixes = {token[start:] for token in tokens for start in range(1, len(token))}
        self._last_character = re.compile(_any_of({token[-1] for token in tokens}))
        self._opening = re.compile(_opening_pattern(tokens, allowed, template))

    def __call__(self, value: Any) -> Any:
        """A guarded copy of any JSON value, with its keys."""
        if isinstance(value, str):
            return self._guard_text(value)
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return value

    def _guard_text(self, text: str) -> str:
        if len(text) < self._longest and text.lower() in self._known_words:
            return text
        stripped = text.strip()
        guarded = self._opening.sub(r"\g<0>" + _GUARD, text)
        # Templates write things like `<` + key + `>`, so a text may also hold the end or the middle of a token.
        if self._begins_with_end_of_token(stripped):
            position = len(guarded) - len(guarded.lstrip()) + 1
        elif 0 < len(stripped) < self._longest and stripped in self._interiors:
            position = len(guarded.rstrip())  # Here it keeps the order in which a template sorts keys.
        else:
            return guarded
        return guarded[:position] + _GUARD + guarded[position:]

    def _begins_with_end_of_token(self, text: str) -> bool:
        ends = self._last_character.finditer(text, 0, self._longest)
        return any(text[: end.end()] in self._suffixes for end in ends)


class ControlTokens:
    """The control tokens of one tokenizer and its chat template."""

    def __init__(self, tokenizer: Tokenizer, template: str, unknown_id: int | None) -> None:
        self._tokenizer = tokenizer
        self._unknown_id = unknown_id
        added = tokenizer.get_added_tokens_decoder()
        self._ids = {token.content: token_id for token_id, token in added.items() if _is_control(token, template)}
        self._names = {token_id: name for name, token_id in self._ids.items()}
        self._written = re.compile(f"{_any_of(self._ids)}(?!{_GUARD})")
        guarded_names = {*self._ids, *_REASONING_TAGS}
        markup = set(filter(_ASSISTANT_MARKUP.search, guarded_names))
        self.first_characters = {name[0] for name in guarded_names}
        self.guard = Guard(guarded_names, template)
        self._guard_answer = Guard(guarded_names, template, allowed=markup)

        # The second tokenizer knows each control token only by an alias that no user can guess.
        secret = secrets.token_hex(8)
        self._aliases = {name: f"\0{secret}{token_id}\0" for name, token_id in self._ids.items()}
        self._alias_tokenizer = _with_renamed_tokens(tokenizer, self._aliases)
        self._original_ids = {
            self._alias_tokenizer.token_to_id(self._aliases.get(token.content, token.content)): token_id
            for token_id, token in added.items()
        }

    def guard_message(self, message: Message) -> Message:
        """An assistant's content keeps the markup of its reasoning and its calls, as the model wrote them."""
        guard_content = self._guard_answer if message["role"] == "assistant" else self.guard
        guarded: Message = self.guard(message | {"content": ""})
        guarded["content"] = guard_content(message["content"])
        return guarded

    def encode(self, chat: GuardedText, max_tokens: int) -> list[int]:
        """If the users wrote no control token, these are the ids that the tokenizer gives the chat's text."""
        token_ids = encode_within(self._tokenizer, chat.text, max_tokens, MESSAGES)
        written = [self._ids[name] for name in self._written.findall(chat.guarded)]
        if written == [token_id for token_id in token_ids if token_id in self._names]:
            return token_ids
        aliased = unguarded(self._written.sub(lambda match: self._aliases[match[0]], chat.guarded))
        alias_ids = encode_within(self._alias_tokenizer, aliased, max_tokens, MESSAGES)
        return [token_id for alias_id in alias_ids for token_id in self._restore(alias_id)]

    def _restore(self, token_id: int) -> list[int]:
        if token_id in self._original_ids:
            return [self._original_ids[token_id]]
        if token_id in self._names and token_id != self._unknown_id:
            # Some vocabularies reach a control token by merging plain characters.
            spell = self._tokenizer.model.tokenize
            return [piece.id for character in self._names[token_id] for piece in spell(character)]
        return [token_id]


def _is_control(token: AddedToken, template: str) -> bool:
    """Other added tokens, such as runs of spaces and HTML tags, are ordinary vocabulary."""
    name = token.content
    is_markup_of_template = name in template and _BRACKETED_WORD.search(name)
    return bool(token.special or _CONTROL_SHAPE.fullmatch(name) or is_markup_of_template) and not name.isspace()


def _with_renamed_tokens(tokenizer: Tokenizer, aliases: Mapping[str, str]) -> Tokenizer:
    """The result shares the original's model, so it takes little memory. Its added tokens have ids of their own."""
    renamed = Tokenizer(tokenizer.model)
    renamed.normalizer = tokenizer.normalizer
    renamed.pre_tokenizer = tokenizer.pre_tokenizer
    tokens = []
    for token in tokenizer.get_added_tokens_decoder().values():
        if alias := aliases.get(token.content):
            token = AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
        tokens.append(token)
    renamed.add_tokens(tokens)
    return renamed


def _opening_pattern(tokens: Collection[str], allowed: Collection[str], template: str) -> str:
    """Matches the first character of a token, and of a token's start after which the text ends or may be cut."""
    separators = {single or double for single, double in _SEPARATOR_IN_TEMPLATE.findall(template)}
    separators = {separator.replace(r"\n", "\n") for separator in separators}
    edge = rf"\s*?(?:\Z|{_any_of(separators)})"
    patterns = []
    for first, group in itertools.groupby(sorted(tokens), operator.itemgetter(0)):
        rests = [token[1:] for token in group]
        starts = {rest[:length] for rest in rests for length in range(len(rest))}
        exceptions = [token[1:] for token in allowed if token[0] == first]
        patterns.append(f"{re.escape(first)}(?={_any_of(rests)}|{_any_of(starts)}{edge})(?!{_any_of(exceptions)})")
    return "|".join(patterns) or _any_of(())


def _any_of(words: Iterable[str]) -> str:
    """A pattern that matches the longest of `words`. It is a trie, so its speed does not depend on their number."""
    ordered = sorted(words)
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in itertools.groupby(ordered, lambda word: word[:1])
    ]
    if len(branches) == 1:
        return branches[0]
    # The empty word sorts first, and must be tried last.
    return f"(?:{'|'.join(reversed(branches))})" if branches else "(?!)"
