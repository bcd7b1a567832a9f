"""A client of the gRPC service that `runtime/protocol/controller_service.py` defines."""

import hmac
import queue
import secrets
import threading
from collections.abc import Iterator, Sequence

import grpc
import msgspec

from hocket.runtime.protocol.channel import Address
from hocket.runtime.protocol.controller_service import (
    NONCE,
    PROOF,
    SERVICE,
    SESSION,
    FromClient,
    Outbox,
    ToClient,
    batches_to_send,
    proof,
)
from hocket.runtime.protocol.network import host_port
from hocket.runtime.protocol.worker_messages import Failure

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Each link has a TCP connection of its own.
    ("grpc.max_receive_message_length", -1),
    # The flow control window stays small. Steps for a busy client then wait at the controller, which batches them.
    ("grpc.http2.bdp_probe", 0),
]
_POLLS_PER_SILENCE = 10


class GrpcLink:
    """A `ControllerLink`. It connects in the background, and `batches` reports a refusal as a Failure."""

    def __init__(self, address: Address, key: bytes) -> None:
        self._outbox = Outbox()
        self._inbox = queue.SimpleQueue[list[ToClient] | None]()  # None follows the last batch.
        self._controller_has_key = queue.SimpleQueue[bool]()
        nonce = secrets.token_bytes(32)
        self._expected_proof = proof(key, nonce, "controller")
        self._channel = grpc.insecure_channel(host_port(*address), _OPTIONS)
        session = self._channel.stream_stream(
            f"/{SERVICE}/{SESSION}",
            request_serializer=msgspec.msgpack.encode,
            response_deserializer=msgspec.msgpack.Decoder(list[ToClient]).decode,
        )
        self._call = session(self._requests(), metadata=[(NONCE, nonce), (PROOF, proof(key, nonce, "client"))])
        threading.Thread(target=self._read, name="hocket-link", daemon=True).start()

    def send(self, message: FromClient) -> None:
        self._outbox.put(message)

    def batches(self, silence_seconds: float) -> Iterator[Sequence[ToClient]]:
        messages: list[ToClient] = []
        while (batch := self._next_batch(silence_seconds)) is not None:
            messages += batch
            if self._inbox.empty():
                yield messages
                messages = []
        if messages:
            yield messages

    def hang_up(self) -> None:
        self._call.cancel()

    def _next_batch(self, silence_seconds: float) -> list[ToClient] | None:
        # Polls are counted in place of time, so a pause of this process does not count as the controller's silence.
        for _ in range(_POLLS_PER_SILENCE):
            try:
                return self._inbox.get(timeout=silence_seconds / _POLLS_PER_SILENCE)
            except queue.Empty:
                continue
        raise TimeoutError

    def _requests(self) -> Iterator[list[msgspec.Raw]]:
        """gRPC runs this on a thread of its own. No prompt goes out before the controller's proof has come."""
        if self._controller_has_key.get():
            yield from batches_to_send(self._outbox)

    def _read(self) -> None:
        metadata = dict(self._call.initial_metadata() or ())
        has_key = hmac.compare_digest(metadata.get(PROOF, b""), self._expected_proof)
        self._controller_has_key.put(has_key)
        try:
            for batch in self._call:
                if not has_key:
                    self._inbox.put([Failure("The controller did not prove that it has the key.")])
                    break
                self._inbox.put(batch)
        except grpc.RpcError:
            if not has_key and not self._call.cancelled():
                self._inbox.put([Failure(f"The controller did not accept the session: {self._call.details()}")])
        finally:
            self._outbox.put(None)
            self._channel.close()
            self._inbox.put(None)
