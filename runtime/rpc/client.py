"""Clients of `hocket serve`. They import no torch.

An invalid request raises RequestError, a full queue OverloadedError, a refused key ConfigError, and a server that is
gone EngineError; a passed `timeout`, in seconds, raises TimeoutError. Without sampling parameters the server uses the
checkpoint's, and no limit but the context.
"""

import contextlib
import functools
import os
import uuid
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import grpc

from hocket.runtime.errors import ConfigError, EngineError, OverloadedError, RequestError
from hocket.runtime.frontend.chat.messages import Messages
from hocket.runtime.frontend.input_processor import Prompt
from hocket.runtime.options import check_api_key
from hocket.runtime.outputs import Delta, EmbeddingRequestOutput, RequestOutput, RerankResult, join_deltas
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.runtime.rpc import wire

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]  # All of a prompt's logprobs come in one message.
Tls = bool | str | os.PathLike[str]


class _Connection:
    """The channel to a server, for both clients. `grpc_api` is the module `grpc` or `grpc.aio`."""

    def __init__(self, grpc_api: Any, address: str, api_key: str | None, tls: Tls) -> None:
        check_api_key(api_key)
        self._address = address
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        if tls:
            self._channel = grpc_api.secure_channel(address, _tls_credentials(tls), _CHANNEL_OPTIONS)
        else:
            self._channel = grpc_api.insecure_channel(address, _CHANNEL_OPTIONS)
        generate = self._channel.unary_stream(
            f"/{wire.SERVICE}/Generate",
            request_serializer=pb.GenerateRequest.SerializeToString,
            response_deserializer=pb.GenerateResponse.FromString,
        )
        self._generate = functools.partial(generate, metadata=self._metadata)

    def _unary_method(self, response_type: Any) -> Any:
        """Finds the method that returns `response_type`. It takes None for an empty request."""
        return self._channel.unary_unary(
            f"/{wire.SERVICE}/{wire.UNARY_METHODS[response_type]}",
            request_serializer=lambda request: request.SerializeToString() if request else b"",
            response_deserializer=response_type.FromString,
        )


class Client(_Connection):
    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls = False) -> None:
        """`tls` is True to trust the public authorities, or a PEM file with the certificates to trust."""
        super().__init__(grpc, address, api_key, tls)

    def stream(
        self, prompt: Prompt, sampling_params: wire.Settings = None, *, timeout: float | None = None
    ) -> Generator[Delta, None, None]:
        """Closing the generator early frees the request."""
        call = self._generate(wire.encode_request(prompt, sampling_params), timeout=timeout)
        with _finishing_call(call, self._address):
            yield from map(wire.decode_delta, call)

    def generate(
        self, prompt: Prompt, sampling_params: wire.Settings = None, *, timeout: float | None = None
    ) -> RequestOutput:
        deltas = list(self.stream(prompt, sampling_params, timeout=timeout))
        return _request_output(prompt, deltas)

    def chat(
        self,
        messages: Messages,
        sampling_params: wire.Settings = None,
        *,
        timeout: float | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> RequestOutput:
        prompt = {"messages": messages, "chat_template_kwargs": chat_template_kwargs, "cache_salt": cache_salt}
        return self.generate(prompt, sampling_params, timeout=timeout)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        timeout: float | None = None,
    ) -> list[EmbeddingRequestOutput]:
        request = wire.encode_embed(prompts, truncate_prompt_tokens)
        return wire.decode_embeddings(self._call(pb.EmbedResponse, timeout, request))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate_prompt_tokens: int | None = None,
        timeout: float | None = None,
    ) -> list[RerankResult]:
        request = wire.encode_rerank(query, documents, top_n, truncate_prompt_tokens)
        return wire.decode_ranking(self._call(pb.RerankResponse, timeout, request))

    def get_expert_load(self, *, timeout: float | None = None) -> dict[int, list[int]]:
        return wire.decode_expert_load(self._call(pb.ExpertLoad, timeout))

    def get_status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns the fields of `hocket.v1.Status`."""
        return wire.decode_status(self._call(pb.Status, timeout))

    def _call(self, response_type: Any, timeout: float | None, request: Any = None) -> Any:
        call = self._unary_method(response_type).future(request, timeout=timeout, metadata=self._metadata)
        with _finishing_call(call, self._address):
            return call.result()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """The same as Client, for asyncio. Make it on the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls = False) -> None:
        super().__init__(grpc.aio, address, api_key, tls)

    async def stream(
        self, prompt: Prompt, sampling_params: wire.Settings = None, *, timeout: float | None = None
    ) -> AsyncGenerator[Delta, None]:
        call = self._generate(wire.encode_request(prompt, sampling_params), timeout=timeout)
        with _finishing_call(call, self._address):
            async for response in call:
                yield wire.decode_delta(response)

    async def generate(
        self, prompt: Prompt, sampling_params: wire.Settings = None, *, timeout: float | None = None
    ) -> RequestOutput:
        deltas = [delta async for delta in self.stream(prompt, sampling_params, timeout=timeout)]
        return _request_output(prompt, deltas)

    async def chat(
        self,
        messages: Messages,
        sampling_params: wire.Settings = None,
        *,
        timeout: float | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> RequestOutput:
        prompt = {"messages": messages, "chat_template_kwargs": chat_template_kwargs, "cache_salt": cache_salt}
        return await self.generate(prompt, sampling_params, timeout=timeout)

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        timeout: float | None = None,
    ) -> list[EmbeddingRequestOutput]:
        request = wire.encode_embed(prompts, truncate_prompt_tokens)
        return wire.decode_embeddings(await self._call(pb.EmbedResponse, timeout, request))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate_prompt_tokens: int | None = None,
        timeout: float | None = None,
    ) -> list[RerankResult]:
        request = wire.encode_rerank(query, documents, top_n, truncate_prompt_tokens)
        return wire.decode_ranking(await self._call(pb.RerankResponse, timeout, request))

    async def get_expert_load(self, *, timeout: float | None = None) -> dict[int, list[int]]:
        return wire.decode_expert_load(await self._call(pb.ExpertLoad, timeout))

    async def get_status(self, *, timeout: float | None = None) -> dict[str, Any]:
        return wire.decode_status(await self._call(pb.Status, timeout))

    async def _call(self, response_type: Any, timeout: float | None, request: Any = None) -> Any:
        call = self._unary_method(response_type)(request, timeout=timeout, metadata=self._metadata)
        with _finishing_call(call, self._address):
            return await call

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _tls_credentials(tls: Tls) -> Any:
    if isinstance(tls, bool):
        return grpc.ssl_channel_credentials()
    try:
        return grpc.ssl_channel_credentials(Path(tls).read_bytes())
    except OSError as error:
        raise ConfigError(f"The certificates to trust cannot be read: {error}.") from None


def _request_output(prompt: Prompt, deltas: list[Delta]) -> RequestOutput:
    prompt_text = prompt if isinstance(prompt, str) else prompt.get("prompt")
    return join_deltas(uuid.uuid4().hex, prompt_text, deltas)


@contextlib.contextmanager
def _finishing_call(call: Any, address: str) -> Iterator[None]:
    """Turns status codes into exceptions, and cancels a call that is left unfinished."""
    try:
        yield
    except grpc.RpcError as error:
        raise _exception_for(error.code(), error.details(), address) from error
    finally:
        call.cancel()


def _exception_for(code: Any, details: str, address: str) -> Exception:
    match code:
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in details:
            return RequestError(details)  # gRPC itself refused a message that is too large, which no retry helps.
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return OverloadedError(details)
        case grpc.StatusCode.INVALID_ARGUMENT:
            return RequestError(details)
        case grpc.StatusCode.UNAUTHENTICATED:
            return ConfigError(f"{address}: {details}")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return TimeoutError(f"The answer from {address} did not finish in time.")
    return EngineError(f"{address}: {code.name}: {details}")
