"""The gRPC server: `hocket.v1.Inference`, with the standard health and reflection services."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from hocket.runtime.errors import ConfigError, HocketError, NonFiniteError, OverloadedError, RequestError
from hocket.runtime.frontend.bundles import pooled, ranked
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.outputs import Delta
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.runtime.rpc import wire
from hocket.runtime.rpc.guard import Guard, connection_limits
from hocket.runtime.sampling_params import SamplingParams
from hocket.runtime.service.answer_size import encoded_size
from hocket.runtime.service.pools import Job, in_pool_if_large
from hocket.runtime.service.service import MAX_REQUEST_BYTES, MAX_TEXTS, Service, UnknownModel, decoded

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server on the port would silently take some of the calls
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),  # A long prefill is silent, and clients ping meanwhile.
    # Calls that the event loop has not come to yet. Past this gRPC cancels some, where the queue's limit should answer.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
]
_CODES = {  # The first that fits counts.
    UnknownModel: grpc.StatusCode.NOT_FOUND,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    NonFiniteError: grpc.StatusCode.INTERNAL,
    HocketError: grpc.StatusCode.UNAVAILABLE,
}


class GrpcServer:
    """Lives on the running event loop."""

    def __init__(self, service: Service, certfile: str | None = None, keyfile: str | None = None) -> None:
        self._service, self._health, self._credentials = service, health.aio.HealthServicer(), None
        self._server = grpc.aio.server(options=_OPTIONS + connection_limits(), interceptors=[Guard(service)])
        if certfile:
            pair = Path(keyfile or certfile).read_bytes(), Path(certfile).read_bytes()
            self._credentials = grpc.ssl_server_credentials([pair])
        handlers: dict[Any, Any] = {
            pb.EmbedResponse: self._embed,
            pb.RerankResponse: self._rerank,
            pb.Model: self._get_model,
            pb.ExpertLoad: self._get_expert_load,
            pb.Status: self._get_status,
        }
        methods = {
            wire.METHODS[reply]: grpc.unary_unary_rpc_method_handler(_guarded(handler), None, reply.SerializeToString)
            for reply, handler in handlers.items()
        }
        methods["Generate"] = grpc.unary_stream_rpc_method_handler(
            _guarded(self._generate), response_serializer=pb.GenerateResponse.SerializeToString
        )
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, methods)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    async def start(self, address: str) -> int:
        """Returns the port."""
        server = self._server
        try:
            tls = self._credentials
            port: int = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
        except RuntimeError:
            raise ConfigError(f"Cannot listen on {address}. Choose another --host or --grpc-port.") from None
        await self._tell_health()
        self._service.watch(lambda: asyncio.create_task(self._tell_health()))
        await server.start()
        return port

    async def stop(self, grace: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace)

    async def _tell_health(self) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", wire.SERVICE):
            await self._health.set(name, status.SERVING if self._service.healthy else status.NOT_SERVING)

    async def _get_model(self, request: bytes, context: Any) -> pb.Model:
        service = self._service
        vocabulary = service.frontend.checkpoint.shape.vocab_size
        return pb.Model(name=service.model_name, max_model_len=service.max_model_len, vocab_size=vocabulary)

    async def _get_expert_load(self, request: bytes, context: Any) -> pb.ExpertLoad:
        load = await self._service.expert_load()
        return pb.ExpertLoad(layers=[pb.ExpertLoad.Layer(layer=layer, tokens=tokens) for layer, tokens in load.items()])

    async def _get_status(self, request: bytes, context: Any) -> pb.Status:
        service = self._service
        status = pb.Status(model=service.model_name, healthy=service.healthy, held=service.frontend.held)
        for r in service.frontend.replicas:
            status.replicas.add(
                replica=r.index, state="serving" if r.outbox else "restarting", restarts=r.restarts,
                last_failure=r.last_failure, controller_pid=r.ready.pid if r.outbox else 0, running=r.stats.running,
                waiting=r.stats.waiting, used_pages=r.stats.used_pages, pages=r.pages, prompt_tokens=r.prompt_tokens,
                cached_tokens=r.cached_tokens, generated_tokens=r.generated_tokens, preemptions=r.preemptions,
            )  # fmt: skip
            for worker, used in r.workers:
                status.workers.add(
                    replica=r.index, rank=worker.rank, node=worker.node, pid=worker.pid, device=worker.device,
                    memory_used_bytes=used, memory_bytes=worker.memory_bytes,
                )  # fmt: skip
        return status

    async def _embed(self, data: bytes, context: Any) -> pb.EmbedResponse:
        request = await decoded(functools.partial(wire.parsed, pb.EmbedRequest), data)
        self._service.check_model(request.model)
        if request.texts and request.token_ids:
            raise RequestError("Give either texts or token_ids, and not both.")
        prompts: Any = request.texts or [{"prompt_token_ids": one.ids} for one in request.token_ids[: MAX_TEXTS + 1]]
        streams = await self._service.embed(prompts, _truncation(request), len(data))
        vectors = (pb.Embedding(values=x.tolist(), prompt_token_ids=ids) for ids, x in pooled(streams))
        encode = functools.partial(pb.EmbedResponse, embeddings=vectors, usage=_usage(streams))
        return await in_pool_if_large(Job.ENCODE, sum(len(stream.prompt_states) for stream in streams), encode)

    async def _rerank(self, data: bytes, context: Any) -> pb.RerankResponse:
        request = await decoded(functools.partial(wire.parsed, pb.RerankRequest), data)
        self._service.check_model(request.model)
        streams = await self._service.score(request.query, request.documents, _truncation(request), len(data))
        results = (pb.RerankResult(**vars(result)) for result in ranked(streams, request.top_n))
        return pb.RerankResponse(results=results, usage=_usage(streams))

    async def _generate(self, request: bytes, context: Any) -> None:
        """gRPC cancels this when the call ends, and a write waits for the client's flow control."""
        try:
            decode = functools.partial(wire.decode_request, max_model_len=self._service.max_model_len)
            model, prompt, given = await decoded(decode, request)
            self._service.check_model(model)
            caller = self._service.authenticate(dict(context.invocation_metadata()).get("authorization"))
            assert caller is not None  # The guard has refused any other.
            with await self._service.accept([prompt], given, caller, len(request)) as answers:
                params = answers.requests[0].params
                async for news in answers:
                    for _, delta in news:
                        if delta.logprobs is None and delta.prompt_logprobs is None:
                            await context.write(wire.encode_delta(delta))
                        else:
                            await context.write(await _encode_with_logprobs(delta, params))
        except grpc.aio.InternalError:  # The client left in mid-write, which gRPC would log with a traceback.
            raise asyncio.CancelledError from None


async def _encode_with_logprobs(delta: Delta, params: SamplingParams) -> pb.GenerateResponse:
    size = encoded_size(len(delta.token_ids), params.logprobs)
    size += encoded_size(len(delta.prompt_logprobs or ()), params.prompt_logprobs)
    return await in_pool_if_large(Job.ENCODE, size, functools.partial(wire.encode_delta, delta))


def _truncation(request: pb.EmbedRequest | pb.RerankRequest) -> int | None:
    return request.truncate_prompt_tokens if request.HasField("truncate_prompt_tokens") else None


def _usage(streams: list[Stream]) -> pb.Usage:
    return pb.Usage(prompt_tokens=sum(len(stream.request.token_ids) for stream in streams))


def _guarded(handler: Callable[[bytes, Any], Awaitable[Any]]) -> Callable[[bytes, Any], Awaitable[Any]]:
    """Turns errors into status codes."""

    async def handle(request: bytes, context: Any) -> Any:
        try:
            return await handler(request, context)
        except HocketError as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            await context.abort(code, str(error)[:1000])  # It travels in a header.

    return handle
