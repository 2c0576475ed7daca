"""`Queue`, a first-in, first-out queue that tasks and actors share. An actor stores its items."""

import asyncio
import queue
from collections.abc import Iterable
from typing import Any

from roost.sdk.api import actors, objects
from roost.sdk.api.actor_handles import ActorHandle
from roost.sdk.client.refs import ObjectRef

__all__ = ["Empty", "Full", "Queue"]


class Empty(queue.Empty):
    """The queue had too few items."""


class Full(queue.Full):
    """The queue had too little space."""


class Queue:
    """A queue like the standard library's, which can be passed to a task or an actor.

    The items are stored by an actor, which is created with `actor_options`. A `maxsize` of 0 or
    less is no limit.
    """

    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        if not isinstance(maxsize, int):
            raise TypeError(f"maxsize must be an int, not {maxsize!r}")
        self.maxsize = maxsize
        actor_class = _QUEUE_ACTOR.options(**(actor_options or {}))
        self.actor: ActorHandle[Any] | None = actor_class.remote(maxsize)

    def qsize(self) -> int:
        """Return the number of items in the queue."""
        return int(objects.get(self._call("qsize")))

    size = __len__ = qsize

    def empty(self) -> bool:
        """True if the queue has no item."""
        return not self.qsize()

    def full(self) -> bool:
        """True if the queue has `maxsize` items."""
        return bool(objects.get(self._call("full")))

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add an item, waiting for space if the queue is full.

        Raises Full if there is none: at once without `block`, or after `timeout` seconds.
        """
        objects.get(self._call("put", item, _timeout_s(block, timeout)))

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Do as `put` does, without blocking the event loop."""
        await _cancellable(self._call("put", item, _timeout_s(block, timeout)))

    def put_nowait(self, item: Any) -> None:
        """Add an item, or raise Full at once."""
        self.put(item, block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Add all the items, or else add none and raise Full."""
        objects.get(self._call("put_batch", list(items)))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Remove and return the oldest item, waiting for one if the queue is empty.

        Raises Empty if there is none: at once without `block`, or after `timeout` seconds.
        """
        return objects.get(self._call("get", _timeout_s(block, timeout)))

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        """Do as `get` does, without blocking the event loop."""
        return await _cancellable(self._call("get", _timeout_s(block, timeout)))

    def get_nowait(self) -> Any:
        """Remove and return the oldest item, or raise Empty at once."""
        return self.get(block=False)

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Remove and return the `num_items` oldest items, or else remove none and raise Empty."""
        if not isinstance(num_items, int):
            raise TypeError(f"num_items must be an int, not {num_items!r}")
        if num_items < 0:
            raise ValueError(f"num_items is {num_items}; it must be from 0 up")
        return list(objects.get(self._call("get_batch", num_items)))

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the queue's actor. Its items are lost.

        Without `force`, calls that were made earlier get up to `grace_period_s` seconds to arrive.
        """
        if self.actor is None:
            return
        if not force:
            objects.wait([self._call("__ray_terminate__")], timeout=grace_period_s)
        actors.kill(self.actor)
        self.actor = None

    def _call(self, method: str, *args: Any) -> ObjectRef[Any]:
        if self.actor is None:
            raise RuntimeError("this queue has been shut down")
        ref: ObjectRef[Any] = getattr(self.actor, method).remote(*args)
        return ref


async def _cancellable(call: ObjectRef[Any]) -> Any:
    """Await a call, and cancel it with its waiter. An abandoned `get` would swallow an item."""
    try:
        return await call
    except asyncio.CancelledError:
        objects.cancel(call)
        raise


def _timeout_s(block: bool, timeout_s: float | None) -> float | None:
    """Return how long the actor may wait, where None is no limit."""
    if block and timeout_s is not None and timeout_s < 0:
        raise ValueError(f"timeout is {timeout_s}; it must be None, or seconds from 0 up")
    return timeout_s if block else 0


class _QueueActor:
    """The actor that stores a queue's items."""

    def __init__(self, maxsize: int) -> None:
        self._items: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    def qsize(self) -> int:
        return self._items.qsize()

    def full(self) -> bool:
        return self._items.full()

    async def put(self, item: Any, timeout_s: float | None) -> None:
        # Unlike `wait_for`, this lets a call that need not wait succeed with a timeout of 0.
        try:
            async with asyncio.timeout(timeout_s):
                await self._items.put(item)
        except TimeoutError:
            raise Full(f"the queue holds {self._items.maxsize} items, its limit") from None

    async def get(self, timeout_s: float | None) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                return await self._items.get()
        except TimeoutError:
            raise Empty("the queue holds no item") from None

    def put_batch(self, items: list[Any]) -> None:
        space = self._items.maxsize - self.qsize()
        if self._items.maxsize > 0 and len(items) > space:
            raise Full(f"the queue has room for {space} items, not {len(items)}")
        for item in items:
            self._items.put_nowait(item)

    def get_batch(self, count: int) -> list[Any]:
        if count > self.qsize():
            raise Empty(f"the queue holds {self.qsize()} items, not {count}")
        return [self._items.get_nowait() for _ in range(count)]


# Waiting calls must never use up the concurrency, or the call that they wait for could not begin.
# A preemption would lose its items.
_QUEUE_ACTOR = actors.ActorClass(_QueueActor, {"max_concurrency": 10**7, "preemptible": False})


def __dir__() -> list[str]:
    return __all__
