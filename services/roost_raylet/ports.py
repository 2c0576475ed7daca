"""Declares all that the raylet's state machines may do to the world outside them.

The machines (`home` and `objects.table`) are synchronous. An event is a call of one of their
methods, and an effect is a call of one of these ports, which never blocks. What comes later, such
as an answer, comes as a call of `then`. `node` passes in the classes that do the real I/O.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from roost import protocol as p
from roost.core.model.errors import Refused
from roost.internal.calls_pb2 import Answer, Call
from roost.internal.types_pb2 import ActorSpec
from roost.protocol import Message, NodeRef, ObjectId, Value

A = TypeVar("A", bound=p.Answer)
T = TypeVar("T")
OnGcsAnswer = Callable[[Answer | Refused], None]

# The most items that one turn of the loop takes, as a million would stall the heartbeat.
SLICE = 5000
# A value below this size is no larger than its own bookkeeping, and the store does not count it.
COUNTED_FROM_BYTES = 512


class Cancellable(Protocol):
    """A timer or a wait, whose callback is not called once it is cancelled."""

    def cancel(self) -> object: ...


class Loop(Protocol):
    """The time, new ids, and later turns. `Background` is the real one."""

    def now_s(self) -> float:
        """Return the time on a clock that never goes back."""

    def now_us(self) -> int:
        """Return the time of day, which is only for reports."""

    def new_id(self) -> str: ...

    def soon(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Call back in the next turn."""

    def later(
        self, delay_s: float, callback: Callable[..., object], *arguments: Any
    ) -> Cancellable: ...

    def in_slices(self, items: Sequence[T], handle: Callable[[Sequence[T]], None]) -> None:
        """Handle one SLICE of the items now, and the rest in later turns."""


class Network(Protocol):
    """The other raylets, and which of them are dead. `Peers` is the real one."""

    me: NodeRef

    def send(self, node: NodeRef, message: Message) -> None:
        """Send a message, which arrives once and in order unless either end dies."""

    def request(
        self, node: NodeRef, question: p.Question[A], then: Callable[[A | None], None]
    ) -> None:
        """Ask a question. In a later turn `then` gets the answer, or None if none will come."""

    def list_owners(self, creator: NodeRef, then: Callable[[list[NodeRef]], None]) -> None:
        """In a later turn `then` gets the nodes that the GCS says may own a creator's objects."""

    def announce_death(self, node: NodeRef, dead: NodeRef) -> None:
        """Tell a node of a death, ahead of this node's next message."""

    def death_of(self, node: NodeRef) -> str | None: ...

    def may_have_begun(self, dead: NodeRef) -> bool: ...

    def unsent_bytes(self, node: NodeRef) -> int: ...


class Reports(Protocol):
    """This node's reports to the GCS. `Reporter` is the real one."""

    def changed(self) -> None:
        """Have a report sent before long."""

    def urgent(self) -> None:
        """Have a report sent at once."""

    def backlog_grew(self) -> None: ...

    def order_after_backlogs(self, call: Call) -> Call: ...


class Gcs(Protocol):
    """Calls to the GCS, which take effect in order. `GcsCallbacks` is the real one.

    Each answer or refusal comes in a later turn.
    """

    def send(self, call: Call) -> None:
        """Make a call whose answer nobody needs."""

    def call(self, call: Call, then: OnGcsAnswer) -> Cancellable: ...

    def wait_group(self, group_id: str, then: OnGcsAnswer) -> Cancellable:
        """Wait until a group is placed or removed."""

    def wait_actor(self, actor_id: str, after_incarnation: int, then: OnGcsAnswer) -> Cancellable:
        """Wait until an actor is dead, or alive in a later incarnation."""

    def wait_restarts(self, actor_id: str, restarts: int, then: OnGcsAnswer) -> Cancellable:
        """Wait until an actor is dead or has used this many restarts. With 0, answer at once."""


class ValueStore(Protocol):
    """The memory and disk that small values and arguments take. `SmallValues` is the real one."""

    def count(self, size_bytes: int) -> bool:
        """Count data against the store's cap. False if it does not fit."""

    def uncount(self, size_bytes: int) -> None: ...

    def keep(self, value: Value) -> Value:
        """Return what to keep in a value's place: itself, a Spilled, or the failure to store it."""

    def size_of(self, value: Value) -> int:
        """Return the size of a kept value's data."""

    def free(self, value: Value) -> None:
        """Give back the space of a value that `keep` returned."""

    def load(self, value: Value, then: Callable[[Value], None]) -> None:
        """Call `then` with the whole of a kept value: at once, unless it is spilled."""

    def send(self, node: NodeRef, object_id: ObjectId, value: Value) -> bool:
        """Send a kept value to another node, in a Ready. False if that node is dead."""


class BackupKeeper(Protocol):
    """The backups of what actors are built from. `ActorBackups` is the real one."""

    def start_storing(
        self, spec: ActorSpec, constructor: ObjectId, job: p.JobInfo, then: Callable[[], None]
    ) -> None:
        """Back up an actor, and call `then` once that has succeeded or failed."""
