"""The assistant's message, which a parser writes and a client gets in deltas."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hocket.runtime.frontend.grammar.subschema import Subschema
from hocket.runtime.http.parsers.arguments import ArgumentWriter


@dataclass
class _CallDelta:
    name: str | None = None  # Only a call's first delta has its name and id.
    id: str = ""
    arguments: list[str] = field(default_factory=list)

    def entry(self, index: int) -> dict[str, Any]:
        arguments = "".join(self.arguments)
        if self.name is None:
            return {"index": index, "function": {"arguments": arguments}}
        function = {"name": self.name, "arguments": arguments}
        return {"index": index, "id": self.id, "type": "function", "function": function}


class AssistantMessage:
    def __init__(self, tools: Mapping[str, Any], parallel_tool_calls: bool = True) -> None:
        """`tools` has the schema of each offered tool's arguments, by the tool's name."""
        self.tools = tools
        self.calls = 0
        self.last_call: ArgumentWriter | None = None
        self._parallel = parallel_tool_calls
        self._schemas: dict[str, Subschema] = {}
        self._backticks = 0
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._call_deltas: dict[int, _CallDelta] = {}

    @property
    def in_code(self) -> bool:
        """Whether the content has an open code span or fence."""
        return self._backticks % 2 == 1

    def delta(self) -> dict[str, Any]:
        """Returns what was written since the last delta."""
        delta: dict[str, Any] = {}
        if reasoning := "".join(self._reasoning):  # Clients know one name or the other.
            delta["reasoning"] = reasoning
            delta["reasoning_content"] = reasoning
        if content := "".join(self._content):
            delta["content"] = content
        entries = [call.entry(index) for index, call in self._call_deltas.items() if self._parallel or index == 0]
        if entries:
            delta["tool_calls"] = entries
        self._reasoning.clear()
        self._content.clear()
        self._call_deltas.clear()
        return delta

    def reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def content(self, text: str) -> None:
        self._content.append(text)
        self._backticks += text.count("`")

    def call(self, name: str, call_id: str = "") -> ArgumentWriter:
        self._call_deltas[self.calls] = _CallDelta(name=name, id=call_id or f"call_{secrets.token_hex(12)}")
        self.calls += 1
        if name not in self._schemas:
            self._schemas[name] = Subschema.of(self.tools.get(name))
        self.last_call = ArgumentWriter(self._arguments, self._schemas[name])
        return self.last_call

    def _arguments(self, text: str) -> None:
        self._call_deltas.setdefault(self.calls - 1, _CallDelta()).arguments.append(text)
