"""python offline.py COMMAND...: runs it in a network namespace of its own, where only loopback exists.

Tests start Ray clusters, and this makes sure that none of them reaches, or can be reached from, anywhere else.
"""

import fcntl
import os
import socket
import struct
import sys

INSIDE = "--inside"
GET_FLAGS, SET_FLAGS, UP, REQUEST = 0x8913, 0x8914, 1, struct.Struct("16sh22x")  # netdevice(7)

if sys.argv[1] != INSIDE:
    as_root = ["--map-root-user"] if os.geteuid() else []
    os.execvp("unshare", ["unshare", "--net", *as_root, sys.executable, __file__, INSIDE, *sys.argv[1:]])

with socket.socket() as handle:
    name, flags = REQUEST.unpack(fcntl.ioctl(handle, GET_FLAGS, REQUEST.pack(b"lo", 0)))
    fcntl.ioctl(handle, SET_FLAGS, REQUEST.pack(name, flags | UP))
environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
os.execvpe(sys.argv[2], sys.argv[2:], environment | {"HF_HUB_OFFLINE": "1"})
