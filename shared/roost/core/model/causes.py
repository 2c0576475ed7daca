"""Helpers for making and reading a `Cause`, the data that says why something ended.

`causes.proto` lists the codes, and `explain/cause_words.py` has their words. In Python the absence
of a cause is None. A cause is never changed once it is made, so constants can be shared.
"""

import signal
from enum import StrEnum
from typing import Any

from roost.internal.calls_pb2 import EndJob
from roost.internal.causes_pb2 import Cause

# The longest `text` that the GCS logs from a raylet, and from a provider.
MAX_RAYLET_TEXT_CHARS = 16_000
MAX_PROVIDER_TEXT_CHARS = 1000
# Roost's own chains are shorter. Protobuf cannot parse a batch that is nested 100 deep.
MAX_CHAIN_LENGTH = 16
# More than the fields other than `text` ever take.
_MAX_FIELD_BYTES = 8000
# The exit codes of a process that a machine's shutdown ends: SIGTERM or SIGKILL, as its parent
# sees them and as a shell passes them on.
SHUTDOWN_EXIT_CODES = (-15, -9, 143, 137)


class ActorFailure(StrEnum):
    """The kinds of error for an actor's callers that the core sets or that history tells apart."""

    # The GCS sets these.
    GROUP_REMOVED = "group_removed"
    NODE_PREEMPTED = "preempted"
    REFUSED = "refused"
    # A host reports these, as values of the protocol's `Failure`, which the GCS may not import.
    ACTOR_INIT_FAILED = "actor_init_failed"
    ENVIRONMENT_FAILED = "environment_failed"
    OUT_OF_MEMORY = "out_of_memory"


def cause_of(message: Any) -> Cause | None:
    """Return the `cause` field of a proto message, or None if it has none."""
    cause: Cause = message.cause
    return cause if cause.code else None


def copy_of(cause: Cause) -> Cause | None:
    """Return a copy to keep, as a part of a message keeps all of it in memory. None if empty."""
    if not cause.code:
        return None
    copy = Cause()
    copy.CopyFrom(cause)
    return copy


def without_traceback(cause: Cause | None) -> Cause | None:
    """Return a cause as it is passed on to all that ends with its subject, of which there may be
    thousands.
    """
    if cause is not None and cause.traceback:
        return Cause(code=cause.code, text=cause.text)
    return cause


def has_code(cause: Cause | None, code: Cause.Code.ValueType) -> bool:
    return cause is not None and cause.code == code


def gave_way(cause: Cause | None) -> bool:
    """True if work ends because Roost stops it as preemptible, so that it uses no retry."""
    return has_code(cause, Cause.GAVE_WAY)


def provider_says(text: str) -> Cause | None:
    """Return a cause that is just a provider's own words, or None if there are none."""
    return Cause(code=Cause.PROVIDER_SAYS, text=text) if text else None


def exit_cause(exit_code: int) -> Cause:
    """Return how a process ended, given its exit code, which is negative for a signal."""
    if exit_code >= 0:
        return Cause(code=Cause.EXITED, exit_code=exit_code)
    try:
        name = signal.Signals(-exit_code).name
    except ValueError:
        name = ""
    return Cause(code=Cause.SIGNALLED, signal=-exit_code, signal_name=name)


def driver_gone(request: EndJob) -> Cause:
    """Return why a job ends that its driver or its home has asked to end."""
    if request.HasField("disconnected_ms"):
        return Cause(code=Cause.DRIVER_DISCONNECTED, duration_ms=request.disconnected_ms)
    return from_raylet(request.failure) or Cause(code=Cause.DRIVER_LEFT)


def from_raylet(cause: Cause) -> Cause | None:
    """Return a raylet's cause, cut to a size fit for the log. A traceback keeps its end."""
    return _bounded(cause, slice(-MAX_RAYLET_TEXT_CHARS, None))


def from_provider(cause: Cause) -> Cause | None:
    """Return the autoscaler's cause, cut to a size fit for the log. An error keeps its start."""
    return _bounded(cause, slice(MAX_PROVIDER_TEXT_CHARS))


def _bounded(cause: Cause, kept_text: slice) -> Cause | None:
    """Return a copy of a reported cause with its texts, its depth and its size limited."""
    copy = copy_of(cause)
    if copy is None:
        return None
    copy.DiscardUnknownFields()
    link, length, text_bytes = copy, 1, 0
    while True:
        # Only the GCS sets these, and their words take more checking.
        link.ClearField("parts")
        link.ClearField("shape")
        link.text = link.text[kept_text]
        link.traceback = link.traceback[kept_text]
        text_bytes += len(link.text.encode()) + len(link.traceback.encode())
        if length == MAX_CHAIN_LENGTH // 2 or not link.HasField("behind"):
            link.ClearField("behind")
            break
        link, length = link.behind, length + 1
    if copy.ByteSize() - text_bytes > _MAX_FIELD_BYTES:
        return Cause(code=Cause.UNRECOGNISED, text="its cause was too large to keep")
    return copy
