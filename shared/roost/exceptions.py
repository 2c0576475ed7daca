"""The errors that Roost raises. They have Ray's names, so that existing handlers catch them."""

import functools
from typing import Any, cast

from roost import _error_parts
from roost.core.model.escapes import escaped

__all__ = [
    "ActorAlreadyExistsError",
    "ActorDiedError",
    "ActorPlacementGroupRemoved",
    "ActorUnavailableError",
    "ActorUnschedulableError",
    "DriverConnectionError",
    "GetTimeoutError",
    "ImpossibleError",
    "LocalRayletDiedError",
    "NodeDiedError",
    "ObjectFetchTimedOutError",
    "ObjectFreedError",
    "ObjectLostError",
    "ObjectReconstructionFailedError",
    "ObjectStoreFullError",
    "OutOfDiskError",
    "OutOfMemoryError",
    "OwnerDiedError",
    "PendingCallsLimitExceeded",
    "RayActorError",
    "RayError",
    "RaySystemError",
    "RayTaskError",
    "RuntimeEnvSetupError",
    "TaskCancelledError",
    "TaskPlacementGroupRemoved",
    "TaskUnschedulableError",
    "WorkerCrashedError",
]


class RayError(Exception):
    """The base class of all Roost's errors."""


class RayTaskError(RayError):
    """A task or an actor's method raised the exception `cause`.

    The error that `get` raises is an instance of the cause's class as well, so `except ValueError`
    catches a remote ValueError. Its text is the remote traceback.
    """

    def __init__(self, function_name: str, traceback_str: str, cause: BaseException) -> None:
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause

    def __str__(self) -> str:
        return self.traceback_str

    def __reduce__(self) -> tuple[Any, ...]:
        return _task_error, (self.function_name, self.traceback_str, self.cause)

    def as_instanceof_cause(self) -> "RayTaskError":
        """Return an equal error that is also an instance of the cause's class.

        Returns this error itself if no such class can be made.
        """
        kind = type(self.cause)
        # A remote KeyboardInterrupt must not read as the caller's own.
        if isinstance(self, kind) or not issubclass(kind, Exception):
            return self
        try:
            dual = _dual_class(cast(type, kind))
            error = _error_parts.allocate(dual, _error_parts.allocation_args(self.cause))
            _error_parts.fill(error, _error_parts.parts_of(self.cause))
        except Exception:
            return self
        _error_parts.attributes_of(error).update(
            function_name=self.function_name, traceback_str=self.traceback_str, cause=self.cause
        )
        return error


class _DualError(RayTaskError):
    """The first base of each class that is both a RayTaskError and the class of its cause."""

    # These hide the properties or slots that the cause's class may have under the same names.
    function_name: Any = None
    traceback_str: Any = None
    cause: Any = None

    def __init_subclass__(cls) -> None:
        """Skip the hook of the cause's class, which may refuse subclasses or list them."""

    def __bool__(self) -> bool:
        """Always true, as a future takes a false error, such as one of length 0, for no error."""
        return True


@functools.lru_cache(maxsize=256)
def _dual_class(kind: Any) -> type[RayTaskError]:
    """Return a class that inherits from both RayTaskError and `kind`.

    Raises TypeError for an extension's class that allows no subclass.
    """
    name, bases = f"RayTaskError({kind.__name__})", (_DualError, kind)
    try:
        return type(name, bases, {"__module__": __name__})
    except Exception:
        # The class's metaclass may refuse subclasses too.
        return type.__new__(type(kind), name, bases, {"__module__": __name__})  # type: ignore[no-any-return]


def _task_error(function_name: str, traceback_str: str, cause: BaseException) -> RayTaskError:
    """Rebuild a pickled RayTaskError. Stored pickles name this function."""
    return RayTaskError(function_name, traceback_str, cause).as_instanceof_cause()


class WorkerCrashedError(RayError):
    """A task's worker or node died, and the task had no retry left."""


class NodeDiedError(WorkerCrashedError):
    """A task's node died, and the task had no retry left."""


class RayActorError(RayError):
    """An actor could not answer a call.

    `actor_init_failed` is true if its constructor raised, and `preempted` if its node was
    preempted.
    """

    def __init__(
        self,
        actor_id: str | None = None,
        error_msg: str = "the actor could not answer",
        actor_init_failed: bool = False,
        preempted: bool = False,
    ) -> None:
        super().__init__(error_msg)
        self.error_msg = error_msg
        self.actor_id = actor_id
        self.actor_init_failed = actor_init_failed
        self.preempted = preempted

    def __reduce__(self) -> tuple[Any, ...]:
        # The subclasses' constructors take different arguments, and none takes `args`.
        return _actor_error, (type(self), self.error_msg), vars(self)


def _actor_error(kind: type[RayActorError], error_msg: str) -> RayActorError:
    """Allocate a pickled RayActorError. Stored pickles name this function."""
    return kind.__new__(kind, error_msg)


class ActorDiedError(RayActorError):
    """The actor is gone for good: it was killed or lost, or its constructor raised."""

    def __init__(self, cause: RayTaskError | str | None = None) -> None:
        text = str(cause or "the actor died")
        super().__init__(None, text, actor_init_failed=isinstance(cause, RayTaskError))


class ActorUnavailableError(RayActorError):
    """The actor crashed and is being restarted. The call may or may not have run."""

    def __init__(self, error_message: str, actor_id: bytes | str | None = None) -> None:
        super().__init__(actor_id.hex() if isinstance(actor_id, bytes) else actor_id, error_message)


class ActorAlreadyExistsError(ValueError, RayError):
    """Another actor in the namespace has that name."""


class TaskCancelledError(RayError):
    """The task was cancelled, or its job ended."""


class TaskPlacementGroupRemoved(RayError):
    """The placement group that the task needed was removed."""


class TaskUnschedulableError(RayError):
    """The cluster will not run the task."""


class ActorUnschedulableError(RayError):
    """The cluster will not run the actor."""


class ImpossibleError(TaskUnschedulableError, ActorUnschedulableError):
    """This cluster can never run the task, actor or group.

    It is raised only after `init(fail_impossible=True)`. `reason` is the reason's code, `detail`
    says what is missing, and `fix` what to change.
    """

    def __init__(self, reason: str, detail: str, fix: str) -> None:
        """Internal."""
        super().__init__(reason, detail, fix)
        self.reason = reason
        self.detail = detail
        self.fix = fix

    def __str__(self) -> str:
        return escaped(f"{self.reason}: {self.detail}\n  Fix: {self.fix}", keep="\n")


class GetTimeoutError(RayError, TimeoutError):
    """`get` ran out of time. The task carries on."""


class ObjectLostError(RayError):
    """The last copy of an object is gone."""


class ObjectReconstructionFailedError(ObjectLostError):
    """The last copy of an object is gone, and it cannot be made again. The message says why."""


class ObjectFreedError(ObjectLostError):
    """The program freed the object's value with `internal.free`."""


class OwnerDiedError(ObjectLostError):
    """The node that owned an object died."""


class ObjectStoreFullError(RayError):
    """A node has no space to store a large value."""


class OutOfDiskError(ObjectStoreFullError):
    """A value is past a node's memory cap, and the disk has no space for it either."""


class RuntimeEnvSetupError(RayError):
    """The runtime environment could not be built. The message ends with the installer's log."""


class OutOfMemoryError(RayError):
    """The worker was killed because its node ran out of memory."""


class RaySystemError(RayError):
    """The cluster has gone away, or has ended this job."""


class DriverConnectionError(RaySystemError, ConnectionError):
    """A driver's connection was lost for longer than its grace period, so its job has ended."""


class PendingCallsLimitExceeded(RayError):
    """An actor's handle has as many unfinished calls as `max_pending_calls` allows."""


# Roost never raises the rest. They are here for the handlers that name them.


class ActorPlacementGroupRemoved(RayError):
    """Never raised: an actor whose group was removed raises ActorDiedError."""


class LocalRayletDiedError(RayError):
    """Never raised: the loss of the raylet raises RaySystemError."""


class ObjectFetchTimedOutError(ObjectLostError):
    """Never raised: copying an object between nodes has no time limit."""


def __dir__() -> list[str]:
    return __all__
