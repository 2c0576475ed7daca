"""What the caller of a remote generator gets: references to its items, in order.

The other end is the worker's `generator_runner`.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar

from roost import protocol as p
from roost._pickled import pickled_by_value, public
from roost.sdk.client.blocking import block
from roost.sdk.client.refs import ObjectRef
from roost.sdk.client.waiters import WaitCondition, Waiter

T = TypeVar("T")
pickled_by_value(T)

_ONE_READY = WaitCondition(1, fetch=False)


class StreamingGeneratorStats(NamedTuple):
    """What `yield` evaluates to in a streaming generator. Ray Data puts it in its statistics."""

    # How long the item took to pickle and store.
    object_creation_dur_s: float


@public("roost")
class ObjectRefGenerator(Generic[T]):
    """An iterator of references to a remote generator's items, each as soon as it is yielded.

    Use it with `for` or `async for`. If the generator fails, one last reference raises the error.
    Dropping this frees the unread items, and the generator runs on.
    """

    def __init__(self, completed: ObjectRef[None], stream: ObjectRef[None]) -> None:
        """Internal: `stream` is kept only so that the owner keeps the unread items."""
        self._session = completed._session
        self._completed = completed
        self._stream = stream
        self._read = 0
        # The owner always has an object for the next item, so it can be waited for like any other.
        self._next: ObjectRef[Any] = ObjectRef(p.item_id(completed._id, 0), self._session)
        self._cancelled = False
        self._over = False
        self._lock = threading.Lock()

    def completed(self) -> ObjectRef[None]:
        """Return a reference that is ready once the task has ended.

        `get` of it raises if the task crashed or was cancelled.
        """
        return self._completed

    def next_ready(self) -> bool:
        """True if `next` would return a reference at once."""
        return self._wait_for_next(0) and not self._at_end()

    def is_finished(self) -> bool:
        """True if `next` would raise StopIteration at once."""
        return self._wait_for_next(0) and self._at_end()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ObjectRef[T]:
        return self._next_sync()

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

    # Ray Data reads its tasks' generators through the next three, which have Ray's names.

    @property
    def _generator_ref(self) -> ObjectRef[None]:
        return self._completed

    def _next_sync(self, timeout_s: float | None = None) -> ObjectRef[T]:
        """Do as `next`, but return the nil reference after `timeout_s`, unless that is negative."""
        with self._lock:
            if not self._wait_for_next(None if timeout_s is None or timeout_s < 0 else timeout_s):
                return ObjectRef.nil()
            if self._at_end():
                raise StopIteration
            return self._take()

    def _stream_exhausted(self) -> bool:
        """True if every item is known to have been read. The task's own error may still follow."""
        return self._over or self._value(self._next) == p.END_OF_STREAM

    def _cancel(self) -> ObjectRef[None]:
        """Return the reference that `cancel` acts on. If that works, unread items are skipped."""
        self._cancelled = True
        return self._completed

    def _value(self, ref: ObjectRef[Any]) -> p.Value | None:
        return self._session.value_of(ref._id, fetch=False)

    def _missing(self) -> ObjectRef[Any] | None:
        """Return the object that must be ready before the next step is known, if there is one."""
        if self._value(self._completed) is None and (
            self._cancelled or self._value(self._next) == p.END_OF_STREAM
        ):
            return self._completed
        return self._next if self._value(self._next) is None else None

    def _wait_for_next(self, timeout_s: float | None) -> bool:
        """Wait until the next step is known. Return False if the time ran out first."""
        while missing := self._missing():
            # The task's end follows the stream's end closely, so that is always waited for.
            ending = self._value(self._next) == p.END_OF_STREAM
            block(
                self._session,
                [missing._id],
                _ONE_READY,
                None if ending else timeout_s,
                lend_cpu=True,
            )
            if self._value(missing) is None:
                return False
        return True

    def _has_failed(self) -> bool:
        value = self._value(self._completed)
        return bool(value and value.failure)

    def _at_end(self) -> bool:
        return self._over or (self._value(self._next) == p.END_OF_STREAM and not self._has_failed())

    def _take(self) -> ObjectRef[Any]:
        """Return the next item and report it as read, or else the reference with the error."""
        if self._has_failed() and (self._cancelled or self._value(self._next) == p.END_OF_STREAM):
            self._over = True
            return self._completed
        task, item, read = self._completed._id, self._next, self._read + 1
        self._next, self._read = ObjectRef(p.item_id(task, read), self._session), read
        self._session.send(p.ItemsRead(task, read))
        return item


@public("roost")
class DynamicObjectRefGenerator(Generic[T]):
    """The result of a generator with `num_returns="dynamic"`: a reference to each item.

    Iterating uses it up.
    """

    def __init__(self, refs: Iterable[ObjectRef[T]]) -> None:
        """Internal."""
        self._refs = deque(refs)

    def __iter__(self) -> Iterator[ObjectRef[T]]:
        while self._refs:
            yield self._refs.popleft()

    def __len__(self) -> int:
        return len(self._refs)


def awaited_ref(waitable: Any) -> Any:
    """Return the reference that is ready when a generator has something new.

    Anything but a generator is returned as it is.
    """
    return waitable._next if type(waitable) is ObjectRefGenerator else waitable


async def _until_ready(ref: ObjectRef[Any]) -> None:
    """Wait until an object is ready. Unlike `await ref`, it neither copies nor loads it."""
    import asyncio

    session, loop, ready = ref._session, asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        # The loop may have closed.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(ready.set)

    waiter = Waiter(_ONE_READY, wake)
    try:
        session.watch([ref._id], waiter)
        await ready.wait()
    finally:
        session.unwatch(waiter)
