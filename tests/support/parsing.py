"""Runs a text through the parser of answers, whole and in pieces."""

from hocket.runtime.frontend.grammar.framing import Reasoning
from hocket.runtime.http.parsers.message_parser import MessageParser


def parsed(markup, pieces, reasoning=Reasoning.OPTIONAL, cut=False):
    """Reasoning, content, and each call's name and arguments, joined as a client joins them."""
    parser = MessageParser(markup, reasoning=reasoning)
    deltas = [parser.add(piece, last=False) for piece in pieces[:-1]]
    deltas.append(parser.add(pieces[-1], last=True, cut=cut))
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if "id" in call:
            calls.append((call["function"]["name"], ""))
        name, arguments = calls[call["index"]]
        calls[call["index"]] = (name, arguments + call["function"]["arguments"])
    reasoned = "".join(delta.get("reasoning_content", "") for delta in deltas)
    content = "".join(delta.get("content", "") for delta in deltas)
    return reasoned, content, calls


def assert_parsed_however_it_is_cut(markup, text, expected, **how):
    in_two = [[text[:at], text[at:]] for at in range(len(text) + 1)]
    for pieces in ([text], [*text, ""], *in_two):
        assert parsed(markup, pieces, **how) == expected, pieces
