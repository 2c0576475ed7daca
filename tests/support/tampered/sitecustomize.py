"""Loaded by each service of a cluster that a test may tamper with: see `tampering.py`."""

import ctypes
import os
import signal
import socket
import struct
import sys
import time
from pathlib import Path

_SERVICES = ("roost_gcs", "roost_raylet", "roost_autoscaler", "roost_dashboard")
_SO_ATTACH_FILTER = 26
_folder = Path(os.environ["TEST_TAMPERING"])
_real_time_ns = time.time_ns


def _time_ns():
    own = _folder / f"clock-{os.getpid()}"
    return _real_time_ns() + int((own if own.exists() else _folder / "clock").read_text()) * 10**9


def _drop_packets(*_):
    """Drop all packets to the port that the test names. A socket filter needs no privilege."""
    import psutil

    port = int((_folder / f"port-{os.getpid()}").read_text())
    # One instruction of classic BPF: return 0.
    program = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    option = struct.pack("HP", 1, ctypes.addressof(program))
    # The second pass catches connections that were accepted during the first.
    for _ in range(2):
        for connection in psutil.Process().net_connections("tcp"):
            if connection.laddr.port == port:
                with socket.socket(fileno=os.dup(connection.fd)) as copy:
                    copy.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)


_module = sys.orig_argv[sys.orig_argv.index("-m") + 1] if "-m" in sys.orig_argv[:-1] else ""
if _module in _SERVICES or _module.startswith("roost_gcs."):
    time.time_ns, time.time = _time_ns, lambda: _time_ns() / 1e9
if _module == "roost_raylet":
    signal.signal(signal.SIGUSR1, _drop_packets)
