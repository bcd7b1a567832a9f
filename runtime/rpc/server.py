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
from hocket.runtime.frontend.replica import Replica
from hocket.runtime.outputs import Delta
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.runtime.rpc import wire
from hocket.runtime.rpc.guard import Guard, connection_limits
from hocket.runtime.sampling_params import SamplingParams
from hocket.runtime.service.answer_size import encoded_size
from hocket.runtime.service.pools import Job, in_pool_if_large
from hocket.runtime.service.service import MAX_REQUEST_BYTES, MAX_TEXTS, Service, UnknownModel, decoded

_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # Otherwise a second server on the port would silently take some of the calls.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),  # A long prefill is silent, and clients ping meanwhile.
    # These count the calls that the event loop has not reached yet. They are high, so that under load it is the
    # queue's limit that refuses a call, and not gRPC that cancels it.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
]
_STATUS_CODES = {  # An error gets the code of the first class that it is an instance of.
    UnknownModel: grpc.StatusCode.NOT_FOUND,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    NonFiniteError: grpc.StatusCode.INTERNAL,
    HocketError: grpc.StatusCode.UNAVAILABLE,
}
_MAX_ERROR_CHARACTERS = 1000  # An error's message travels in a header.

# A handler takes the request's bytes, so that a large request can be parsed off the event loop, and gRPC's context.
_Handler = Callable[[bytes, Any], Awaitable[Any]]


class GrpcServer:
    """Make it and use it on the running event loop."""

    def __init__(self, service: Service, certfile: str | None = None, keyfile: str | None = None) -> None:
        self._service = service
        self._credentials = None
        if certfile:
            private_key = Path(keyfile or certfile).read_bytes()
            certificates = Path(certfile).read_bytes()
            self._credentials = grpc.ssl_server_credentials([(private_key, certificates)])

        self._server = grpc.aio.server(options=_SERVER_OPTIONS + connection_limits(), interceptors=[Guard(service)])
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, self._methods())])
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    async def start(self, address: str) -> int:
        """Starts to listen, and returns the port."""
        port: int
        try:
            if self._credentials:
                port = self._server.add_secure_port(address, self._credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise ConfigError(f"Cannot listen on {address}. Choose another --host or --grpc-port.") from None
        await self._publish_health()
        self._service.watch(lambda: asyncio.create_task(self._publish_health()))
        await self._server.start()
        return port

    async def stop(self, grace: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace)

    def _methods(self) -> dict[str, Any]:
        unary_handlers: dict[Any, _Handler] = {
            pb.EmbedResponse: self._embed,
            pb.RerankResponse: self._rerank,
            pb.Model: self._get_model,
            pb.ExpertLoad: self._get_expert_load,
            pb.Status: self._get_status,
        }
        methods = {}
        for response_type, handler in unary_handlers.items():
            methods[wire.UNARY_METHODS[response_type]] = grpc.unary_unary_rpc_method_handler(
                _with_status_codes(handler), response_serializer=response_type.SerializeToString
            )
        methods["Generate"] = grpc.unary_stream_rpc_method_handler(
            _with_status_codes(self._generate), response_serializer=pb.GenerateResponse.SerializeToString
        )
        return methods

    async def _publish_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service_name in ("", wire.SERVICE):  # The empty name stands for the whole server.
            status = statuses.SERVING if self._service.healthy else statuses.NOT_SERVING
            await self._health.set(service_name, status)

    async def _generate(self, data: bytes, context: Any) -> None:
        """gRPC cancels this when the call ends. Each write waits for the client's flow control."""
        try:
            decode = functools.partial(wire.decode_request, max_model_len=self._service.max_model_len)
            model, prompt, sampling_args = await decoded(decode, data)
            self._service.check_model(model)
            metadata = dict(context.invocation_metadata())
            caller = self._service.authenticate(metadata.get("authorization"))
            assert caller is not None  # The guard has refused calls without a valid key.
            outputs = await self._service.accept([prompt], sampling_args, caller, len(data))
            params = outputs.requests[0].params
            with outputs:
                async for deltas in outputs:
                    for _, delta in deltas:
                        if delta.logprobs is None and delta.prompt_logprobs is None:
                            response = wire.encode_delta(delta)
                        else:
                            response = await _encode_with_logprobs(delta, params)
                        await context.write(response)
        except grpc.aio.InternalError:  # The client left in mid-write, which gRPC would log with a traceback.
            raise asyncio.CancelledError from None

    async def _embed(self, data: bytes, context: Any) -> pb.EmbedResponse:
        request = await decoded(functools.partial(wire.parse, pb.EmbedRequest), data)
        self._service.check_model(request.model)
        if request.texts and request.token_ids:
            raise RequestError("Give either texts or token_ids, and not both.")
        prompts: Any = request.texts
        if not prompts:  # One too many is enough for the service to refuse them.
            prompts = [{"prompt_token_ids": entry.ids} for entry in request.token_ids[: MAX_TEXTS + 1]]
        streams = await self._service.embed(prompts, _truncation(request), len(data))

        def encode() -> pb.EmbedResponse:
            embeddings = (
                pb.Embedding(values=vector.tolist(), prompt_token_ids=token_ids)
                for token_ids, vector in pooled(streams)
            )
            return pb.EmbedResponse(embeddings=embeddings, usage=_usage(streams))

        vector_bytes = sum(len(stream.prompt_states) for stream in streams)
        return await in_pool_if_large(Job.ENCODE, vector_bytes, encode)

    async def _rerank(self, data: bytes, context: Any) -> pb.RerankResponse:
        request = await decoded(functools.partial(wire.parse, pb.RerankRequest), data)
        self._service.check_model(request.model)
        streams = await self._service.score(request.query, request.documents, _truncation(request), len(data))
        results = [
            pb.RerankResult(index=result.index, relevance_score=result.relevance_score)
            for result in ranked(streams, request.top_n)
        ]
        return pb.RerankResponse(results=results, usage=_usage(streams))

    async def _get_model(self, data: bytes, context: Any) -> pb.Model:
        return pb.Model(
            name=self._service.model_name,
            max_model_len=self._service.max_model_len,
            vocab_size=self._service.frontend.checkpoint.shape.vocab_size,
            drafter=_drafter_name(self._service),
        )

    async def _get_expert_load(self, data: bytes, context: Any) -> pb.ExpertLoad:
        load = await self._service.expert_load()
        layers = [pb.ExpertLoad.Layer(layer=layer, tokens=tokens) for layer, tokens in load.items()]
        return pb.ExpertLoad(layers=layers)

    async def _get_status(self, data: bytes, context: Any) -> pb.Status:
        service = self._service
        status = pb.Status(
            model=service.model_name,
            healthy=service.healthy,
            held=service.frontend.held,
            drafter=_drafter_name(service),
        )
        for replica in service.frontend.replicas:
            _add_replica(status, replica)
        return status


def _drafter_name(service: Service) -> str:
    speculation = service.frontend.speculation
    return speculation.spec.method if speculation else ""


def _add_replica(status: pb.Status, replica: Replica) -> None:
    status.replicas.add(
        replica=replica.index,
        state="serving" if replica.link else "restarting",
        restarts=replica.restarts,
        last_failure=replica.last_failure,
        controller_pid=replica.ready.pid if replica.link else 0,
        running=replica.stats.running,
        waiting=replica.stats.waiting,
        used_pages=replica.stats.used_pages,
        pages=replica.pages,
        prompt_tokens=replica.prompt_tokens,
        cached_tokens=replica.cached_tokens,
        generated_tokens=replica.generated_tokens,
        preemptions=replica.preemptions,
        drafts=replica.drafted[0],
        draft_tokens=sum(replica.drafted),
        accepted_draft_tokens=sum(replica.accepted),
    )
    for worker, used_bytes in replica.workers:
        status.workers.add(
            replica=replica.index,
            rank=worker.rank,
            node=worker.node,
            pid=worker.pid,
            device=worker.device,
            memory_used_bytes=used_bytes,
            memory_bytes=worker.memory_bytes,
        )


async def _encode_with_logprobs(delta: Delta, params: SamplingParams) -> pb.GenerateResponse:
    size = encoded_size(len(delta.token_ids), params.logprobs)
    size += encoded_size(len(delta.prompt_logprobs or ()), params.prompt_logprobs)
    return await in_pool_if_large(Job.ENCODE, size, functools.partial(wire.encode_delta, delta))


def _truncation(request: pb.EmbedRequest | pb.RerankRequest) -> int | None:
    return request.truncate_prompt_tokens if request.HasField("truncate_prompt_tokens") else None


def _usage(streams: list[Stream]) -> pb.Usage:
    return pb.Usage(prompt_tokens=sum(len(stream.request.token_ids) for stream in streams))


def _with_status_codes(handler: _Handler) -> _Handler:
    """Turns the errors of a handler into gRPC's status codes."""

    async def handle(data: bytes, context: Any) -> Any:
        try:
            return await handler(data, context)
        except HocketError as error:
            code = next(code for error_type, code in _STATUS_CODES.items() if isinstance(error, error_type))
            await context.abort(code, str(error)[:_MAX_ERROR_CHARACTERS])

    return handle
