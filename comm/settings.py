"""The environment that NCCL, gloo and torch's symmetric memory start with."""

import os

# A user's own value of any of these wins.
DEFAULTS = {
    # With expandable segments NCCL would register a graph's buffers, and NCCL 2.28 gets those that span two wrong.
    "NCCL_GRAPH_REGISTER": "0",
    # The fused all-reduce uses no multicast, and setting it up can hang where the fabric manager is at fault.
    "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
}


def apply_settings(rank: int, interface: str, shares_gpu: bool) -> None:
    """`shares_gpu` is whether another rank of the same replica uses this rank's GPU."""
    defaults = DEFAULTS | {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    if shares_gpu:
        defaults["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts, which then talk over sockets.
        os.environ.update(NCCL_HOSTID=f"hocket-rank-{rank}", NCCL_IB_DISABLE="1")
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
