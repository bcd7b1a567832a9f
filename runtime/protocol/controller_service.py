"""The definition of the gRPC service through which any number of front ends use one controller.

    service hocket.internal.Controller:
        Session(stream list[FromClient]) returns (stream list[ToClient])

The messages are the structs of `frontend_messages.py`, as msgpack. They share one stream because their order matters:
a Cancel must not overtake its Submit. A list holds one message, unless more have piled up behind a slow reader.

A client opens a session with a nonce and a proof in the call's metadata, and the controller answers with a proof of
its own. Each proof shows that its sender knows the deployment's key, which is never sent.
"""

import hmac
import queue
from collections.abc import Iterator
from typing import Literal

import msgspec

from hocket.runtime.protocol.channel import BATCH_BYTES
from hocket.runtime.protocol.frontend_messages import Cancel, ControllerHeartbeat, Masks, Outputs, Submit
from hocket.runtime.protocol.worker_messages import ControlCall, ControlReply, Failure, Message

SERVICE = "hocket.internal.Controller"
SESSION = "Session"
FromClient = Submit | Cancel | Masks | ControlCall
ToClient = Outputs | ControllerHeartbeat | ControlReply | Failure

# The keys of the metadata. gRPC carries bytes under a key that ends in -bin.
NONCE = "nonce-bin"
PROOF = "proof-bin"

# The messages that wait to be sent in one direction. None ends the stream.
Outbox = queue.SimpleQueue[Message | None]


def proof(key: bytes, nonce: bytes, sender: Literal["client", "controller"]) -> bytes:
    """The sender is part of the proof, so that nobody can answer a client with its own."""
    return hmac.digest(key, sender.encode() + nonce, "sha256")


def batches_to_send(outbox: Outbox) -> Iterator[list[msgspec.Raw]]:
    """Yields all the messages that wait, as soon as there is one. A batch stops growing at BATCH_BYTES."""
    batch = []
    num_bytes = 0
    while (message := outbox.get()) is not None:
        encoded = msgspec.msgpack.encode(message)
        batch.append(msgspec.Raw(encoded))
        num_bytes += len(encoded)
        if outbox.empty() or num_bytes >= BATCH_BYTES:
            yield batch
            batch = []
            num_bytes = 0
    if batch:
        yield batch
