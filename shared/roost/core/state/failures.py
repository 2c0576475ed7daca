"""Tells the endings that are failures from the others, and gives each failure its public code.

The fold uses it to keep failures for longer than other endings, and the views to show them.
"""

from collections.abc import Iterator
from enum import StrEnum

from roost.internal.causes_pb2 import Cause


class FailureCode(StrEnum):
    """The kind of a failure, as the `cause` fields of the public API give it."""

    EXCEPTION = "EXCEPTION"
    EXIT = "EXIT"
    KILLED = "KILLED"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    NODE_LOST = "NODE_LOST"
    UNHEALTHY = "UNHEALTHY"
    ENVIRONMENT_FAILED = "ENVIRONMENT_FAILED"
    INPUT_FAILED = "INPUT_FAILED"
    ACTOR_DIED = "ACTOR_DIED"
    OBJECT_LOST = "OBJECT_LOST"
    REFUSED = "REFUSED"
    RECORD_LOST = "RECORD_LOST"
    OTHER = "OTHER"


_CODES: dict[Cause.Code.ValueType, FailureCode] = {
    cause: code
    for code, causes in {
        FailureCode.EXCEPTION: (Cause.DRIVER_RAISED, Cause.CONSTRUCTOR_RAISED),
        FailureCode.EXIT: (Cause.EXITED,),
        FailureCode.KILLED: (Cause.SIGNALLED, Cause.SIGNALLED_BY_OTHER),
        FailureCode.OUT_OF_MEMORY: (Cause.KILLED_BY_KERNEL, Cause.KILLED_FOR_MEMORY),
        FailureCode.NODE_LOST: (
            Cause.NODE_GONE,
            Cause.PREEMPTED,
            Cause.DRAIN_DEADLINE_PASSED,
            Cause.STOPPED,
        ),
        FailureCode.UNHEALTHY: (Cause.UNHEALTHY,),
        FailureCode.ENVIRONMENT_FAILED: (
            Cause.ENVIRONMENT_FAILED,
            Cause.ENVIRONMENT_FAILED_ON_NODE,
        ),
        FailureCode.OBJECT_LOST: (Cause.CONSTRUCTOR_LOST,),
        FailureCode.REFUSED: (Cause.CAN_NEVER_RUN, Cause.PINNED, Cause.OVER_JOB_CAP),
    }.items()
    for cause in causes
}
# An actor that ends for one of these was asked to, or has only followed its owner. Format 1 stored
# some causes only as words, which say nothing to the code.
_ORDERLY = frozenset(
    {
        Cause.UNRECOGNISED,
        Cause.KILL_REQUESTED,
        Cause.KILLED,
        Cause.KILLED_TO_RESTART,
        Cause.NO_HANDLE_LEFT,
        Cause.CALLED_EXIT_ACTOR,
        Cause.CALLED_SYS_EXIT,
        Cause.JOB_ENDED,
        Cause.TRY_LOST,
        Cause.GROUP_REMOVED,
        Cause.CLUSTER_SHUT_DOWN,
        # These are a node's.
        Cause.IDLE,
        Cause.DRAIN_REQUESTED,
        Cause.GOES_WITH_NODE,
        Cause.RAYLET_SHUT_DOWN,
        Cause.TYPE_REMOVED,
        Cause.TYPE_SUSPENDED,
        Cause.TYPE_CHANGED,
        Cause.MAX_WORKERS_LOWERED,
        Cause.MAKES_ROOM_FOR_GUARANTEE,
    }
)


def causes_behind(cause: Cause | None) -> Iterator[Cause]:
    """Yield a cause, and then each that is behind it."""
    while cause is not None and cause.code:
        yield cause
        cause = cause.behind


def is_failure(cause: Cause | None) -> bool:
    """True if an actor or node that ends for this cause has failed."""
    codes = [each.code for each in causes_behind(cause)]
    return bool(codes) and codes[0] not in _ORDERLY and Cause.CLUSTER_SHUT_DOWN not in codes


def failure_code(cause: Cause | None) -> FailureCode:
    known = (_CODES[each.code] for each in causes_behind(cause) if each.code in _CODES)
    return next(known, FailureCode.OTHER)
