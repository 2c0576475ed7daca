"""Moves a test, and the processes that it starts, into a network namespace with no route out.

There a cluster can listen beyond loopback, at `HOST`, and still nobody else can reach it.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct

import pytest

HOST = "192.0.2.1"

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _SIOCSIFADDR, _IFF_UP = 0x8914, 0x8916, 1


@contextlib.contextmanager
def own_network():
    """Only this thread moves, so gRPC calls must be made by other processes."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outer:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip(f"no network namespace: {os.strerror(ctypes.get_errno())}. Run as root")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
                address = struct.pack(
                    "16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(HOST)
                )
                fcntl.ioctl(control, _SIOCSIFADDR, address)
            yield
        finally:
            assert libc.setns(outer.fileno(), _CLONE_NEWNET) == 0
