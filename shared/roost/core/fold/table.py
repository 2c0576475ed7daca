"""Dispatch each event to the function that applies it, and open each batch in turn.

Every kind of event must have a handler in `HANDLERS`, which a test checks.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from roost.core.model.errors import InvariantError
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Batch, Event

Handler = TypeVar("Handler", bound=Callable[[State, Any], None])

HANDLERS: dict[str, Callable[[State, Any], None]] = {}


def applies(handler: Handler) -> Handler:
    """Register a function for the kind of event that it is named after."""
    HANDLERS[handler.__name__] = handler
    return handler


def apply(state: State, event: Event) -> None:
    """Apply one event of the open batch to the state."""
    kind = event.WhichOneof("kind")
    if kind is None:
        raise InvariantError(f"batch {state.sequence} has an event that this Roost does not know")
    HANDLERS[kind](state, getattr(event, kind))


def open_batch(state: State, sequence: int, time_ms: int) -> None:
    """Move the state on to the next batch, at a time on the steady clock."""
    if sequence != state.sequence + 1:
        raise InvariantError(f"batch {sequence} follows batch {state.sequence}")
    state.sequence, state.time_ms = sequence, time_ms
    state.ended_leases.clear()
    for table in (state.nodes, state.instances, state.jobs, state.actors, state.groups):
        table.prune()


def open_stored_batch(state: State, batch: Batch) -> None:
    """Move the state on to a batch from the log, without applying its events."""
    open_batch(state, batch.sequence, batch.time_ms - batch.clock_offset_ms)
    date_batch(state, batch.time_ms)
    state.last_lease += batch.skipped_leases


def date_batch(state: State, date_ms: int) -> None:
    """Give the open batch its date. No decision depends on it."""
    state.clock_offset_ms = date_ms - state.time_ms


def apply_batch(state: State, batch: Batch) -> None:
    """Apply a whole batch from the log, which must be the next one."""
    open_stored_batch(state, batch)
    for event in batch.events:
        apply(state, event)
