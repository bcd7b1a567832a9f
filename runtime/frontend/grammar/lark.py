"""Writes a grammar in llguidance's dialect of Lark. A method returns an expression, for use in further rules."""

import json
from collections.abc import Iterable, Mapping

_ANY_TEXT = "/(?s:.+)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """No text in a grammar matches a special token. `special_tokens` has those that an answer may hold."""
        self._special_tokens = special_tokens
        self._names: dict[tuple[str, str], str] = {}  # by the rule's options and body

    def source(self, start: str, any_tokenization: bool = True) -> str:
        """Without `any_tokenization`, forced text must come in the tokens that the tokenizer gives it."""
        settings = json.dumps({"no_forcing": any_tokenization})
        rules = [f"{name}{options}: {body}" for (options, body), name in self._names.items()]
        return "\n".join([f"%llguidance {settings}", f"start: {start}", *rules])

    def rule(self, body: str, options: str = "") -> str:
        return self._names.setdefault((options, body), f"rule_{len(self._names)}")

    def terminal(self, body: str) -> str:
        """The lexer matches a terminal in one piece."""
        return self._names.setdefault(("", body), f"TERMINAL_{len(self._names)}")

    def json(self, schema: str) -> str:
        return self.rule(f"%json {schema}")

    def regex(self, expression: str) -> str:
        from llguidance import regex_to_lark

        return self.terminal(f"/{regex_to_lark(expression, '')}/" if expression else literal(""))

    def tag(self, text: str) -> str:
        """The tag's own token if it has one, and otherwise its letters."""
        return f"<[{self._special_tokens[text]}]>" if text in self._special_tokens else literal(text)

    def through(self, tag: str) -> str:
        """Any text up to the first `tag`, and the tag. As for the parsers, a tag that is spelled out counts too."""
        spelled = self.rule(f"/(?s:.*)/ {literal(tag)}", options="[lazy]")
        return f"({spelled} | {_ANY_TEXT}? {self.tag(tag)})" if tag in self._special_tokens else spelled

    def free_text(self, *but_tags: str) -> str:
        """What may stand before `through`, or before `last_text`: text with any special tokens but these."""
        ids = sorted(token for text, token in self._special_tokens.items() if text not in but_tags)
        return self.rule(f"({_ANY_TEXT}? <[{','.join(map(str, ids))}]>)*") if ids else ""

    def last_text(self) -> str:
        return f"{_ANY_TEXT}?"

    def text_without_prefix(self, prefixes: str) -> str:
        """`prefixes` is an expression of literals."""
        return self.terminal(f"{_ANY_TEXT} & ~({prefixes} /(?s:.*)/)")
