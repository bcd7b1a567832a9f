"""Sends a load's requests to any server with OpenAI's completions or chat completions."""

import contextlib
import re
import ssl
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from hocket.launch.bench.serving.exchange import Answer, Clock, Failed, Outcome, Request, Target
from hocket.runtime.frontend.input_processor import prompt_form

IDLE_SECONDS = 1  # A server that closes an idle connection just as it is reused would fail that request.


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: dict[str, Any] | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None

    @property
    def chat_text(self) -> str:
        """The reasoning and the content. Servers have two names for the reasoning, and some send both."""
        delta = self.delta or {}
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
        return f"{reasoning}{delta.get('content') or ''}"

    @property
    def has_tokens(self) -> bool:
        """Without a tokenizer, tokens have no text. So only a first or last chunk that is empty counts as none."""
        delta = self.delta or {}
        is_first_or_last = delta.get("role") or self.finish_reason
        if self.text or not is_first_or_last:
            return True
        return any(value for name, value in delta.items() if name != "role")


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _CompletionDetails(msgspec.Struct):
    accepted_prediction_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_CHUNK_DECODER = msgspec.json.Decoder(_Chunk)


class OpenAiSender:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._model = target.model
        self._root = target.url
        if not re.search(r"/v\d", urlsplit(target.url).path):
            self._root += "/v1"
        trusted = ssl.create_default_context(cafile=target.ca_file) if target.ca_file else True
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS, ssl=trusted),
            headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else None,
            timeout=aiohttp.ClientTimeout(),
            json_serialize=lambda body: msgspec.json.encode(body).decode(),
        )

    async def identify(self) -> tuple[str, str]:
        owner = None
        try:
            async with self._call("GET", "/models") as response:
                listing = await response.json(content_type=None)
            first_model = listing["data"][0]
            self._model = self._model or str(first_model["id"])
            owner = first_model.get("owned_by")
        except Failed as error:
            # Not every server lists its models. That is no failure if --model names one.
            server_answered = error.args[0].startswith("HTTP")
            if not (server_answered and self._model):
                raise
        except (ValueError, LookupError, TypeError, AttributeError):
            if not self._model:
                raise Failed("no list of models", "Give --model.") from None
        return f"{owner or urlsplit(self._root).netloc} over HTTP", self._model

    async def send(self, request: Request, outcome: Outcome, clock: Clock, answer: Answer | None = None) -> None:
        form, content = prompt_form(request.prompt)
        is_chat = form == "messages"
        path = "/chat/completions" if is_chat else "/completions"
        body = {
            "model": self._model,
            "messages" if is_chat else "prompt": content,
            "max_tokens": request.max_tokens,
            **self._target.sampling,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if answer is not None and not is_chat:
            body["return_token_ids"] = True
        reason = None
        partial_line = b""
        async with self._call("POST", path, json=body) as response:
            async for block in response.content.iter_any():
                *lines, partial_line = (partial_line + block).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data:"):
                        continue
                    data = line.removeprefix(b"data:").strip()
                    if data and data != b"[DONE]":
                        reason = _record_event(data, outcome, clock(), answer) or reason
        if not reason:
            raise Failed("broken stream", "It ended without a finish_reason.")
        if reason in ("abort", "error"):
            raise Failed(f"finish_reason {reason}", "The server gave up on it.")
        if answer is not None and not is_chat and not answer.token_ids and outcome.output_tokens != 0:
            raise Failed("no token ids", "The server ignores return_token_ids, so no next turn can be made of ids.")

    async def close(self) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def _call(self, method: str, path: str, **body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self._root + path, allow_redirects=False, **body) as response:
                if response.status != 200:
                    raise Failed(f"HTTP {response.status}", _error_message(await response.read()))
                yield response
        except aiohttp.ClientConnectorError as error:
            raise Failed("no connection", str(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise Failed("broken stream", str(error)) from None


def _record_event(data: bytes, outcome: Outcome, now: float, answer: Answer | None) -> str | None:
    """Enters one server-sent event into the outcome and the answer, and returns its finish_reason."""
    try:
        chunk = _CHUNK_DECODER.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        raise Failed("unreadable event", _error_message(data)) from None
    if chunk.error or chunk.object == "error":
        raise Failed("error event", _error_message(data))
    if usage := chunk.usage:
        details = usage.prompt_tokens_details
        outcome.prompt_tokens = usage.prompt_tokens
        outcome.output_tokens = usage.completion_tokens
        outcome.cached_tokens = details.cached_tokens if details else None
        if usage.completion_tokens_details:
            outcome.accepted_draft_tokens = usage.completion_tokens_details.accepted_prediction_tokens
    if not chunk.choices:
        return None
    choice = chunk.choices[0]
    if choice.has_tokens or (choice.finish_reason and not outcome.arrivals):
        outcome.arrivals.append(now)
    if answer is not None:
        answer.token_ids += choice.token_ids or []
        answer.text += choice.chat_text
    return choice.finish_reason


def _error_message(body: bytes) -> str:
    """Returns the message of an error in OpenAI's form, or else the whole body."""
    try:
        found = msgspec.json.decode(body)
        return str(found.get("error", found)["message"])
    except (msgspec.DecodeError, UnicodeError, AttributeError, LookupError, TypeError):
        return body.decode(errors="replace")
