"""Write and read an exported log, the file that `roost export` makes.

The file is a header, one gzip member, and the SHA-256 of those two. The member holds messages, each
after its length: a snapshot, the batches that follow it, and an empty one to end with. This is
stored data, so every later version must read what this one writes.
"""

import gzip
import hashlib
import itertools
import stat
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from roost.core.model.errors import InvalidInput
from roost.core.snapshot import capture, restore
from roost.core.state.cluster import State
from roost.history.log_source import LogSource
from roost.history.redaction import Redactor
from roost.internal.events_pb2 import Batch
from roost.internal.snapshot_pb2 import Snapshot
from roost.store.log import parse_batch, parse_snapshot
from roost.system.errors import ClusterError

MAGIC = b"ROOSTLOG"
EXPORT_FORMAT = 2
# The magic, the format, and the first and last moments that the file covers.
HEADER = struct.Struct(">8sIqq")

_LENGTH = struct.Struct(">I")
_CHECKSUM_BYTES = 32
_CHUNK_BYTES = 2**20
# No message is larger than the most that Redis stores in one value.
_MAX_MESSAGE_BYTES = 512 * 2**20
_GZIP = 16 + zlib.MAX_WBITS


def export(source: LogSource) -> Iterator[bytes]:
    """Yield the bytes of a redacted export, in chunks that any gRPC client accepts."""
    checksum, first_ms = hashlib.sha256(), source.first_ms
    header = HEADER.pack(MAGIC, EXPORT_FORMAT, first_ms, source.last_ms)
    for data in itertools.chain([header], _compressed(_messages(source, first_ms))):
        checksum.update(data)
        yield from (data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES))
    yield checksum.digest()


def _messages(source: LogSource, first_ms: int) -> Iterator[bytes]:
    """Yield the snapshot and each later batch, redacted and serialized, and then the end mark."""
    redactor, base = Redactor(), capture(source.start(first_ms))
    messages: Iterator[Snapshot | Batch] = itertools.chain([base], source.batches(base.sequence))
    for message in messages:
        redactor.strip(message)
        yield message.SerializeToString()
    yield b""


def _compressed(messages: Iterator[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(wbits=_GZIP)
    for message in messages:
        yield compressor.compress(_LENGTH.pack(len(message)) + message)
    yield compressor.flush()


class ExportFile:
    """An export as a `LogSource`. Raises `InvalidInput` for a file that is not a whole export."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.first_ms, self.last_ms = self._check()
        except OSError as error:
            raise InvalidInput(f"cannot read {path}: {error.strerror}") from None

    def start(self, by_ms: int) -> State:
        """Return the state of the file's one snapshot, whatever time is asked for."""
        try:
            base = parse_snapshot(next(self._messages(), b""))
        except DecodeError:
            raise self.damaged() from None
        except ClusterError as error:
            raise self._too_new(str(error)) from None
        return restore(base)

    def batches(self, after: int) -> Iterator[Batch]:
        for data in itertools.islice(self._messages(), 1, None):
            try:
                batch = parse_batch(data)
            except DecodeError:
                raise self.damaged() from None
            except ClusterError as error:
                raise self._too_new(str(error)) from None
            if batch.sequence > after:
                yield batch

    def damaged(self) -> InvalidInput:
        """Return the error to raise when the file cannot be made sense of."""
        return InvalidInput(f"{self.path} is cut short or damaged: export or copy it again")

    def _too_new(self, sign: str) -> InvalidInput:
        return InvalidInput(f"{self.path} is from a newer Roost ({sign}): upgrade Roost to read it")

    def _check(self) -> tuple[int, int]:
        """Check the header and the checksum, and return the first and last moments covered."""
        file_stat = self.path.stat()
        if not stat.S_ISREG(file_stat.st_mode):
            raise InvalidInput(f"{self.path} is not a regular file")
        with self.path.open("rb") as file:
            header = file.read(HEADER.size)
            if not header.startswith(MAGIC):
                raise InvalidInput(f"{self.path} is not a file that `roost export` wrote")
            if len(header) < HEADER.size:
                raise self.damaged()
            _, format, first_ms, last_ms = HEADER.unpack(header)
            if format > EXPORT_FORMAT:
                raise self._too_new(f"it has format {format}, and this reads {EXPORT_FORMAT}")
            checksum, unread_bytes = (
                hashlib.sha256(header),
                file_stat.st_size - HEADER.size - _CHECKSUM_BYTES,
            )
            while unread_bytes > 0 and (data := file.read(min(unread_bytes, _CHUNK_BYTES))):
                checksum.update(data)
                unread_bytes -= len(data)
            if file.read() != checksum.digest():
                raise self.damaged()
        return first_ms, last_ms

    def _messages(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(HEADER.size)
            try:
                with gzip.GzipFile(fileobj=file) as member:
                    while length := _LENGTH.unpack(member.read(_LENGTH.size))[0]:
                        if length > _MAX_MESSAGE_BYTES:
                            raise self.damaged()
                        yield member.read(length)
            except (EOFError, gzip.BadGzipFile, struct.error, zlib.error):
                raise self.damaged() from None
