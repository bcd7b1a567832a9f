"""Sends a load's requests to hocket's gRPC service."""

import contextlib
from collections.abc import Iterator
from urllib.parse import urlsplit

import grpc

from hocket.launch.bench.serving.exchange import Clock, Failed, Outcome, Request, Target
from hocket.runtime.errors import HocketError
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.runtime.rpc import wire
from hocket.runtime.rpc.client import AsyncClient
from hocket.runtime.sampling_params import SamplingParams


class GrpcSender(AsyncClient):
    def __init__(self, target: Target) -> None:
        url, self._target = urlsplit(target.url), target
        super().__init__(url.netloc, api_key=target.api_key, tls=url.scheme == "grpcs" and (target.ca_file or True))

    async def identify(self) -> tuple[str, str]:
        with _named():
            model = await self._call(pb.Model, None)
        if self._target.model not in (None, model.name):
            raise Failed("NOT_FOUND", f"This server's only model is {model.name}.")
        return "hocket over gRPC", model.name

    async def send(self, request: Request, outcome: Outcome, clock: Clock) -> None:
        """Reads the messages as they are: making a Delta of each would slow a generator down."""
        params, last = SamplingParams(max_tokens=request.max_tokens, **self._target.sampling), pb.GenerateResponse()
        with _named(), contextlib.ExitStack() as stack:
            call = self._generate(wire.encode_request(request.prompt, params))
            stack.callback(call.cancel)
            async for last in call:
                if last.token_ids or (last.finish_reason and not outcome.arrivals):
                    outcome.arrivals.append(clock())
        if not last.finish_reason:
            raise Failed("broken stream", "It ended without a finish_reason.")
        outcome.prompt_tokens, outcome.cached_tokens = last.usage.prompt_tokens, last.usage.cached_tokens
        outcome.output_tokens = last.usage.completion_tokens


@contextlib.contextmanager
def _named() -> Iterator[None]:
    try:
        yield
    except (HocketError, grpc.RpcError) as error:
        if isinstance(status := error.__cause__ or error, grpc.RpcError):
            raise Failed(status.code().name, status.details() or "") from None
        raise Failed("invalid request", str(error)) from None
