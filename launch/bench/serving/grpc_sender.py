"""Sends a load's requests to hocket's gRPC service."""

import contextlib
from collections.abc import Iterator
from urllib.parse import urlsplit

import grpc

from hocket.launch.bench.serving.exchange import Answer, Clock, Failed, Outcome, Request, Target
from hocket.runtime.errors import HocketError
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.runtime.rpc import wire
from hocket.runtime.rpc.client import AsyncClient
from hocket.runtime.sampling_params import SamplingParams


class GrpcSender(AsyncClient):
    def __init__(self, target: Target) -> None:
        self._target = target
        self._has_drafter = False
        url = urlsplit(target.url)
        tls: str | bool = False
        if url.scheme == "grpcs":
            tls = target.ca_file or True
        super().__init__(url.netloc, api_key=target.api_key, tls=tls)

    async def identify(self) -> tuple[str, str]:
        with _errors_as_failures():
            model = await self._call(pb.Model, None)
        if self._target.model not in (None, model.name):
            raise Failed("NOT_FOUND", f"This server's only model is {model.name}.")
        self._has_drafter = bool(model.drafter)
        return "hocket over gRPC", model.name

    async def send(self, request: Request, outcome: Outcome, clock: Clock, answer: Answer | None = None) -> None:
        """Reads the messages as they are: making a Delta of each would slow a generator down."""
        params = SamplingParams(max_tokens=request.max_tokens, **self._target.sampling)
        response = pb.GenerateResponse()  # After the loop, this is the stream's last message.
        accepted_draft_tokens = 0
        with _errors_as_failures(), contextlib.ExitStack() as stack:
            call = self._generate(wire.encode_request(request.prompt, params))
            stack.callback(call.cancel)
            async for response in call:
                accepted_draft_tokens += response.num_accepted_draft_tokens
                # An answer with no tokens at all still needs a time for its first token.
                if response.token_ids or (response.finish_reason and not outcome.arrivals):
                    outcome.arrivals.append(clock())
                if answer is not None:
                    answer.token_ids += response.token_ids
                    answer.text += response.text
        if not response.finish_reason:
            raise Failed("broken stream", "It ended without a finish_reason.")
        outcome.prompt_tokens = response.usage.prompt_tokens
        outcome.cached_tokens = response.usage.cached_tokens
        outcome.output_tokens = response.usage.completion_tokens
        if self._has_drafter:
            outcome.accepted_draft_tokens = accepted_draft_tokens


@contextlib.contextmanager
def _errors_as_failures() -> Iterator[None]:
    try:
        yield
    except (HocketError, grpc.RpcError) as error:
        status = error.__cause__ or error  # The client raises its own errors from gRPC's.
        if isinstance(status, grpc.RpcError):
            raise Failed(status.code().name, status.details() or "") from None
        raise Failed("invalid request", str(error)) from None
