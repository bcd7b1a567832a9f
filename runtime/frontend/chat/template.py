"""Renders a chat through the checkpoint's template, in the form that the model was trained on."""

import functools
import json
import operator
from collections.abc import Mapping
from typing import Any

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.chat.control_tokens import ControlTokens, GuardedText, unguarded
from hocket.runtime.frontend.chat.harmony import (
    ASSISTANT,
    harmony_messages,
    harmony_opening,
    harmony_settings,
    harmony_template,
    is_harmony,
    without_channels,
)
from hocket.runtime.frontend.chat.history import SAMPLE_TOOLS, Abilities, find_abilities, fit_history
from hocket.runtime.frontend.chat.messages import Message, Messages, parsed_arguments, plain_messages
from hocket.runtime.frontend.chat.tool_prompt import shows_tools, with_tools_described
from hocket.runtime.frontend.text.prompt_length import MESSAGES, chat_text, check_length, check_message_count, too_long

# Parsing and guarding hold the GIL for each bracket. A chat may have this many, and one more for each token.
_SPARE_BRACKETS = 2**20
# With more than these, rendering a chat costs more than counting its tokens.
_MANY_MESSAGES = 1024
_RESERVED = {"tokenize", "chat_template", "conversation", "messages", "return_assistant_tokens_mask", "return_dict"}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is transformers'. It may have several templates, by name."""
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        self.source: str = templates if isinstance(templates, str) else "".join(templates.values())
        self.harmony = is_harmony(self.source)
        self._arguments_as_text = "['arguments'] +" in self.source  # DeepSeek's join them to strings.
        self._control_tokens = ControlTokens(tokenizer.backend_tokenizer, self.source, tokenizer.unk_token_id)
        self._abilities = functools.cache(self._find_abilities)
        self._shows_tools = functools.cache(functools.partial(shows_tools, tokenizer))

    def render(
        self, messages: Messages, template_kwargs: Mapping[str, Any] | None, max_tokens: int, constrained: bool = False
    ) -> GuardedText:
        """The result holds its own BOS, if the model wants one. A `constrained` answer can write no header."""
        if not self.source:
            raise RequestError("This model has no chat template. Send a plain prompt (on the command line, --raw).")
        settings = self._settings(template_kwargs)
        turns = self._checked_turns(messages, settings, max_tokens)
        try:
            if self.harmony:
                return GuardedText(self._render_harmony(turns, settings, constrained))
            return GuardedText(self._render(turns, settings))
        except Exception as error:  # A template can raise anything.
            reason = " ".join(unguarded(str(error)[:1000]).split())
            raise RequestError(f"The chat template refused the messages: {reason}") from None

    def encode(self, chat: GuardedText, max_tokens: int) -> list[int]:
        """A chat that is surely longer than `max_tokens` is refused before it is tokenized whole."""
        return self._control_tokens.encode(chat, max_tokens)

    def _settings(self, template_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
        if not isinstance(template_kwargs, Mapping | None):
            raise RequestError("chat_template_kwargs must map names to values.")
        if reserved := _RESERVED.intersection(template_kwargs or ()):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}.")
        settings = {"add_generation_prompt": True, **(template_kwargs or {})}
        if "enable_thinking" in settings and "not thinking is defined" in self.source:  # DeepSeek's name for it
            settings.setdefault("thinking", settings["enable_thinking"])
        return settings

    def _checked_turns(self, messages: Messages, settings: dict[str, Any], max_tokens: int) -> list[Message]:
        """Plain messages with parsed arguments, if the chat is small enough to render."""
        check_message_count(operator.length_hint(messages), max_tokens)
        self._check_size([messages, settings], max_tokens)
        turns = plain_messages(messages)
        if len(turns) > _MANY_MESSAGES:
            # A template may drop parts of an answer, but shows what users and tools wrote.
            shown = "\n".join(turn["content"].strip() for turn in turns if turn["role"] != "assistant")
            check_length(self._tokenizer.backend_tokenizer, shown, max_tokens, MESSAGES)
        functions = [call["function"] for turn in turns for call in turn.get("tool_calls", ())]
        for function in functions:
            function["arguments"] = parsed_arguments(function["arguments"])
        self._check_size(functions, max_tokens)
        if "developer" in self.source:  # OpenAI's newer name for the role
            return turns
        return [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]

    def _check_size(self, chat: Any, max_tokens: int) -> None:
        text = chat_text(chat, max_tokens)
        max_brackets = max_tokens + _SPARE_BRACKETS
        if sum(map(text.count, {"[", "{", *self._control_tokens.first_characters})) > max_brackets:
            raise too_long(max_tokens, MESSAGES, f"more than {max_brackets} brackets")

    def _render(self, turns: list[Message], settings: dict[str, Any]) -> str:
        template = self._tokenizer.get_chat_template(None, settings.get("tools"))
        turns = [self._control_tokens.guard_message(turn) for turn in turns]
        settings = self._guarded(settings)
        if settings.get("tools") and not self._shows_tools(template):
            turns = with_tools_described(turns, settings["tools"], template)
        turns = fit_history(turns, template, self._abilities(template))
        return self._apply(template, turns, settings)

    def _render_harmony(self, turns: list[Message], settings: dict[str, Any], constrained: bool) -> str:
        template = harmony_template(self._tokenizer.get_chat_template(None, settings.get("tools")))
        turns = [self._control_tokens.guard(without_channels(turn)) for turn in turns]
        prompt = self._apply(template, harmony_messages(turns), self._guarded(harmony_settings(settings)))
        if prompt.endswith(ASSISTANT):
            prompt += harmony_opening(settings, constrained, self._control_tokens.guard)
        return prompt

    def _guarded(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {name: self._control_tokens.guard(value) for name, value in settings.items()}

    def _apply(self, template: str, turns: list[Message], settings: dict[str, Any]) -> str:
        if self._arguments_as_text:
            for call in (call for turn in turns for call in turn.get("tool_calls", ())):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return str(self._tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False, **settings))

    def _find_abilities(self, template: str) -> Abilities:
        settings = {"add_generation_prompt": True, "tools": SAMPLE_TOOLS}
        return find_abilities(lambda turns: self._apply(template, turns, settings))
