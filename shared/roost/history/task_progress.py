"""Track a backlog's tasks for a story.

The log records only counts of tasks and leases. From those, the narrator works out here whether the
tasks finished, were cut short or never ran.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from roost.internal.events_pb2 import BacklogChanged, LeaseChanged

# A program can make up function names without end.
_MAX_FUNCTIONS = 100


@dataclass(slots=True)
class TaskProgress:
    """What the events so far show of one backlog's tasks."""

    # How many tasks have not finished, and how many leases serve them.
    unfinished: int = 0
    leases: int = 0
    # The functions that are queued now, and all that ever were.
    current: tuple[str, ...] = ()
    functions: dict[str, None] = field(default_factory=dict)
    # Who submitted them and what they need, in words. Empty if that is older than the story.
    origin: str = ""
    # Whether workers submitted them.
    nested: bool = False
    # Whether they had a reason to wait while they had no lease, and have got none since.
    unserved: bool = False
    # The functions that lost a lease as they ran.
    interrupted: set[str] = field(default_factory=set)
    # Whether the backlog has ended.
    ended: bool = False

    def update(self, event: BacklogChanged) -> None:
        self.unfinished = event.wanted
        self.nested |= event.depth > 0
        self.current = function_names(event) or self.current

    def lose_lease(self, event: LeaseChanged) -> None:
        """Count the end of a lease, which has a cause only if it was lost and not given back."""
        self.leases = max(self.leases - 1, 0)
        was_busy = bool(event.task_name or self.unfinished)
        if was_busy and event.HasField("cause") and len(self.interrupted) < _MAX_FUNCTIONS:
            self.interrupted.update([event.task_name] if event.task_name else self.current)

    def add_functions(self, functions: Iterable[str]) -> list[str]:
        """Add these functions to those that the backlog has had, and return the new ones."""
        new = [name for name in functions if name not in self.functions]
        new = new[: _MAX_FUNCTIONS - len(self.functions)]
        self.functions |= dict.fromkeys(new)
        return new


def function_names(event: BacklogChanged) -> tuple[str, ...]:
    """Return the functions that an event says are queued, in order and without repeats."""
    names = (event.name, *(each.name for each in event.functions))
    return tuple(dict.fromkeys(filter(None, names)))
