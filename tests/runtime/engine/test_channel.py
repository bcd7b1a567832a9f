import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from hocket.runtime.protocol.channel import Channel
from hocket.runtime.protocol.worker_messages import Allocate, Failure


def test_a_peer_without_the_key_is_turned_away_and_the_right_one_is_heard():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        accepted = pool.submit(Channel.accept, listener.accept, b"key", Allocate)
        with pytest.raises(ConnectionError):
            Channel.connect(listener.getsockname(), b"guess", Allocate)
        with socket.create_connection(listener.getsockname()) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        sender = Channel.connect(listener.getsockname(), b"key", Allocate)
        sender.send(Allocate(7))
        assert accepted.result().receive() == Allocate(7)
        sender.close()
        with pytest.raises(ConnectionError):
            accepted.result().receive()
        accepted.result().close()


def test_batches_hold_whole_messages_however_long_and_end_with_the_peer():
    sent = [Failure("x" * size) for size in (0, 1, 2**16 - 8, 3, 2**20, 2)]
    near, far = socket.socketpair()
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(Channel, far, b"key", Failure, True)
        sender, receiver = Channel(near, b"key", Failure, False), accepted.result()
        receiver.limit_silence(0.05)
        with pytest.raises(TimeoutError):
            next(receiver.batches())
        receiver.limit_silence(0)
        received = pool.submit(lambda: [message for batch in receiver.batches() for message in batch])
        for message in sent:
            sender.send(message)
        sender.close()
        assert received.result() == sent
        receiver.close()
