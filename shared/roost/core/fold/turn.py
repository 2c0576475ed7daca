"""One turn of the leader: the events of one batch, each applied as soon as it is decided."""

from roost.core.fold import apply, open_batch
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Event


class Turn:
    def __init__(self, state: State, now_ms: int) -> None:
        self.state = state
        # On the cluster's steady clock. A new leader's may start a little behind the log.
        self.now_ms = max(now_ms, state.time_ms)
        self.events: list[Event] = []
        # The subject of the input being decided.
        self.trigger_id = ""
        # By job, once it is near the limit in `pending.py`: how much of its demand does not wait.
        self.not_waiting: dict[str, int] = {}

    def emit(self, event: Event) -> None:
        if not self.events:
            open_batch(self.state, self.state.sequence + 1, self.now_ms)
        event.trigger_id = self.trigger_id
        apply(self.state, event)
        self.events.append(event)
