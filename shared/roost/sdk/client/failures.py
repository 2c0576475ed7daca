"""Turns a failure that the cluster reports, such as a lost node, into the exception for it.

What a task itself raised is rebuilt by `fetching`, as it may have to be fetched first.
"""

from collections.abc import Callable

from msgspec import msgpack

from roost import exceptions
from roost.core.model.escapes import escaped
from roost.exceptions import RayError
from roost.protocol import Failure, Reason, Value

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


def _message_of(value: Value) -> str:
    """Return a failure's message, escaped: it has users' names in it, and may be printed."""
    return escaped(value.data.decode(), keep="\n\t")
