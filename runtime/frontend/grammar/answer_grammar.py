"""The grammar of a whole answer: free reasoning, and then the constrained content or tool calls."""

from typing import Literal, NamedTuple

from hocket.runtime.frontend.chat import tags
from hocket.runtime.frontend.chat.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START
from hocket.runtime.frontend.grammar.call_grammar import (
    LINE_BREAK,
    call_body,
    call_list,
    call_openings,
    llama_call_or_text,
)
from hocket.runtime.frontend.grammar.enforceable import enforceable
from hocket.runtime.frontend.grammar.framing import MAX_LINE_BREAKS_AFTER_REASONING, Calls, Framing, Reasoning
from hocket.runtime.frontend.grammar.lark import Lark, any_of, literal
from hocket.runtime.structured_outputs import StructuredOutputsParams


class Content(NamedTuple):
    """A constraint in a form that can be hashed."""

    kind: Literal["json", "regex", "choice"]
    source: str

    @classmethod
    def of(cls, constraint: StructuredOutputsParams) -> "Content":
        if schema := constraint.schema:
            return cls("json", schema)
        if constraint.choice:
            return cls("choice", any_of(map(literal, constraint.choice)))
        return cls("regex", constraint.regex or "")


def answer_grammar(lark: Lark, content: Content | None, framing: Framing) -> str:
    """Without a `content`, only the framing's calls are constrained."""
    constrained = _content(lark, content) if content else None
    if framing.harmony:
        return lark.source(_harmony_answer(lark, constrained, framing))
    answer = lark.rule(_calls_or_content(lark, framing.calls, constrained)) if framing.calls else constrained
    assert answer
    if framing.reasoning is Reasoning.OVER:
        # The model knows how it splits its own markup into tokens. A schema's keys may be new to it.
        return lark.source(answer, any_tokenization=framing.calls is not None)
    reasoned = _reasoned(lark, answer, framing.calls)
    if framing.reasoning is Reasoning.OPEN:
        return lark.source(reasoned)
    # A lazy match wins over a constraint that allows the same letters, as it does in the parser.
    spelled = lark.rule(literal(tags.THINK), options="[lazy]")
    opening = spelled if lark.tag(tags.THINK) == literal(tags.THINK) else lark.tag(tags.THINK)
    return lark.source(f"{answer} | {LINE_BREAK}? {opening} {reasoned}")


def _content(lark: Lark, content: Content) -> str:
    if content.kind == "json":
        return lark.json(enforceable(content.source))
    return lark.regex(content.source) if content.kind == "regex" else lark.terminal(content.source)


def _reasoned(lark: Lark, answer: str, calls: Calls | None) -> str:
    """The rest of an open reasoning, and the answer."""
    gap = rf"/\n{{1,{MAX_LINE_BREAKS_AFTER_REASONING}}}/?"
    ending = f"{lark.through(tags.END_THINK)} {gap} {answer}"
    call_tags = tags.CALL_TAGS.get(calls.parser) if calls and calls.place != "alone" else None
    if not call_tags or not call_tags.end:
        return f"{lark.free_text(tags.END_THINK)} {ending}"
    # A model may also end its turn with a call, without having closed the reasoning. That call is not checked.
    last_tag = call_tags.section[-1] if call_tags.section else call_tags.end
    text = lark.free_text(tags.END_THINK, last_tag)
    call = lark.through(last_tag)
    return f"{text} ({call} {text})* ({ending} | {call})"


def _calls_or_content(lark: Lark, calls: Calls, content: str | None) -> str:
    if calls.place == "among free text":
        return _calls_among_text(lark, calls)
    if calls.parser in ("llama3_json", "gemma3"):
        call = call_body(lark, calls)
        more = f'("; " {call})*' if calls.parallel else ""
        return f"{content} | {lark.tag(tags.LLAMA_CALL)}? {call} {more}"
    if calls.parser == "pythonic":
        return f"{content} | {call_list(call_body(lark, calls), calls)}"
    call_tags = tags.CALL_TAGS[calls.parser]
    call = any_of(f"{lark.tag(opening)} {rest}" for opening, rest in call_openings(lark, calls).items())
    sequence = f"{call} ({LINE_BREAK}? {call})*" if calls.parallel else call
    if call_tags.section:
        begin, end = map(lark.tag, call_tags.section)
        sequence = f"{begin} {sequence} {end}"
    sequence = f"{LINE_BREAK}? {sequence}"
    return f"{content} | {sequence}" if content else sequence


def _calls_among_text(lark: Lark, calls: Calls) -> str:
    if calls.parser == "llama3_json":
        return llama_call_or_text(lark, calls)
    openings = call_openings(lark, calls)
    text = lark.free_text(*openings)
    call = any_of(f"{lark.through(opening)} {rest}" for opening, rest in openings.items())
    return f"({text} {call})* {text} {lark.last_text()}"


def _harmony_answer(lark: Lark, content: str | None, framing: Framing) -> str:
    """The prompt has begun the first message, with `<|start|>assistant`."""

    def header(channel: str) -> str:
        return f"{lark.tag(CHANNEL)} {literal(channel)} {lark.tag(MESSAGE)}"

    end_of_call, end_of_answer = map(lark.tag, tags.HARMONY_STOPS)
    rest_of_message = f'{lark.through(END)} {lark.tag(START)} "assistant"'
    calls = framing.calls
    endings = []
    if content:
        typed = f'(" " {lark.tag(CONSTRAIN)}? "json")?'
        endings.append(f'{lark.tag(CHANNEL)} "final" {typed} {lark.tag(MESSAGE)} {content} {end_of_answer}?')
    elif calls and calls.place == "among free text":
        endings.append(f"{header('final')} {lark.last_text()} {end_of_answer}?")
    if calls:
        preamble = f"({header('commentary')} {rest_of_message})?" if calls.place == "among free text" else ""
        endings.append(f"{preamble} {call_body(lark, calls)} {end_of_call}?")
    if framing.reasoning is Reasoning.OPEN:
        return f"{rest_of_message} {any_of(endings)}"
    if framing.reasoning is Reasoning.OPTIONAL:
        return f"({header('analysis')} {rest_of_message})? {any_of(endings)}"
    return any_of(endings)
