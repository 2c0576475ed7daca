"""Sets an actor's calls aside while an input of theirs is made again.

Making that input may take another call of the same actor, so no call waits for it on one of the
actor's threads. A task is not set aside but given back, so that it holds no resources either.
"""

from collections.abc import Callable
from typing import NamedTuple

from roost import protocol as p
from roost.sdk.client.session import CountedRef, Session
from roost.sdk.client.waiters import WaitCondition, Waiter


class Resume(NamedTuple):
    """Asks the worker's main thread to begin the calls that were set aside under a key."""

    key: str


class _SetAside(NamedTuple):
    """A call that lacks an input, and the calls that must follow it."""

    runs: list[p.Run]
    lost: CountedRef
    waiter: Waiter


class PostponedCalls:
    """The calls that are set aside. In an ordered actor, a caller's later calls join its first."""

    def __init__(self, session: Session, wake: Callable[[Resume], None]) -> None:
        self._session = session
        self._wake = wake
        self.by_key: dict[str, _SetAside] = {}

    def add(self, run: p.Run, lost: CountedRef) -> None:
        """Set a call aside until an object has a value. This runs on the call's own thread."""
        resume = Resume(self._key_of(run.task))
        waiter = Waiter(WaitCondition(1, fetch=False), lambda: self._wake(resume))
        self.by_key[resume.key] = _SetAside([run], lost, waiter)
        self._session.watch([lost._id], waiter)

    def join(self, run: p.Run) -> bool:
        """Set a call aside behind an earlier one of its caller. False if there is none."""
        if earlier := self.by_key.get(self._key_of(run.task)):
            earlier.runs.append(run)
        return earlier is not None

    def on_cancelled(self, task: p.Task) -> None:
        """Have a cancelled call begun, which answers it, as its input may never come."""
        if (key := self._key_of(task)) in self.by_key:
            self._wake(Resume(key))

    def take(self, resume: Resume) -> list[p.Run]:
        """Remove and return the calls under a key, in their order."""
        if (found := self.by_key.pop(resume.key, None)) is None:
            return []
        self._session.unwatch(found.waiter)
        return found.runs

    def _key_of(self, task: p.Task) -> str:
        """Return the prefix of the caller's ids for an ordered call, and otherwise its own id."""
        return p.hex_of(task.id)[: len(self._session.prefix)] if task.ordered else task.id
