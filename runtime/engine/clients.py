"""Lets several clients use one engine loop, each with its own ids for requests, groups and control calls.

Inside the controller, an id is the client's own id plus that client's offset, which is a multiple of IDS_PER_CLIENT.
So the engine loop and the schedulers need not know that there are several.
"""

import collections
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from hocket.runtime.protocol.controller_service import FromClient, Outbox
from hocket.runtime.protocol.frontend_messages import Cancel, ControllerHeartbeat, Masks, Outputs, Stats, Submit
from hocket.runtime.protocol.worker_messages import ControlCall, ControlReply, Failure

IDS_PER_CLIENT = 2**40


@dataclass(eq=False)
class Client:
    outbox: Outbox = field(default_factory=Outbox)
    offset: int = 0
    request_ids: set[int] = field(default_factory=set)  # Its unfinished requests, by the controller's ids.
    stats: Stats = field(default_factory=Stats)  # The last that it was sent.


class Clients:
    """Only the engine loop's thread uses it. Sending never waits, since each client's outbox has no limit."""

    def __init__(self) -> None:
        self._clients: dict[int, Client] = {}  # by offset
        self._num_joined = 0
        self._stats = Stats()
        self._failure: Failure | None = None

    def join(self, client: Client) -> None:
        # An offset is never used again, since steps in flight may still hold requests of a client that has left.
        client.offset = self._num_joined * IDS_PER_CLIENT
        self._num_joined += 1
        self._clients[client.offset] = client
        if self._failure:
            client.outbox.put(self._failure)

    def leave(self, client: Client) -> Cancel:
        """Returns the message that cancels what the client has left unfinished."""
        del self._clients[client.offset]
        return Cancel(list(client.request_ids))

    def translate(self, client: Client, message: FromClient) -> FromClient:
        """Returns a client's message with the controller's ids."""
        offset = client.offset
        match message:
            case Submit():
                for choices in message.prompts:
                    for request in choices:
                        request.id += offset
                        request.group += offset
                        client.request_ids.add(request.id)
            case Cancel():
                message.ids = [request_id + offset for request_id in message.ids]
                client.request_ids.difference_update(message.ids)
            case Masks():
                message.masks = {request_id + offset: mask for request_id, mask in message.masks.items()}
            case ControlCall():
                message.id += offset
        return message

    def send(self, message: Struct) -> None:
        """Passes a message of the engine loop to the clients that it concerns."""
        match message:
            case Outputs():
                self._send_outputs(message)
            case ControlReply():
                offset, call_id = _split_id(message.id)
                if client := self._clients.get(offset):
                    client.outbox.put(replace(message, id=call_id))
            case ControllerHeartbeat():
                for client in self._clients.values():
                    client.outbox.put(message)
                    if client.stats != self._stats:  # The latest steps had nothing for this client.
                        client.stats = self._stats
                        client.outbox.put(Outputs(stats=self._stats))
            case Failure():
                self._failure = message
                for client in self._clients.values():
                    client.outbox.put(message)

    def _send_outputs(self, outputs: Outputs) -> None:
        self._stats = outputs.stats
        # While there has been only one client, all outputs are its own, and its offset is 0.
        by_offset = {0: outputs} if self._num_joined == 1 else _split_outputs(outputs)
        for offset, own_outputs in by_offset.items():
            if client := self._clients.get(offset):
                for request_id in (*own_outputs.finished, *own_outputs.non_finite):
                    client.request_ids.discard(request_id + offset)
                client.stats = outputs.stats
                client.outbox.put(own_outputs)


def _split_id(controller_id: int) -> tuple[int, int]:
    """Returns a client's offset, and its own id."""
    own_id = controller_id % IDS_PER_CLIENT
    return controller_id - own_id, own_id


def _split_outputs(outputs: Outputs) -> dict[int, Outputs]:
    """Returns the outputs of each client that has any, by its offset and with its own ids."""
    by_offset: dict[int, Outputs] = collections.defaultdict(lambda: Outputs(stats=outputs.stats))
    for request_id, token_id in zip(outputs.ids, outputs.token_ids, strict=True):
        offset, own_id = _split_id(request_id)
        by_offset[offset].ids.append(own_id)
        by_offset[offset].token_ids.append(token_id)
    for request_id in outputs.non_finite:
        offset, own_id = _split_id(request_id)
        by_offset[offset].non_finite.append(own_id)
    for name in Outputs.__struct_fields__:
        values = getattr(outputs, name)
        if isinstance(values, dict):  # Every dict of Outputs is keyed by request id.
            for request_id, value in values.items():
                offset, own_id = _split_id(request_id)
                getattr(by_offset[offset], name)[own_id] = value
    return by_offset
