"""`as_completed` and `map_unordered`, which give results in the order in which they are ready."""

import contextlib
import functools
import heapq
import itertools
import queue
import time
from collections.abc import Iterable, Iterator
from typing import Any

from roost._pickled import public
from roost.protocol import ObjectId
from roost.sdk.api import objects, options
from roost.sdk.client.blocking import LONGEST_WAIT_S, block, lending_cpu
from roost.sdk.client.refs import ObjectRef
from roost.sdk.client.session import Session
from roost.sdk.client.waiters import WaitCondition, Waiter


@public("roost.util")
def as_completed(
    refs: Iterable[ObjectRef[Any]],
    *,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> Iterator[Any]:
    """Return an iterator of the objects' values, in the order in which they are ready.

    With `yield_obj_refs` it gives the references instead. It waits for `chunk_size` of them at a
    time. After `timeout` seconds, those that are ready come without waiting for a full chunk.
    """
    return _completed(iter(refs), None, chunk_size, yield_obj_refs, timeout, fetch_local)


@public("roost.util")
def map_unordered(
    fn: Any,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> Iterator[Any]:
    """Call `fn.remote(item)` for each item, and give the results as `as_completed` does.

    At most `backpressure_size` calls are submitted and unread at a time. None is no limit.
    """
    if backpressure_size is not None:
        options.whole_number(1)("backpressure_size", backpressure_size)
    calls = map(fn.remote, items)
    return _completed(calls, backpressure_size, chunk_size, yield_obj_refs, timeout, fetch_local)


def _completed(
    refs: Iterator[ObjectRef[Any]],
    window: int | None,
    chunk_size: int,
    as_refs: bool,
    timeout_s: float | None,
    fetch_local: bool,
) -> Iterator[Any]:
    """Yield the results as they are ready, drawing at most `window` unread ones from `refs`."""
    options.whole_number(1)("chunk_size", chunk_size)
    timeout_s = objects.checked_timeout(timeout_s)
    new = list(itertools.islice(refs, window))
    if not new:
        return
    with contextlib.closing(_PendingRefs(objects.awaited_ids(new)[0], fetch_local)) as pending:
        while new or pending:
            pending.add(new)
            # Without this list, each object can be freed as soon as its reader drops it.
            del new
            ready = pending.take(min(chunk_size, len(pending)), timeout_s)
            yield from (ready if as_refs else objects.get(ready))
            space = None if window is None else window - len(pending)
            new = list(itertools.islice(refs, space))


class _PendingRefs:
    """References that have not been taken yet.

    Each is watched once, and announces itself when it is ready. A `wait` for each chunk would go
    through all of them every time.
    """

    def __init__(self, session: Session, fetch: bool) -> None:
        self._session = session
        self._one_ready = WaitCondition(1, fetch)
        self._numbers = itertools.count()
        self._waitables: dict[int, tuple[Any, ObjectId, Waiter]] = {}
        self._announced: queue.SimpleQueue[int] = queue.SimpleQueue()
        # A heap, so that those that are ready come in the order in which they were given.
        self._ready: list[int] = []

    def __len__(self) -> int:
        return len(self._waitables)

    def add(self, waitables: list[Any]) -> None:
        """Start to watch these references or generators."""
        if not waitables:
            return
        session, ids = objects.awaited_ids(waitables)
        # This asks the home about all of them at once, where the loop would ask about each.
        together = Waiter(self._one_ready, lambda: None)
        session.watch(ids, together)
        session.unwatch(together)
        for waitable, object_id, number in zip(waitables, ids, self._numbers, strict=False):
            waiter = Waiter(self._one_ready, functools.partial(self._announced.put, number))
            self._waitables[number] = waitable, object_id, waiter
            session.watch([object_id], waiter)

    def take(self, count: int, timeout_s: float | None) -> list[Any]:
        """Remove and return up to `count` ready ones.

        Wait for all, or after the timeout for one.
        """
        if not self._collect(count, 0):
            if count == len(self) and timeout_s is None:
                # A worker that needs all that are left may be stalled, which `block` reports.
                ids = [object_id for _, object_id, _ in self._waitables.values()]
                block(
                    self._session, ids, self._one_ready._replace(values=count), None, lend_cpu=True
                )
            if not self._collect(count, 0):
                with lending_cpu(self._session):
                    self._collect(count, timeout_s)
                    self._collect(1, None)
        self._session.check_open()
        numbers = [heapq.heappop(self._ready) for _ in range(min(count, len(self._ready)))]
        return [self._waitables.pop(number)[0] for number in numbers]

    def close(self) -> None:
        for _, _, waiter in self._waitables.values():
            self._session.unwatch(waiter)

    def _collect(self, count: int, timeout_s: float | None) -> bool:
        """Move announcements to the heap. Return True if it has `count` of them in time."""
        deadline_s = time.monotonic() + (LONGEST_WAIT_S if timeout_s is None else timeout_s)
        with contextlib.suppress(queue.Empty):
            while True:
                left_s = deadline_s - time.monotonic() if len(self._ready) < count else 0
                heapq.heappush(self._ready, self._announced.get(timeout=max(left_s, 0)))
        return len(self._ready) >= count
