"""Batches of messages as a stream of bytes, and where a raylet's unix socket is."""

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

# Pickled code runs only on the Python that made it, and messages change between releases.
VERSIONS = f"Roost {__version__} on Python {PYTHON}"
SOCKET_NAME = "socket"
READ_BYTES = 2**16

_LENGTH = struct.Struct("<Q")
# macOS allows 104 bytes, and Linux 108.
_MAX_SOCKET_PATH_BYTES = 100
_ANY_MESSAGE: Any = reduce(or_, protocol.Message.__subclasses__())
_decode = msgpack.Decoder(list[_ANY_MESSAGE]).decode
_encode = msgpack.Encoder().encode


def pack(messages: Sequence[Message]) -> bytes:
    body = _encode(messages)
    return _LENGTH.pack(len(body)) + body


class Unpacker:
    """Takes the stream in pieces of any size."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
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
    """Text that can be encoded, though it may come from a path or an error with stray bytes."""
    return text.encode(errors="backslashreplace").decode()


def raylet_folder(address: str, temporary: str | None = None) -> Path:
    """Follows from the address, so that a driver finds the socket with no gRPC call."""
    name = f"roost-{os.getuid()}-{hashlib.sha256(address.encode()).hexdigest()[:12]}"
    folder = Path(temporary or tempfile.gettempdir(), name)
    if len(os.fsencode(folder / SOCKET_NAME)) > _MAX_SOCKET_PATH_BYTES:
        return Path("/tmp", name)
    return folder


def is_private(folder: Path) -> bool:
    """Anyone could have made a folder of that name, and must not be sent the token."""
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
