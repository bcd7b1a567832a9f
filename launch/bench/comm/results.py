"""What the ranks of `hocket bench comm` report. It travels to the command as the payload of a JobResult."""

from typing import NamedTuple

import msgspec

from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.protocol.worker_messages import JobResult


class Timing(NamedTuple):
    subject: str
    workload: str
    value: float
    unit: str
    size: int
    size_unit: str


class Measured(msgspec.Struct):
    hardware: Hardware
    figures: list[Timing]
    notes: list[str]
    checks: int  # This many results were compared with the right ones.
    transports: list[str]  # The transports that NCCL chose for its connections.

    def to_message(self) -> JobResult:
        return JobResult(msgspec.msgpack.encode(self))

    @classmethod
    def from_message(cls, message: JobResult) -> "Measured":
        return msgspec.msgpack.decode(message.payload, type=cls)
