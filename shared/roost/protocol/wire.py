"""Turns batches of messages into a stream of bytes and back, and locates a raylet's unix socket.

Every link uses this framing, over a socket or gRPC: an 8-byte length, then a MessagePack list.
"""

import hashlib
import os
import stat
import struct
import tempfile
from collections.abc import Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from msgspec import msgpack

from roost import protocol
from roost._version import __version__
from roost.protocol import PYTHON, Message

# Raise this when a release's messages differ from the last one's, so that a process of that release
# is refused with a clear error.
PROTOCOL = 2
# Every driver and node must have the head's. Pickled code runs only on the Python that made it.
VERSIONS = f"Roost {__version__} (protocol {PROTOCOL}) on Python {PYTHON}"
SOCKET_NAME = "socket"
READ_BYTES = 2**16
# What a worker writes into its output, with a task's id, to show its host where that task ended.
END_MARK = "\0roost-end {}\0\n"

_LENGTH = struct.Struct("<Q")
# macOS allows 104 bytes, and Linux 108.
_MAX_SOCKET_PATH_BYTES = 100
_ANY_MESSAGE: Any = reduce(or_, protocol.Message.__subclasses__())
_decode = msgpack.Decoder(list[_ANY_MESSAGE]).decode
_encode = msgpack.Encoder().encode


def pack(messages: Sequence[Message]) -> bytes:
    """Return one batch of messages as bytes, with its length in front."""
    body = _encode(messages)
    return _LENGTH.pack(len(body)) + body


class Unpacker:
    """Decodes the stream of one link, which may arrive in pieces of any size."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Add bytes, and return the messages of the batches that they complete."""
        buffer = self._buffer
        buffer += data
        messages: list[Message] = []
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages += _decode(buffer[_LENGTH.size : end])
            del buffer[:end]
        return messages


def printable(text: str) -> str:
    """Return text that can be encoded, though it may come from a path with stray bytes."""
    return text.encode(errors="backslashreplace").decode()


def raylet_folder(address: str, temporary: str | None = None) -> Path:
    """Return the private folder of the raylet at an address.

    It follows from the address alone, so that a driver finds the socket with no gRPC call.
    """
    name = f"roost-{os.getuid()}-{hashlib.sha256(address.encode()).hexdigest()[:12]}"
    folder = Path(temporary or tempfile.gettempdir(), name)
    if len(os.fsencode(folder / SOCKET_NAME)) > _MAX_SOCKET_PATH_BYTES:
        return Path("/tmp", name)
    return folder


def is_private(folder: Path) -> bool:
    """True if a folder belongs to this user and is closed to all others.

    Anyone could have made a folder of that name, and a socket in theirs must not be sent the token.
    """
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
