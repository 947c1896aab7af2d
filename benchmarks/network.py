"""The network namespace that keeps a benchmark's processes off the network."""

import ctypes
import socket
import subprocess

_CLONE_NEWNET = 0x40000000


def isolate() -> bool:
    """Move this process and its future children to a network that has only loopback. False if that is not allowed."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return True
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return False
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return True
