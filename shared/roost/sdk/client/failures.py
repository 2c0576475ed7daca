"""Turns a failure that the cluster reports, such as a lost node, into the exception for it.

What a task itself raised is rebuilt by `fetching`, as it may have to be fetched first.
"""

import contextlib
import traceback
from collections.abc import Callable
from itertools import dropwhile
from typing import Any

from msgspec import msgpack

from roost import _error_parts, exceptions
from roost.core.model.escapes import escaped
from roost.exceptions import RayError, RayTaskError
from roost.protocol import Failure, ObjectId, Reason, Value, hex_of

_FAILED_IDS = "_roost_failed_ids"
_MAX_CHAINED_ERRORS = 10
_ACTOR_ERRORS: dict[Failure | None, Callable[[str], exceptions.RayActorError]] = {
    Failure.ACTOR_DIED: exceptions.ActorDiedError,
    Failure.ACTOR_INIT_FAILED: exceptions.ActorDiedError,
    Failure.ACTOR_PREEMPTED: exceptions.ActorDiedError,
    Failure.ACTOR_UNAVAILABLE: exceptions.ActorUnavailableError,
}
_ERRORS: dict[Failure | None, type[RayError]] = {
    Failure.WORKER_CRASHED: exceptions.WorkerCrashedError,
    Failure.ACTOR_REFUSED: exceptions.ActorUnschedulableError,
    Failure.NODE_DIED: exceptions.NodeDiedError,
    Failure.NAME_TAKEN: exceptions.ActorAlreadyExistsError,
    Failure.CANCELLED: exceptions.TaskCancelledError,
    Failure.GROUP_REMOVED: exceptions.TaskPlacementGroupRemoved,
    Failure.REFUSED: exceptions.TaskUnschedulableError,
    Failure.OBJECT_LOST: exceptions.ObjectLostError,
    Failure.FREED: exceptions.ObjectFreedError,
    Failure.NOT_REMADE: exceptions.ObjectReconstructionFailedError,
    Failure.OWNER_DIED: exceptions.OwnerDiedError,
    Failure.STORE_FULL: exceptions.ObjectStoreFullError,
    Failure.OUT_OF_DISK: exceptions.OutOfDiskError,
    Failure.ENVIRONMENT_FAILED: exceptions.RuntimeEnvSetupError,
    Failure.OUT_OF_MEMORY: exceptions.OutOfMemoryError,
}


def cluster_error(value: Value) -> RayError:
    """Return the exception for a value with any failure but RAISED."""
    if value.failure is Failure.IMPOSSIBLE:
        reason = msgpack.decode(value.data, type=Reason)
        return exceptions.ImpossibleError(reason.reason, reason.detail, reason.fix)
    if value.failure in _ACTOR_ERRORS:
        error = _ACTOR_ERRORS[value.failure](_message_of(value))
        error.actor_id = value.actor_id or None
        error.actor_init_failed = value.failure is Failure.ACTOR_INIT_FAILED
        error.preempted = value.failure is Failure.ACTOR_PREEMPTED
        return error
    return _ERRORS[value.failure](_message_of(value))


def read_from(error: BaseException, object_id: ObjectId, value: Value) -> BaseException:
    """Note on an error which object it stands for, so that `roost why` can follow it. Return it."""
    ids = tuple(hex_of(each) for each in (object_id, value.origin) if each)
    _error_parts.attributes_of(error)[_FAILED_IDS] = ids
    return error


def failed_ids(error: BaseException) -> tuple[str, ...]:
    """Return what `read_from` noted on an error, or on one that led to it."""
    for _ in range(_MAX_CHAINED_ERRORS):
        if ids := _error_parts.attributes_of(error).get(_FAILED_IDS):
            return tuple(ids)
        # The error's class may have properties under these names.
        cause, context = (vars(BaseException)[name] for name in ("__cause__", "__context__"))
        if (earlier := cause.__get__(error)) is None:
            earlier = context.__get__(error)
        if earlier is None:
            break
        error = earlier
    return ()


def original_of(error: BaseException) -> BaseException:
    """Return the error that a task raised, if `error` only passes that on, or else `error`."""
    if issubclass(type(error), RayTaskError):
        cause: Any = _error_parts.attributes_of(error).get("cause")
        return cause if issubclass(type(cause), BaseException) else error
    return error


def last_line(error: BaseException) -> str:
    """Return the line with which a traceback ends, or as much of it as can be had."""
    with contextlib.suppress(BaseException):
        # A SyntaxError's place comes first, and is indented.
        lines = dropwhile(lambda line: line[:1] == " ", traceback.format_exception_only(error))
        return "".join(lines).strip()
    name: str = vars(type)["__qualname__"].__get__(type(error))
    with contextlib.suppress(BaseException):
        return f"{name}: {error}"
    return name


def _message_of(value: Value) -> str:
    """Return a failure's message, escaped: it has users' names in it, and may be printed."""
    return escaped(value.data.decode(), keep="\n\t")
