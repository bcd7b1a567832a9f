"""Writes a constraint's grammar and tries to compile it, in a child process whose time and memory are limited.

llguidance's own limits do not cover every input: a short schema or regex can take it minutes and gigabytes. Only a
grammar that has passed here is compiled in the front end.
"""

import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import weakref
from typing import Any

import msgspec

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.grammar.answer_grammar import Content, answer_grammar
from hocket.runtime.frontend.grammar.framing import Framing
from hocket.runtime.frontend.grammar.lark import Lark

# A trial's time grows with the size of its job, up to 1 MiB.
CPU_SECONDS = 1.0
CPU_SECONDS_PER_MIB = 0.5
MAX_MEMORY_BYTES = 2**29
# What one mask may cost. Either allows some tens of milliseconds, and ambiguous regexes need a good part of that.
STEP_LEXER_FUEL = 2_000_000
STEP_PARSER_ITEMS = 500_000
_MAX_IDLE_CHILDREN = 2
_GRAMMAR_IN_AN_ERROR = re.compile(r"^at \d+\(\d+\): |^ *\d* \| .*|<non-verbose/>", re.MULTILINE)
_Child = subprocess.Popen[bytes]


class _Job(msgspec.Struct, kw_only=True):
    content: Content | None
    framing: Framing
    special_tokens: dict[str, int]


class _Result(msgspec.Struct, kw_only=True):
    source: str = ""
    error: str = ""


class GrammarTrials:
    """Safe to use from any thread. Each trial that is under way has a child of its own, so none waits for another."""

    def __init__(self) -> None:
        self._idle: list[_Child] = []  # A child takes far longer to start than a usual trial takes.
        self._lock = threading.Lock()
        self._closing = weakref.finalize(self, _end_all, self._idle)

    def source(self, content: Content | None, framing: Framing, special_tokens: dict[str, int]) -> str:
        """The grammar's source. Raises RequestError if it is broken, or too costly to compile."""
        subject = "structured_outputs" if content else "A schema in tools"
        try:
            job = msgspec.json.encode(_Job(content=content, framing=framing, special_tokens=special_tokens))
        except UnicodeEncodeError:
            raise RequestError(f"{subject} is not valid Unicode.") from None
        result = self._ask(job)
        if result is None:
            raise RequestError(f"{subject} is too complex: compiling it takes too much time or memory. Simplify it.")
        if result.error:
            raise RequestError(f"{subject} cannot be followed: {one_line(result.error)}")
        return result.source

    def close(self) -> None:
        with self._lock:
            self._closing()

    def _ask(self, job: bytes) -> _Result | None:
        """None if a limit has ended the child."""
        child = self._take_child()
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):  # The exit status tells why.
            child.stdin.write(job + b"\n")
            child.stdin.flush()
        reply = child.stdout.readline()
        if not reply.endswith(b"\n"):
            if _end(child) >= 0:
                raise RuntimeError(f"The process that tries grammars exited with status {child.returncode}.")
            return None
        with self._lock:
            is_kept = self._closing.alive and len(self._idle) < _MAX_IDLE_CHILDREN
            if is_kept:
                self._idle.append(child)
        if not is_kept:
            _end(child)
        return msgspec.json.decode(reply, type=_Result)

    def _take_child(self) -> _Child:
        with self._lock:
            while self._idle:
                child = self._idle.pop()
                if child.poll() is None:
                    return child
                _end(child)
        environment = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "RUST_BACKTRACE": "0",  # Running out of memory is an expected end.
        }
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,  # The child leaves when this closes.
            stdout=subprocess.PIPE,
            env=os.environ | environment,
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )


def _end(child: _Child) -> int:
    """Returns its exit status. An empty line tells it to leave, since a fork of this process may hold the pipe open."""
    child.communicate(b"\n")
    return child.returncode


def _end_all(children: list[_Child]) -> None:
    while children:
        _end(children.pop())


def parser_limits(**overrides: Any) -> Any:
    from llguidance import LLParserLimits

    limits: dict[str, Any] = {
        "step_lexer_fuel": STEP_LEXER_FUEL,
        "step_max_items": STEP_PARSER_ITEMS,
        "max_items_in_row": STEP_PARSER_ITEMS,
        "verbose_errors": False,
    }
    return LLParserLimits(**limits | overrides)


def one_line(error: str) -> str:
    """llguidance's message, without its places in a grammar that the user never saw."""
    return " ".join(_GRAMMAR_IN_AN_ERROR.sub("", error).split())[:500]


def _run(job: _Job) -> _Result:
    from llguidance import LLMatcher, LLTokenizer

    # The model's tokenizer takes long to load, and the cost of compiling does not depend on it.
    source = answer_grammar(Lark(special_tokens={}), job.content, job.framing)
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(source), log_level=0, limits=parser_limits())
    matcher.compute_bitmask()
    if matcher.is_error():
        return _Result(error=matcher.get_error())
    return _Result(source=answer_grammar(Lark(job.special_tokens), job.content, job.framing))


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    while line := sys.stdin.buffer.readline().strip():
        seconds = CPU_SECONDS + CPU_SECONDS_PER_MIB * min(len(line) / 2**20, 1)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        try:
            reply = msgspec.json.encode(_run(msgspec.json.decode(line, type=_Job)))
        except MemoryError:
            os.abort()  # as llguidance does when it runs out of memory
        signal.setitimer(signal.ITIMER_PROF, 0)
        with contextlib.suppress(BrokenPipeError):  # The parent has gone.
            sys.stdout.buffer.write(reply + b"\n")
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _main()
