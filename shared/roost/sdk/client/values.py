"""Pickles Python values into the form in which they travel, and loads them again.

A small value goes inline in a message. A large one is written to the home raylet's object store as
a blob, and its arrays are then read in place.
"""

import io
import marshal
import os
import pickle
import struct
import threading
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any, ClassVar, NamedTuple

import cloudpickle

from roost import exceptions
from roost.core.model.escapes import escaped
from roost.protocol import INLINE_BYTES, AbandonBlob, AllocateBlob, Ping, Value, blob_files, id_of
from roost.sdk.client import failures, stored_pickles
from roost.sdk.client.session import CountedRef, Session

# The standard pickler is faster than cloudpickle, and gives the same for these.
PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})

_PROTOCOL = 5
_ALIGNMENT = 64
# A task's small results travel in one message, which each raylet on the way holds several times.
_MAX_MESSAGE_BYTES = 8 * 2**20
_WORTH_A_FILE_BYTES = 4096
_SIZE = struct.Struct("<Q")


class _Pickling(threading.local):
    """Where a reference records itself as it is pickled, so that `dump` learns what is inside."""

    # The references pickled so far, or None unless `dump` is running on this thread.
    found: list[CountedRef] | None = None


pickling = _Pickling()


class FileUnreadable(Exception):
    """A blob's file on the home's node has been removed or cut short."""

    def __init__(self, value: Value) -> None:
        self.value = value


class Pickled(NamedTuple):
    """A pickled value, and the references that were found inside it.

    Keep it until its message is sent, as `refs` may be the last references to their objects.
    """

    data: bytes
    # Large arrays, which are neither copied into `data` nor out of the blob.
    buffers: list[memoryview]
    refs: list[CountedRef]

    @property
    def is_small(self) -> bool:
        return not self.buffers and len(self.data) <= INLINE_BYTES


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's pickler, but code keeps its file's name, which a remote traceback must show."""

    dispatch_table: ClassVar[Mapping[type, Any]] = ChainMap(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))},
        *cloudpickle.Pickler.dispatch_table.maps,
    )


def dump(
    value: object,
    what: str,
    plain: bool = False,
    in_one_piece: bool = False,
    pickler: type[Pickler] = Pickler,
) -> Pickled:
    """Pickle a value. Raises TypeError, which calls the value `what`, if it cannot be pickled.

    `plain` promises that the standard pickler is enough. With `in_one_piece`, large arrays are
    copied into `data` too.
    """
    if plain or type(value) in PLAIN_TYPES:
        return Pickled(pickle.dumps(value, _PROTOCOL), [], [])
    buffers: list[memoryview] = []
    found: list[CountedRef] = []

    in_band_bytes = 0

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        """True if an array is to be copied into the pickle, and not kept as a buffer.

        Once a value is bound to be a blob, even its small arrays are worth reading in place.
        """
        nonlocal in_band_bytes
        if in_one_piece:
            return True
        raw = buffer.raw()
        if not buffers and in_band_bytes + raw.nbytes <= INLINE_BYTES:
            in_band_bytes += raw.nbytes
            return True
        buffers.append(raw)
        return False

    outer, pickling.found = pickling.found, found
    try:
        pickler(file := io.BytesIO(), _PROTOCOL, keep_in_band).dump(value)
        return Pickled(file.getvalue(), buffers, found)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"could not serialize {escaped(what)}: {error}") from error
    finally:
        pickling.found = outer


def store(session: Session, pickled: Pickled, owner: str, message_bytes: int = 0) -> Value:
    """Return the `Value` that stands for a pickle in a message.

    A large pickle is written to the home's object store, as a blob that `owner` will free. So is a
    smaller one whose message is full: `message_bytes` is the data ahead of it there.
    """
    refs = tuple({session.id_of(ref) for ref in pickled.refs})
    fits = message_bytes < _MAX_MESSAGE_BYTES or len(pickled.data) < _WORTH_A_FILE_BYTES
    if fits and pickled.is_small:
        return Value(pickled.data, refs)
    blob = f"{owner}/{session.prefix}{os.urandom(8).hex()}"
    parts = list(_blob_parts([pickled.data, *pickled.buffers]))
    value = Value(refs=refs, blob=blob, node=session.home, blob_bytes=sum(map(len, parts)))
    try:
        in_memory = session.ask(AllocateBlob(blob, value.blob_bytes)).in_memory
        session.transport.write_blob(blob, parts, in_memory)
        value.on_disk = not in_memory
    except BaseException as error:
        discard(session, [value])
        if not isinstance(error, OSError):
            raise
        # This raises if the job has ended, as the write's failure may overtake that news.
        session.ask(Ping())
        folder = Path(session.transport.folder)
        failure = blob_files.not_stored(error, id_of(session.home), folder)
        raise failures.cluster_error(failure) from None
    return value


def discard(session: Session, values: Iterable[Value]) -> None:
    """Give back the space of values that were stored, and will not be sent."""
    session.send(*(AbandonBlob(value.blob) for value in values if value.blob))


def load(session: Session, value: Value, deadline_s: float | None = None) -> Any:
    """Unpickle a value that is not a failure. If it is a blob, the home must store it.

    Raises FileUnreadable if that blob's file is gone or has the wrong size, and GetTimeoutError if
    a remote driver's link is lost at `deadline_s` or later.
    """
    if not value.blob:
        # The object behind an actor's handles has no data.
        try:
            return pickle.loads(value.data) if value.data else None
        except stored_pickles.NOT_FOUND:
            if not stored_pickles.may_be_older(value.data):
                raise
        return stored_pickles.load_older(value.data)
    try:
        content = session.transport.read_blob(value.blob, deadline_s)
    except TimeoutError:
        raise exceptions.GetTimeoutError(
            "an object is ready, but the connection to the cluster was lost before it was copied"
        ) from None
    except (FileNotFoundError, ConnectionError):
        session.check_open()
        raise FileUnreadable(value) from None
    if value.blob_bytes and len(content) != value.blob_bytes:
        raise FileUnreadable(value)
    data, *buffers = _split_blob(content)
    return stored_pickles.loads(data, buffers=buffers)


def _blob_parts(parts: list[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Yield a blob's content: each part after its size, on a boundary that suits any array."""
    for part in parts:
        yield _SIZE.pack(len(part)).ljust(_ALIGNMENT, b"\0")
        yield part
        yield bytes(-len(part) % _ALIGNMENT)


def _split_blob(content: memoryview) -> Iterator[memoryview]:
    """Yield the parts that `_blob_parts` joined, without copying them."""
    at = 0
    while at < len(content):
        (size,) = _SIZE.unpack_from(content, at)
        at += _ALIGNMENT
        yield content[at : at + size]
        at += size + -size % _ALIGNMENT
