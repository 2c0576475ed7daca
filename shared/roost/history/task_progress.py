"""What a story knows of a backlog's tasks, which the log records only as counts."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from roost.internal.events_pb2 import BacklogChanged, LeaseChanged

# A program can make up function names without end.
_MAX_FUNCTIONS = 100


@dataclass(slots=True)
class TaskProgress:
    # How many tasks have not finished, and how many leases serve them.
    unfinished: int = 0
    leases: int = 0
    # The functions that are in line now, and all that have been.
    current: tuple[str, ...] = ()
    functions: dict[str, None] = field(default_factory=dict)
    # Who submitted them and what they need, in words. Empty if that is older than the story.
    origin: str = ""
    # Whether workers submitted them.
    nested: bool = False
    # Whether they were told to wait with no lease, and have got none since.
    unserved: bool = False
    # The functions that lost a lease as they ran.
    interrupted: set[str] = field(default_factory=set)
    ended: bool = False

    def follow(self, event: BacklogChanged) -> None:
        self.unfinished = event.wanted
        self.nested |= event.depth > 0
        self.current = function_names(event) or self.current

    def lose_lease(self, event: LeaseChanged) -> None:
        """A lease has ended. It has a cause only if it was lost, and not given back."""
        self.leases = max(self.leases - 1, 0)
        was_busy = event.task_name or self.unfinished
        if was_busy and event.HasField("cause") and len(self.interrupted) < _MAX_FUNCTIONS:
            self.interrupted.update([event.task_name] if event.task_name else self.current)

    def note(self, functions: Iterable[str]) -> list[str]:
        """Add these functions to those that the backlog has had, and return the new ones."""
        new = [name for name in functions if name not in self.functions]
        new = new[: _MAX_FUNCTIONS - len(self.functions)]
        self.functions |= dict.fromkeys(new)
        return new


def function_names(event: BacklogChanged) -> tuple[str, ...]:
    names = (event.name, *(each.name for each in event.functions))
    return tuple(dict.fromkeys(filter(None, names)))
