"""Collect the events of the batch that a leader is deciding.

`decide` and the scheduling policy emit events through a `Turn`, which applies each at once, so
every later decision in the turn sees the earlier ones.
"""

from roost.core.fold import apply, open_batch
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Event


class Turn:
    """One turn of the leader: the state, the time, and the events decided so far."""

    def __init__(self, state: State, now_ms: int) -> None:
        self.state = state
        # The time on the cluster's steady clock. A new leader's clock may start a little behind
        # the log, and time must not go back.
        self.now_ms = max(now_ms, state.time_ms)
        self.events: list[Event] = []
        # Whose report or call is being decided. Each event is stamped with it.
        self.trigger_id = ""
        # By job id: how many of its demands do not wait. `decide` counts them at most once a turn,
        # and only for a job that is near its limit on waiting demands.
        self.not_waiting: dict[str, int] = {}

    def emit(self, event: Event) -> None:
        """Apply an event and add it to the batch, which opens with its first event."""
        if not self.events:
            open_batch(self.state, self.state.sequence + 1, self.now_ms)
        event.trigger_id = self.trigger_id
        apply(self.state, event)
        self.events.append(event)
