"""The assistant's message, which a parser writes and a client gets in deltas."""

import secrets
from typing import Any


class Message:
    def __init__(self, parallel_tool_calls: bool) -> None:
        self.calls, self._parallel = 0, parallel_tool_calls
        self._delta: dict[str, Any] = {}

    def delta(self) -> dict[str, Any]:
        """What was written since the last one."""
        delta, self._delta = self._delta, {}
        return delta

    def reasoning(self, text: str) -> None:
        if text:  # Clients know one name or the other.
            self._delta["reasoning"] = self._delta["reasoning_content"] = self._delta.get("reasoning", "") + text

    def content(self, text: str) -> None:
        if text:
            self._delta["content"] = self._delta.get("content", "") + text

    def call(self, name: str, call_id: str = "") -> None:
        self.calls += 1
        self._function(id=call_id or f"call_{secrets.token_hex(12)}", type="function")["name"] = name

    def arguments(self, text: str) -> None:
        if text:
            self._function()["arguments"] += text

    def _function(self, **call: str) -> dict[str, str]:
        """This delta's part of the latest call."""
        if self.calls > 1 and not self._parallel:
            return {"arguments": ""}
        calls = self._delta.setdefault("tool_calls", [])
        if call or not calls:
            calls.append({"index": self.calls - 1, **call, "function": {"arguments": ""}})
        function: dict[str, str] = calls[-1]["function"]
        return function
