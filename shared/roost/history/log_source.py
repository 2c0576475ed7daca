"""Define `LogSource`, which both the live log and an export are, and read past states from one.

`status` and `why` here answer for a past moment, by folding the log up to it and asking the same
views that answer for the present.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from roost.core.fold import apply_batch
from roost.core.model.errors import RefusalCode, Refused
from roost.core.state.cluster import State
from roost.core.views.answers import StateReader
from roost.core.views.failures import chain_of
from roost.core.views.lookup import find_subject
from roost.core.views.node_reasons import node_reasons
from roost.history.clock import iso_time
from roost.internal.events_pb2 import Batch
from roost.v1.control_plane_pb2 import GetStatusRequest, GetStatusResponse, WhyRequest, WhyResponse
from roost.v1.history_pb2 import Time


class LogSource(Protocol):
    """A stretch of the log. It does not grow while it is read."""

    # The date at which it ends.
    last_ms: int

    @property
    def first_ms(self) -> int:
        """The date of its start. Trimming moves that on, so read it just before `start`."""

    def start(self, by_ms: int) -> State:
        """Return a state from no later than a date, which must not be before `first_ms`."""

    def batches(self, after: int) -> Iterator[Batch]:
        """Yield the batches that follow a sequence number, to the end."""


# Returns the state at a date, more quickly than a fold from the source's last snapshot would.
StateAt = Callable[[int], State]


def status(
    source: LogSource, request: GetStatusRequest, state_at: StateAt | None = None
) -> GetStatusResponse:
    """Return the cluster's status as it was at the time in the request."""
    found = _reader_at(source, request.at, state_at).status()
    found.kept_since_ms = source.first_ms
    return found


def why(source: LogSource, request: WhyRequest, state_at: StateAt | None = None) -> WhyResponse:
    """Return why work waited at the time in the request."""
    reader = _reader_at(source, request.at, state_at)
    try:
        subject = find_subject(reader.state, request.id) if request.id else None
        failure = chain_of(reader.state, subject).links
        waiting = reader.why(request.id, subject is not None)
        node = node_reasons(reader.state, subject, reader.now_ms)
        return WhyResponse(waiting=waiting, failure=failure, node=node)
    except Refused as error:
        hint = "`roost history` tells when it came and went"
        date = iso_time(reader.now_ms + reader.state.clock_offset_ms)
        raise Refused(error.code, f"{error} at {date}; {hint}") from None


def resolve(source: LogSource, time: Time, default_ms: int) -> int:
    """Return the date that a request's time stands for, or the default if it is unset."""
    match time.WhichOneof("kind"):
        case "unix_ms":
            return time.unix_ms
        case "ago_ms":
            return source.last_ms - time.ago_ms
    return default_ms


def out_of_range(source: LogSource, time_ms: int) -> Refused:
    """Return the refusal for a date outside the history that is kept."""
    side = "before the start" if time_ms < source.first_ms else "after the end"
    span = f"{iso_time(source.first_ms)} to {iso_time(source.last_ms)}"
    return Refused(
        RefusalCode.OUT_OF_RANGE, f"that time is {side} of the history, which is kept from {span}"
    )


def fold_until(source: LogSource, state: State, time_ms: int) -> None:
    """Apply to a state the batches that follow it, up to and including a date."""
    for batch in source.batches(state.sequence):
        if batch.time_ms > time_ms:
            break
        apply_batch(state, batch)


def _reader_at(source: LogSource, at: Time, state_at: StateAt | None) -> StateReader:
    time_ms = resolve(source, at, source.last_ms)
    if not source.first_ms <= time_ms <= source.last_ms:
        raise out_of_range(source, time_ms)
    if state_at:
        state = state_at(time_ms)
    else:
        state = source.start(time_ms)
        fold_until(source, state, time_ms)
    return StateReader(state, time_ms - state.clock_offset_ms)
