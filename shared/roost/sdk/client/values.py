"""Python values and errors, to and from the form in which they travel."""

import contextlib
import io
import marshal
import os
import pickle
import struct
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any, ClassVar, NamedTuple

import cloudpickle
from msgspec import msgpack
from msgspec.structs import replace

from roost import exceptions
from roost.core.model.escapes import escaped
from roost.exceptions import GetTimeoutError, RayError, RayTaskError
from roost.protocol import (
    INLINE_BYTES,
    Failure,
    Raised,
    Reason,
    Reserve,
    Unreserve,
    Value,
    blob_files,
    id_of,
)
from roost.sdk.client import stored_pickles
from roost.sdk.client.refs import ObjectRef, pickling
from roost.sdk.client.session import Session

# The standard pickler is faster than cloudpickle, and gives the same for these.
PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
ERROR_CUT_SHORT = "This error is large, and only this much of it is left"

# `wait` calls an error ready before its large part is here, so even `get(timeout=0)` allows this.
_MIN_ERROR_FETCH_S = 1.0
_PROTOCOL = 5
_ALIGNMENT = 64
# A task's small results travel in one message, which each raylet on the way holds several times.
_MAX_MESSAGE_BYTES = 8 * 2**20
_WORTH_A_FILE_BYTES = 4096
_SIZE = struct.Struct("<Q")
_ACTOR_ERRORS: dict[Failure, Callable[[str], exceptions.RayActorError]] = {
    Failure.ACTOR_DIED: exceptions.ActorDiedError,
    Failure.ACTOR_INIT_FAILED: exceptions.ActorDiedError,
    Failure.ACTOR_PREEMPTED: exceptions.ActorDiedError,
    Failure.ACTOR_UNAVAILABLE: exceptions.ActorUnavailableError,
}
_ERRORS: dict[Failure, type[RayError]] = {
    Failure.WORKER_CRASHED: exceptions.WorkerCrashedError,
    Failure.ACTOR_REFUSED: exceptions.ActorUnschedulableError,
    Failure.NODE_DIED: exceptions.NodeDiedError,
    Failure.NAME_TAKEN: exceptions.ActorAlreadyExistsError,
    Failure.CANCELLED: exceptions.TaskCancelledError,
    Failure.GROUP_REMOVED: exceptions.TaskPlacementGroupRemoved,
    Failure.REFUSED: exceptions.TaskUnschedulableError,
    Failure.OBJECT_LOST: exceptions.ObjectLostError,
    Failure.OWNER_DIED: exceptions.OwnerDiedError,
    Failure.STORE_FULL: exceptions.ObjectStoreFullError,
    Failure.OUT_OF_DISK: exceptions.OutOfDiskError,
    Failure.ENVIRONMENT_FAILED: exceptions.RuntimeEnvSetupError,
    Failure.OUT_OF_MEMORY: exceptions.OutOfMemoryError,
}


class Pickled(NamedTuple):
    """Keep it until its message is sent, as `refs` may be the last references to their objects."""

    data: bytes
    # Large arrays, which are neither copied into `data` nor out of the blob.
    buffers: list[memoryview]
    refs: list[ObjectRef[Any]]

    @property
    def is_small(self) -> bool:
        return not self.buffers and len(self.data) <= INLINE_BYTES


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops the file's name from code, which a remote traceback must show."""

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
    if plain or type(value) in PLAIN_TYPES:
        return Pickled(pickle.dumps(value, _PROTOCOL), [], [])
    buffers: list[memoryview] = []
    found: list[ObjectRef[Any]] = []

    in_band_bytes = 0

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        """Once a value is bound to be a blob, even its small arrays are worth reading in place."""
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
    """A large value is written to the home's folder, as a blob that `owner` will free.

    So is a smaller one whose message is full: `message_bytes` is the data ahead of it there.
    """
    refs = tuple({session.id_of(ref) for ref in pickled.refs})
    fits = message_bytes < _MAX_MESSAGE_BYTES or len(pickled.data) < _WORTH_A_FILE_BYTES
    if fits and pickled.is_small:
        return Value(pickled.data, refs)
    blob = f"{owner}/{session.prefix}{os.urandom(8).hex()}"
    value = Value(refs=refs, blob=blob, node=session.home)
    parts = list(_blob_parts([pickled.data, *pickled.buffers]))
    try:
        in_memory = bool(session.ask(Reserve(blob, sum(map(len, parts)))).data)
        session.transport.write_blob(blob, parts, in_memory)
    except BaseException as error:
        discard(session, [value])
        if not isinstance(error, OSError):
            raise
        folder = Path(session.transport.folder)
        raise error_of(blob_files.not_stored(error, id_of(session.home), folder)) from None
    return value


def discard(session: Session, values: Iterable[Value]) -> None:
    """Give back the room of values that were stored, and will not be sent."""
    session.send(*(Unreserve(value.blob) for value in values if value.blob))


def load(session: Session, value: Value) -> Any:
    """The value, or else raise the error that stands in its place."""
    if value.failure:
        raise error_of(value)
    if not value.blob:
        # The object behind an actor's handles has no data.
        try:
            return pickle.loads(value.data) if value.data else None
        except stored_pickles.NOT_FOUND:
            if not stored_pickles.may_be_older(value.data):
                raise
        return stored_pickles.load_older(value.data)
    try:
        content = session.transport.read_blob(value.blob)
    except (FileNotFoundError, ConnectionError):
        session.check_open()
        raise exceptions.ObjectLostError(
            "the object's file on this node is gone: its owner or this node has died, or something "
            "other than Roost removed it"
        ) from None
    data, *buffers = _split_blob(content)
    return stored_pickles.loads(data, buffers)


def error_of(value: Value, timeout_s: float | None = None) -> BaseException:
    """The error that a failed value stands for. Raises GetTimeoutError if a large one is late."""
    if value.needed_by:
        first = error_of(replace(value, needed_by=""), timeout_s)
        text = f"{escaped(value.needed_by)}() did not run, as its input failed: {first}"
        return RayTaskError(value.needed_by, text, first).as_instanceof_cause()
    if value.failure is Failure.IMPOSSIBLE:
        reason = msgpack.decode(value.data, type=Reason)
        return exceptions.ImpossibleError(reason.reason, reason.detail, reason.fix)
    if value.failure in _ACTOR_ERRORS:
        fault = _ACTOR_ERRORS[value.failure](_words_of(value))
        fault.actor_id = value.actor_id or None
        fault.actor_init_failed = value.failure is Failure.ACTOR_INIT_FAILED
        fault.preempted = value.failure is Failure.ACTOR_PREEMPTED
        return fault
    if value.failure in _ERRORS:
        return _ERRORS[value.failure](_words_of(value))
    return _task_error(msgpack.decode(value.data, type=Raised), timeout_s)


def _words_of(value: Value) -> str:
    """A failure's message. It has users' names in it, and is printed if nothing catches it."""
    return escaped(value.data.decode(), keep="\n\t")


def _task_error(raised: Raised, timeout_s: float | None) -> RayTaskError:
    from roost.sdk.api import objects
    from roost.sdk.client import runtime

    text, pickles = raised.traceback, [raised.cause]
    if raised.whole and (session := runtime.process.session):
        if timeout_s is not None:
            timeout_s = max(timeout_s, _MIN_ERROR_FETCH_S)
        try:
            text, whole = objects.get_all([session.hold(raised.whole)], timeout_s, lend=False)[0]
            pickles.insert(0, whole)
        except GetTimeoutError:
            raise GetTimeoutError(
                f"{escaped(raised.function_name)}() failed, but its large error has yet to arrive"
            ) from None
        except RayError as loss:
            text += f"\n{ERROR_CUT_SHORT}: {loss}"
    cause: BaseException = RayError(raised.summary)
    for pickled in pickles:
        # Its class may be in a module that this process lacks, or that exits when imported.
        with contextlib.suppress(Exception, SystemExit):
            cause = pickle.loads(pickled)
            break
    return RayTaskError(raised.function_name, text, cause).as_instanceof_cause()


def _blob_parts(parts: list[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Each part follows its size, and starts on a boundary that suits any array."""
    for part in parts:
        yield _SIZE.pack(len(part)).ljust(_ALIGNMENT, b"\0")
        yield part
        yield bytes(-len(part) % _ALIGNMENT)


def _split_blob(content: memoryview) -> Iterator[memoryview]:
    at = 0
    while at < len(content):
        (size,) = _SIZE.unpack_from(content, at)
        at += _ALIGNMENT
        yield content[at : at + size]
        at += size + -size % _ALIGNMENT
