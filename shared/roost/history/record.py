"""What the live log and an exported file have in common, and the state at one moment of it."""

from collections.abc import Callable, Iterator
from typing import Protocol

from roost.core.fold import apply_batch
from roost.core.model.errors import RefusalCode, Refused
from roost.core.state.cluster import State
from roost.core.views.answers import StateReader
from roost.history.clock import iso_time
from roost.internal.events_pb2 import Batch
from roost.v1.control_plane_pb2 import GetStatusRequest, GetStatusResponse, WhyRequest, WhyResponse
from roost.v1.history_pb2 import Time


class LogSource(Protocol):
    """A stretch of the log, which does not grow while it is read."""

    last_ms: int

    @property
    def first_ms(self) -> int:
        """It moves on when a live log is trimmed, so ask just before `start`."""

    def start(self, by_ms: int) -> State:
        """A state from no later than a time, which must not be before `first_ms`."""

    def batches(self, after: int) -> Iterator[Batch]:
        """From the one after a sequence, to the end."""


# Gives the state at a time more quickly than a fold from the record's own start.
Shortcut = Callable[[int], State]


def status(
    record: LogSource, request: GetStatusRequest, shortcut: Shortcut | None = None
) -> GetStatusResponse:
    found = _moment(record, request.at, shortcut).status()
    found.kept_since_ms = record.first_ms
    return found


def why(record: LogSource, request: WhyRequest, shortcut: Shortcut | None = None) -> WhyResponse:
    reader = _moment(record, request.at, shortcut)
    try:
        return WhyResponse(waiting=reader.why(request.id))
    except Refused as error:
        hint = "`roost history` tells when it came and went"
        date = iso_time(reader.now_ms + reader.state.clock_offset_ms)
        raise Refused(error.code, f"{error} at {date}; {hint}") from None


def resolve(record: LogSource, time: Time, default_ms: int) -> int:
    match time.WhichOneof("kind"):
        case "unix_ms":
            return time.unix_ms
        case "ago_ms":
            return record.last_ms - time.ago_ms
    return default_ms


def out_of_range(record: LogSource, time_ms: int) -> Refused:
    side = "before the start" if time_ms < record.first_ms else "after the end"
    span = f"{iso_time(record.first_ms)} to {iso_time(record.last_ms)}"
    return Refused(
        RefusalCode.OUT_OF_RANGE, f"that time is {side} of the history, which is kept from {span}"
    )


def fold_until(record: LogSource, state: State, time_ms: int) -> None:
    for batch in record.batches(state.sequence):
        if batch.time_ms > time_ms:
            break
        apply_batch(state, batch)


def _moment(record: LogSource, at: Time, shortcut: Shortcut | None) -> StateReader:
    time_ms = resolve(record, at, record.last_ms)
    if not record.first_ms <= time_ms <= record.last_ms:
        raise out_of_range(record, time_ms)
    if shortcut:
        state = shortcut(time_ms)
    else:
        state = record.start(time_ms)
        fold_until(record, state, time_ms)
    return StateReader(state, time_ms - state.clock_offset_ms)
