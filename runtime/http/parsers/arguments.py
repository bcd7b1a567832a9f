"""Turns the arguments that a model wrote into valid JSON, with the types that the tool's schema gives them."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from hocket.runtime.frontend.grammar.subschema import Subschema
from hocket.runtime.http.parsers import lenient_json
from hocket.runtime.http.parsers.lenient_json import MAX_DEPTH, QUOTES, dumps
from hocket.runtime.http.parsers.scanner import Emit, Reading, Scanner, finish


class ArgumentWriter:
    """Emits the JSON object of one call's arguments, a member at a time."""

    def __init__(self, emit: Emit, schema: Subschema) -> None:
        self.schema = schema
        self.keys: set[str] = set()  # those that were written
        self.closed = False
        self._emit = emit

    def add(self, key: str, value: Any) -> None:
        for name, fitting in _fitted_members({key: value}, self.schema, depth=0).items():
            self._begin(name)
            self._emit(dumps(fitting))

    def stream_string(self, key: str, scanner: Scanner) -> Reading[None]:
        """Adds the string at which the scanner stands, as it arrives."""
        self._begin(key)
        self._emit('"')
        closed = yield from lenient_json.stream_string(scanner, lambda text: self._emit(dumps(text)[1:-1]))
        if closed or not scanner.is_cut_off:
            self._emit('"')

    def close(self) -> None:
        """Not for a call that was cut short. Its object stays open, so that no client runs it as if it were whole."""
        self._emit("}" if self.keys else "{}")
        self.closed = True

    def _begin(self, key: str) -> None:
        self._emit(", " if self.keys else "{")
        self._emit(f"{dumps(key)}: ")
        self.keys.add(key)


def read_json_arguments(scanner: Scanner, writer: ArgumentWriter) -> Reading[None]:
    """Reads an object, which may stand in a code fence, a list or a string. Anything else means no arguments."""
    if not (yield from scanner.skips("```json", "[")):
        if scanner.cut and scanner.ends_within("```json"):
            return
        yield from scanner.skips("```")
    first = yield from scanner.peek()
    if first in QUOTES:
        text = yield from lenient_json.read_string(scanner)
        finish(_read_object(Scanner.of(text, cut=scanner.is_cut_off), writer))
    else:
        yield from scanner.skips("null", "None")
        yield from _read_object(scanner, writer)


def _read_object(scanner: Scanner, writer: ArgumentWriter) -> Reading[None]:
    closed = ""
    if (yield from scanner.skips("{")):
        while (key := (yield from lenient_json.read_key(scanner))) is not None:
            first = yield from scanner.peek()
            if first in QUOTES and writer.schema.member(key).allows(""):
                yield from writer.stream_string(key, scanner)
            else:
                writer.add(key, (yield from lenient_json.read_value(scanner)))
        closed = yield from scanner.skips("}")
    if closed or not scanner.is_cut_off:
        writer.close()


def _fitted(value: Any, schema: Subschema, depth: int) -> Any:
    """A value that cannot be read as any of the schema's types stays as it is, so that the tool can name the fault."""
    if depth >= MAX_DEPTH:
        return value
    value = next(filter(schema.allows, _readings(value)), value)
    if isinstance(value, dict):
        return _fitted_members(value, schema, depth + 1)
    if isinstance(value, list):
        return [_fitted(item, schema.item(index), depth + 1) for index, item in enumerate(value)]
    return value


def _fitted_members(members: dict[str, Any], schema: Subschema, depth: int) -> dict[str, Any]:
    fitted = {}
    for key, value in members.items():
        member = schema.member(key)
        # Models write null for an argument that they mean to leave out.
        if member.allows(value) or member.allows(None) or not _is_nothing(value):
            fitted[key] = _fitted(value, member, depth)
    return fitted


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "null", "none"))


def _readings(value: Any) -> Iterator[Any]:
    """What the model may have meant by the value, the likeliest first."""
    yield value
    if _is_nothing(value):
        yield None
        return
    if isinstance(value, str):
        value = lenient_json.loads(value)
        yield value
    if isinstance(value, str):  # It may have had quotes of its own.
        value = lenient_json.loads(value)
        yield value
    if isinstance(value, Decimal) and value == value.to_integral_value() and value.adjusted() < 100:
        yield int(value)
    if type(value) is int and value in (0, 1):
        yield bool(value)
    yield dumps(value)
    yield [value]
