"""What the caller of a generator gets: references to its items, in order."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NoReturn, Self, TypeVar

from roost import protocol as p
from roost._pickled import public
from roost.sdk.client.blocking import block
from roost.sdk.client.refs import ObjectRef
from roost.sdk.client.session import Need, Waiter

T = TypeVar("T")

_ONE = Need(1, fetch=False)


@public("roost")
class ObjectRefGenerator(Generic[T]):
    """Gives a reference to each item of a remote generator, as soon as that has been yielded.

    If the generator fails, one last reference raises the error. Dropping this frees the unread
    items, and the generator runs on.
    """

    def __init__(self, completed: ObjectRef[None], stream: ObjectRef[None]) -> None:
        """Internal."""
        self._session = completed._session
        self._completed = completed
        self._stream = stream
        self._read = 0
        # The owner always has an object for the next item, so it can be waited for like any other.
        self._next: ObjectRef[Any] = self._session.hold(p.item_id(completed._id, 0))
        self._cancelled = False
        self._over = False
        self._lock = threading.Lock()

    def completed(self) -> ObjectRef[None]:
        """Ready once the task has ended. It raises if the task crashed or was cancelled."""
        return self._completed

    def next_ready(self) -> bool:
        """Whether `next` would return a reference at once."""
        return self._settle(0) and not self._at_end()

    def is_finished(self) -> bool:
        """Whether `next` would raise StopIteration at once."""
        return self._settle(0) and self._at_end()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ObjectRef[T]:
        with self._lock:
            self._settle(None)
            if self._at_end():
                raise StopIteration
            return self._take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ObjectRef[T]:
        while missing := self._missing():
            await _until_ready(missing)
        if self._at_end():
            raise StopAsyncIteration
        return self._take()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an ObjectRefGenerator can be read only by the process that made it: "
            "pass on the references that it gives"
        )

    def __repr__(self) -> str:
        return f"ObjectRefGenerator({self._completed.hex()})"

    def _cancel(self) -> ObjectRef[None]:
        """What `cancel` acts on. If that takes effect, the unread items are skipped."""
        self._cancelled = True
        return self._completed

    def _value(self, ref: ObjectRef[Any]) -> p.Value | None:
        return self._session.value_of(ref._id, fetch=False)

    def _missing(self) -> ObjectRef[Any] | None:
        """What has to be ready before it is known what comes next."""
        if self._value(self._completed) is None and (
            self._cancelled or self._value(self._next) == p.END_OF_STREAM
        ):
            return self._completed
        return self._next if self._value(self._next) is None else None

    def _settle(self, timeout_s: float | None) -> bool:
        while missing := self._missing():
            # The task's end follows the stream's end closely, so that is always waited for.
            ending = self._value(self._next) == p.END_OF_STREAM
            block(self._session, [missing._id], _ONE, None if ending else timeout_s, lend=True)
            if self._value(missing) is None:
                return False
        return True

    def _has_failed(self) -> bool:
        value = self._value(self._completed)
        return bool(value and value.failure)

    def _at_end(self) -> bool:
        return self._over or (self._value(self._next) == p.END_OF_STREAM and not self._has_failed())

    def _take(self) -> ObjectRef[Any]:
        if self._has_failed() and (self._cancelled or self._value(self._next) == p.END_OF_STREAM):
            self._over = True
            return self._completed
        task, item, read = self._completed._id, self._next, self._read + 1
        self._next, self._read = self._session.hold(p.item_id(task, read)), read
        self._session.send(p.ItemsRead(task, read))
        return item


@public("roost")
class DynamicObjectRefGenerator(Generic[T]):
    """The result of a generator with `num_returns="dynamic"`. Iterating uses it up."""

    def __init__(self, refs: Iterable[ObjectRef[T]]) -> None:
        """Internal."""
        self._refs = deque(refs)

    def __iter__(self) -> Iterator[ObjectRef[T]]:
        while self._refs:
            yield self._refs.popleft()

    def __len__(self) -> int:
        return len(self._refs)


def awaited_ref(waitable: Any) -> Any:
    """For a generator, the reference that is ready when it has something new."""
    return waitable._next if type(waitable) is ObjectRefGenerator else waitable


async def _until_ready(ref: ObjectRef[Any]) -> None:
    """Unlike `await ref`, it neither copies nor unpickles the value."""
    import asyncio

    session, loop, ready = ref._session, asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        # The loop may have closed.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(ready.set)

    waiter = Waiter(_ONE, wake)
    try:
        session.watch([ref._id], waiter)
        await ready.wait()
    finally:
        session.unwatch(waiter)
